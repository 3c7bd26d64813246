"""Every transform on every sample module, against the plain eager run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from samples import READ_ONLY, SAMPLES, WRITE_ONLY_STATE, Memory, Noisy, X, build
from support import JAX_DIFFERENTIATES_ITS_CHECKPOINT, assert_close, normal, state_of

import cellax as cx


def twice(m):
    return lambda x: m(m(x))


def through_pure(m):
    def run(x):
        out, values = cx.pure(twice(m), m)(state_of(m), x)
        cx.write(m, values)
        return out

    return run


def by_scan(scan, **options):
    return lambda m: lambda x: scan(lambda c, _: (m(c), None), x, None, 2, **options)[0]


def as_aux(m):
    return lambda x: cx.grad(lambda _, x: (0.0, twice(m)(x)), has_aux=True)(0.0, x)[1]


# Each turns a module into a function that calls it twice.
FORMS = {
    "jit": lambda m: cx.jit(twice(m)),
    "jit of argument": lambda m: functools.partial(cx.jit(lambda m, x: m(m(x))), m),
    "jit called twice": lambda m: twice(cx.jit(m)),
    "checkpoint": lambda m: cx.checkpoint(twice(m)),
    "scan": by_scan(cx.scan),
    "scan with remat": by_scan(cx.scan, remat=1, reverse=True),
    "pure": through_pure,
    "aux of grad": as_aux,
    "jax.jit": lambda m: functools.partial(jax.jit(lambda m, x: m(m(x))), m),
    "lax.scan": by_scan(lax.scan),
    "lax.fori_loop": lambda m: lambda x: lax.fori_loop(0, 2, lambda _, c: m(c), x),
    "lax.cond": lambda m: lambda x: lax.cond(x[0, 0] < 9, twice(m), lambda x: m(x), x),
    "lax.switch": lambda m: (
        lambda x: lax.switch(jnp.int32(1), [jnp.sin, twice(m), lambda x: m(x)], x)
    ),
    "ours in theirs": lambda m: jax.jit(by_scan(lax.scan)(cx.checkpoint(cx.jit(m)))),
    "theirs in ours": lambda m: cx.checkpoint(
        by_scan(cx.scan)(jax.jit(jax.checkpoint(lambda x: m(x))))
    ),
}


def by_while(m):
    return lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, m(c[1])), (0, x))[1]


def loss_of(run):
    return lambda x: jnp.sum(run(x) * normal(4, 3, seed=1))


@functools.cache
def eager(sample):
    m = build(sample)
    return twice(m)(X), state_of(m)


@functools.cache
def eager_gradients(sample):
    m = build(sample)
    return cx.grad(loss_of(twice(m)), wrt=m)(X), cx.grad(loss_of(twice(build(sample))))(X)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("form", [*FORMS, "lax.while_loop"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_values_and_final_state(sample, form):
    m = build(sample)
    out = FORMS.get(form, by_while)(m)(X)
    assert_close((out, state_of(m)), eager(sample))


# The random programs also take gradients through JAX's forms, so two samples do for those.
@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("sample", "form"),
    [(s, f) for s in SAMPLES for f in FORMS if "." not in f or s in (Noisy, Memory)],
)
def test_gradients_and_final_state(sample, form):
    m = build(sample)
    tree = {"m": m, "x": cx.Param(X)}
    grads = cx.jit(cx.grad(lambda: loss_of(FORMS[form](m))(tree["x"][...]), wrt=tree))()
    of_x = grads.pop("x")
    of_params = {path.removeprefix("m").removeprefix("."): g for path, g in grads.items()}
    assert_close((of_params, of_x), eager_gradients(sample), 1e-4)
    assert_close(state_of(m), eager(sample)[1])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("sample", SAMPLES)
def test_reference_gradients_match_finite_differences_of_the_eager_run(sample):
    of_params, of_x = eager_gradients(sample)
    directions = {path: normal(*g.shape, seed=2) for path, g in of_params.items()}
    along_x = normal(4, 3, seed=3)

    def loss_at(step):
        m = build(sample)
        for path, param in cx.cells(m, cx.Param).items():
            if not hasattr(m, "slow"):  # The slow copy takes in the step, but has no gradient.
                param.addupdate(step * directions[path])
        return float(loss_of(twice(m))(X + step * along_x))

    derivative = np.vdot(of_x, along_x)
    if not hasattr(build(sample), "slow"):
        derivative += sum(np.vdot(g, directions[path]) for path, g in of_params.items())
    assert (loss_at(1e-3) - loss_at(-1e-3)) / 2e-3 == pytest.approx(derivative, rel=1e-2, abs=1e-2)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("inner", "outer"),
    [(lambda f: f, lambda f: f), (jax.checkpoint, jax.jit), (jax.checkpoint, cx.jit)],
    ids=["eager", "checkpoint in jax.jit", "checkpoint in jit"],
)
@pytest.mark.parametrize("sample", WRITE_ONLY_STATE)
def test_jax_grad_on_code_that_writes_state(sample, inner, outer):
    m = build(sample)
    before, gradient = state_of(m), outer(jax.grad(loss_of(inner(twice(m)))))
    try:
        of_x = gradient(X)
    except NotImplementedError:
        assert inner is jax.checkpoint and not JAX_DIFFERENTIATES_ITS_CHECKPOINT
        assert_close(state_of(m), before)
        return
    assert_close((of_x, state_of(m)), (eager_gradients(sample)[1], eager(sample)[1]), 1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("form", ["jit", "checkpoint", "scan"])
@pytest.mark.parametrize("sample", READ_ONLY)
def test_jax_vmap_jacfwd_and_hessian_on_code_that_reads(sample, form):
    m = build(sample)
    run, plain, xs = FORMS[form](m), twice(cx.read(m)), normal(2, 4, 3)
    assert_close(jax.vmap(run)(xs), jnp.stack([plain(x) for x in xs]))
    assert_close(jax.jit(jax.jacfwd(run))(X), jax.jit(jax.jacfwd(plain))(X), 1e-4)
    assert_close(
        jax.jit(jax.hessian(loss_of(run)))(X), jax.jit(jax.hessian(loss_of(plain)))(X), 1e-3
    )


@pytest.mark.sampled(5)
@pytest.mark.parametrize("form", ["jit", "checkpoint", "scan", "pure", "aux of grad"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_an_error_while_tracing_changes_nothing(sample, form):
    m = build(sample)

    class Failing(cx.Module):
        def __init__(self):
            self.m = m

        def __call__(self, x):
            m(x)
            raise KeyError("late")

    with pytest.raises(KeyError, match="late"):
        FORMS[form](Failing())(X)
    assert_close((cx.jit(twice(m))(X), state_of(m)), eager(sample))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_layer_scan_of_each_sample_equals_the_loop(sample):
    ours, theirs = cx.Rng(0), cx.Rng(0)
    stack, layers = cx.LayerScan(lambda: sample(ours), 2), [sample(theirs) for _ in range(2)]
    assert_close(cx.jit(stack)(X), layers[1](layers[0](X)), 1e-4)
    assert_close(state_of(stack.unstack()), state_of(layers), 1e-4)
