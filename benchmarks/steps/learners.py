"""One training step in each library: dense layers, a target copy and Adam.

Each function takes the weights, a batch and the target's rate, and returns the step.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import ninjax as nj
import numpy as np
import optax
from flax import nnx

import cellax as cx
from benchmarks.common.timing import Run

TX = optax.adam(1e-3)
Batch = tuple[Any, ...]  # The arguments of a step, whose leaves are x and y.


def problem(width: int, depth: int, rows: int = 16) -> tuple[Any, Batch]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.normal(size=shape), jnp.float32)

    weights = [
        {"w": normal(width, width) / width**0.5, "b": normal(width) / 10} for _ in range(depth)
    ]
    return weights, (normal(rows, width), normal(rows, width))


def forward(layers: Any, x: jax.Array) -> jax.Array:
    for layer in layers:
        x = jnp.tanh(x @ layer["w"][...] + layer["b"][...])
    return x


def error(prediction: jax.Array, target: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((prediction - y - 0.5 * target) ** 2)


def trailing(slow: Any, fast: Any, rate: float) -> Any:
    return jax.tree.map(lambda slow, fast: slow + rate * (fast - slow), slow, fast)


def threaded(step: Any, state: Any, *batch: Any) -> Run:
    """Calls `state, loss = step(state, *batch)`, on a copy of the state that it may donate."""
    state = jax.tree.map(jnp.copy, state)

    def run() -> jax.Array:
        nonlocal state
        state, loss = step(state, *batch)
        return loss

    return run


class Learner(cx.Module):
    def __init__(self, weights: Any, rate: float) -> None:
        self.net = cx.wrap(weights)
        self.target = cx.SlowModel(self.net, rate=rate)
        self.opt = cx.Optimizer(self.net, TX)

    def train(self, *batch: Any) -> jax.Array:
        x, y = jax.tree.leaves(batch)
        loss = self.opt.minimize(lambda: error(forward(self.net, x), forward(self.target, x), y))
        self.target.update()
        return loss

    step = cx.jit(train)
    checked_step = cx.jit(cx.atomic(train, check=jnp.isfinite))
    guarded_step = cx.jit(cx.atomic(train))


def in_cellax(weights: Any, batch: Batch, rate: float) -> Run:
    learner = Learner(weights, rate)
    return lambda: learner.step(*batch)


def guarded(weights: Any, batch: Batch, rate: float) -> Run:
    learner = Learner(weights, rate)
    return lambda: learner.guarded_step(*batch)[0]


def checked(weights: Any, batch: Batch, rate: float) -> Run:
    learner = Learner(weights, rate)
    return lambda: learner.checked_step(*batch)[0]


def by_hand(weights: Any, batch: Batch, rate: float) -> Run:
    return threaded(_hand_step(rate), (weights, weights, TX.init(weights)), *batch)


@functools.cache
def _hand_step(rate: float) -> Any:
    def step(state: Any, *batch: Any) -> tuple[Any, jax.Array]:
        (x, y), (net, target, moments) = jax.tree.leaves(batch), state
        loss, grads = jax.value_and_grad(lambda w: error(forward(w, x), forward(target, x), y))(net)
        updates, moments = TX.update(grads, moments, net)
        net = optax.apply_updates(net, updates)
        return (net, trailing(target, net, rate), moments), loss

    return jax.jit(step, donate_argnums=0)


class NnxNetwork(nnx.Module):
    def __init__(self, weights: Any) -> None:
        self.layers = nnx.data(jax.tree.map(lambda x: nnx.Param(x.copy()), weights))


def in_nnx(weights: Any, batch: Batch, rate: float) -> Run:
    """`jit_partial` with donation."""

    def step(net: Any, target: Any, opt: Any, *batch: Any) -> jax.Array:
        x, y = jax.tree.leaves(batch)
        loss, grads = nnx.value_and_grad(
            lambda net, slow: error(forward(net.layers, x), slow, y), graph=False
        )(net, forward(target.layers, x))
        opt.update(net, grads)
        nnx.update(target, trailing(nnx.state(target), nnx.state(net), rate))
        return loss

    net = NnxNetwork(weights)
    models = net, NnxNetwork(weights), nnx.Optimizer(net, TX, wrt=nnx.Param)
    return functools.partial(nnx.jit_partial(step, *models, donate_argnums=0, graph=False), *batch)


class EquinoxNetwork(eqx.Module):
    layers: list[dict[str, jax.Array]]


def in_equinox(weights: Any, batch: Batch, rate: float) -> Run:
    """`filter_jit` with donation, on state that stays flattened between the calls."""
    net = EquinoxNetwork(weights)
    leaves, structure = jax.tree.flatten((net, net, TX.init(net)))

    @eqx.filter_jit(donate="all-except-first")
    def step(batch: Any, leaves: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        (x, y), (net, target, moments) = jax.tree.leaves(batch), structure.unflatten(leaves)
        loss, grads = eqx.filter_value_and_grad(
            lambda net: error(forward(net.layers, x), forward(target.layers, x), y)
        )(net)
        updates, moments = TX.update(grads, moments, net)
        net = eqx.apply_updates(net, updates)
        return jax.tree.leaves((net, trailing(target, net, rate), moments)), loss

    return threaded(lambda leaves, batch: step(batch, leaves), leaves, batch)


def in_ninjax(weights: Any, batch: Batch, rate: float) -> Run:
    """`jax.jit` of `pure`, with donation."""
    net, target = (nj.Tree(lambda: weights, name=name) for name in ("net", "target"))
    opt = nj.FromOptax(TX)(name="opt")

    def step(*batch: Any) -> jax.Array:
        x, y = jax.tree.leaves(batch)
        slow = forward(target.read(), x)
        loss, *_ = opt(lambda: error(forward(net.read(), x), slow, y), [net])
        target.write(trailing(target.read(), net.read(), rate))
        return loss

    return threaded(jax.jit(nj.pure(step), donate_argnums=0), nj.init(step)({}, *batch), *batch)


PEERS = {"Flax NNX": in_nnx, "Equinox": in_equinox, "ninjax": in_ninjax}
LEARNERS = {"cellax": in_cellax, "JAX by hand": by_hand, **PEERS}
