"""The default verdict: in which cells has a finite entry turned non-finite?"""

import collections
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_BITS = (1 << np.arange(32)).astype(np.uint32)
_SMALL = 2**16  # Entries. Larger cells may lie apart, and gain nothing from sharing a pass.


def non_finite_flags(pairs: Sequence[tuple[jax.Array, jax.Array]]) -> tuple[jax.Array, jax.Array]:
    """For pairs of an old value and a new one: whether any is flagged, and the flag of each.

    A small step's time goes into the number of its kernels. So cells of one shape share a pass, in
    which each sets its own bit, and only a refused step tells the bits apart. To reduce them by
    `or` would be simpler, but XLA cannot do that across devices.
    """
    alike = collections.defaultdict(list)
    for i, (old, _) in enumerate(pairs):
        alike[(old.shape, jax.typeof(old).sharding) if old.size <= _SMALL else i].append(i)
    size = len(_BITS)
    groups = [each[i : i + size] for each in alike.values() for i in range(0, len(each), size)]
    if not groups:
        return jnp.asarray(False), jnp.zeros(0, bool)
    words = [_words([_turned_non_finite(*pairs[i]) for i in group]) for group in groups]
    any_flag = jnp.stack([word.any() for word in words]).any()

    def told_apart() -> jax.Array:
        flags = [_bits_in(word, len(group)) for word, group in zip(words, groups, strict=True)]
        return jnp.concatenate(flags)[np.argsort(np.concatenate(groups))]

    # In a `shard_map`, an enclosing `vmap` would fail on the constants of a `cond`.
    if len(groups) == len(pairs) or jax.sharding.get_abstract_mesh().manual_axes:
        return any_flag, told_apart()
    all_clear = functools.partial(jnp.broadcast_to, any_flag, len(pairs))
    return any_flag, jax.lax.cond(any_flag, told_apart, all_clear)


def _turned_non_finite(old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.isfinite(old) & ~jnp.isfinite(new)


def _words(masks: list[jax.Array]) -> jax.Array:
    if len(masks) == 1:
        return masks[0].any().astype(np.uint32)
    bits = (jnp.where(mask, bit, np.uint32(0)) for mask, bit in zip(masks, _BITS, strict=False))
    return functools.reduce(operator.or_, bits)


def _bits_in(words: jax.Array, count: int) -> jax.Array:
    axes = tuple(range(words.ndim))
    return (words[..., None] & np.expand_dims(_BITS[:count], axes)).any(axes)
