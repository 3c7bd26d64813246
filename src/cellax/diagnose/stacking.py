"""The rows that a scan takes from a value, and the value that it makes of rows."""

from typing import Any

import jax
import numpy as np

from cellax.diagnose.passes import Trail
from cellax.diagnose.values import (
    Blame,
    Origin,
    Value,
    bad_entries,
    foremost,
    is_clean,
    nan_entries,
)


def row_of(value: Value, index: int, axis: int) -> Value:
    array, (origins, which, is_total) = _take(value.array, index, axis), value.blame
    if not origins or is_clean(array):
        return Value(array, Blame(), value.doubt, value.trail)
    if which is not None:
        which = which.take(min(index, which.shape[axis] - 1), axis)
        present = np.unique(np.broadcast_to(which, array.shape)[bad_entries(array)])
        origins = tuple(origins[i] for i in present)
        which = np.searchsorted(present, which).astype(which.dtype) if len(present) > 1 else None
    is_total = is_total or bool(nan_entries(array).all())
    return Value(array, Blame(origins, which, is_total), value.doubt, value.trail)


class Column:
    """One result of a scan. It is filled in place, so that its rows need not all be kept."""

    def __init__(self, length: int, axis: int) -> None:
        self._length, self._axis = length, axis
        self._array: Any = None
        self._blames: dict[int, Blame] = {}
        self._doubt: Origin | None = None
        self.trails: list[Trail | None] = []

    def put(self, index: int, row: Value) -> None:
        if self._array is None:
            self._array = _repeated(row.array, self._length, self._axis)
        self._array = _put(self._array, row.array, index, self._axis)
        self._blames[index] = row.blame
        self._doubt = foremost([self._doubt, row.doubt])
        self.trails.append(row.trail)

    def value(self, trail: Trail | None) -> Value:
        blames = [self._blames[i] for i in range(self._length)]
        origins = list(dict.fromkeys(origin for blame in blames for origin in blame.origins))
        which = self._which(blames, origins) if len(origins) > 1 else None
        is_total = all(blame.is_total for blame in blames)
        return Value(self._array, Blame(tuple(origins), which, is_total), self._doubt, trail)

    def _which(self, blames: list[Blame], origins: list[Origin]) -> np.ndarray:
        numbers, dtype = {o: i for i, o in enumerate(origins)}, np.min_scalar_type(len(origins))
        rows, first = [], np.zeros((1,) * (self._array.ndim - 1), int)
        for blame in blames:
            # The index of a finite entry means nothing, and may be out of range.
            renumbered = np.array([numbers[origin] for origin in blame.origins] or [0], dtype)
            rows.append(renumbered.take(first if blame.which is None else blame.which, mode="clip"))
        return np.stack(np.broadcast_arrays(*rows), self._axis)


@jax.jit(static_argnums=2)
def _take(array: jax.Array, index: int, axis: int) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, index, axis, keepdims=False)


@jax.jit(static_argnums=(1, 2))
def _repeated(row: jax.Array, length: int, axis: int) -> jax.Array:
    return jax.numpy.moveaxis(jax.lax.broadcast(row, (length,)), 0, axis)


@jax.jit(static_argnums=3, donate_argnums=0)
def _put(array: jax.Array, row: jax.Array, index: int, axis: int) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(array, row, index, axis)
