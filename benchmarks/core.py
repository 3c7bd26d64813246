"""The cost of cellax itself: a small step, a write to one row, and compiling a deep stack."""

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

TX, RATE = optax.adam(1e-3), 0.02


class Network(cx.Module):
    def __init__(self, weights: list[dict[str, jax.Array]]) -> None:
        self.layers = cx.wrap(weights)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = jnp.tanh(x @ layer["w"][...] + layer["b"][...])
        return x


class Learner(cx.Module):
    def __init__(self, weights: list[dict[str, jax.Array]]) -> None:
        self.net = Network(weights)
        self.target = cx.SlowModel(self.net, rate=RATE)
        self.opt = cx.Optimizer(self.net, TX)

    @cx.jit
    def step(self, x: jax.Array, y: jax.Array) -> jax.Array:
        loss = self.opt.minimize(lambda: jnp.mean((self.net(x) - y - 0.5 * self.target(x)) ** 2))
        self.target.update()
        return loss


def forward(weights: Any, x: jax.Array) -> jax.Array:
    for layer in weights:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x


@functools.partial(jax.jit, donate_argnums=0)
def hand_step(state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
    weights, target, moments = state
    loss, grads = jax.value_and_grad(
        lambda w: jnp.mean((forward(w, x) - y - 0.5 * forward(target, x)) ** 2)
    )(weights)
    updates, moments = TX.update(grads, moments, weights)
    weights = optax.apply_updates(weights, updates)
    target = jax.tree.map(lambda slow, fast: slow + RATE * (fast - slow), target, weights)
    return (weights, target, moments), loss


def step_problem(width: int, depth: int = 8) -> tuple[Any, jax.Array, jax.Array]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.normal(size=shape), jnp.float32)

    weights = [
        {"w": normal(width, width) / width**0.5, "b": normal(width) / 10} for _ in range(depth)
    ]
    return weights, normal(16, width), normal(16, width)


def by_hand(weights: Any, x: jax.Array, y: jax.Array) -> Callable[[], jax.Array]:
    state = jax.tree.map(jnp.copy, (weights, weights, TX.init(weights)))

    def step() -> jax.Array:
        nonlocal state
        state, loss = hand_step(state, x, y)
        return loss

    return step


def with_cellax(weights: Any, x: jax.Array, y: jax.Array) -> Callable[[], jax.Array]:
    learner = Learner(weights)
    return lambda: learner.step(x, y)


def small_step(width: int, goal: float) -> bool:
    problem = step_problem(width)
    steps = {"cellax": with_cellax(*problem), "by hand": by_hand(*problem)}
    losses = [[step() for _ in range(5)] for step in steps.values()]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    times = race(steps, calls=3200 // width, rounds=201)
    return times.report(f"A step at width {width}", "cellax", "by hand", goal)


def row_write() -> bool:
    def writer(megabytes: int) -> Callable[[], jax.Array]:
        cell, row = cx.State(jnp.zeros((megabytes * 1024, 256))), jnp.ones(256)

        @cx.jit
        def write(index: jax.Array, row: jax.Array) -> jax.Array:
            cell[index] = row
            return index

        return functools.partial(write, jnp.int32(7), row)

    times = race({"256 MB": writer(256), "1 MB": writer(1)}, calls=500)
    return times.report("A write to one row", "256 MB", "1 MB", 3)


def deep_compile() -> bool:
    def compiler(depth: int) -> Callable[[], Any]:
        rng = cx.Rng(0)
        layers = cx.LayerScan(lambda: cx.nn.Linear(32, 32, rng=rng), depth)
        values, x = cx.read(cx.cells(layers)), jnp.ones((16, 32))

        def trace_and_compile() -> None:
            jax.clear_caches()
            step = cx.pure(cx.grad(lambda x: layers(x).sum(), wrt=layers), layers)
            jax.jit(step).lower(values, x).compile()

        return trace_and_compile

    times = race({"640 layers": compiler(640), "64 layers": compiler(64)}, calls=1, rounds=11)
    return times.report("Compiling a LayerScan's gradient", "640 layers", "64 layers", 1.5)


if __name__ == "__main__":
    print(machine())
    sys.exit(not all([small_step(32, 1.15), small_step(256, 1.03), row_write(), deep_compile()]))
