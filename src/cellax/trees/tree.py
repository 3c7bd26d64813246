"""Trees of cells: listing them, reading and writing them whole, and making them from arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp

from cellax.core import numerics, refs
from cellax.core.cell import Cell
from cellax.core.kinds import Param, State
from cellax.core.opaque import view_of
from cellax.core.reach import join
from cellax.trees import paths
from cellax.trees.copying import rebuild, substitute

CellT = TypeVar("CellT", bound=Cell)


@overload
def cells(tree: Any) -> dict[str, Cell]: ...


@overload
def cells(tree: Any, kind: type[CellT]) -> dict[str, CellT]: ...


def cells(tree: Any, kind: Any = Cell) -> dict[str, Any]:
    """The cells of `tree` that are a `kind`, by dotted path. A tied cell comes once.

    >>> w = cx.Param(1.0)
    >>> cx.cells({"layers": [w, w], "steps": cx.State(0)})
    {'layers.0': Param(float32[]), 'steps': State(int32[])}
    """
    return {names[0]: cell for cell, names in cell_paths(tree).items() if isinstance(cell, kind)}


def cell_paths(tree: Any) -> dict[Cell, list[str]]:
    """Each cell of `tree` with all its paths."""
    found: dict[Cell, list[str]] = {}
    by_path: dict[str, Cell] = {}
    for path, leaf in paths.leaves(tree):
        if isinstance(leaf, Cell):
            if by_path.setdefault(path, leaf) is not leaf:
                raise ValueError(
                    f"{by_path[path]._describe()} and {leaf._describe()} both have the path "
                    f"'{path}'. Rename one of the keys or attributes that lead to them."
                )
            found.setdefault(leaf, []).append(path)
    return found


def read(tree: Any) -> Any:
    """A snapshot of `tree`: the same structure, with arrays in place of cells.

    >>> cx.read({"steps": cx.State(3), "name": "run"})
    {'steps': Array(3, dtype=int32), 'name': 'run'}
    """
    tree = view_of(tree)
    found = cell_paths(tree)
    with refs.turn(cell._live_ref() for cell in found):
        values = {id(cell): cell.get() for cell in found}
    return substitute(tree, values, snapshot=True)


def write(tree: Any, values: Any) -> None:
    """The reverse of `read`. `values` has the structure of `tree`, or is a dict by path.

    It checks every value before it writes any.

    >>> tree = {"layer": {"w": cx.Param(1.0)}}
    >>> cx.write(tree, {"layer.w": 2.0})
    >>> print(tree["layer"]["w"][...])
    2.0
    """
    targets, given, problem = _matched(tree, values)
    if problem and view_of(tree) is not tree:
        targets, given, problem = _matched(view_of(tree), values)
    if problem:
        raise ValueError(f"The values do not match the tree. {problem}")
    pairs = [(cell, _agreed_value(cell, names, given)) for cell, names in targets.items()]
    refs.store_all([cell._live_ref() for cell, _ in pairs], [value for _, value in pairs])


def _matched(tree: Any, values: Any) -> tuple[dict[Cell, list[str]], dict[str, Any], str | None]:
    """The cells, the values by path, and what keeps them from fitting each other."""
    targets, present = cell_paths(tree), dict(paths.leaves(tree))
    given: dict[str, Any] = {}
    _gather(values, "", {name for names in targets.values() for name in names}, given)

    def would_be_lost(path: str, value: Any) -> bool:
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


def _gather(node: Any, path: str, wanted: set[str], found: dict[str, Any]) -> None:
    """Collects values by path. A list at a cell's path is that cell's value."""
    children = None if path in wanted and isinstance(node, list | tuple) else paths.branches(node)
    if children is None:
        found[path] = node
    for name, child in children or ():
        _gather(child, join(path, name), wanted, found)


def _agreed_value(cell: Cell, names: Iterable[str], given: dict[str, Any]) -> jax.Array:
    """The one value for a cell, which may have been given under several of its paths."""
    first, *others = (name for name in names if name in given)
    value = cell._conform(given[first])
    for name in others:
        if given[name] is not given[first] and not numerics.same_bits(
            value, cell._conform(given[name])
        ):
            raise ValueError(
                f"'{first}' and '{name}' are one tied cell, {cell._describe()}, but got different "
                "values. Give it one value, or use two cells."
            )
    return value


def wrap(pytree: Any, *, trainable: Callable[[str], bool] | None = None) -> Any:
    """`pytree` with a `Param` for each trainable float or complex array, else a `State`.

    >>> cx.wrap({"w": jnp.ones(2), "mean": jnp.zeros(2)}, trainable=lambda path: path == "w")
    {'w': Param(float32[2]), 'mean': State(float32[2])}
    """

    def to_cell(path: str, leaf: Any) -> Any:
        if not numerics.is_array(leaf):
            return leaf
        trains = numerics.is_inexact(leaf.dtype) and (trainable is None or trainable(path))
        cell = Param(leaf) if trains else State(leaf)
        cell._name = path or None
        return cell

    return rebuild(pytree, to_cell)


def check_like(values: Any, found: Mapping[str, Cell], name: str, remedy: str) -> None:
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
                f"{name}['{path}'] has shape {jnp.shape(values[path])}, but {cell._describe()} "
                f"has {cell.shape}."
            )
