"""A NumPy masked array never loses its mask in silence."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cellax as cx

MASKED = np.ma.masked_array(np.float32([1, 100]), [False, True])


@pytest.mark.parametrize(
    ("x", "mask"),
    [
        (MASKED, None),
        (MASKED.astype(int), None),
        (MASKED, np.ones(2, bool)),
        ([MASKED, MASKED], None),
        ([1.0, np.ma.masked], None),
        (np.ma.masked_array([1.0, 1.0]), None),
        (MASKED.data, MASKED > 0),
    ],
)
def test_a_metric_leaves_out_what_is_masked(x, mask):
    metrics = {"mean": cx.Metric(), "max": cx.Metric("max")}
    for metric in metrics.values():
        metric.add(x, mask)
    assert cx.metrics(metrics) == {"mean": 1, "max": 1}


USES = {
    "create": lambda w: cx.State(MASKED),
    "set": lambda w: w.set(MASKED),
    "set in a trace": lambda w: cx.jit(lambda: w.set(MASKED))(),
    "add to a part": lambda w: w.addupdate(MASKED[1], 0),
    "a list": lambda w: w.set(list(MASKED)),
    "index": lambda w: w.set(1.0, MASKED.astype(int)),
    "write": lambda w: cx.write({"w": w}, {"w": MASKED}),
    "wrap": lambda w: cx.wrap({"w": MASKED}),
    "update": lambda w: cx.Optimizer({"w": w}, optax.sgd(1)).update({"w": MASKED}),
    "pure": lambda w: cx.pure(w.get, {"w": w})({"w": MASKED}),
    "Normalize": lambda w: cx.Normalize("meanstd")(MASKED, update=True),
    "its mask": lambda w: cx.Normalize("meanstd").update(MASKED.data, MASKED > 0),
    "normalize": lambda w: cx.Normalize("meanstd").normalize([MASKED]),
    "a layer": lambda w: cx.nn.LayerNorm(2)(MASKED),
    "jit": lambda w: cx.jit(w.set)(MASKED),
    "a closure": lambda w: cx.jit(lambda: w.set(w[...] + MASKED))(),
    "grad": lambda w: cx.grad(jnp.sum)(MASKED),
    "vmap": lambda w: cx.vmap(jnp.sin)(MASKED),
    "smap": lambda w: cx.smap(jnp.sin)(MASKED),
    "scan": lambda w: cx.scan(lambda c, x: (c + x, None), 0.0, MASKED),
    "lmap": lambda w: cx.lmap(lambda x: x)(MASKED[None]),
    "atomic": lambda w: cx.atomic(w.set)(MASKED),
}


@pytest.mark.parametrize("use", USES)
def test_anything_else_refuses_it(use):
    w = cx.Param(jnp.zeros(2))
    with pytest.raises((TypeError, ValueError), match=r"masked array.*\.filled\("):
        USES[use](w)
    assert w[...].tolist() == [0, 0]


def test_a_cell_takes_one_that_masks_nothing():
    assert cx.State(np.ma.masked_invalid([1.0, 2.0]))[...].tolist() == [1, 2]
