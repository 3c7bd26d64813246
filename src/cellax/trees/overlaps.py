"""Parts of one cell that overlap, as `stack[:2]` and `stack[1:]` do, or rows that repeat."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import numerics
from cellax.core.cell import Cell
from cellax.core.protocol import describe, is_part, part_of, source_of, views_in


def conflicts(found: Mapping[str, Cell], value_at: Callable[[str], Any]) -> Iterator[str]:
    """Describes each two paths that share rows of a cell, and whose values may differ there."""
    by_source = collections.defaultdict[Cell, dict[str, Cell]](dict)
    for path, cell in found.items():
        if not _has_traced_rows(cell):
            by_source[source_of(cell)][path] = cell
    for source, group in by_source.items():
        if len(group) > 1 and any(map(is_part, group.values())):
            for first, second in _unequal(source, group, functools.cache(value_at)):
                yield (
                    f"'{first}' and '{second}' share rows of {describe(source)}, but got different "
                    "values for them"
                )


def _unequal(
    source: Cell, group: Mapping[str, Cell], value_at: Callable[[str], Any]
) -> Iterator[tuple[str, str]]:
    lengths = source.shape[: max(len(list(views_in(cell))) for cell in group.values())]
    numbers: Any = np.arange(math.prod(lengths)).reshape(lengths)
    first_given: dict[int, tuple[str, tuple[int, ...]]] = {}
    for path, cell in group.items():
        for index, number in np.ndenumerate(part_of(cell, numbers)):
            other, its_index = first_given.setdefault(number, (path, index))
            if group[other] is cell:  # Only a tie, which the caller checks.
                continue
            if not numerics.same_bits(value_at(other)[its_index], value_at(path)[index]):
                yield other, path
                break


def with_distinct_keys(rows: Cell, keys: jax.Array) -> jax.Array:
    """The keys of these `rows`, where each repeat of a traced row gets a stream of its own."""
    if not _has_traced_rows(rows):  # Known rows that repeat cannot be written at all.
        return keys
    whole = source_of(rows)
    numbers = part_of(rows, jnp.arange(whole.size).reshape(whole.shape)).ravel()
    order = jnp.arange(keys.size, dtype=jnp.uint32)
    first = jnp.full(whole.size, keys.size, jnp.uint32).at[numbers].min(order)[numbers]
    # Folding in a small number would give the very keys that `split` gives.
    others = jax.vmap(jax.random.fold_in)(keys.ravel(), ~order)
    return jnp.where(first == order, keys.ravel(), others).reshape(keys.shape)


def _has_traced_rows(cell: Cell) -> bool:
    return any(numerics.is_traced(x) for view in views_in(cell) for x in view._settings)
