"""The sample modules that drive the tests of every transform. Each maps (4, 3) to (4, 3)."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from support import normal

import cellax as cx


class Dense(cx.Module):
    def __init__(self, rng):
        self.linear, self.norm = cx.nn.Linear(3, 3, rng=rng), cx.nn.LayerNorm(3)

    def __call__(self, x):
        return jnp.tanh(self.linear(self.norm(x)))


class Noisy(cx.Module):
    """Writes statistics and draws keys."""

    def __init__(self, rng):
        self.linear = cx.nn.Linear(3, 3, rng=rng)
        self.norm, self.drop = cx.nn.BatchNorm(3), cx.nn.Dropout(0.3, rng=rng)

    def __call__(self, x):
        return x + self.drop(self.norm(jnp.tanh(self.linear(x)), train=True), train=True)


class Tied(cx.Module):
    def __init__(self, rng):
        self.encode = cx.Param(jax.random.normal(rng(), (3, 5)) / 2)
        self.parts = {"decode": [self.encode]}

    def __call__(self, x):
        return jnp.sin(x @ self.encode[...]) @ self.parts["decode"][0][...].T


@dataclasses.dataclass
class Ring(cx.Module):
    """Indexed writes at a traced position, and a result that depends on the count so far."""

    rows: cx.State
    calls: cx.State
    gain: cx.Param

    def __call__(self, x):
        self.rows[self.calls[...] % 2] = x[0]
        self.calls.addupdate(1)
        return jnp.sin(x * self.gain[...] + self.calls[...])


class Memory(cx.Module):
    """Gradients flow through what it writes."""

    def __init__(self, rng):
        self.decay, self.trace = cx.Param(0.5), cx.Cell(jax.random.normal(rng(), (4, 3)))

    def __call__(self, x):
        self.trace.addupdate(jnp.sin(x), idx=slice(None, None, -1))
        return self.trace.swap(self.decay[...] * self.trace[...]) * x


class Scratch(cx.Module):
    """Makes a cell of its own in each call."""

    def __init__(self, rng):
        self.gain = cx.Param(1.5)

    def __call__(self, x):
        scratch = cx.Cell(x)
        scratch[0] = jnp.cos(x[1] * self.gain[...])
        return scratch[...]


class Deep(cx.Module):
    def __init__(self, rng):
        calls = cx.State(0)
        self.noisy = cx.LayerScan(lambda: Noisy(rng), 2, remat=1)
        self.rings = cx.LayerScan(
            lambda: Ring(cx.State(jnp.zeros((2, 3))), calls, cx.Param(1.0)), 2
        )

    def __call__(self, x):
        return self.rings(self.noisy(x))


class Tracked(cx.Module):
    def __init__(self, rng):
        self.net = Dense(rng)
        self.slow = cx.SlowModel(self.net, rate=0.5, every=2)
        self.moments, self.range = cx.Normalize("meanstd", shape=(3,)), cx.Normalize("perc")

    def __call__(self, x):
        self.slow.update()
        self.moments.update(x)
        self.range.update(x)
        return self.net(x) + self.slow(x)


class InnerLoop(cx.Module):
    """Takes an optimiser step in each call."""

    def __init__(self, rng):
        self.w = cx.Param(jax.random.normal(rng(), (3, 3)) / 2)
        self.opt = cx.Optimizer(self.w, optax.sgd(0.1, momentum=0.9))

    def __call__(self, x):
        self.opt.minimize(lambda: jnp.mean(jnp.tanh(x @ self.w[...]) ** 2))
        return jnp.tanh(x @ self.w[...])


class Routed(cx.Module):
    """Writes and draws through rows, by a traced index and by a slice, and keeps a view."""

    def __init__(self, rng):
        self.experts, self.turn = cx.LayerScan(lambda: Noisy(cx.Rng(rng())), 3), cx.State(0)
        self.fixed = cx.view(self.experts, stop_gradient=True)

    def __call__(self, x):
        self.turn.addupdate(1)
        x = self.experts[1:](self.experts[self.turn[...] % 3](x))
        # The view's weights cancel in value but would not in the gradient, were it not stopped.
        weight = self.experts.linear.weight[0]
        return x @ (self.fixed[0].linear.weight[...] - jax.lax.stop_gradient(weight) + weight)


def ring(rng):
    return Ring(cx.State(jnp.zeros((2, 3))), cx.State(0), cx.Param(0.7))


# JAX's own `grad` and `checkpoint` may read any cell, but write only `State` and `Rng`.
WRITE_ONLY_STATE = [Dense, Noisy, Tied, ring, Deep, Tracked, Routed]
READ_ONLY = [Dense, Tied]
SAMPLES = [*WRITE_ONLY_STATE, Memory, Scratch, InnerLoop]
X = normal(4, 3)


def build(sample):
    return sample(cx.Rng(0))
