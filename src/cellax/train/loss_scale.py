"""Dynamic loss scaling, which keeps float16 gradients from vanishing."""

import jax
import jax.numpy as jnp

from cellax.core.cell import Cell
from cellax.core.kinds import State
from cellax.trees.module import Module
from cellax.trees.shard import beside

_FIRST = 2.0**15  # The largest power of two at which a gradient of 1 fits in float16.
_LEAST, _MOST, _GOOD_STEPS_TO_DOUBLE = 1.0, 2.0**24, 2000


class LossScale(Module):
    def __init__(self, param: Cell) -> None:
        # A step that `atomic` refuses must still lower the scale.
        self.scale = State(beside(param, jnp.float32(_FIRST)), rollback=False)
        self.good_steps = State(beside(param, jnp.int32(0)), rollback=False)

    def adjust(self, fits: jax.Array, grads: list[jax.Array]) -> None:
        scale = self.scale[...]
        # Gradients that are all zero do not show that there is room above the first scale.
        has_room = (scale < _FIRST) | jnp.array([(g != 0).any() for g in grads]).any()
        good_steps = jnp.where(fits, self.good_steps[...] + has_room.astype(jnp.int32), 0)
        doubles = good_steps >= _GOOD_STEPS_TO_DOUBLE
        self.scale[...] = jnp.clip(
            scale * jnp.where(fits, jnp.where(doubles, 2.0, 1.0), 0.5), _LEAST, _MOST
        )
        self.good_steps[...] = jnp.where(doubles, 0, good_steps)
