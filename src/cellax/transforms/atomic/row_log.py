"""Writes to a few rows of a large array happen in place, and are undone from the rows they hit."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from cellax.base import numerics
from cellax.base.fence import WORTH_A_FENCE, fence
from cellax.base.types import Arrays, Aval, Shape
from cellax.program.primitives import lookup


class _Rows(NamedTuple):
    """The entries that one scatter or update of a slice hits."""

    eqn: JaxprEqn
    indices: Arrays
    shape: Shape

    def of(self, whole: jax.Array) -> jax.Array:
        if (numbers := self.eqn.params.get("dimension_numbers")) is None:
            return lax.dynamic_slice(whole, self.indices, self.shape, allow_negative_indices=False)
        single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
        window = (self.shape[axis] for axis in numbers.update_window_dims)
        sizes = [1 if axis in single else next(window) for axis in range(whole.ndim)]
        as_gather = lax.GatherDimensionNumbers(*numbers)
        mode = self.eqn.params["mode"]
        return lax.gather(whole, self.indices[0], as_gather, sizes, mode=mode, fill_value=0)

    def put(self, whole: jax.Array, rows: jax.Array) -> jax.Array:
        if (numbers := self.eqn.params.get("dimension_numbers")) is None:
            return lax.dynamic_update_slice(whole, rows, self.indices, allow_negative_indices=False)
        return lax.scatter(whole, self.indices[0], rows, numbers, mode=self.eqn.params["mode"])


def is_worth_logging(whole: Aval, writes: list[JaxprEqn]) -> bool:
    updates: list[Any] = [eqn.invars[lookup(eqn).update_at].aval for eqn in writes]
    sizes = [update.size for update in updates]
    is_plain = isinstance(whole.dtype, np.dtype) and not numerics.is_explicit(whole)
    if not (is_plain and sizes and all(sizes)) or jax.sharding.get_abstract_mesh().manual_axes:
        return False
    return whole.size * whole.dtype.itemsize >= WORTH_A_FENCE and 2 * sum(sizes) <= whole.size


class RowLog:
    """The old rows of one array. One number passes through each fence, which puts them in order."""

    def __init__(self) -> None:
        self._places: list[_Rows] = []
        self._old: list[jax.Array] = []
        self._thread = jnp.ones((), jnp.int32)

    def before_write(self, eqn: JaxprEqn, operands: Arrays) -> list[jax.Array]:
        """Returns the operands to write with."""
        whole, at = operands[0], lookup(eqn).update_at
        indices = [x for i, x in enumerate(operands) if i not in (0, at)]
        place = _Rows(eqn, indices, operands[at].shape)
        old, update = self.after_read([place.of(whole), operands[at]])
        self._places.append(place)
        self._old.append(old)
        return [update if i == at else x for i, x in enumerate(operands)]

    def after_read(self, results: Arrays) -> list[jax.Array]:
        """Returns the results to go on with."""
        plain = {i: x for i, x in enumerate(results) if _has_numbers(x)}
        if plain:
            plain, self._thread = fence((plain, self._thread))
        return [plain.get(i, x) for i, x in enumerate(results)]

    def close(self, whole: jax.Array) -> tuple[jax.Array, jax.Array]:
        """After the last write: the entries that were hit, as they were at first and are now."""
        count = len(self._places)
        both = self.after_read([*(place.of(whole) for place in self._places), *self._old])
        self._new, self._old = both[:count], both[count:]
        if count > 1:  # A later write has logged what an earlier one left.
            for place, old in reversed(list(zip(self._places, self._old, strict=True))):
                whole = place.put(whole, old)
            self._old = self.after_read([place.of(whole) for place in self._places])
        self._whole = whole
        return _in_one(self._old), _in_one(self._new)

    def settled(self, ok: jax.Array) -> jax.Array:
        whole, ok = self._whole, ok & (self._thread == 1)
        for place, old, new in zip(self._places, self._old, self._new, strict=True):
            whole = place.put(whole, jnp.where(ok, new, old))
        return whole


def _has_numbers(x: jax.Array) -> bool:
    return isinstance(getattr(x, "dtype", None), np.dtype) and x.dtype != jax.float0 and x.size > 0


def _in_one(arrays: Arrays) -> jax.Array:
    return jnp.concatenate([x.ravel() for x in arrays])
