import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, compiles, normal

import cellax as cx

GUARDS = {
    "conditionally_transform": (lambda step: step % 3 != 1,),
    "conditionally_mask": (lambda step: step % 3 != 1,),
    "apply_if_finite": (2,),
}
guards = pytest.mark.parametrize("name", GUARDS)


def history(tx, params, grads, wrap=lambda f: f, **extra_args):
    state, results, update = tx.init(params), [], wrap(tx.update)
    for g in grads:
        updates, state = update(g, state, params, **extra_args)
        results.append((updates, state))
    return results


@pytest.mark.sampled(3)
@guards
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_results_and_states_are_optaxs(name, wrap):
    params = {"w": normal(3), "empty": jnp.zeros(0)}
    grads = [
        {"w": normal(3, seed=i) * k, "empty": jnp.zeros(0)}
        for i, k in enumerate([1, np.nan, 1, np.inf, np.nan, np.nan, 1])
    ]
    ours, theirs = (
        history(getattr(lib, name)(optax.adamw(0.1), *GUARDS[name]), params, grads, wrap)
        for lib in (cx, optax)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["conditionally_transform", "conditionally_mask"])
@pytest.mark.parametrize("forwards", [False, True])
def test_extra_arguments_go_where_optax_sends_them(name, forwards):
    def decide(step, value=9.0):
        return value > 1

    for value in (0.5, 2.0):
        ours, theirs = (
            history(
                getattr(lib, name)(optax.polyak_sgd(), decide, forwards),
                normal(3),
                [normal(3)],
                value=value,
            )
            for lib in (cx, optax)
        )
        assert_close(ours, theirs)


def test_a_gradient_whose_square_overflows_is_refused():
    steps = history(cx.apply_if_finite(optax.adam(0.1)), 1.0, [1e30] + [1.0] * 10)
    assert steps[0][0] == 0 and not steps[0][1].last_finite
    assert_close([updates for updates, _ in steps[1:]], [-0.1] * 10)
    tx, edge = cx.apply_if_finite(optax.identity()), np.float32(2.0**64)
    for g in (
        edge,
        np.nextafter(edge, np.float32(0)),
        jnp.float16(60000),
        jnp.float16(np.inf),
        jnp.bfloat16(2.0**64),
        jnp.complex64(1e30j),
    ):
        assert tx.update(g, tx.init(g))[1].last_finite == jnp.isfinite(
            jnp.abs(g).astype(jnp.float32) ** 2
        )


def test_only_the_square_of_one_entry_counts():
    tx, g = cx.apply_if_finite(optax.identity()), jnp.full(100, 1e19)
    assert tx.update(g, tx.init(g))[1].last_finite


def test_without_a_limit_it_never_gives_up():
    tx = cx.apply_if_finite(optax.sgd(0.1))
    state, updates = jax.lax.scan(
        lambda s, _: tx.update(jnp.nan, s)[::-1], tx.init(0.0), length=1000
    )
    assert not updates.any() and state.notfinite_count == 1000


@guards
def test_around_adam_with_wider_moments(name):
    adam, params = optax.adam(0.1, mu_dtype=jnp.float32), normal(3).astype(jnp.bfloat16)
    tx = getattr(cx, name)(adam, *([] if name == "apply_if_finite" else [lambda _: True]))
    ours = [
        (updates, state.inner_state)
        for updates, state in history(tx, params, [params] * 3, jax.jit)
    ]
    bare = history(adam, params, [params] * 3, jax.jit)
    assert_close(ours, bare, 1e-2)
    assert jax.tree.map(jnp.result_type, ours) == jax.tree.map(jnp.result_type, bare)


@guards
def test_eager_updates_compile_once(name):
    tx, params = (
        getattr(cx, name)(optax.chain(optax.polyak_sgd(), optax.adam(0.1)), *GUARDS[name]),
        normal(3),
    )
    grads = [params * k for k in (1.0, np.nan, 2.0, 3.0)]
    state = tx.update(params, tx.init(params), params, value=0.5)[1]
    with compiles() as seen:
        for value, g in enumerate(grads):
            state = tx.update(g, state, params, value=value + 1.0)[1]
    assert not seen


@pytest.mark.sampled(1)
@guards
def test_inside_an_optimizer_with_a_line_search(name):
    w = cx.Param(3.0)
    opt = cx.Optimizer(w, getattr(cx, name)(optax.lbfgs(), *GUARDS[name]))
    cx.jit(functools.partial(opt.minimize, lambda: w[...] ** 2))()
    assert abs(w[...]) < 3
