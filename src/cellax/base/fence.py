"""Making XLA finish a read before it overwrites the array, where it would else copy the array."""

from typing import TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")

WORTH_A_FENCE = 2**16  # Bytes. Below this, a copy costs less.
BARRIERS_HOLD = jax.__version_info__ >= (0, 12)  # Before, XLA drops them too early on CPU.


def fence(arrays: T) -> T:
    """The same numbers, of which none can be used before all are computed.

    The first array must have an entry that XLA cannot know as it compiles.
    """
    if BARRIERS_HOLD:
        return jax.lax.optimization_barrier(arrays)
    # XLA cannot tell that this always holds, and fuses nothing across a branch.
    entry = jnp.real(jax.tree.leaves(arrays)[0].ravel()[0]).astype(jnp.float32)
    always = (entry == entry) | jnp.isnan(entry)
    return jax.lax.cond(always, lambda: arrays, lambda: jax.tree.map(jnp.zeros_like, arrays))
