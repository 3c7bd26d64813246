"""What happens when the members of a map write to a cell that they share."""

import enum
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp

from cellax.base import numerics
from cellax.base.types import DType
from cellax.core import refs
from cellax.core.protocol import cell_of, describe, traits
from cellax.core.refs import SharedWriteError, Use


class Rule(enum.Enum):
    KEYS = enum.auto()  # Each member gets its own stream.
    SUM = enum.auto()
    MEAN = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    SAME = enum.auto()  # Replicas must all write one value.


class SharedWrite:
    """One shared cell that members write: what each sees, what each gives, and the new value."""

    def __init__(self, ref: jax.Ref, use: Use, *, replicas: bool, members: str) -> None:
        self._name, self._use, self._members = describe(ref), use, members
        cell = cell_of(ref)
        merge = None if cell is None else traits(cell).merge
        self._is_metric = cell is not None and not traits(cell).saved
        if use & Use.CHANGE == Use.DRAW:
            self.rule = Rule.KEYS
        elif replicas and is_copied_whole(ref, use):
            self.rule = Rule.SAME
        elif merge == "sum" and use & (Use.WRITE | Use.COPY):
            raise SharedWriteError(
                f'{self._name} has merge="sum", so the {members} may only add to it. '
                "Write cell.addupdate(x), not cell[...] = x or cell[...] += x."
            )
        elif merge is not None:
            self.rule = Rule[merge.upper()]
        elif replicas and not use & Use.DRAW:
            self.rule = Rule.SAME
        else:
            raise self.refusal("each writes it")

    @property
    def settings(self) -> Hashable:
        return self.rule, self._use, self._is_metric

    def refusal(self, what: str) -> SharedWriteError:
        return SharedWriteError(
            f"{self._name} is shared by all {self._members}, and {what}. {refs.MERGE_REMEDY}"
        )

    def seen(self, old: jax.Array, index: jax.Array) -> jax.Array:
        if self.rule is Rule.KEYS:
            return _on_each(lambda key: jax.random.fold_in(jax.random.split(key)[1], index), old)
        return self._start(old)

    def _start(self, old: jax.Array) -> jax.Array:
        if not self._adds_blindly:
            return old
        # From zero, small additions to a large total keep their digits.
        if not self._use & Use.CHECK:
            return jnp.zeros_like(old)
        # But a verdict must see any total that a finite addition could make overflow.
        info = jnp.finfo(old.dtype)
        return jnp.where(abs(old) < float(info.max) * float(info.eps) / 4, 0, old)

    def share(self, old: jax.Array, new: jax.Array) -> jax.Array | None:
        """One member's part of a total over the members. None for rules that need no total."""
        if self.rule in (Rule.KEYS, Rule.SAME):
            return None
        if self.is_extreme:
            return jax.lax.stop_gradient(new)
        start = self._start(old)
        if not numerics.is_inexact(old.dtype):
            change = new - start
            # The change of an unsigned cell may be negative.
            signed = change.astype(f"int{8 * old.dtype.itemsize}")
            return change if self.rule is Rule.SUM else signed.astype(float)
        start, new = numerics.widened(start), numerics.widened(new)
        if self.rule is Rule.MEAN:
            # The mean of equal values need not be that value, so count who changed each entry.
            return jnp.stack([new, (new != start).astype(new.dtype)])
        return jnp.where(new == start, 0, new - start)

    def total(self, shares: jax.Array) -> jax.Array:
        """Of the members along the first axis."""
        if not self.is_extreme:
            return shares.sum(0, dtype=shares.dtype)
        reduce = jnp.max if self.rule is Rule.MAX else jnp.min
        return reduce(shares, 0, initial=self.no_share(shares.dtype))

    def total_across(self, share: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
        """Of the devices along these mesh axes."""
        if not self.is_extreme:
            return jax.lax.psum(share, axes)
        total = (jax.lax.pmax if self.rule is Rule.MAX else jax.lax.pmin)(share, axes)
        if self._is_metric or not numerics.is_inexact(share.dtype):
            return total
        # XLA's collective may drop a NaN.
        return jnp.where(jax.lax.psum(jnp.isnan(share).astype(jnp.int32), axes), jnp.nan, total)

    def no_share(self, dtype: DType) -> jax.Array:
        """The total of no members."""
        if not self.is_extreme:
            return jnp.zeros((), dtype)
        is_float = numerics.is_inexact(dtype)
        ends = (-jnp.inf, jnp.inf) if is_float else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        return jnp.array(ends[self.rule is Rule.MIN], dtype)

    def merged(self, old: jax.Array, total: jax.Array, count: int) -> jax.Array:
        if self.rule is Rule.KEYS:
            return _on_each(lambda key: jax.random.split(key)[0], old)
        if self.rule is Rule.SAME or self.is_extreme:
            return total
        if self._is_metric:
            return numerics.add_exactly(old, total)
        if self.rule is Rule.SUM:
            return (old.astype(total.dtype) + total).astype(old.dtype)
        if numerics.is_inexact(old.dtype):
            return jnp.where(total[1] == 0, old, (total[0] / count).astype(old.dtype))
        return old + jnp.round(total / count).astype(int).astype(old.dtype)

    @property
    def use(self) -> Use:
        """What the whole map does to the cell."""
        sets = self.rule is Rule.MEAN or (self.is_extreme and not self._is_metric)
        return self._use | Use.WRITE if sets else self._use

    @property
    def is_extreme(self) -> bool:
        return self.rule in (Rule.MAX, Rule.MIN)

    @property
    def _adds_blindly(self) -> bool:
        return self.rule is Rule.SUM and not self._use & Use.READ


def is_copied_whole(ref: jax.Ref, use: Use) -> bool:
    """Whether it is a sum that is only set to follow another, as in the update of a slow copy."""
    cell = cell_of(ref)
    return use & Use.CHANGE == Use.COPY and cell is not None and traits(cell).merge == "sum"


def _on_each(change: Callable[[jax.Array], jax.Array], keys: jax.Array) -> jax.Array:
    """The `Rng` of a stack holds one key for each of the stack's members."""
    for _ in keys.shape:
        change = jax.vmap(change)
    return change(keys)
