"""The world model: it sums up the past in a small state, and predicts how that state goes on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient
from layers import WIDTH, Activated, Mlp, Pictures, TwoHot, Vectors
from replay import Step

import cellax as cx

MEMORY, LATENTS, CLASSES = 128, 8, 8
FEATURES = MEMORY + LATENTS * CLASSES
UNIFORM, FREE_NATS, REPRESENTATION = 0.01, 1.0, 0.1


class Belief(NamedTuple):
    memory: jax.Array  # The recurrent state.
    latents: jax.Array  # One-hot choices, side by side.

    @classmethod
    def blank(cls, batch: int) -> "Belief":
        return cls(jnp.zeros((batch, MEMORY)), jnp.zeros((batch, LATENTS * CLASSES)))

    def features(self) -> jax.Array:
        return jnp.concatenate(self, -1)


def log_probabilities(logits: jax.Array) -> jax.Array:
    """A log-softmax, mixed with a little of the uniform distribution to keep the KL bounded."""
    return jnp.log((1 - UNIFORM) * jax.nn.softmax(logits) + UNIFORM / logits.shape[-1])


def divergence(p: jax.Array, q: jax.Array) -> jax.Array:
    return (jnp.exp(p) * (p - q)).sum((-2, -1))


class Dynamics(cx.Module):
    """The recurrent state-space model."""

    def __init__(self, actions: int, rng: cx.Rng) -> None:
        self.actions, self.rng = actions, rng
        self.mix = Activated(cx.nn.Linear(LATENTS * CLASSES + actions, WIDTH, rng=rng))
        self.cell = cx.nn.GRUCell(WIDTH, MEMORY, rng=rng)
        self.prior = Mlp(MEMORY, LATENTS * CLASSES, rng)
        self.posterior = Mlp(MEMORY + WIDTH, LATENTS * CLASSES, rng)

    def advance(self, belief: Belief, action: jax.Array) -> jax.Array:
        x = self.mix(jnp.concatenate([belief.latents, jax.nn.one_hot(action, self.actions)], -1))
        return self.cell(x, belief.memory.astype(x.dtype)).astype(jnp.float32)

    def expect(self, memory: jax.Array) -> jax.Array:
        return log_probabilities(self.prior(memory).reshape(*memory.shape[:-1], LATENTS, CLASSES))

    def draw(self, logp: jax.Array) -> jax.Array:
        """A one-hot sample, with the straight-through gradient of its probabilities."""
        sample, p = jax.nn.one_hot(jax.random.categorical(self.rng(), logp), CLASSES), jnp.exp(logp)
        return (sample + (p - stop_gradient(p))).reshape(len(logp), -1)

    def imagine(self, belief: Belief, action: jax.Array) -> Belief:
        memory = self.advance(belief, action)
        return Belief(memory, self.draw(self.expect(memory)))

    def observe(self, belief: Belief, step: Step, seen: jax.Array) -> tuple[Belief, jax.Array]:
        """The new belief and its log-probabilities, given the encoded observation `seen`."""
        memory = jnp.where(step.is_first[:, None], 0, self.advance(belief, step.action))
        logits = self.posterior(jnp.concatenate([memory, seen], -1))
        logp = log_probabilities(logits.reshape(-1, LATENTS, CLASSES))
        return Belief(memory, self.draw(logp)), logp


class World(cx.Module):
    def __init__(self, shape: tuple[int, ...], actions: int, rng: cx.Rng) -> None:
        self.senses = (Vectors if len(shape) == 1 else Pictures)(shape, FEATURES, rng)
        self.dynamics = Dynamics(actions, rng)
        self.reward, self.goes_on = TwoHot(FEATURES, rng), Mlp(FEATURES, 1, rng)
        self.losses = {name: cx.Metric() for name in ["observation", "reward", "end", "dynamics"]}

    def observe(self, steps: Step) -> tuple[Belief, jax.Array]:
        """`Dynamics.observe` along sequences."""

        def one(belief: Belief, row: tuple[Step, jax.Array]) -> tuple[Belief, tuple]:
            belief, logp = self.dynamics.observe(belief, *row)
            return belief, (belief, logp)

        steps = steps._replace(is_first=steps.is_first.at[0].set(True))
        rows = steps, self.senses.encode(steps.observation)
        return cx.scan(one, Belief.blank(steps.reward.shape[1]), rows)[1]

    def loss(self, steps: Step) -> tuple[jax.Array, Belief]:
        beliefs, posterior = self.observe(steps)
        x, prior = beliefs.features(), self.dynamics.expect(beliefs.memory)
        losses = {
            "observation": self.senses.loss(x, steps.observation),
            "reward": self.reward.loss(x, steps.reward),
            "end": optax.sigmoid_binary_cross_entropy(self.goes_on(x)[..., 0], ~steps.is_terminal),
            "dynamics": divergence(stop_gradient(posterior), prior),
        }
        for name, loss in losses.items():
            self.losses[name].add(loss)
        # The representation loss pulls the posterior toward the prior, with a smaller weight.
        surprise = jnp.maximum(divergence(posterior, stop_gradient(prior)), FREE_NATS)
        return jnp.mean(sum(losses.values()) + REPRESENTATION * surprise), beliefs
