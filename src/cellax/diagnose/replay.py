"""Saves an atomic call's random keys in its verdict, so that `explain` can draw the same again."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import numerics
from cellax.base.annotate import annotated
from cellax.base.types import Arrays
from cellax.core.protocol import cell_of, traits
from cellax.private_jax import internals
from cellax.program.annotations import OldKey
from cellax.program.trace import Program


def drawn_from(program: Program) -> list[int]:
    """The indices of the keys that the program advances, even if its call is refused."""
    cells = {i: cell_of(program.refs[i]) for i in program.written}
    kept = (i for i, cell in cells.items() if cell is not None and not traits(cell).rollback)
    return [i for i in kept if numerics.is_key(program.refs[i].dtype)]


def packed(keys: Arrays, names: tuple[str, ...]) -> jax.Array | None:
    """The keys' bits in one vector, since each result slows a step. Call it before their use."""
    if not keys:
        return None
    parts = []
    for key, annotation in zip(keys, old_key_annotations(keys, names), strict=True):
        with annotated(annotation):
            bits = jax.random.key_data(key)
        is_split = numerics.is_explicit(jax.typeof(bits))
        parts.append((jax.reshard(bits, jax.P()) if is_split else bits).ravel())
    vector = jnp.concatenate(parts)
    # Replicas have keys of their own but may share a verdict, which must then hold them all.
    for axis, size in reversed(internals.named_axes().items()):
        is_own = jnp.arange(size)[:, None] == jax.lax.axis_index(axis)
        vector = jax.lax.psum(jnp.where(is_own, vector[None], 0), axis).ravel()
    return vector


def old_key_annotations(keys: Arrays, names: tuple[str, ...]) -> list[OldKey]:
    sizes = [key.size * key.dtype.itemsize // 4 for key in keys]
    ends = list(itertools.accumulate(sizes))
    return [
        OldKey(names, key.ndim, range(end - size, end), ends[-1])
        for key, size, end in zip(keys, sizes, ends, strict=True)
    ]


def along_names(array: Any, where: Any) -> np.ndarray:
    """A verdict's field with its own axis last. The empty array `where` shows which that is."""
    if where.shape.count(0) > 1:  # The verdict of a map over no members.
        return np.zeros((0, max(array.shape)), array.dtype)
    return np.moveaxis(np.asarray(array), where.shape.index(0), -1)


class Replay(NamedTuple):
    """What a verdict knows of its call."""

    names: tuple[str, ...]
    bits: np.ndarray | None
    is_refused: bool

    def key_for(self, annotation: OldKey, like: jax.Array) -> jax.Array | None:
        """The old key, for all the members that `like` is for. None if this has no such key."""
        if self.bits is None or self.bits.shape[-1] % annotation.total:
            return None
        split = like.ndim - annotation.ndim
        members, key_shape = like.shape[:split], like.shape[split:]
        by_replica = self.bits.reshape(*self.bits.shape[:-1], -1, annotation.total)
        bits = _first_for(members, by_replica[..., annotation.bits.start : annotation.bits.stop])
        if bits is None:
            return None
        data = jnp.reshape(bits, (*members, *key_shape, -1))
        key = jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
        return jax.device_put(key, like.sharding)


def _first_for(members: Sequence[int], bits: np.ndarray) -> np.ndarray | None:
    """Keeps the last axes whose sizes fit `members`. Of others, such as a loop's, takes row 0."""
    axes = range(bits.ndim - 2, -1, -1)
    for count in range(bits.ndim):
        for kept in itertools.combinations(axes, count):
            if math.prod(bits.shape[axis] for axis in kept) == math.prod(members):
                return bits[tuple(slice(None) if axis in kept else 0 for axis in reversed(axes))]
    return None
