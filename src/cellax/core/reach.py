"""Finding the cells and tracers that an object holds in any way, so that none is overlooked."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from cellax.base.numerics import is_traced
from cellax.core.cell import Cell
from cellax.core.nodes import LEAF, Parts, join, kind_of


def reachable(
    root: object, also: Container[int] = (), skipped: Iterable[int] = ()
) -> Iterator[tuple[str, Any]]:
    """The cells and tracers that `root` holds in any way, closures and plain objects included.

    `also` and `skipped` are the ids of further objects to find, and of objects not to look into.
    """
    seen: dict[int, object] = dict.fromkeys(skipped)
    pending: Parts = [("", root)]
    while pending:
        path, node = pending.pop()
        if id(node) in seen:
            continue
        seen[id(node)] = node
        kind = kind_of(node)
        if id(node) in also or (kind is LEAF and (isinstance(node, Cell) or is_traced(node))):
            yield path, node
        else:
            pending.extend((join(path, name), x) for name, x in reversed(kind.references(node)))


def reachable_cells(root: object, skipped: Iterable[int] = ()) -> Iterator[tuple[str, Cell]]:
    return ((path, x) for path, x in reachable(root, (), skipped) if isinstance(x, Cell))
