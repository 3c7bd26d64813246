"""The default verdict: in which cells has a finite entry turned non-finite?"""

import collections
import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cellax.base.placement import Sharding
from cellax.base.wide_sums import is_narrow

_BITS = (1 << np.arange(32)).astype(np.uint32)
_SMALL = 2**16  # Entries. Larger cells may lie apart, and gain nothing from sharing a pass.
_LEAST_ROW = 256  # Entries. A GPU reduces shorter rows slowly.


Pair = tuple[jax.Array, jax.Array]  # A cell's old value and its new one.


def _turned_non_finite(old: jax.Array, new: jax.Array) -> jax.Array:
    return _is_finite(old) & ~_is_finite(new)


def _is_finite(x: jax.Array) -> jax.Array:
    """A narrow float is tested by its bits. Else XLA tests the wide value that was cast to it."""
    if not is_narrow(x.dtype) or (info := jnp.finfo(x.dtype)).bits < 8:
        return jnp.isfinite(x)
    largest, nan = np.array([info.max, np.nan], x.dtype).view(unsigned := f"uint{info.bits}")
    bits = lax.bitcast_convert_type(x, unsigned)
    return (bits & (2 ** (info.bits - 1) - 1) <= largest) & (bits != nan)


def flags_by_bits(pairs: Sequence[Pair]) -> tuple[jax.Array, jax.Array]:
    """For a CPU: whether any pair has turned non-finite, and a flag for each.

    A small step's time goes into the number of its kernels. So cells of one shape share a pass, in
    which each sets its own bit, and only a refused step tells the bits apart. To reduce them by
    `or` would be simpler, but XLA cannot do that across devices.
    """
    size = len(_BITS)
    alike = _alike([old for old, _ in pairs])
    groups = [each[i : i + size] for each in alike for i in range(0, len(each), size)]
    words = [_words([_turned_non_finite(*pairs[i]) for i in group]) for group in groups]
    any_flag = jnp.stack([word.any() for word in words]).any()

    def told_apart() -> jax.Array:
        flags = [_bits_in(word, len(group)) for word, group in zip(words, groups, strict=True)]
        return jnp.concatenate(flags)[np.argsort(np.concatenate(groups))]

    # In a `shard_map`, an enclosing `vmap` would fail on the constants of a `cond`.
    if len(groups) == len(pairs) or jax.sharding.get_abstract_mesh().manual_axes:
        return any_flag, told_apart()
    all_clear = functools.partial(jnp.broadcast_to, any_flag, len(pairs))
    return any_flag, lax.cond(any_flag, told_apart, all_clear)


def flags_by_stacks(masks: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The same for a GPU, from `row_mask`s. The barriers keep XLA from giving each a kernel."""
    flags: dict[int, jax.Array] = {}
    for group in _alike(masks):
        stacked = jnp.stack([masks[i] for i in group])
        found = lax.optimization_barrier(stacked.any(tuple(range(1, stacked.ndim))))
        flags.update(zip(group, jnp.unstack(found), strict=True))
    in_order = lax.optimization_barrier(jnp.stack([flags[i] for i in range(len(masks))]))
    return ~(~in_order).all(), in_order  # The caller's own `~` then needs no kernel.


def row_mask(pair: Pair, sharding: Sharding | None) -> jax.Array:
    """Which entries have turned non-finite or, in a large cell, which rows.

    That takes one kernel, and a whole reduction takes two. Rows run along the last axes that are
    not sharded, so they need no collective.
    """
    mask = _turned_non_finite(*pair)
    spec = sharding.spec if isinstance(sharding, jax.NamedSharding) else ()
    whole = [axis for axis in range(mask.ndim) if not any(spec[axis : axis + 1])]
    while math.prod(mask.shape[axis] for axis in whole[1:]) >= _LEAST_ROW:
        whole.pop(0)
    return lax.optimization_barrier(mask if mask.size <= _SMALL else mask.any(whole))


def _alike(arrays: Sequence[jax.Array]) -> list[list[int]]:
    """The indices of the arrays, with small ones of the same shape and sharding together."""
    groups = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        groups[(x.shape, jax.typeof(x).sharding) if x.size <= _SMALL else i].append(i)
    return list(groups.values())


def _words(masks: list[jax.Array]) -> jax.Array:
    if len(masks) == 1:
        return masks[0].any().astype(np.uint32)
    bits = (jnp.where(mask, bit, np.uint32(0)) for mask, bit in zip(masks, _BITS, strict=False))
    return functools.reduce(operator.or_, bits)


def _bits_in(words: jax.Array, count: int) -> jax.Array:
    axes = tuple(range(words.ndim))
    return (words[..., None] & np.expand_dims(_BITS[:count], axes)).any(axes)
