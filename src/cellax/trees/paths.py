"""Walking trees, and the paths that name their leaves."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import jax

from cellax.core.kinds import Narrowed
from cellax.core.opaque import Composite
from cellax.core.reach import ATOMS, Parts, join
from cellax.trees.frozen import DICTS, LISTS


def branches(node: Any) -> Parts | None:
    """The named children of `node` in the order of assignment, or None for a leaf."""
    if isinstance(node, Composite):
        return list(node._cx_parts().items())
    if isinstance(node, ATOMS):
        return None
    if type(node) in DICTS:
        return [(str(key), child) for key, child in node.items()]
    if type(node) in LISTS or type(node) is tuple:
        return [(str(i), child) for i, child in enumerate(node)]
    # A module stays in sight behind `functools.partial`, `jax.jit` and the like.
    inner = node.func if isinstance(node, functools.partial) else _unwrapped(node)
    if isinstance(inner, Composite):
        return [("", inner)]
    return pytree_level(node)[0]


def _unwrapped(node: Any) -> Any:
    while not isinstance(node, Composite | types.MethodType):
        if "__wrapped__" not in getattr(node, "__dict__", ()):
            break
        node = node.__wrapped__
    return node


def pytree_level(node: Any) -> tuple[Parts | None, Any]:
    """One level of a pytree node of any type, and the structure that puts it back together."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if pairs and pairs[0][1] is node:
        return None, structure
    return [(jax.tree_util.keystr(keys, simple=True), child) for keys, child in pairs], structure


def leaves(node: Any, path: str = "", enclosing: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every leaf with its path. One that stands in two places comes twice."""
    children = branches(node)
    if children is None:
        yield path, node._kept if isinstance(node, Narrowed) else node
        return
    if id(node) in enclosing:
        raise ValueError(
            f"'{path}' leads back to a {type(node).__name__} that contains it. A tree of cells "
            "cannot have a cycle: give the child only the cells that it needs."
        )
    for name, child in children:
        yield from leaves(child, join(path, name), (*enclosing, id(node)))
