"""Walking trees: the paths that name their leaves, and all else that they can reach."""

import dis
import functools
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from cellax.core import numerics
from cellax.core.cell import Cell
from cellax.core.frozen import DICTS, LISTS
from cellax.core.kinds import Narrowed
from cellax.core.opaque import Composite, attributes

Branches = list[tuple[str, Any]]

_ATOMS = (str, bytes, int, float, complex, Cell, np.ndarray, np.generic, jax.Array)
_NOT_SEARCHED = (*_ATOMS, type, types.ModuleType, jax.core.Tracer, type(None))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def branches(node: Any) -> Branches | None:
    """The named children of `node` in the order of assignment, or None for a leaf."""
    if isinstance(node, Composite):
        return list(node._cx_parts().items())
    if isinstance(node, _ATOMS):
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


def pytree_level(node: Any) -> tuple[Branches | None, Any]:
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


def reachable(
    root: Any, also: Container[int] = (), skipped: Iterable[int] = ()
) -> Iterator[tuple[str, Any]]:
    """The cells and tracers that `root` holds in any way, closures and plain objects included.

    `also` and `skipped` are the ids of further objects to find, and of objects not to look into.
    """
    seen: dict[int, Any] = dict.fromkeys(skipped)
    pending: Branches = [("", root)]
    while pending:
        path, node = pending.pop()
        if id(node) in seen:
            continue
        seen[id(node)] = node
        if isinstance(node, Narrowed):
            pending.append((path, node._kept))
        elif isinstance(node, Cell) or numerics.is_traced(node) or id(node) in also:
            yield path, node
        elif not isinstance(node, _NOT_SEARCHED):
            pending.extend((join(path, name), held) for name, held in reversed(holdings(node)))


def holdings(node: Any) -> Branches:
    """What an object refers to, short of its class and its module's globals."""
    if isinstance(node, dict):
        return [(str(key), value) for key, value in node.items()]
    if isinstance(node, list | tuple | set | frozenset):
        return [(str(i), item) for i, item in enumerate(node)]
    if isinstance(node, types.MethodType):
        return [("", node.__self__), ("", node.__func__)]
    if isinstance(node, functools.partial):
        return [("", node.func), ("", node.args), ("", node.keywords)]
    if isinstance(node, types.FunctionType):
        defaults = [("", node.__defaults__), ("", node.__kwdefaults__)]
        return [*variables_of(node).items(), *defaults, *vars(node).items()]
    return list(attributes(node).items())


def variables_of(function: types.FunctionType) -> dict[str, Any]:
    """A function's closure, and the cells and modules among the globals that it names."""
    found = {
        name: value
        for name in function.__code__.co_names
        if isinstance(value := function.__globals__.get(name), Cell | Composite)
    }
    if found:  # Those names include attributes.
        loaded = {i.argval for i in dis.get_instructions(function) if i.opname == "LOAD_GLOBAL"}
        found = {name: value for name, value in found.items() if name in loaded}
    for name, box in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = box.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    return found
