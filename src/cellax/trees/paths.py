"""Walking trees, and the paths that name their leaves."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

from cellax.arguments.checks import check_instance
from cellax.base.messages import refuse
from cellax.base.types import PyTree
from cellax.base.warning import warn
from cellax.core.cell import Cell
from cellax.core.nodes import Parts, branches, join
from cellax.core.opaque import Composite
from cellax.core.protocol import describe, is_part, source_of, stack_depths, views_in
from cellax.core.view import View

CellT = TypeVar("CellT", bound=Cell)


@overload
def cells(tree: PyTree) -> dict[str, Cell]: ...


@overload
def cells(tree: PyTree, kind: type[CellT]) -> dict[str, CellT]: ...


def cells(tree: PyTree, kind: type[Cell] = Cell) -> dict[str, Any]:
    """The cells of `tree` that are a `kind`, by dotted path. A tied cell comes once.

    >>> w = cx.Param(1.0)
    >>> cx.cells({"layers": [w, w], "steps": cx.State(0)})
    {'layers.0': Param(float32[]), 'steps': State(int32[])}
    """
    check_instance("tree", tree)
    _check_kind(kind)
    return {names[0]: cell for cell, names in cell_paths(tree).items() if isinstance(cell, kind)}


def _check_kind(kind: type[Cell]) -> None:
    wanted = "a class of cell, such as cx.Param, or a tuple of those"
    try:
        isinstance(None, kind)
    except TypeError:
        refuse("kind", kind, wanted)
    if isinstance(kind, type) and issubclass(kind, Composite):
        warn(f"kind takes {wanted}. No cell is a {kind.__name__}.")


def cell_paths(tree: PyTree) -> dict[Cell, list[str]]:
    """Each cell of `tree` with all its paths."""
    found: dict[Cell, list[str]] = {}
    by_path: dict[str, Cell] = {}
    for path, leaf in leaves(tree):
        if isinstance(leaf, Cell):
            if by_path.setdefault(path, leaf) is not leaf:
                raise ValueError(
                    f"{describe(by_path[path])} and {describe(leaf)} both have the path "
                    f"'{path}'. Rename one of the keys or attributes that lead to them."
                )
            found.setdefault(leaf, []).append(path)
    # Rows that are kept beside their stack are not listed twice.
    for rows in [cell for cell in found if is_part(cell)]:
        if any(wider in found for wider in [*views_in(rows), source_of(rows)][1:]):
            del found[rows]
    return found


def unlisted_views(tree: PyTree) -> dict[str, View]:
    """The views in `tree` for which `cells` lists the source, by path."""
    found = leaves(tree, lambda _, node: isinstance(node, Cell))
    return {p: x for p, x in found if isinstance(x, View) and not is_part(x)}


def walk(
    node: PyTree,
    is_leaf: Callable[[str, object], bool] = lambda path, node: False,
    path: str = "",
    enclosing: tuple[int, ...] = (),
) -> Iterator[tuple[str, Any, Parts | None]]:
    """Every node with its path and its branches, parents first. One in two places comes twice."""
    children = None if is_leaf(path, node) else branches(node)
    if children is not None and id(node) in enclosing:
        raise ValueError(
            f"'{path}' leads back to a {type(node).__name__} that contains it. A tree of cells "
            "cannot have a cycle: give the child only the cells that it needs."
        )
    yield path, node, children
    for name, child in children or ():
        yield from walk(child, is_leaf, join(path, name), (*enclosing, id(node)))


def leaves(
    tree: PyTree, is_leaf: Callable[[str, object], bool] = lambda path, node: False
) -> Iterator[tuple[str, Any]]:
    return ((path, node) for path, node, children in walk(tree, is_leaf) if children is None)


def parts_of(path: str) -> list[str]:
    return path.split(".") if path else []


def is_mode(path: str, leaf: object) -> bool:
    """Whether this is what `view(training=...)` adds to a module."""
    return isinstance(leaf, bool) and parts_of(path)[-1:] == ["training"]


def member_path(cell: Cell, path: str, index: tuple[int, ...]) -> str:
    """The path that one member's part of a stacked cell would have if the stacks were lists."""
    parts = parts_of(path)
    length = len(parts)
    for number, depth in reversed(list(zip(index, stack_depths(cell, path), strict=True))):
        parts.insert(max(length - depth, 0), str(number))
    return ".".join(parts)


def nodes_along(node: PyTree, target: str, path: str = "") -> Parts:
    """The nodes on the way to the path `target`, as far as it can be followed."""
    for name, child in () if path == target else branches(node) or ():
        inner = join(path, name)
        if not inner or f"{target}.".startswith(f"{inner}."):
            return [(path, node), *nodes_along(child, target, inner)]
    return [(path, node)]


def node_at(tree: PyTree, path: str) -> PyTree:
    return nodes_along(tree, path)[-1][1]
