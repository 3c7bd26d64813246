"""Choosing rows of a stack, and what cannot be done with them."""

import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import numerics
from cellax.base.types import Index
from cellax.core.cell import Cell
from cellax.core.protocol import describe
from cellax.core.rows import Choice, Rows


def choice_of(index: Index, count: int) -> Choice:
    """`index` in one form, so that equal choices compare equal. Known rows must be in range."""
    if isinstance(index, slice):
        if any(map(numerics.is_traced, (index.start, index.stop, index.step))):
            raise TypeError(
                "A slice of a Stack needs known bounds. For traced ones, pass the rows: "
                "stack[start + jnp.arange(length)]."
            )
        return range(count)[index]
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
