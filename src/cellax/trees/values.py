"""Between trees of cells and trees of values: `read`, `write` and `wrap`."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, overload

import jax
import jax.numpy as jnp

from cellax.core import numerics, refs
from cellax.core.cell import Cell
from cellax.core.kinds import Param, State
from cellax.core.opaque import stood_for
from cellax.core.protocol import conform, describe, give_name, ref_of
from cellax.core.types import PyTree
from cellax.trees import paths
from cellax.trees.copying import rebuild, substitute
from cellax.trees.paths import cell_paths
from cellax.trees.stack import mark_stacked_cells

T = TypeVar("T")


@overload
def read(tree: Cell) -> jax.Array: ...  # type: ignore[overload-overlap]


@overload
def read(tree: Mapping[str, Cell]) -> dict[str, jax.Array]: ...  # type: ignore[overload-overlap]


@overload
def read(tree: T) -> T: ...


def read(tree: PyTree) -> PyTree:
    """A snapshot of `tree`: the same structure, with arrays in place of cells.

    >>> cx.read({"steps": cx.State(3), "name": "run"})
    {'steps': Array(3, dtype=int32), 'name': 'run'}
    """
    tree = stood_for(tree)
    found = cell_paths(tree)
    with refs.locked(ref_of(cell) for cell in found):
        values = {id(cell): cell.get() for cell in found}
    return substitute(tree, values, snapshot=True)


def write(tree: PyTree, values: PyTree) -> None:
    """The reverse of `read`. `values` has the structure of `tree`, or is a dict by path.

    It checks every value before it writes any.

    >>> tree = {"layer": {"w": cx.Param(1.0)}}
    >>> cx.write(tree, {"layer.w": 2.0})
    >>> print(tree["layer"]["w"][...])
    2.0
    """
    targets, given, problem = _matched(tree, values)
    if problem and stood_for(tree) is not tree:
        targets, given, problem = _matched(stood_for(tree), values)
    if problem:
        raise ValueError(f"The values do not match the tree. {problem}")
    pairs = [(cell, _agreed_value(cell, names, given)) for cell, names in targets.items()]
    refs.store_all([ref_of(cell) for cell, _ in pairs], [value for _, value in pairs])


def _matched(
    tree: PyTree, values: PyTree
) -> tuple[dict[Cell, list[str]], dict[str, object], str | None]:
    """The cells, the values by path, and what keeps them from fitting each other."""
    targets, present = cell_paths(tree), dict(paths.leaves(tree))
    wanted = {name for names in targets.values() for name in names}
    # A list at a cell's path is that cell's value.
    given = dict(
        paths.leaves(values, lambda path, x: path in wanted and isinstance(x, list | tuple))
    )

    def would_be_lost(path: str, value: object) -> bool:
        old = present.get(path)
        if isinstance(old, Cell) or (numerics.is_traced(value) and path in present):
            return False
        return path not in present or (
            numerics.is_array(value) and not numerics.same_bits(value, old)
        )

    missing = [names[0] for names in targets.values() if given.keys().isdisjoint(names)]
    unexpected = [path for path, value in given.items() if would_be_lost(path, value)]
    problem = (
        f"Cells with no value: {missing}. Values with no cell: {unexpected}. To write a part, "
        "pass a part of cx.cells(tree) as the tree."
    )
    return targets, given, problem if missing or unexpected else None


def _agreed_value(cell: Cell, names: Iterable[str], given: dict[str, object]) -> jax.Array:
    """The one value for a cell, which may have been given under several of its paths."""
    first, *others = (name for name in names if name in given)
    value = conform(cell, given[first])
    for name in others:
        if given[name] is not given[first] and not numerics.same_bits(
            value, conform(cell, given[name])
        ):
            raise ValueError(
                f"'{first}' and '{name}' are one tied cell, {describe(cell)}, but got different "
                "values. Give it one value, or use two cells."
            )
    return value


def wrap(pytree: PyTree, *, trainable: Callable[[str], bool] | None = None) -> PyTree:
    """`pytree` with a `Param` for each trainable float or complex array, else a `State`.

    >>> cx.wrap({"w": jnp.ones(2), "mean": jnp.zeros(2)}, trainable=lambda path: path == "w")
    {'w': Param(float32[2]), 'mean': State(float32[2])}
    """

    def to_cell(path: str, leaf: object) -> object:
        if not numerics.is_array(leaf):
            return leaf
        trains = numerics.is_inexact(leaf.dtype) and (trainable is None or trainable(path))
        cell = Param(leaf) if trains else State(leaf)
        give_name(cell, path)
        return cell

    wrapped = rebuild(pytree, to_cell)
    mark_stacked_cells(wrapped)
    return wrapped


def check_like(values: PyTree, found: Mapping[str, Cell], name: str, remedy: str) -> None:
    """Raises unless `values` is a dict with the keys of `found`, and the shapes of its cells."""
    given = set(values) if isinstance(values, Mapping) else set()
    if not isinstance(values, Mapping) or given != found.keys():
        raise ValueError(
            f"{name} must be a dict like {remedy}. Missing: {sorted(found.keys() - given)}. "
            f"Unexpected: {sorted(given - found.keys())}."
        )
    for path, cell in found.items():
        if jnp.shape(values[path]) != cell.shape:
            raise ValueError(
                f"{name}['{path}'] has shape {jnp.shape(values[path])}, but {describe(cell)} "
                f"has {cell.shape}."
            )
