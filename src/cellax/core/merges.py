"""Merges: how the writes of a map's members to one shared cell combine.

Each member starts from `seen`, and its write becomes a `share`. The map adds those up with `total`
or `total_across`, and `merged` gives the cell's new value. To add a merge, list it in `MERGES`.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from cellax.base import numerics
from cellax.base.types import DType, Index
from cellax.core.indexing import updated
from cellax.core.refs import Use


class Merge:
    """The base class serves a cell with no merge, to which replicas may only write equal values."""

    name: str | None = None
    is_sum = False  # Whether its total is a sum, which a long loop should keep from drifting.
    is_average = False  # Whether members that leave an entry alone count towards its new value.
    only_adds = False  # Whether members may do nothing but add to the cell.
    accumulates = False  # Whether a write that counts as `Use.ADD` is a step of the merge itself.

    def check(self, dtype: DType, cell_name: str) -> None:
        if self.name and not jnp.issubdtype(dtype, jnp.number):
            raise TypeError(f"merge={self.name!r} needs numbers, but {cell_name} holds {dtype}.")

    def use_of_map(self, use: Use) -> Use:
        """What the whole map does to the cell, if each member does this."""
        return use

    def seen(self, old: jax.Array, use: Use, member: jax.Array) -> jax.Array:
        return old

    def share(self, seen: jax.Array, new: jax.Array) -> Any:
        return new

    def total(self, shares: Any) -> Any:
        """Combines the shares along their first axis, which they lack if there is no merge."""
        return shares.sum(0, dtype=shares.dtype) if self.is_sum else shares

    def total_across(self, share: Any, axes: tuple[Hashable, ...]) -> Any:
        """Combines the shares of the devices along these mesh axes."""
        return jax.lax.psum(share, axes) if self.is_sum else share

    def empty_total(self, dtype: DType) -> jax.Array:
        return jnp.zeros((), dtype)

    def merged(self, old: jax.Array, total: Any, count: int) -> jax.Array:
        return total

    def into_rows(self, whole: jax.Array, index: Index, rows: jax.Array, use: Use) -> jax.Array:
        """`whole` with these new rows, for an `index` that may repeat. Every addition lands."""
        if use & Use.CHANGE != Use.ADD or not jnp.issubdtype(whole.dtype, jnp.number):
            return updated(whole, index, rows, "set")
        old = whole[index]
        return self.add_rows(whole, index, jnp.where(jnp.isinf(old) & (rows == old), 0, rows - old))

    def add_rows(self, whole: jax.Array, index: Index, changes: jax.Array) -> jax.Array:
        return updated(whole, index, changes, "add")


class Sum(Merge):
    name, is_sum, only_adds = "sum", True, True

    def seen(self, old: jax.Array, use: Use, member: jax.Array) -> jax.Array:
        if use & Use.READ:
            return old
        # Members start from zero, so that a large total does not round their additions away.
        if not use & Use.CHECK:
            return jnp.zeros_like(old)
        # But `atomic` must see an overflow, so entries large enough for one keep their value.
        info = jnp.finfo(old.dtype)
        return jnp.where(abs(old) < float(info.max) * float(info.eps) / 4, 0, old)

    def share(self, seen: jax.Array, new: jax.Array) -> jax.Array:
        if not numerics.is_inexact(new.dtype):
            return new - seen
        seen, new = numerics.widened(seen), numerics.widened(new)
        return jnp.where(new == seen, 0, new - seen)

    def merged(self, old: jax.Array, total: jax.Array, count: int) -> jax.Array:
        return (old.astype(total.dtype) + total).astype(old.dtype)


class Mean(Merge):
    name, is_sum, is_average = "mean", True, True

    def use_of_map(self, use: Use) -> Use:
        return use | Use.WRITE

    def share(self, seen: jax.Array, new: jax.Array) -> jax.Array:
        if not numerics.is_inexact(new.dtype):  # The change of an unsigned cell may be negative.
            return (new - seen).astype(f"int{8 * new.dtype.itemsize}").astype(float)
        seen, new = numerics.widened(seen), numerics.widened(new)
        # The mean of equal values need not be that value, so count who changed each entry.
        return jnp.stack([new, (new != seen).astype(new.dtype)])

    def merged(self, old: jax.Array, total: jax.Array, count: int) -> jax.Array:
        if numerics.is_inexact(old.dtype):
            return jnp.where(total[1] == 0, old, (total[0] / count).astype(old.dtype))
        return old + jnp.round(total / count).astype(int).astype(old.dtype)


class Extreme(Merge):
    """The "max" or the "min"."""

    def __init__(self, name: str, *, accumulates: bool = False) -> None:
        self.name: str = name
        self.accumulates = accumulates

    def check(self, dtype: DType, cell_name: str) -> None:
        super().check(dtype, cell_name)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"merge={self.name!r} needs an order, but {cell_name} is complex.")

    def use_of_map(self, use: Use) -> Use:
        return use if self.accumulates else use | Use.WRITE

    def share(self, seen: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(new)

    def total(self, shares: jax.Array) -> jax.Array:
        return getattr(jnp, self.name)(shares, 0, initial=self.empty_total(shares.dtype))

    def total_across(self, share: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
        total = getattr(jax.lax, f"p{self.name}")(share, axes)
        if self.accumulates or not numerics.is_inexact(share.dtype):  # These hold no NaN.
            return total
        # XLA's collective may drop a NaN.
        return jnp.where(jax.lax.psum(jnp.isnan(share).astype(jnp.int32), axes), jnp.nan, total)

    def empty_total(self, dtype: DType) -> jax.Array:
        is_float = numerics.is_inexact(dtype)
        ends = (-jnp.inf, jnp.inf) if is_float else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        return jnp.array(ends[self.name == "min"], dtype)

    def into_rows(self, whole: jax.Array, index: Index, rows: jax.Array, use: Use) -> jax.Array:
        if use & Use.CHANGE == Use.ADD and not self.accumulates:
            return super().into_rows(whole, index, rows, use)
        return updated(updated(whole, index, rows, "set"), index, rows, self.name)


class SplitKeys(Merge):
    """For members that only draw from an `Rng`: each gets a stream of its own."""

    def seen(self, old: jax.Array, use: Use, member: jax.Array) -> jax.Array:
        return _on_each(lambda key: jax.random.fold_in(jax.random.split(key)[1], member), old)

    def share(self, seen: jax.Array, new: jax.Array) -> None:
        return None

    def merged(self, old: jax.Array, total: None, count: int) -> jax.Array:
        return _on_each(lambda key: jax.random.split(key)[0], old)


def _on_each(change: Callable[[jax.Array], jax.Array], keys: jax.Array) -> jax.Array:
    """The `Rng` of a stack holds one key for each of the stack's members."""
    for _ in keys.shape:
        change = jax.vmap(change)
    return change(keys)


NO_MERGE, SPLIT_KEYS = Merge(), SplitKeys()
MERGES = {m.name: m for m in (NO_MERGE, Sum(), Mean(), Extreme("max"), Extreme("min"))}
