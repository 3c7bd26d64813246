"""Optax transformations that refuse a step, with optax's signatures, states and results."""

# Evaluated annotations would make cloudpickle store a copy of `jax.Array` with each closure.
from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cellax.arguments.checks import check_callback, check_flag, check_function, check_number
from cellax.arguments.training import check_most_errors, check_transformation
from cellax.base import numerics
from cellax.base.types import Kwargs
from cellax.core.protocol import runs_on_cpu
from cellax.runtime.run import run_compiled


def conditionally_transform(
    inner: optax.GradientTransformation,
    should_transform_fn: Callable[..., Any],
    forward_extra_args: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Applies `inner` if `should_transform_fn(step)`. Else updates pass, and its state is kept.

    >>> tx = cx.conditionally_transform(optax.scale(2.0), lambda step: step > 0)
    >>> print(tx.update(1.0, tx.init(0.0))[0])
    1.0
    """
    return _conditionally(inner, should_transform_fn, forward_extra_args, masks=False)


def conditionally_mask(
    inner: optax.GradientTransformation,
    should_transform_fn: Callable[..., Any],
    forward_extra_args: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Applies `inner` if `should_transform_fn(step)`. Else updates are zero, and its state is kept.

    >>> tx = cx.conditionally_mask(optax.scale(2.0), lambda step: step > 0)
    >>> print(tx.update(1.0, tx.init(0.0))[0])
    0.0
    """
    return _conditionally(inner, should_transform_fn, forward_extra_args, masks=True)


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Refuses a gradient that is not finite, or whose square overflows float32.

    Then the updates are zero, and the state of `inner` is kept. Given a number, it gives up and
    accepts after that many refusals in a row; with None, it never does.

    >>> tx = cx.apply_if_finite(optax.adam(0.1))
    >>> updates, state = tx.update(1e30, tx.init(0.0))
    >>> print(updates, state.total_notfinite)
    0.0 1
    """
    check_transformation("inner", inner)
    check_most_errors(max_consecutive_errors)
    init, inner_update = optax.with_extra_args_support(inner)

    def first_state(params: optax.Params) -> Any:
        counts = [jnp.zeros((), jnp.int32) for _ in range(2)]  # Two arrays, so both can be donated.
        return optax.ApplyIfFiniteState(counts[0], jnp.array(True), counts[1], init(params))

    update = functools.partial(_update_if_finite, inner_update, max_consecutive_errors)
    return optax.GradientTransformationExtraArgs(first_state, _compiled(update))


def is_safe(grads: optax.Updates) -> jax.Array:
    """Whether every entry is finite, and so is its square in float32."""
    floats = [g for g in jax.tree.leaves(grads) if numerics.is_inexact(jnp.result_type(g))]

    def squares() -> list[jax.Array]:
        return [jnp.square(jnp.abs(g).astype(jnp.float32)) for g in floats]

    def one_by_one() -> jax.Array:
        return jnp.array([jnp.isfinite(square).all() for square in squares()], bool).all()

    if not (floats and runs_on_cpu()):  # A GPU may make the host wait for a branch.
        return one_by_one()
    # A sum is the quickest pass, and if it is finite, so is each of its terms.
    quick = jnp.isfinite(sum(square.sum() for square in squares()))
    return jax.lax.cond(quick, lambda: quick, one_by_one)


def _update_if_finite(
    inner_update: optax.TransformUpdateExtraArgsFn,
    most_errors: int | None,
    updates: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    extra_args: Kwargs,
) -> Any:
    safe = is_safe(updates)
    in_a_row = jnp.where(safe, 0, optax.safe_increment(state.notfinite_count))
    total = jnp.where(safe, state.total_notfinite, optax.safe_increment(state.total_notfinite))
    accepts = safe if most_errors is None else safe | (in_a_row > most_errors)
    updates, inner_state = _guarded(
        inner_update, True, accepts, updates, state.inner_state, params, extra_args
    )
    return updates, optax.ApplyIfFiniteState(in_a_row, safe, total, inner_state)


def _conditionally(
    inner: optax.GradientTransformation, decide: Callable[..., Any], forwards: bool, *, masks: bool
) -> optax.GradientTransformationExtraArgs:
    check_transformation("inner", inner)
    check_flag("forward_extra_args", forwards, "whether should_transform_fn gets the extra args")
    if forwards:
        check_function(decide, "should_transform_fn")
    else:
        check_callback("should_transform_fn", decide, "step", "bool")
    state_type = optax.ConditionallyMaskState if masks else optax.ConditionallyTransformState
    init, inner_update = optax.with_extra_args_support(inner)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> Any:
        accepts = _as_flag(decide(state.step, **extra_args) if forwards else decide(state.step))
        guarded = _compiled(functools.partial(_guarded, inner_update, masks, accepts))
        updates, inner_state = guarded(updates, state.inner_state, params, **extra_args)
        return updates, state_type(inner_state=inner_state, step=optax.safe_increment(state.step))

    return optax.GradientTransformationExtraArgs(
        lambda params: state_type(inner_state=init(params), step=jnp.zeros((), jnp.int32)), update
    )


def _as_flag(answer: Any) -> jax.Array:
    check_number("The result of should_transform_fn", answer)
    return jnp.asarray(answer)


def _compiled(update: Callable[..., Any]) -> Callable[..., Any]:
    """Outside `jit`, a fresh `cond` or a new Python float would compile on every call."""

    def run(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> Any:
        arguments = (updates, state, params, extra_args)
        return run_compiled(
            update, *jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, arguments)
        )

    return run


def _guarded(
    inner_update: optax.TransformUpdateExtraArgsFn,
    masks: bool,
    accepts: jax.Array,
    updates: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    extra_args: Kwargs,
) -> Any:
    accept = jax.jit(lambda: inner_update(updates, state, params, **extra_args))
    types = jax.eval_shape(accept)

    def skip() -> Any:
        # A step may widen its updates or its state, and both branches must agree.
        passed = jax.tree.map(jnp.zeros_like, updates) if masks else updates
        return jax.tree.map(
            lambda x, like: x if jax.typeof(x).dtype == like.dtype else jnp.asarray(x, like.dtype),
            (passed, state),
            types,
        )

    return jax.lax.cond(accepts, accept, skip)
