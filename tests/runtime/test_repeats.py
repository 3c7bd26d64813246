"""A loop outside `jit` is not lowered again, and no change to it is overlooked."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal

import cellax as cx
from cellax.runtime import repeats

X = normal(4, 3)


def with_a_rule(fn):
    fn = jax.custom_jvp(fn)
    fn.defjvps(lambda tangent, *_: tangent)
    return fn


@pytest.fixture
def whole_traces(monkeypatch):
    calls, trace_call = [], repeats.trace_call
    monkeypatch.setattr(repeats, "trace_call", lambda *a: calls.append(1) or trace_call(*a))
    return calls


def test_another_model_and_another_constant_share_the_loop(whole_traces):
    for seed in range(3):
        rng, shift, calls = cx.Rng(seed), normal(1, 3, seed=seed), cx.State(0)
        layers = cx.Stack(lambda rng=rng: cx.nn.Linear(3, 3, rng=rng), 5)

        def step(x, layer, shift=shift, calls=calls):
            calls.addupdate(1)
            return jax.nn.relu(layer(x)) + shift, None

        expected = X
        for layer in layers.unstack():
            expected = step(expected, layer)[0]
        assert_close(cx.scan(step, X, layers)[0], expected)
        assert calls[...] == 10
    assert len(whole_traces) == 1


def test_a_python_value_that_changes_is_seen(whole_traces):
    for scale in (1.5, 2.5, 0.0, -0.0, 1.5):
        actual = cx.smap(lambda x, scale=scale: 7 / (x * scale))(X)
        with np.errstate(divide="ignore"):
            assert_close(actual, 7 / (np.asarray(X) * scale))
    assert len(whole_traces) == 4


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, v: jnp.cumsum(x) if v else jax.lax.cumsum(x, reverse=True),
        lambda x, v: x ** (2 + v),
        lambda x, v: (x, -x)[v] - (x, -x)[1 - v] * 2,
        lambda x, v: jax.jit(lambda y: y + np.arange(3.0) * v)(x),
        lambda x, v: with_a_rule(lambda y: y * (v + 2))(x),
        lambda x, v: jax.pure_callback(lambda y: y + v, x, x, vmap_method="sequential"),
    ],
)
def test_a_setting_an_operand_or_an_inner_program_that_changes_is_seen(fn):
    for v in (0, 1, 0):
        member = lambda x, v=v: fn(x, v)  # noqa: E731
        assert_close(cx.smap(member)(X), jnp.stack([member(x) for x in X]))


def test_the_options_of_the_loop_count():
    square = normal(3, 3)
    for in_axes, out_axes in ((0, 0), (1, 0), (1, 1)):
        expected = jax.vmap(jnp.cumsum, in_axes, out_axes)(square)
        assert_close(cx.smap(jnp.cumsum, in_axes, out_axes)(square), expected)
    for reduce in ("sum", "mean"):
        assert_close(cx.smap(jnp.sin, reduce=reduce)(X), getattr(np, reduce)(np.sin(X), 0))
    for merge in ("mean", "max", "min"):
        cx.smap((cell := cx.State(0.0, merge=merge)).set)(X[0])
        assert_close(cell[...], getattr(np, merge)(X[0]))
    for length, reverse in ((4, False), (4, True), (5, True)):
        arguments = lambda c, _: (c + 1, c), 0, None, length, reverse
        assert_close(cx.scan(*arguments), jax.lax.scan(*arguments))


def test_the_cache_keeps_no_model_alive():
    w, shift = cx.Param(jnp.ones(3)), jnp.arange(3.0)
    cx.smap(lambda x, w=w, shift=shift: jnp.arctan(x * w[...] + shift))(X)
    watched = weakref.ref(w), weakref.ref(shift)
    del w, shift
    gc.collect()
    assert [ref() for ref in watched] == [None, None]
