"""Makes XLA finish reading an array before it is overwritten. Otherwise XLA copies the array."""

import jax
import jax.numpy as jnp

from cellax.base.types import T

WORTH_A_FENCE = 2**16  # Bytes. Below this, a copy costs less.
BARRIERS_HOLD = jax.__version_info__ >= (0, 12)  # Older ones drop barriers too early on CPU.


def fence(arrays: T, *, on_cpu: bool) -> T:
    """Returns `arrays`, none of which can be used until all of them are computed.

    The first array must not be empty, and its first entry must not be a compile-time constant.
    """
    if BARRIERS_HOLD or not on_cpu:
        return jax.lax.optimization_barrier(arrays)
    # XLA cannot tell that this always holds, and fuses nothing across a branch.
    entry = jnp.real(jax.tree.leaves(arrays)[0].ravel()[0]).astype(jnp.float32)
    always = (entry == entry) | jnp.isnan(entry)
    return jax.lax.cond(always, lambda: arrays, lambda: jax.tree.map(jnp.zeros_like, arrays))
