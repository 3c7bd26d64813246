"""The default verdict: in which cells has a finite entry turned non-finite?"""

import collections
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_BITS = 32
_SMALL = 2**16  # Entries. Larger cells may lie apart, and gain nothing from sharing a pass.


def spoiled_flags(pairs: Sequence[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """One for each pair of an old value and a new one.

    A small step's time goes into the number of its kernels. So cells of one shape share a pass, in
    which each sets its own bit of one word.
    """
    alike = collections.defaultdict(list)
    for i, (old, _) in enumerate(pairs):
        alike[(old.shape, jax.typeof(old).sharding) if old.size <= _SMALL else i].append(i)
    words: list[jax.Array] = []
    word_of, bit_of = np.zeros(len(pairs), np.int32), np.zeros(len(pairs), np.uint32)
    for members in alike.values():
        for start in range(0, len(members), _BITS):
            group = members[start : start + _BITS]
            word_of[group], bit_of[group] = len(words), [1 << bit for bit in range(len(group))]
            words.append(_word([(_turned(*pairs[i]), bit_of[i]) for i in group]))
    return (jnp.stack(words)[word_of] & bit_of) != 0 if words else jnp.zeros(0, bool)


def _turned(old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.isfinite(old) & ~jnp.isfinite(new)


def _word(masks: list[tuple[jax.Array, np.uint32]]) -> jax.Array:
    if len(masks) == 1:
        return masks[0][0].any().astype(np.uint32)
    bits = functools.reduce(operator.or_, (jnp.where(m, bit, np.uint32(0)) for m, bit in masks))
    return jax.lax.reduce_or(bits, tuple(range(bits.ndim)))
