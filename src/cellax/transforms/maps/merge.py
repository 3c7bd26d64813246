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
        elif merge == "sum" and use & Use.WRITE:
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
        # From zero, small additions to a large total keep their digits.
        return jnp.zeros_like(old) if self._adds_blindly else old

    def share(self, old: jax.Array, new: jax.Array) -> jax.Array | None:
        """One member's part of a total over the members. None for rules that need no total."""
        if self.rule in (Rule.KEYS, Rule.SAME):
            return None
        if not numerics.is_inexact(old.dtype):
            change = new if self._adds_blindly else new - old
            # The change of an unsigned cell may be negative.
            return (
                change
                if self.rule is Rule.SUM
                else change.astype(f"int{8 * old.dtype.itemsize}").astype(float)
            )
        new = new.astype(jnp.promote_types(new.dtype, jnp.float32))
        if self.rule is Rule.MEAN or self._adds_blindly:
            return new
        return jnp.where(new == old, 0, new - old)

    def merged(self, old: jax.Array, total: jax.Array, count: int) -> jax.Array:
        if self.rule is Rule.KEYS:
            return _on_each(lambda key: jax.random.split(key)[0], old)
        if self.rule is Rule.SAME:
            return total
        if self.rule is Rule.SUM:
            return (old + total).astype(old.dtype)
        if numerics.is_inexact(old.dtype):
            return (total / count).astype(old.dtype)
        return old + jnp.round(total / count).astype(int).astype(old.dtype)

    @property
    def use(self) -> Use:
        """What the whole map does to the cell."""
        return self._use | Use.WRITE if self.rule is Rule.MEAN else self._use

    @property
    def _adds_blindly(self) -> bool:
        return self.rule is Rule.SUM and not self._use & Use.READ


def _on_each(change: Callable[[jax.Array], jax.Array], keys: jax.Array) -> jax.Array:
    """The `Rng` of a stack holds one key for each of the stack's members."""
    for _ in keys.shape:
        change = jax.vmap(change)
    return change(keys)
