"""`replace`: a copy of a tree with one node changed, sharing every other cell."""

import collections
import functools
from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple

from cellax.arguments.checks import check_callback, check_flag, check_instance, check_type
from cellax.base.types import PyTree, T
from cellax.core.cell import Cell
from cellax.core.nodes import branches, join
from cellax.core.opaque import Composite
from cellax.core.reach import reachable, reachable_cells
from cellax.trees import paths
from cellax.trees.copying import Copier
from cellax.trees.left_behind import check_dropped_cells, warn_of_old_settings
from cellax.trees.module import Module
from cellax.trees.paths import node_at, nodes_along
from cellax.trees.patterns import Listed, Pattern, listed_nodes
from cellax.trees.stack.stack import Stack
from cellax.trees.views import viewed_like

Change = Callable[[Any], PyTree]


def replace(tree: T, path: str, fn: Change, *, tied: bool | None = None) -> T:
    """A copy of `tree` with `fn(node)` in place of the node at `path`. Other cells are shared.

    Through a `Stack`, `fn` runs once for each member. This is how adapters go into a model.

    Args:
        tree: It stays as it is, but for what `fn` writes to its cells.
        path: As `cells` gives them, or the start of one. Or a pattern, of which each outermost
            match is replaced: `*` stands for one part, such as every member of a stack, and `**`
            for any number.
        fn: Makes the new node from the old.
        tied: If True, the new node stands wherever the old one stood, and to drop a cell that is
            still used elsewhere raises. A view of the old cell becomes a view of the new node.
            Else it stands only at `path`, and such a cell causes a warning, but for a tie if this
            is False. So does a setting that a slow copy or view keeps, unless this is False.

    >>> stack = cx.Stack(lambda: {"w": cx.Param(1.0)}, 3)
    >>> adapted = cx.replace(stack, "w", lambda w: {"base": w, "extra": cx.Param(0.0)})
    >>> cx.cells(adapted)
    {'w.base': Param(float32[3]), 'w.extra': Param(float32[3])}
    >>> cx.cells(adapted)["w.base"] is stack.w
    True
    """
    check_instance("tree", tree)
    check_type("path", path, str, "a string such as 'layers.0.weight'")
    check_callback("fn", fn, "old_node", "new_node")
    check_flag("tied", tied, "whether the new node stands wherever the old one stood")
    pattern, twin = Pattern(path), tree
    is_missing = nodes_along(tree, path)[-1][0] != path
    found = (is_missing and _matches(tree, pattern, tied)) or [_Match(path, 0, bool(tied))]
    for at, depth, everywhere in found:
        change = functools.partial(_of_members, fn, depth)
        twin = (
            _replace_all(twin, at, change) if everywhere else _replace_one(twin, at, change, False)
        )
    for at, _, _ in found:
        check_dropped_cells(tree, twin, at, tied)
        if tied is not False:
            warn_of_old_settings(tree, twin, at)
    return twin


class _Match(NamedTuple):
    path: str  # As `cells` gives them.
    depth: int  # How many stacks there lie between that node and the members that match.
    everywhere: bool  # Whether the new node is to stand wherever the old one stood.


def _matches(tree: PyTree, pattern: Pattern, tied: bool | None) -> list[_Match]:
    """Each outermost match, once. A tie stays one if all its places match."""
    nodes = list(listed_nodes(tree))
    outermost: list[Listed] = []
    for listed in nodes:
        if pattern.picks_a_member(listed.numbered):
            raise ValueError(
                f"'{pattern.text}' picks a member of a Stack, whose members must stay alike. "
                f"Replace them all, with '{listed.numbered}', or hold them in a list."
            )
        is_inside = outermost and f"{listed.numbered}.".startswith(f"{outermost[-1].numbered}.")
        if pattern.matches(listed.numbered) and not is_inside:
            outermost.append(listed)
    if pattern.has_wildcards and not outermost:
        raise pattern.missed(dict.fromkeys(listed.numbered for listed in nodes))
    places = collections.Counter(id(listed.node) for listed in nodes)
    places.subtract(id(listed.node) for listed in outermost)
    found: dict[Hashable, _Match] = {}
    for _, path, depth, node in outermost:
        is_tie = isinstance(node, Cell | Composite) and not depth
        everywhere = bool(tied) or (tied is None and is_tie and not places[id(node)])
        # A module that stands in two places has its parts replaced in both at once.
        holders = [x for x in nodes_along(tree, path)[:-1] if isinstance(x[1], Composite)]
        at, holder = holders[-1] if holders else ("", None)
        key = id(node) if everywhere and is_tie else (id(holder), path.removeprefix(at))
        found.setdefault(key, _Match(path, depth, everywhere))
    return list(found.values())


def _of_members(fn: Change, depth: int, node: PyTree) -> PyTree:
    return node._changed(functools.partial(_of_members, fn, depth - 1)) if depth else fn(node)


def _replace_all(tree: T, path: str, fn: Change) -> T:
    twin, along = _replace_one(tree, path, fn, True), nodes_along(tree, path)
    old = along[-1][1]
    is_in_a_stack = any(isinstance(node, Stack) for _, node in along[:-1])
    # Equal numbers, or two empty tuples, may be one object without being a tie.
    if not is_in_a_stack and (isinstance(old, Composite) or any(reachable_cells(old))):
        new = node_at(twin, path)
        for other, node, _ in paths.walk(tree):
            if node is old and node_at(twin, other) is not new:
                there = node_at(tree, other)
                is_view = isinstance(there, Cell) and there is not old
                seen = viewed_like(there, new) if is_view else new
                twin = _replace_one(twin, other, _constant(seen), False)
    return twin


def _constant(node: PyTree) -> Change:
    return lambda _: node


def _replace_one(tree: T, path: str, fn: Change, tied_in_members: bool) -> T:
    along = nodes_along(tree, path)
    if along[-1][0] != path:
        nearest, node = along[-1]
        names = [join(nearest, name) for name, _ in branches(node) or () if name[:1] != "_"]
        raise ValueError(f"There is no node at '{path}'. Nearby are {names[:20]}.")
    parents = {id(node): at for at, node in along if at != path and isinstance(node, Composite)}
    # A parent may also stand within other modules, which then need a copy too.
    parent_paths = [at for at, node, _ in paths.walk(tree) if id(node) in parents]
    holders = {id(node) for at in parent_paths for _, node in nodes_along(tree, at)} | set(parents)
    if path and isinstance(owner := along[-2][1], Composite):
        fn = functools.partial(_checked, owner, path.rpartition(".")[2], fn)
    replacer = _Replacer(path, fn, parents, holders, tied_in_members)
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


def _checked(owner: Composite, name: str, fn: Change, node: PyTree) -> PyTree:
    return owner._cx_checked(name, fn(node))


class _Replacer(Copier):
    """Copies the target's parents, wherever else they stand too, and shares other modules."""

    def __init__(
        self, target: str, fn: Change, parents: dict[int, str], holders: Container[int], tied: bool
    ) -> None:
        super().__init__(lambda _, leaf: leaf)
        self.target, self.fn, self.parents, self.tied = target, fn, parents, tied
        self.holders = holders
        self.made: list[PyTree] = []

    def copy(self, node: PyTree, path: str) -> PyTree:
        path = self.parents.get(id(node), path)
        if path == self.target:
            self.made = self.made or [self.fn(node)]
            return self.made[0]
        if id(node) in self.parents and isinstance(node, Stack):
            rest = self.target.removeprefix(f"{path}.")
            self.made = self.made or [node._changed(lambda member: self._within(member, rest))]
            return self.made[0]
        is_shared = isinstance(node, Module) and id(node) not in self.holders
        return node if is_shared else super().copy(node, path)

    def _within(self, member: PyTree, path: str) -> PyTree:
        if self.tied:
            return _replace_all(member, path, self.fn)
        return _replace_one(member, path, self.fn, False)
