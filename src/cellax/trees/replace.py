"""`replace`: a copy of a tree with one node changed, sharing every other cell."""

from collections.abc import Callable
from typing import Any, TypeVar

from cellax.core.nodes import Parts, branches, join
from cellax.core.opaque import Composite
from cellax.core.reach import reachable
from cellax.core.types import PyTree
from cellax.trees.copying import Copier
from cellax.trees.module import Module
from cellax.trees.stack import Stack

T = TypeVar("T")


def replace(tree: T, path: str, fn: Callable[[Any], PyTree]) -> T:
    """A copy of `tree` with `fn(node)` in place of the node at `path`. Other cells are shared.

    Through a `Stack`, `fn` runs once for each member. This is how adapters go into a model.

    >>> stack = cx.Stack(lambda: {"w": cx.Param(1.0)}, 3)
    >>> adapted = cx.replace(stack, "w", lambda w: {"base": w, "extra": cx.Param(0.0)})
    >>> cx.cells(adapted)
    {'w.base': Param(float32[3]), 'w.extra': Param(float32[3])}
    >>> cx.cells(adapted)["w.base"] is stack.w
    True
    """
    trail = _trail(tree, "", path)
    if trail[-1][0] != path:
        nearest, node = trail[-1]
        names = [join(nearest, name) for name, _ in branches(node) or ()]
        raise ValueError(f"There is no node at '{path}'. Nearby are {names[:20]}.")
    parents = {id(node): at for at, node in trail if at != path and isinstance(node, Composite)}
    replacer = _Replacer(path, fn, parents)
    twin = replacer.copy(tree, "")
    if not replacer.made:
        raise ValueError(
            f"'{path}' lies within a slow copy or a wrapper. Replace it in the source."
        )
    for at, held in reachable(twin, parents, map(id, replacer.made)):
        if id(held) in parents:
            raise TypeError(
                f"The copy would go on using the original {type(held).__name__}, through '{at}': "
                "a function that closes over it. Use a method, which a copy rebinds."
            )
    return twin


def _trail(node: PyTree, path: str, target: str) -> Parts:
    """The nodes on the way to `target`, as far as it can be followed."""
    for name, child in () if path == target else branches(node) or ():
        inner = join(path, name)
        if not inner or f"{target}.".startswith(f"{inner}."):
            return [(path, node), *_trail(child, inner, target)]
    return [(path, node)]


class _Replacer(Copier):
    """Copies the target's parents, wherever else they stand too, and shares other modules."""

    def __init__(self, target: str, fn: Callable[[Any], Any], parents: dict[int, str]) -> None:
        super().__init__(lambda _, leaf: leaf)
        self.target, self.fn, self.parents = target, fn, parents
        self.made: list[PyTree] = []

    def copy(self, node: PyTree, path: str) -> PyTree:
        path = self.parents.get(id(node), path)
        if path == self.target:
            self.made = self.made or [self.fn(node)]
            return self.made[0]
        if id(node) in self.parents and isinstance(node, Stack):
            rest = self.target.removeprefix(f"{path}.")
            self.made = self.made or [node._changed(lambda member: replace(member, rest, self.fn))]
            return self.made[0]
        is_shared = isinstance(node, Module) and id(node) not in self.parents
        return node if is_shared else super().copy(node, path)
