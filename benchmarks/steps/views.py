"""Steps through a view and through one row of a stack, beside the same by hand."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import check_same, race
from benchmarks.steps.learners import TX, forward, problem, threaded

MEMBERS = 32


def loss(layers: Any, x: jax.Array) -> jax.Array:
    return jnp.mean(forward(layers, x).astype(jnp.float32) ** 2)


def trained(state: Any, loss_of: Any) -> tuple[Any, jax.Array]:
    value, grads = jax.value_and_grad(loss_of)(state[0])
    updates, moments = TX.update(grads, state[1])
    return (optax.apply_updates(state[0], updates), moments), value


def view() -> Iterator[Row]:
    weights, (x, _) = problem(128, 8)
    x = x.astype(jnp.bfloat16)

    @functools.partial(jax.jit, donate_argnums=0)
    def by_hand(state: Any, x: jax.Array) -> Any:
        return trained(state, lambda w: loss(jax.tree.map(lambda a: a.astype(x.dtype), w), x))

    net = cx.wrap(weights)
    opt = cx.Optimizer(net, TX)
    step = cx.jit(lambda x: opt.minimize(lambda: loss(cx.view(net, dtype=x.dtype), x)))
    steps = {
        "cellax": functools.partial(step, x),
        "JAX by hand": threaded(by_hand, (weights, TX.init(weights)), x),
    }
    check_same({name: [run() for _ in range(3)] for name, run in steps.items()}, 1e-2)
    yield race(steps, 20, 101).row("A step through a bfloat16 `view`", "JAX by hand", 1.05)


class Member(cx.Module):
    def __init__(self, weights: Any) -> None:
        self.net = cx.wrap(weights)
        self.opt = cx.Optimizer(self.net, TX)

    def train(self, x: jax.Array) -> jax.Array:
        return self.opt.minimize(loss, self.net, x)


def row() -> Iterator[Row]:
    (weights, (x, _)), index = problem(128, 4), jnp.int32(5)

    @functools.partial(jax.jit, donate_argnums=0)
    def by_hand(stack: Any, i: jax.Array, x: jax.Array) -> Any:
        # Without the barrier, XLA copies the stack, and this takes ten times as long.
        old = jax.lax.optimization_barrier(jax.tree.map(lambda a: a[i], stack))
        new, value = trained(old, lambda w: loss(w, x))
        return jax.tree.map(lambda whole, a: whole.at[i].set(a), stack, new), value

    state = jax.tree.map(lambda a: jnp.stack([a] * MEMBERS), (weights, TX.init(weights)))
    population = cx.Stack(lambda: Member(weights), MEMBERS)
    step = cx.jit(lambda i, x: population[i].train(x))
    steps = {
        "cellax": functools.partial(step, index, x),
        "JAX by hand": threaded(by_hand, state, index, x),
    }
    check_same({name: [run() for _ in range(3)] for name, run in steps.items()}, 1e-3)
    work = f"A step through `stack[i]` of {MEMBERS}"
    yield race(steps, 20, 101).row(work, "JAX by hand", 1.05)
    theirs = by_hand.lower(state, index, x).compile().memory_analysis().temp_size_in_bytes
    ours, one_stack = cx.inspect(step, index, x).temp_bytes, state[0][0]["w"].nbytes
    yield Row(work, "JAX by hand", "B", ours, theirs, most=one_stack)


BENCHMARKS = [view, row]
