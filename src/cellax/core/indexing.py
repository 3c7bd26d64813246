"""Indexing of a cell's value: that of `jnp`, but a Python integer must be in range."""

import functools
from collections.abc import Callable
from types import EllipsisType

import jax
import numpy as np

from cellax.base import numerics
from cellax.base.messages import check_unmasked, refuse
from cellax.base.types import Arrays, Index, Shape
from cellax.core import pending, refs
from cellax.core.opaque import Opaque
from cellax.private_jax import internals


def check_bounds(index: Index, shape: Shape, ref: jax.Ref) -> None:
    entries = index if isinstance(index, tuple) else (index,)
    widths = [_axes_consumed(entry) for entry in entries]
    axis = 0
    for entry, width in zip(entries, widths, strict=True):
        if entry is ...:
            width = max(len(shape) - sum(widths), 0)
        elif isinstance(entry, Opaque):
            refuse(f"An index of {refs.describe(ref)}", entry, "a value, such as cell[...]")
        elif isinstance(entry, np.ndarray):
            check_unmasked(f"An index of {refs.describe(ref)}", entry)
        elif _is_integer(entry) and axis < len(shape) and not -shape[axis] <= entry < shape[axis]:
            raise IndexError(
                f"Index {entry} is out of range for axis {axis} of {refs.describe(ref)}, "
                f"which has shape {shape}."
            )
        axis += width


def is_basic(entry: Index) -> bool:
    """Whether this is basic indexing, in NumPy's sense: neither an index array nor a mask."""
    is_scalar = numerics.is_array(entry) and not entry.ndim and entry.dtype != bool
    return is_scalar or _is_integer(entry) or isinstance(entry, slice | EllipsisType | None)


def _is_integer(entry: Index) -> bool:
    return isinstance(entry, int | np.integer) and not isinstance(entry, bool)


def _axes_consumed(entry: Index) -> int:
    if entry is None or entry is ... or isinstance(entry, bool):
        return 0
    if isinstance(entry, list) and not any(map(numerics.is_traced, jax.tree.leaves(entry))):
        entry = np.asarray(entry)
    return entry.ndim if numerics.is_array(entry) and entry.dtype == bool else 1


def update(ref: jax.Ref, index: Index, value: jax.Array, method: str) -> None:
    """`ref[index] = value` if `method` is "set", or `ref[index] += value` if it is "add"."""
    entries = index if isinstance(index, tuple) else (index,)
    if refs.is_direct(ref) and not refs.is_on_host(ref) and all(map(_keeps_shapes_static, entries)):
        _update_in_place(ref, entries, value, method)
        return
    with refs.annotated_as(refs.Use.NONE):
        old = refs.load(ref)
    adds_to_all = index is ... and method == "add"
    new = old + value if adds_to_all else updated(old, index, value, method)
    with refs.annotated_as(refs.Use.ADD if method == "add" else refs.Use.WRITE):
        refs.store(ref, new)


def _keeps_shapes_static(entry: Index) -> bool:
    if isinstance(entry, slice):
        return entry.start is None and entry.stop is None and entry.step is None
    is_positions = numerics.is_array(entry) and np.issubdtype(entry.dtype, np.integer)
    return entry is None or entry is ... or _is_integer(entry) or is_positions


def _update_in_place(
    ref: jax.Ref, entries: tuple[Index, ...], value: jax.Array, method: str
) -> None:
    """Outside `jit`, filling a replay buffer row by row must not copy it each time."""
    held = refs.held(ref)
    pending.before_write([ref])  # Now, for the buffer is about to be donated.
    # The index is compiled in, with ":" for each slice and "i" for each position, which is traced.
    pattern = tuple(
        ":" if isinstance(e, slice) else e if e is None or e is ... else "i" for e in entries
    )
    positions = [entry for entry, kind in zip(entries, pattern, strict=True) if kind == "i"]
    positions = [np.array(p) if isinstance(p, np.ndarray) else p for p in positions]
    donate = not internals.checks_values()
    refs.adopt([ref], [_updater(pattern, method, held.sharding, donate)(held, positions, value)])


@functools.lru_cache(maxsize=256)
def _updater(
    pattern: tuple[Index, ...], method: str, sharding: jax.sharding.Sharding, donate: bool
) -> Callable[..., jax.Array]:
    def update_cell(old: jax.Array, positions: Arrays, value: jax.Array) -> jax.Array:
        given = iter(positions)
        index = tuple(next(given) if k == "i" else slice(None) if k == ":" else k for k in pattern)
        return updated(old, index, value, method)

    return jax.jit(update_cell, donate_argnums=(0,) if donate else (), out_shardings=sharding)


def updated(old: jax.Array, index: Index, value: jax.Array, method: str) -> jax.Array:
    if not numerics.is_explicit(jax.typeof(old)):
        return getattr(old.at[index], method)(value)
    # On explicit axes JAX does not infer a scatter's sharding, so we keep that of `old`.
    entries = index if isinstance(index, tuple) else (index,)
    arrays = {i: e for i, e in enumerate(entries) if isinstance(e, jax.Array) and e.dtype != bool}

    def scatter(old: jax.Array, arrays: dict[int, jax.Array], value: jax.Array) -> jax.Array:
        at = old.at[tuple(arrays.get(i, entry) for i, entry in enumerate(entries))]
        return getattr(at, method)(value)

    sharding = jax.typeof(old).sharding
    return jax.sharding.auto_axes(scatter, out_sharding=sharding)(old, arrays, value)
