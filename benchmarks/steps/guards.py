"""What it costs to be able to refuse a step: Adam on 32 matrices of 512×512."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import Run, check_same, race
from benchmarks.steps.learners import threaded

ADAM = optax.adam(1e-3)


def by_hand(tx: optax.GradientTransformation, grads: Any) -> tuple[Run, int]:
    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, grads: Any) -> Any:
        updates, moments = tx.update(grads, state[1], state[0])
        params = optax.apply_updates(state[0], updates)
        return (params, moments), params["31"][0, 0]

    state = (params := jax.tree.map(jnp.zeros_like, grads), tx.init(params))
    size = update.lower(state, grads).compile().memory_analysis().temp_size_in_bytes
    return threaded(update, state, grads), size


def with_atomic(check: Callable[[Any], Any] | None, grads: Any) -> tuple[Run, int]:
    params = cx.wrap(jax.tree.map(jnp.zeros_like, grads))
    opt, loss = cx.Optimizer(params, ADAM), jnp.float32(1)

    @cx.jit
    def update(grads: Any, loss: jax.Array) -> jax.Array:
        cx.atomic(lambda: (opt.update(grads), loss)[1], check=check)()
        return params["31"][0, 0]

    return functools.partial(update, grads, loss), cx.inspect(update, grads, loss).temp_bytes


def guards() -> Iterator[Row]:
    grads = {str(i): jax.random.normal(jax.random.key(i), (512, 512)) for i in range(32)}
    other = "`optax.apply_if_finite`"
    contestants = {
        other: by_hand(optax.apply_if_finite(ADAM, 10), grads),
        "Adam with no guard": by_hand(ADAM, grads),
        "atomic(check=...)": with_atomic(jnp.isfinite, grads),
        "atomic": with_atomic(None, grads),
        "cx.apply_if_finite": by_hand(cx.apply_if_finite(ADAM), grads),
    }
    steps = {name: step for name, (step, _) in contestants.items()}
    check_same({name: step() for name, step in steps.items()})
    times = race(steps, calls=3, rounds=61)
    yield times.row(
        "Adam under `atomic(check=...)`", "Adam with no guard", ours="atomic(check=...)"
    )
    for name, goal in {"atomic(check=...)": 0.65, "atomic": 1.25, "cx.apply_if_finite": 1}.items():
        yield times.row(f"Adam under `{name}`", other, goal, ours=name)
        yield Row(f"Adam under `{name}`", other, "B", contestants[name][1], contestants[other][1])


BENCHMARKS = [guards]
