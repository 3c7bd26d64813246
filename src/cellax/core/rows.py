"""Rows of a stacked cell, as a view of it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import fence, numerics, placement
from cellax.base.types import Aval, Index
from cellax.core import indexing, refs, scope
from cellax.core.view import View

# One row, a run of them, or any. Only a traced array is kept as an array.
Choice = int | range | tuple[int, ...] | jax.Array


class Rows(View):
    """`source[choice]`, where `choice` is its one setting."""

    _is_listed = True

    @functools.cached_property
    def _index(self) -> Index:
        return as_index(self._settings[0])

    @functools.cached_property
    def _aval(self) -> Aval:  # type: ignore[override]
        shape = (*shape_of(self._settings[0]), *self._source.shape[1:])
        return jax.core.ShapedArray(shape, self._source.dtype)

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return placement.following(self._source.sharding, self._source.shape, self.shape)

    def _shown(self, value: jax.Array) -> jax.Array:
        return value[self._index]

    def _put(self, whole: jax.Array, rows: jax.Array, use: refs.Use) -> jax.Array:
        """The source's value with these rows in place of ours, after this use of them."""
        cell = refs.owners[id(self._live_ref())]
        self._check_write(whole, replaces=not ((not cell._saved) and use == refs.Use.ADD))
        is_array = numerics.is_array(self._index) and self._index.ndim
        may_repeat = is_array and (numerics.is_traced(self._index) or (not cell._saved))
        adds = use & refs.Use.CHANGE == refs.Use.ADD and jnp.issubdtype(self.dtype, jnp.number)
        new = indexing.updated(whole, self._index, rows, "set")
        if may_repeat and cell._merge in ("max", "min") and ((not cell._saved) or not adds):
            return indexing.updated(new, self._index, rows, cell._merge)
        if may_repeat and adds:
            old = self._shown(whole)
            added = jnp.where(jnp.isinf(old) & (rows == old), 0, rows - old)
            if not cell._saved:
                added = indexing.updated(jnp.zeros_like(whole), self._index, added, "add")
                return numerics.add_exactly(whole, added)
            return indexing.updated(whole, self._index, added, "add")
        return new

    def get(self, idx: Index = ...) -> jax.Array:
        indexing.check_bounds(idx, self.shape, self._live_ref())
        if (nudge := scope.current.nudges.get(id(self))) is not None:
            with refs.annotated_as(refs.Use.NONE):
                return (self._read(...) + nudge)[idx]
        return self._read(idx)

    def _read(self, idx: Index) -> jax.Array:
        if not self._extends(idx):
            return self._read(...)[idx]
        value = self._source.get(self._extended(idx))
        # Else XLA may fuse this read into the write of another cell, and copy our stack to keep it.
        is_fusable = numerics.is_traced(value) and numerics.is_inexact(value.dtype)
        is_large = self._source.size * value.dtype.itemsize >= fence.WORTH_A_FENCE and value.size
        return fence.fence(value) if is_fusable and (is_large or fence.BARRIERS_HOLD) else value

    def set(self, value: object, idx: Index = ...) -> None:
        self._write(value, idx, "set")

    def addupdate(self, value: object, idx: Index = ...) -> None:
        self._write(value, idx, "add")

    def _write(self, value: object, idx: Index, method: str) -> None:
        indexing.check_bounds(idx, self.shape, ref := self._live_ref())
        array = self._conform(value) if idx is ... else self._to_array(value, self.dtype)
        write = self._source.set if method == "set" else self._source.addupdate
        self._check_write(None, replaces=method == "set")
        if idx is ... or self._extends(idx):
            write(array, self._extended(idx))
            return
        with refs.locked([ref]):
            with refs.annotated_as(refs.Use.NONE):
                old = self.get() if method == "set" else jnp.zeros_like(self.get())
            write(indexing.updated(old, idx, array, method), self._index)

    def _extends(self, idx: Index) -> bool:
        """Whether `source[row, *idx]` means `source[row][idx]`, so that no row is copied."""
        entries = idx if isinstance(idx, tuple) else (idx,)
        is_one_row = self.ndim < self._source.ndim
        return idx is ... or (is_one_row and all(map(indexing.is_basic, entries)))

    def _extended(self, idx: Index) -> Index:
        return self._index if idx is ... else (self._index, *(idx if type(idx) is tuple else [idx]))

    def _conform(self, value: object) -> jax.Array:
        return self._broadcast(value)

    def _check_write(self, whole: jax.Array | None, *, replaces: bool) -> None:
        (choice,) = self._settings
        if replaces and isinstance(choice, tuple) and len(set(choice)) < len(choice):
            raise ValueError(
                f"The rows {list(choice)} repeat, so one write to {self._describe()} would undo "
                "another. Choose each row once."
            )
        ref = self._live_ref()
        if numerics.is_traced(choice) and refs.owners[id(ref)]._merge == "mean":
            with refs.annotated_as(refs.Use.NONE):
                whole = refs.load(ref) if whole is None else whole
            _refuse_a_row_for_each_member(self._describe(), choice, whole)


def as_index(choice: Choice) -> Index:
    if isinstance(choice, range):
        start, stop, step = (choice.start, choice.stop, choice.step) if choice else (0, 0, 1)
        return slice(start, None if stop < 0 else stop, step)
    return np.array(choice, np.int32) if isinstance(choice, tuple) else choice


def shape_of(choice: Choice) -> tuple[int, ...]:
    return (len(choice),) if isinstance(choice, range | tuple) else jnp.shape(choice)


def _refuse_a_row_for_each_member(name: str, index: jax.Array, whole: jax.Array) -> None:
    """A map would average each member's write with the old row, as all the others leave it."""
    error = refs.SharedWriteError(
        f'{name} has merge="mean", and the members of a map write to rows of it that differ. Map '
        "over the rows themselves, as in cx.vmap(fn)(stack[ids]), or use scan."
    )
    if placement.varying_axes(jax.typeof(index)):
        raise error

    def rule(_: int, is_mapped: Sequence[bool], index: jax.Array, whole: jax.Array) -> Index:
        if is_mapped[0] and not is_mapped[1]:
            raise error
        return probe(index[0] if is_mapped[0] else index, whole[0] if is_mapped[1] else whole), ()

    probe = jax.custom_batching.custom_vmap(lambda index, whole: ())
    probe.def_vmap(rule)
    probe(index, jax.lax.stop_gradient(whole))
