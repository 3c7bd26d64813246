"""The replay buffer. It lives in cells, so it is sampled in the step and saved with the rest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import cellax as cx


class Step(NamedTuple):
    """An observation, with the action that led to it and what that action earned."""

    observation: jax.Array
    action: jax.Array  # The action before the observation.
    reward: jax.Array
    is_first: jax.Array
    is_terminal: jax.Array


class Replay(cx.Module):
    """A ring of rows. Each row holds one step of each game, like `example`."""

    def __init__(self, example: Step, rows: int, rng: cx.Rng) -> None:
        self.steps = Step(*(cx.State(jnp.zeros((rows, *x.shape), x.dtype)) for x in example))
        self.count, self.rng = cx.State(0), rng

    def add(self, step: Step) -> None:
        for cell, value in zip(self.steps, step, strict=True):
            cell[self.count[...] % len(cell)] = value
        self.count.addupdate(1)

    def sample(self, length: int, batch: int) -> Step:
        """Sequences, with time as the first axis."""
        (rows, games), count = self.steps.reward.shape, self.count[...]
        oldest = jnp.maximum(count - rows, 0)
        starts = jax.random.randint(self.rng(), (1, batch), oldest, count - length + 1)
        where = starts + jnp.arange(length)[:, None]
        which = jax.random.randint(self.rng(), (1, batch), 0, games)
        return Step(*(cell[where % rows, which] for cell in self.steps))
