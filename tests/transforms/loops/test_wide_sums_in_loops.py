"""The gradient of a 16-bit array that all steps of a loop share is summed in float32."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import temp_bytes

import cellax as cx

STEPS = 3000  # A sum of ones stops at 256 in bfloat16, and at 2,048 in float16.


def scanned(**options):
    return lambda f, xs: cx.scan(lambda total, x: (total + f(x), None), 0.0, xs, **options)[0]


def mapped(**options):
    return lambda f, xs: cx.smap(f, **options)(xs).sum()


LOOPS = {
    "scan": scanned(),
    "reversed": scanned(reverse=True, unroll=2),
    "remat": scanned(remat=1),
    "blocks": scanned(remat=2, reverse=True),
    "scan-budget": scanned(memory="1MiB"),
    "nested": lambda f, xs: scanned()(lambda x: mapped()(f, x), xs.reshape(-1, 2, 2)),
    "smap": mapped(),
    "batches": mapped(batch_size=7, remat=True),
    "reduced": mapped(reduce="sum", remat=True),
    "microbatches": lambda f, xs: (
        len(xs) * cx.value_and_grad(lambda _, x: f(x[0]), microbatch=1)(0.0, xs)[0]
    ),
}


def product(w, x):
    return (w * x).astype(jnp.float32).sum()


def assert_counted(gradient, count=STEPS):
    """The total is rounded once, to the 16 bits of the array."""
    np.testing.assert_allclose(np.float64(gradient), np.full(2, count), rtol=2**-8)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("source", ["array", "view", "param"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_shared_weight(loop, source, dtype):
    weight = cx.Param(jnp.ones(2, dtype if source == "param" else "float32"))

    def loss(xs):
        narrow = cx.view(weight, dtype=dtype)
        outside = narrow[...]
        return LOOPS[loop](lambda x: product(outside if source == "array" else narrow[...], x), xs)

    with jax.numpy_dtype_promotion("strict"):
        assert_counted(cx.jit(cx.grad(loss, wrt=[weight]))(jnp.ones((STEPS, 2), dtype))["0"])


@pytest.mark.parametrize("loop", ["scan", "smap"])
def test_under_jax_grad_outside_jit(loop):
    xs = jnp.ones((STEPS, 2), "bfloat16")
    assert_counted(jax.grad(lambda w: LOOPS[loop](lambda x: product(w, x), xs))(xs[0]))


def test_an_argument_that_is_not_mapped():
    xs = jnp.ones((STEPS, 2), "bfloat16")
    assert_counted(cx.jit(cx.grad(cx.smap(product, (None, 0), reduce="sum")))(xs[0], xs))


@pytest.mark.long
def test_an_argument_of_every_layer_under_a_budget():
    class Layer(cx.Module):
        def __init__(self):
            self.gain = cx.Param(jnp.ones(2, "bfloat16"))

        def __call__(self, total, shared):
            return total + product(self.gain[...], shared)

    layers = cx.LayerScan(Layer, 300)
    step = cx.jit(cx.grad(lambda shared: layers(0.0, shared)), memory="1MiB")
    assert_counted(step(jnp.ones(2, "bfloat16")), 300)


@pytest.mark.parametrize("argument", [True, False])
def test_the_gradient_of_microbatches(argument):
    xs, weight = jnp.ones((STEPS, 2), "bfloat16"), cx.Param(jnp.ones(2, "bfloat16"))
    with jax.numpy_dtype_promotion("strict"):
        if argument:
            gradient = cx.grad(lambda w, x: product(w[None], x), microbatch=1)(weight[...], xs)
        else:
            gradient = cx.grad(lambda x: product(weight[...][None], x), wrt=[weight], microbatch=1)
            gradient = gradient(xs)["0"]
    assert_counted(gradient, 1)


def test_forward_and_second_derivatives():
    def total(w):
        return scanned(remat=1)(lambda x: product(w**3, x), jnp.ones((4, 1), "bfloat16"))

    w = jnp.full(1, 2, "bfloat16")
    assert jax.jit(jax.jacfwd(total))(w) == 4 * 3 * 2**2
    assert jax.jit(jax.hessian(total))(w) == 4 * 6 * 2


def test_on_explicit_axes_and_in_shard_map():
    def loss(w, xs):
        return scanned()(lambda x: product(w, x), xs)

    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        w = jax.device_put(jnp.ones(2, "bfloat16"), P("d"))
        xs = jax.device_put(jnp.ones((STEPS, 2), "bfloat16"), P(None, "d"))
        assert_counted(cx.jit(cx.grad(loss))(w, xs))
        local = cx.grad(lambda w, xs: mapped()(lambda x: product(w, x), xs))
        split = cx.shard_map(local, in_specs=(P("d"), P(None, "d")), out_specs=P("d"))
        assert_counted(cx.jit(split)(w, xs))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("use", ["inference", "frozen"])
@pytest.mark.parametrize("loop", ["scan", "remat", "blocks", "smap", "batches"])
def test_an_array_that_gets_no_gradient_takes_no_more_memory(loop, use):
    def temporaries():
        def total(xs, weight):
            return LOOPS[loop](lambda x: jnp.sin(x @ weight).astype("float32").sum(), xs)

        fn = total if use == "inference" else jax.grad(total)
        return temp_bytes(fn, jnp.ones((20, 512), "bfloat16"), weight)

    weight = jnp.ones((512, 512), "bfloat16")
    with_copy = temporaries()
    with mock.patch("cellax.program.trace.wide_copies", return_value={}):
        assert with_copy < temporaries() + weight.nbytes / 4
