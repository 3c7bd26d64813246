"""Copies of a tree with other things in place of some leaves. Ties survive; methods rebind."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from cellax.base import numerics
from cellax.base.types import PyTree
from cellax.core.nodes import COMPOSITE, Parts, join, kind_of
from cellax.core.opaque import Composite
from cellax.core.protocol import describe
from cellax.core.reach import reachable_cells
from cellax.core.view import View
from cellax.trees.ancestors import record_copy


def rebuild(tree: PyTree, new_leaf: Callable[[str, Any], Any]) -> PyTree:
    """A copy of `tree` with `new_leaf(path, leaf)` for each leaf."""
    return Copier(new_leaf).copy(tree, "")


def substitute(
    tree: PyTree, replacements: Mapping[int, object], *, snapshot: bool = False, rows: object = None
) -> PyTree:
    """A copy of `tree` with `replacements[id(leaf)]` for each leaf that has one.

    If the copy is of a stack's member, `rows` says which.
    """
    copier = Copier(lambda _, leaf: leaf, snapshot)
    copier.replacements, copier.rows = replacements, rows
    twin = copier.copy(tree, "")
    refuse_originals(twin, replacements, replacements.values())
    return twin


def refuse_originals(
    twin: PyTree, replaced: Container[int], allowed: Iterable[object] = ()
) -> None:
    """`allowed` may hold the cells that were replaced, as a view of them does."""
    for path, held in reachable_cells(twin, map(id, allowed)):
        if id(held) in replaced:
            raise TypeError(
                "A copy would go on using the original's "
                f"{describe(held)}, through '{path}': a function or plain object that holds on "
                "to it. Use a method, which a copy rebinds (cx.jit of one too), or a cx.Module. "
                "For the values alone, use cx.read(cx.cells(tree))."
            )


class Copier:
    def __init__(self, new_leaf: Callable[[str, Any], Any], snapshot: bool = False) -> None:
        self.new_leaf, self.snapshot = new_leaf, snapshot
        self.twins: dict[int, PyTree] = {}
        self.replacements: Mapping[int, object] = {}  # By id, for leaves and views.
        self.rows: object = None
        self.depth = 0

    def copy(self, node: PyTree, path: str) -> PyTree:
        if id(node) in self.replacements:
            return self.replacements[id(node)]
        if id(node) in self.twins and (self.depth or not numerics.is_array(node)):
            return self.twins[id(node)]
        if isinstance(node, Composite):
            return self._copy_composite(node, path)
        kind = kind_of(node)
        children = kind.children(node)
        if children is None:
            twin = self.new_leaf(path, node)
        else:
            twin = kind.rebuild(node, self._copies(children, path))
        # Within a module, one array in two places stands for a tie.
        if isinstance(node, View) or (self.depth and numerics.is_array(node)):
            self.twins[id(node)] = twin
        return twin

    def _copy_composite(self, node: Composite, path: str) -> Composite:
        # Made before its attributes, for a bound method among them leads back here.
        twin = self.twins[id(node)] = Composite.__new__(type(node))
        record_copy(node, twin, self.rows)
        if self.snapshot or hasattr(node, "_cx_snapshot"):
            object.__setattr__(twin, "_cx_snapshot", ())
        self.depth += 1
        children = self._copies(COMPOSITE.children(node), path)
        self.depth -= 1
        return COMPOSITE.rebuild(node, children, twin)

    def _copies(self, children: Parts, path: str) -> list[PyTree]:
        return [self.copy(child, join(path, name)) for name, child in children]
