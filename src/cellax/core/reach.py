"""Finding the cells and tracers that an object holds in any way, so that none is overlooked."""

import dis
import functools
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from cellax.core import numerics
from cellax.core.cell import Cell
from cellax.core.kinds import Narrowed
from cellax.core.opaque import Composite, attributes

Parts = list[tuple[str, Any]]

ATOMS = (str, bytes, int, float, complex, Cell, np.ndarray, np.generic, jax.Array)
_NOT_SEARCHED = (*ATOMS, type, types.ModuleType, jax.core.Tracer, type(None))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def reachable(
    root: Any, also: Container[int] = (), skipped: Iterable[int] = ()
) -> Iterator[tuple[str, Any]]:
    """The cells and tracers that `root` holds in any way, closures and plain objects included.

    `also` and `skipped` are the ids of further objects to find, and of objects not to look into.
    """
    seen: dict[int, Any] = dict.fromkeys(skipped)
    pending: Parts = [("", root)]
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


def holdings(node: Any) -> Parts:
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
