"""Slices a scan's inputs into rows and stacks its outputs, keeping track of their faults."""

from typing import Any

import jax
import numpy as np

from cellax.diagnose.entries import bad_entries, is_clean, nan_entries
from cellax.diagnose.passes import Upstream
from cellax.diagnose.tracking import Blame, Fault, Value, root_cause


def row_of(value: Value, index: int, axis: int) -> Value:
    array, (faults, which, is_all_nan) = _take(value.array, index, axis), value.blame
    if not faults or is_clean(array):
        return Value(array, Blame(), value.tested, value.upstream)
    if which is not None:
        which = which.take(min(index, which.shape[axis] - 1), axis)
        present = np.unique(np.broadcast_to(which, array.shape)[bad_entries(array)])
        faults = tuple(faults[i] for i in present)
        which = np.searchsorted(present, which).astype(which.dtype) if len(present) > 1 else None
    is_all_nan = is_all_nan or bool(nan_entries(array).all())
    return Value(array, Blame(faults, which, is_all_nan), value.tested, value.upstream)


class StackedOutput:
    """One result of a scan. It is filled in place, so that its rows need not all be kept."""

    def __init__(self, length: int, axis: int) -> None:
        self._length, self._axis = length, axis
        self._array: Any = None
        self._blames: dict[int, Blame] = {}
        self._tested: Fault | None = None
        self.upstreams: list[Upstream | None] = []

    def put(self, index: int, row: Value) -> None:
        if self._array is None:
            self._array = _repeated(row.array, self._length, self._axis)
        self._array = _put(self._array, row.array, index, self._axis)
        self._blames[index] = row.blame
        self._tested = root_cause([self._tested, row.tested])
        self.upstreams.append(row.upstream)

    def value(self, upstream: Upstream | None) -> Value:
        blames = [self._blames[i] for i in range(self._length)]
        faults = list(dict.fromkeys(fault for blame in blames for fault in blame.faults))
        which = self._which(blames, faults) if len(faults) > 1 else None
        is_all_nan = all(blame.is_all_nan for blame in blames)
        return Value(self._array, Blame(tuple(faults), which, is_all_nan), self._tested, upstream)

    def _which(self, blames: list[Blame], faults: list[Fault]) -> np.ndarray:
        numbers, dtype = {f: i for i, f in enumerate(faults)}, np.min_scalar_type(len(faults))
        rows, first = [], np.zeros((1,) * (self._array.ndim - 1), int)
        for blame in blames:
            # The index of a finite entry means nothing, and may be out of range.
            renumbered = np.array([numbers[fault] for fault in blame.faults] or [0], dtype)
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
