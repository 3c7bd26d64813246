"""Copies of a tree with other things in place of some leaves. Ties survive; methods rebind."""

import functools
import types
from collections.abc import Callable, Container, Mapping
from typing import Any

from cellax.core import numerics
from cellax.core.cell import Cell
from cellax.core.kinds import Narrowed
from cellax.core.opaque import Composite
from cellax.core.reach import holdings, join, reachable
from cellax.trees import paths
from cellax.trees.frozen import DICTS, LISTS, FrozenDict

IS_SNAPSHOT = "is snapshot"  # In the memo of each module that `read` made, and of its copies.


def rebuild(tree: Any, new_leaf: Callable[[str, Any], Any]) -> Any:
    """A copy of `tree` with `new_leaf(path, leaf)` for each leaf."""
    return Copier(new_leaf).copy(tree, "")


def substitute(tree: Any, replacements: Mapping[int, Any], *, snapshot: bool = False) -> Any:
    """A copy of `tree` with `replacements[id(leaf)]` for each leaf that has one."""
    twin = Copier(lambda _, leaf: replacements.get(id(leaf), leaf), snapshot).copy(tree, "")
    refuse_originals(twin, replacements)
    return twin


def refuse_originals(twin: Any, replaced: Container[int]) -> None:
    for path, held in reachable(twin):
        if isinstance(held, Cell) and id(held) in replaced:
            raise TypeError(
                "A copy would go on using the original's "
                f"{held._describe()}, through '{path}': a function or plain object that holds on "
                "to it. Use a method, which a copy rebinds (cx.jit of one too), or a cx.Module. "
                "For the values alone, use cx.read(cx.cells(tree))."
            )


class Copier:
    def __init__(self, new_leaf: Callable[[str, Any], Any], snapshot: bool = False) -> None:
        self.new_leaf, self.snapshot = new_leaf, snapshot
        self.twins: dict[int, Any] = {}
        self.depth = 0

    def copy(self, node: Any, path: str) -> Any:
        if isinstance(node, Composite):
            return self.copy_composite(node, path)
        if isinstance(node, Narrowed):
            kept = self.copy(node._kept, path)
            twin = Narrowed(kept, node.dtype) if isinstance(kept, Cell) else kept.astype(node.dtype)
            return self.twins.setdefault(id(node), twin)
        if type(node) in DICTS:
            twin = {} if type(node) is FrozenDict else node.copy()
            twin.update({key: self.copy(v, join(path, str(key))) for key, v in node.items()})
            return twin
        if type(node) in LISTS:
            return [self.copy(item, join(path, str(i))) for i, item in enumerate(node)]
        if isinstance(node, types.MethodType):
            return types.MethodType(node.__func__, self.copy(node.__self__, path))
        if type(node) is functools.partial:
            func, args, keywords = (self.copy(v, path) for _, v in holdings(node))
            return functools.partial(func, *args, **keywords)
        if isinstance(node, Cell):
            return self.new_leaf(path, node)
        children, structure = paths.pytree_level(node)
        if children is None and self.depth and numerics.is_array(node):
            # Within a module, one array in two places stands for a tie.
            if id(node) not in self.twins:
                self.twins[id(node)] = self.new_leaf(path, node)
            return self.twins[id(node)]
        if children is None:
            return self.new_leaf(path, node)
        return structure.unflatten([self.copy(v, join(path, name)) for name, v in children])

    def copy_composite(self, node: Composite, path: str) -> Composite:
        if id(node) not in self.twins:
            # Made before its attributes, for a bound method among them leads back here.
            twin = self.twins[id(node)] = Composite.__new__(type(node))
            if self.snapshot or IS_SNAPSHOT in node._cx_memo:
                twin._cx_memo[IS_SNAPSHOT] = True
            passed_through = node._cx_parts().get("")
            self.depth += 1
            state = {
                name: self.copy(value, path if value is passed_through else join(path, name))
                for name, value in node.__getstate__().items()
            }
            self.depth -= 1
            twin.__setstate__(state)
        return self.twins[id(node)]
