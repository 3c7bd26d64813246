"""Rows of a stacked cell, as a view of it: choosing, reading and writing them."""

import functools
import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import fence, numerics, placement
from cellax.base.types import Aval, Index
from cellax.core import indexing, refs
from cellax.core.cell import Cell
from cellax.core.protocol import describe, runs_on_cpu, traits
from cellax.core.view import View

# One row, a run of them, or any. Only a traced array is kept as an array.
Choice = int | range | tuple[int, ...] | jax.Array


class Rows(View):
    """`source[choice]`, where `choice` is its one setting."""

    _is_part = True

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

    @property
    def is_one_row(self) -> bool:
        return self.ndim < self._source.ndim

    def _from_source(self, value: jax.Array) -> jax.Array:
        return value[self._index]

    def _into_source(self, whole: jax.Array, rows: jax.Array, use: refs.Use) -> jax.Array:
        merge, (choice,) = traits(self).merge, self._settings
        self._check_write(whole, replaces=not (merge.accumulates and use == refs.Use.ADD))
        if _repeats(choice) or (numerics.is_traced(choice) and choice.ndim):
            return merge.into_rows(whole, self._index, rows, use)
        return indexing.updated(whole, self._index, rows, "set")

    def get(self, idx: Index = ...) -> jax.Array:
        indexing.check_bounds(idx, self.shape, self._live_ref())
        # A weight's row is read whole, which lets its gradient stay as small as the row.
        if idx is not ... and traits(self).is_weight:
            return self._read(...)[idx]
        return self._read(idx)

    def _read(self, idx: Index) -> jax.Array:
        if not self._extends(idx):
            return self._read(...)[idx]
        read = self._source._read if isinstance(self._source, Rows) else self._source.get
        value = read(self._extended(idx))
        if not (numerics.is_traced(value) and numerics.is_inexact(value.dtype)):
            return value
        # On a CPU, XLA may fuse this read into the write of another cell, and then copy our stack.
        is_large = self._source.size * value.dtype.itemsize >= fence.WORTH_A_FENCE and value.size
        needs_fence = (is_large or fence.BARRIERS_HOLD) and runs_on_cpu([self._live_ref()])
        return fence.fence(value, on_cpu=True) if needs_fence else value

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
            write(indexing.updated(old, idx, array, method), self._touched_by(idx))

    def _touched_by(self, idx: Index) -> Index:
        """Puts the other rows out of range, or a repeat of a written row could undo the write."""
        (choice,) = self._settings
        if not numerics.is_traced(choice) or self.is_one_row:
            return self._index
        touched = jnp.zeros(self.shape, bool).at[idx].set(True).any(range(1, self.ndim))
        return jnp.where(touched, choice.astype(int), len(self._source))

    def _extends(self, idx: Index) -> bool:
        """Whether `source[row, *idx]` means `source[row][idx]`, so that no row is copied."""
        entries = idx if isinstance(idx, tuple) else (idx,)
        return idx is ... or (self.is_one_row and all(map(indexing.is_basic, entries)))

    def _extended(self, idx: Index) -> Index:
        return self._index if idx is ... else (self._index, *(idx if type(idx) is tuple else [idx]))

    def _conform(self, value: object) -> jax.Array:
        return self._broadcast(value)

    def _check_write(self, whole: jax.Array | None, *, replaces: bool) -> None:
        (choice,) = self._settings
        if replaces and _repeats(choice):
            raise ValueError(
                f"The rows {list(choice)} repeat, so one write to {self._describe()} would undo "
                "another. Choose each row once."
            )
        ref = self._live_ref()
        if numerics.is_traced(choice) and traits(self).merge.is_average:
            with refs.annotated_as(refs.Use.NONE):
                whole = refs.load(ref) if whole is None else whole
            _refuse_a_row_for_each_member(self._describe(), choice, whole)


def choice_of(index: Index, count: int) -> Choice:
    """`index` in one form, so that equal choices compare equal. Known rows must be in range."""
    if isinstance(index, slice):
        if any(map(numerics.is_traced, (index.start, index.stop, index.step))):
            raise TypeError(
                "A slice of a Stack needs known bounds. For traced ones, pass the rows: "
                "stack[start + jnp.arange(length)]."
            )
        return range(count)[index]
    if index is ...:
        raise TypeError(
            "A Stack has no value of its own. Read a weight that is computed, such as a "
            "WeightNorm, through a member: stack[i].weight[...]."
        )
    rows = _as_array(index, count)
    if numerics.is_traced(rows):
        return rows
    for row in rows.ravel().tolist():
        if not -count <= row < count:
            raise IndexError(f"Index {row} is out of range for a Stack of {count} members.")
    rows = rows.astype(np.int64) % max(count, 1)
    return tuple(rows.tolist()) if rows.ndim else operator.index(rows)


def _as_array(index: Index, count: int) -> Index:
    if numerics.is_array(index) or isinstance(index, int | list | range):
        is_traced = any(map(numerics.is_traced, jax.tree.leaves(index)))
        rows = jnp.asarray(index) if is_traced else np.asarray(index)
        if rows.dtype == bool and rows.shape == (count,) and not is_traced:
            return np.flatnonzero(rows)
        if rows.ndim <= 1 and (jnp.issubdtype(rows.dtype, jnp.integer) or not rows.size):
            return rows
    given = numerics.type_text(index) if numerics.is_array(index) else repr(index)
    raise TypeError(
        f"A Stack takes an integer, a slice, or a list or vector of integers, not {given}. For a "
        "cell by its path, use cx.cells(stack)[path]."
    )


def refuse_rows(found: Mapping[str, Cell], action: str, remedy: str) -> None:
    for path, cell in found.items():
        if isinstance(cell, Rows):
            raise TypeError(
                f"{action} takes whole cells, but '{path}' is only rows of {describe(cell)}. Give "
                f"it the whole stack{remedy}, or separate copies from stack.unstack()."
            )


def _repeats(choice: Choice) -> bool:
    return isinstance(choice, tuple) and len(set(choice)) < len(choice)


def as_index(choice: Choice) -> Index:
    if isinstance(choice, range):
        start, stop, step = (choice.start, choice.stop, choice.step) if choice else (0, 0, 1)
        return slice(start, None if stop < 0 else stop, step)
    return np.array(choice, np.int32) if isinstance(choice, tuple) else choice


def shape_of(choice: Choice) -> tuple[int, ...]:
    return (len(choice),) if isinstance(choice, range | tuple) else jnp.shape(choice)


def _refuse_a_row_for_each_member(name: str, index: jax.Array, whole: jax.Array) -> None:
    """Raises if `index` is mapped: a mean would mix each write with the others' unchanged rows."""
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
