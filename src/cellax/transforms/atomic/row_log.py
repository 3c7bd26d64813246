"""Writes to a few rows of a large array happen in place, and are undone from the rows they hit."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, primitives

from cellax.base import numerics
from cellax.base.fence import WORTH_A_FENCE, fence
from cellax.base.types import Arrays, Aval, Shape
from cellax.program.primitives import lookup

_STOP = primitives.stop_gradient_p


@dataclasses.dataclass(eq=False)
class _Region:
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


def row_logs(
    program: ClosedJaxpr, new: Sequence[Any], old: Arrays, on_cpu: bool
) -> dict[int, "RowLog"]:
    """By index, a log for each `new` variable that is its `old` value with a few rows written."""
    makers = {var: eqn for eqn in program.jaxpr.eqns for var in eqn.outvars}
    consts, logs = dict(zip(program.jaxpr.constvars, program.consts, strict=True)), {}
    for i, (var, first) in enumerate(zip(new, old, strict=True)):
        writes = []
        while (eqn := makers.get(var)) and (lookup(eqn).update_at or eqn.primitive is _STOP):
            writes += [eqn] if lookup(eqn).update_at else []
            var = eqn.invars[0]
        if consts.get(var) is first and _is_worth_logging(jax.typeof(first), writes):
            logs[i] = RowLog(set(writes), set(_reads_of_parts(program, var, first.size)), on_cpu)
    return logs


def _is_worth_logging(whole: Aval, writes: list[JaxprEqn]) -> bool:
    updates: list[Any] = [eqn.invars[lookup(eqn).update_at].aval for eqn in writes]
    sizes = [update.size for update in updates]
    is_plain = isinstance(whole.dtype, np.dtype) and not numerics.is_explicit(whole)
    if not (is_plain and sizes and all(sizes)) or jax.sharding.get_abstract_mesh().manual_axes:
        return False
    return whole.size * whole.dtype.itemsize >= WORTH_A_FENCE and 2 * sum(sizes) <= whole.size


def _reads_of_parts(program: ClosedJaxpr, whole: Var, size: int) -> Iterator[JaxprEqn]:
    """A result that is as large as `whole` counts as it, since XLA may fuse it into a reader."""
    wholes = {whole}
    for eqn in program.jaxpr.eqns:
        if wholes.isdisjoint(eqn.invars):
            continue
        if any(getattr(var.aval, "size", 0) >= size for var in eqn.outvars):
            wholes.update(eqn.outvars)
        else:
            yield eqn


class RowLog:
    """The old rows of one array, which the equations in `writes` overwrite.

    XLA would copy the array unless each of the `reads` is done before the next write. So they all
    end in a fence, and one token passes through those fences to put them in order.
    """

    def __init__(self, writes: set[JaxprEqn], reads: set[JaxprEqn], on_cpu: bool) -> None:
        self.writes, self.reads, self._on_cpu = writes, reads, on_cpu
        self._old: dict[_Region, jax.Array] = {}
        self._token = jnp.ones((), jnp.int32)

    def before_write(self, eqn: JaxprEqn, operands: Arrays) -> list[jax.Array]:
        """Returns the operands to write with."""
        whole, at = operands[0], lookup(eqn).update_at
        indices = [x for i, x in enumerate(operands) if i not in (0, at)]
        region = _Region(eqn, indices, operands[at].shape)
        self._old[region], update = self.after_read([region.of(whole), operands[at]])
        return [update if i == at else x for i, x in enumerate(operands)]

    def after_read(self, results: Arrays) -> list[jax.Array]:
        """Returns the results to go on with."""
        plain = {i: x for i, x in enumerate(results) if _has_numbers(x)}
        if plain:
            plain, self._token = fence((plain, self._token), on_cpu=self._on_cpu)
        return [plain.get(i, x) for i, x in enumerate(results)]

    def close(self, whole: jax.Array) -> tuple[jax.Array, jax.Array]:
        """After the last write: the entries that were hit, as they were at first and are now."""
        regions = list(self._old)
        both = self.after_read([*(region.of(whole) for region in regions), *self._old.values()])
        new, old = both[: len(regions)], both[len(regions) :]
        if len(regions) > 1:  # A later write has logged what an earlier one left.
            for region, rows in reversed(list(zip(regions, old, strict=True))):
                whole = region.put(whole, rows)
            old = self.after_read([region.of(whole) for region in regions])
        self._whole, self._changes = whole, list(zip(regions, old, new, strict=True))
        return _in_one(old), _in_one(new)

    def settled(self, ok: jax.Array) -> jax.Array:
        """After `close`: the array with the new rows if `ok`, and else with the old ones."""
        whole, ok = self._whole, ok & (self._token == 1)
        for region, old, new in self._changes:
            whole = region.put(whole, jnp.where(ok, new, old))
        return whole


def _has_numbers(x: jax.Array) -> bool:
    return isinstance(getattr(x, "dtype", None), np.dtype) and x.dtype != jax.float0 and x.size > 0


def _in_one(arrays: Arrays) -> jax.Array:
    return jnp.concatenate([x.ravel() for x in arrays])
