"""Warnings for what a tree holds, but a call on it would leave out."""

import collections
import itertools
import types
from collections.abc import Iterator, Mapping

from cellax.base.numerics import is_array
from cellax.base.types import PyTree
from cellax.base.warning import warn
from cellax.core.cell import Cell
from cellax.core.nodes import LEAF, Parts, branches, join, kind_of, references
from cellax.core.opaque import Composite, hides_arrays, is_opaque
from cellax.core.protocol import describe, source_of
from cellax.trees import paths

# An attribute may be a whole data set, so the search is bounded: in the items of one container,
# in the objects of one class, and in all that lies within one object.
_MOST_ITEMS, _MOST_OF_A_CLASS, _MOST_VISITS = 100, 100, 2000
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_MOST_NAMED = 5


def warn_of_hidden_cells(tree: PyTree, action: str, kind: type[Cell] = Cell) -> None:
    """For cells in the attributes of a plain object, which have no path."""
    leaves = list(paths.leaves(tree))
    listed = {id(source_of(leaf)) for _, leaf in leaves if isinstance(leaf, Cell)}
    counts = collections.Counter[type]()
    for path, leaf in leaves:
        counts[type(leaf)] += 1
        if isinstance(leaf, Cell) or kind_of(leaf) is LEAF or counts[type(leaf)] > _MOST_OF_A_CLASS:
            continue
        for inner, cell in _cells_within(leaf, path):
            if isinstance(cell, kind) and id(cell) not in listed:
                name = type(leaf).__name__
                warn(
                    f"{action} leaves out {describe(cell)}, at '{inner}', since it cannot see into "
                    f"a plain {name}. Let the class inherit from cx.Module, or keep the cell in a "
                    "module, list or dict."
                )
                return


def _cells_within(root: object, path: str) -> Iterator[tuple[str, Cell]]:
    """Searches breadth first. It skips functions, which may use a model that they do not own."""
    pending, seen = collections.deque([(path, root)]), dict[int, object]()
    while pending and len(seen) < _MOST_VISITS:
        path, node = pending.popleft()
        if id(node) not in seen:
            seen[id(node)] = node
            if isinstance(node, Cell) and kind_of(node) is LEAF:
                yield path, node
            parts = [(join(path, name), x) for name, x in _first_parts(node)]
            pending.extend(p for p in parts if isinstance(p[1], Cell) or kind_of(p[1]) is not LEAF)


def _first_parts(node: object) -> Parts:
    if isinstance(node, types.FunctionType | types.MethodType):
        return []
    if isinstance(node, Composite):
        return branches(node) or []
    if isinstance(node, dict):
        return references(dict(itertools.islice(node.items(), _MOST_ITEMS)))
    if isinstance(node, _SEQUENCES):
        return references(list(itertools.islice(node, _MOST_ITEMS)))
    return references(node)


def warn_of_plain_values(tree: PyTree, action: str) -> None:
    """For arrays and numbers beside the modules. Within one, they are constants of the model."""
    outside = paths.leaves(tree, lambda _, node: isinstance(node, Composite))
    lost = [path for path, x in outside if is_array(x) or (is_opaque(x) and not hides_arrays(x))]
    if isinstance(tree, Mapping | list | tuple):
        lost += [name for name, x in branches(tree) or () if type(x) in (bool, int, float, complex)]
    if lost:
        names = ", ".join(f"'{path}'" for path in lost[:_MOST_NAMED])
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        warn(
            f"{action} leaves out {names}{more}, since only cells go into a file. Keep a number in "
            "a cx.State, a key in a cx.Rng, and give arrays to cx.wrap."
        )
