"""What still uses the old node after `replace`: ties, optimisers, slow copies and views."""

import itertools
from collections.abc import Container, Iterator
from typing import Any

from cellax.base.types import PyTree
from cellax.base.warning import warn
from cellax.core.cell import Cell
from cellax.core.kinds import Rng
from cellax.core.nodes import join, references
from cellax.core.opaque import Composite, stood_for
from cellax.core.protocol import describe, source_of
from cellax.core.reach import reachable_cells
from cellax.core.view import View
from cellax.trees import paths
from cellax.trees.matching import are_alike
from cellax.trees.paths import node_at, nodes_along
from cellax.trees.stack.stack import Stack

_TIE_REMEDY = "Replace the tied cell itself, with tied=True, or pass tied=False to part the tie"
_USER_REMEDY = "Build that part anew for the copy, as it does not know the new node"


def check_dropped_cells(tree: PyTree, twin: PyTree, path: str, tied: bool | None) -> None:
    old, new = node_at(tree, path), node_at(twin, path)
    dropped = set(_cells_of(old).values())
    dropped -= {cell for _, cell in reachable_cells(new, skipped=[id(twin)] if path else [])}
    for user, cell, is_tie in _users(twin, dropped) if dropped else ():
        if is_tie and tied is False:
            continue
        can_follow = is_tie and not (tied and old is source_of(cell))
        remedy = _TIE_REMEDY if can_follow else _USER_REMEDY
        message = f"The new '{path}' lacks {describe(cell)}, which '{user}' still uses. {remedy}."
        if tied:
            raise ValueError(message)
        warn(message)
        return


def warn_of_old_settings(tree: PyTree, twin: PyTree, path: str) -> None:
    """A slow copy or view has settings of its own. We know it by the cells that it follows."""
    old, new = node_at(tree, path), node_at(twin, path)
    if _cells_of(old) or are_alike(old, new):
        return
    holders = ((at, node) for at, node in reversed(nodes_along(tree, path)) if _cells_of(node))
    at, holder = next(holders, ("", None))
    followed, follows = set(_cells_of(holder).values()), dict[Cell, Cell]()
    nodes = list(_with_slow_copies(twin, "", follows))
    by_path, setting = dict(nodes), path.removeprefix(f"{at}.")
    # A view that only sets `training` holds the very same cells.
    has_modes = any(paths.is_mode(at, node) for at, node in nodes)
    for leaf_path, leaf in nodes:
        source = source_of(leaf) if isinstance(leaf, Cell) else None
        if source is None or follows.get(source, source) not in followed:
            continue
        is_a_copy = isinstance(leaf, View) or leaf in follows
        for owner in itertools.accumulate(paths.parts_of(leaf_path), join, initial=""):
            kept, is_its_class = join(owner, setting), isinstance(holder, type(by_path.get(owner)))
            if not (is_its_class and kept in by_path and are_alike(by_path[kept], old)):
                continue
            if is_a_copy or (has_modes and set(_cells_of(by_path[owner]).values()) == followed):
                warn(
                    f"'{path}' is replaced, but a slow copy or view keeps the old value, at "
                    f"'{kept}'. Make that one anew from the new model, or pass tied=False to let "
                    "them differ."
                )
                return


def _cells_of(node: PyTree) -> dict[str, Cell]:
    """Without keys, which unrelated parts share."""
    found = paths.cell_paths(node).items()
    return {names[0]: source_of(cell) for cell, names in found if not isinstance(cell, Rng)}


def _with_slow_copies(
    tree: PyTree, path: str, follows: dict[Cell, Cell]
) -> Iterator[tuple[str, Any]]:
    """Every node, with the model inside a slow copy in its place. Fills `follows` as it goes."""
    nodes = paths.walk(tree, lambda _, x: isinstance(x, Cell) or stood_for(x) is not x, path)
    for at, node, _ in nodes:
        if stood_for(node) is node:
            yield at, node
        else:
            follows.update(node._cx_followers())
            yield from _with_slow_copies(node._cx_stands_for(), at, follows)


def _users(tree: PyTree, cells: Container[Cell]) -> Iterator[tuple[str, Cell, bool]]:
    """Each path that uses one of the cells, and whether as a tie and not through a closure."""
    nodes = list(paths.walk(tree))
    modules = {id(node) for _, node, _ in nodes if isinstance(node, Composite)}
    for path, node, children in nodes:
        if isinstance(node, Cell):
            if source_of(node) in cells:
                yield path, node, True
        elif children is None or (isinstance(node, Composite) and not isinstance(node, Stack)):
            listed = {id(child) for _, child in children or ()}
            unlisted = [held for _, held in references(node) if id(held) not in listed]
            for _, cell in reachable_cells(unlisted, modules) if unlisted else ():
                if cell in cells:
                    yield path, cell, False
