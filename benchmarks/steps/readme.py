"""The README's own step, guarded and fed from NumPy, beside the same step in plain JAX."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import cellax as cx
from benchmarks import ROOT
from benchmarks.common.table import Row
from benchmarks.common.timing import check_same, race
from benchmarks.steps.learners import threaded, trailing

TX, NORM_RATE = optax.adam(1e-2), 0.01


def step(state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
    net, average, sums, moments = state
    sums = trailing(sums, (x.mean(0), (x**2).mean(0), 1.0), NORM_RATE)
    mean, square = sums[0] / sums[2], sums[1] / sums[2]
    x = (x - mean) / jnp.sqrt(square - mean**2).clip(1e-8)

    def loss(net: Any) -> jax.Array:
        out, _ = jax.lax.scan(
            lambda x, layer: (x @ layer["weight"].T + layer["bias"], None), x, net
        )
        return jnp.mean((out - y) ** 2)

    value, grads = jax.value_and_grad(loss)(net)
    updates, moments = TX.update(grads, moments)
    net = optax.apply_updates(net, updates)
    return (net, trailing(average, net, 0.02), sums, moments), value


def guarded_step(state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
    new, value = step(state, x, y)
    ok = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(new)]).all()
    return jax.tree.map(functools.partial(jnp.where, ok), new, state), value


def readme_step() -> Iterator[Row]:
    page, names = (ROOT / "README.md").read_text("utf-8"), {}
    exec(re.findall(r"(?s)```python\n(.*?)```", page)[0], names)
    learner, batch = names["Learner"](cx.Rng(0)), (names["x"], names["y"])
    net = cx.read(cx.cells(learner.net))
    state = net, net, (jnp.zeros(8), jnp.zeros(8), jnp.zeros(())), TX.init(net)
    by_hand = {"JAX by hand, with no guard": step, "JAX by hand, guarded": guarded_step}
    steps = {"cellax": lambda: learner.train(*batch)[0]} | {
        name: threaded(jax.jit(fn, donate_argnums=0), state, *batch) for name, fn in by_hand.items()
    }
    check_same({name: [run() for _ in range(3)] for name, run in steps.items()}, 1e-3)
    times = race(steps, 100, 101)
    yield from (times.row("The README's step", name) for name in by_hand)


BENCHMARKS = [readme_step]
