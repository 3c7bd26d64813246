"""What happens when the members of a map write to a cell that they share."""

import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp

from cellax.core import numerics, refs
from cellax.core.protocol import cell_of, describe, traits
from cellax.core.refs import SharedWriteError, Use


class Rule(enum.Enum):
    KEYS = enum.auto()  # Each member gets its own stream.
    SUM = enum.auto()
    MEAN = enum.auto()
    SAME = enum.auto()  # Replicas must all write one value.


class SharedWrite:
    """One shared cell that members write: what each sees, what each gives, and the new value."""

    def __init__(self, ref: jax.Ref, use: Use, *, replicas: bool, members: str) -> None:
        self._name, self._use, self._members = describe(ref), use, members
        cell = cell_of(ref)
        merge = None if cell is None else traits(cell).merge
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
            self.rule = Rule.SUM if merge == "sum" else Rule.MEAN
        elif replicas and not use & Use.DRAW:
            self.rule = Rule.SAME
        else:
            raise self.refusal("each writes it")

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

    def merged(self, old: jax.Array, total: jax.Array, count: int) -> jax.Array:
        if self.rule is Rule.KEYS:
            return _on_each(lambda key: jax.random.split(key)[0], old)
        if self.rule is Rule.SAME:
            return total
        if self.rule is Rule.SUM:
            return (old.astype(total.dtype) + total).astype(old.dtype)
        if numerics.is_inexact(old.dtype):
            return jnp.where(total[1] == 0, old, (total[0] / count).astype(old.dtype))
        return old + jnp.round(total / count).astype(int).astype(old.dtype)

    @property
    def use(self) -> Use:
        """What the whole map does to the cell."""
        return self._use | Use.WRITE if self.rule is Rule.MEAN else self._use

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
