"""What it costs to be able to refuse a step: Adam on 32 matrices of 512×512."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import machine, race

import cellax as cx

ADAM = optax.adam(1e-3)
GRADS = {str(i): jax.random.normal(jax.random.key(i), (512, 512)) for i in range(32)}


def by_hand(tx: optax.GradientTransformation) -> tuple[Callable[[], jax.Array], int]:
    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, grads: Any) -> Any:
        updates, moments = tx.update(grads, state[1], state[0])
        params = optax.apply_updates(state[0], updates)
        return (params, moments), params["31"][0, 0]

    def step() -> jax.Array:
        nonlocal state
        state, probe = update(state, GRADS)
        return probe

    state = (params := jax.tree.map(jnp.ones_like, GRADS), tx.init(params))
    return step, update.lower(state, GRADS).compile().memory_analysis().temp_size_in_bytes


def with_atomic(check: Callable[[Any], Any] | None) -> tuple[Callable[[], jax.Array], int]:
    params = cx.wrap(jax.tree.map(jnp.ones_like, GRADS))
    opt = cx.Optimizer(params, ADAM)

    @cx.jit
    def update(grads: Any, loss: jax.Array) -> jax.Array:
        cx.atomic(lambda: (opt.update(grads), loss)[1], check=check)()
        return params["31"][0, 0]

    return functools.partial(update, GRADS, jnp.float32(1)), cx.inspect(
        update, GRADS, jnp.float32(1)
    ).temp_bytes


if __name__ == "__main__":
    print(machine())
    contestants = {
        "bare Adam": by_hand(ADAM),
        "optax": by_hand(optax.apply_if_finite(ADAM, 10)),
        "apply_if_finite": by_hand(cx.apply_if_finite(ADAM)),
        "atomic with check": with_atomic(jnp.isfinite),
        "atomic": with_atomic(None),
    }
    steps = {name: step for name, (step, _) in contestants.items()}
    np.testing.assert_allclose(
        [step() for step in steps.values()], 1 - 1e-3 * np.sign(GRADS["31"][0, 0]), rtol=1e-5
    )
    times = race(steps, calls=3, rounds=61)
    for name, (_, size) in contestants.items():
        print(f"  {name}: {times.median(name) * 1e3:.1f} ms, {size / 1e6:.1f} MB")
    goals = {"atomic with check": 0.65, "atomic": 1.25, "apply_if_finite": 1.0}
    sys.exit(not all([times.report(name, name, "optax", goal) for name, goal in goals.items()]))
