import jax
import jax.numpy as jnp
import pytest
from samples import Deep, Memory, Noisy, Scratch, X, build
from support import assert_close, compiles, normal, state_of

import cellax as cx


def pulled_back(module, f, x):
    y, pullback, *aux = module.vjp(f, x, has_aux=True)
    return (y, pullback(jnp.cos(y))), *aux


def pushed_forward(module, f, x):
    y, tangent, aux = module.jvp(f, (x,), (jnp.cos(x),), has_aux=True)
    return (y, tangent), aux


FORMS = {
    "jvp": pushed_forward,
    "vjp": pulled_back,
    "jacfwd": lambda module, f, x: module.jacfwd(f, has_aux=True)(x),
    "jacrev": lambda module, f, x: module.jacrev(f, has_aux=True)(x),
    "hessian": lambda module, f, x: module.hessian(f, has_aux=True)(x),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sample", [Noisy, Memory, Scratch, Deep])
def test_each_equals_jaxs_on_the_pure_function_and_writes_once(sample, form):
    model, twin = build(sample), build(sample)
    values = state_of(twin)
    pure = cx.pure(lambda x: twin(x)[0], twin)
    expected, state = jax.jit(lambda x: FORMS[form](jax, lambda x: pure(values, x), x))(X)
    actual, aux = cx.jit(lambda x: FORMS[form](cx, lambda x: (model(x)[0], 2 * x), x))(X)
    assert_close((actual, aux, state_of(model)), (expected, 2 * X, state), 1e-4)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian"])
@pytest.mark.parametrize("argnums", [0, 1, (1,), (1, 0)])
def test_arguments_and_results_have_jaxs_structure(name, argnums):
    def f(a, b, *, power):
        return {"y": (a["u"] * b) ** power, "z": a["v"].sum() * b}

    args = {"u": normal(2), "v": normal(3)}, 1.5
    ours, theirs = (getattr(module, name)(f, argnums) for module in (cx, jax))
    assert_close(ours(*args, power=3), theirs(*args, power=3))


def test_a_cell_gets_the_plain_value_and_an_outer_gradient_flows_through_it():
    kept = cx.Cell(0.0)

    def outer(x):
        _, tangent = cx.jvp(lambda x: kept.swap(x**3) + x**2, (x,), (1.0,))
        return tangent + kept[...]

    assert (cx.grad(outer)(2.0), kept[...]) == (2 + 12, 8)


def test_the_pullback_is_a_pytree_that_uses_no_cell():
    w, calls = cx.Param(3.0), cx.State(0)
    layers = cx.LayerScan(lambda: lambda x: (calls.addupdate(1), x * w[...])[1], 2)
    _, pullback = cx.vjp(layers, jnp.float32(1))
    w[...] = 100.0
    assert pullback(jnp.float32(1)) == jax.jit(lambda f: f(jnp.float32(1)))(pullback) == (9,)
    assert calls[...] == 2


def test_a_custom_rule_may_not_use_a_cell_in_the_pullback():
    calls, f = cx.State(0), jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (calls.addupdate(1), (g,))[1])
    _, pullback = cx.vjp(f, 1.0)
    with pytest.raises(TypeError, match=r"custom derivative rule .* uses State"):
        pullback(1.0)


def test_a_loop_outside_jit_compiles_once():
    layers = cx.LayerScan(lambda: cx.nn.Linear(2, 2, rng=cx.Rng(0)), 2)
    cx.jacrev(layers)(x := jnp.ones(2))
    with compiles() as seen:
        cx.jacrev(layers)(x)
    assert not seen


def test_misuse_is_explained_and_writes_nothing():
    calls = cx.State(0)

    def f(x):
        calls.addupdate(1)
        return x

    for call, words in [
        (lambda: cx.jvp(f, 1.0, 1.0), "must be tuples"),
        (lambda: cx.jvp(f, (1.0,), (jnp.ones(2),)), "shape"),
        (lambda: cx.vjp(f, 1.0, has_aux=True), r"pair \(result, aux\)"),
        (lambda: cx.vjp(f, calls), "snapshot"),
        (lambda: cx.jacfwd(f, 1)(1.0), "argnums=1"),
        (lambda: cx.jacrev(f)(1), "allow_int"),
        (lambda: cx.hessian(3), "takes a function"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
    assert calls[...] == 0
