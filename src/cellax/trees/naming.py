"""Paths for the cells of a call, from the modules that the call has at hand."""

import contextlib
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from cellax.base.types import Args, Kwargs, PyTree
from cellax.core.cell import Cell
from cellax.core.nodes import join, variables_of
from cellax.core.protocol import source_of
from cellax.trees.calls import outermost_module
from cellax.trees.module import Module
from cellax.trees.paths import leaves

_DEPTH = 3  # Of functions that name functions: a step, its loss, and a helper of that.


def paths_in_call(
    fn: object, args: Args, kwargs: Kwargs, cells: Iterable[Cell | None]
) -> dict[Cell | None, str]:
    """The path of each cell that has one, in the outermost module, or else in the largest."""
    wanted, found = {cell for cell in cells if cell is not None}, dict[Cell | None, str]()
    for roots in [outermost_module()], [fn, *args, *kwargs.values()]:
        if len(found) < len(wanted):
            trees = {id(tree): (name, tree) for x in roots for name, tree in _trees("", x, _DEPTH)}
            for paths in sorted(itertools.starmap(_paths, trees.values()), key=len, reverse=True):
                found = {cell: path for cell, path in paths.items() if cell in wanted} | found
    return found


def _trees(name: str, value: Any, depth: int) -> Iterator[tuple[str, PyTree]]:
    """The trees that `value` is or refers to. All but modules get their variable's name."""
    if isinstance(value, Module):
        yield "", value
    elif isinstance(value, Cell) or _starts_with_cells(value):
        yield name, value
    elif isinstance(value, types.MethodType):
        is_ours = isinstance(value.__self__, Module)
        yield from _trees(name, value.__self__ if is_ours else value.__func__, depth)
    elif isinstance(value, functools.partial):
        for part in value.func, *value.args, *value.keywords.values():
            yield from _trees("", part, depth)
    elif callable(value) and depth and "__wrapped__" in getattr(value, "__dict__", ()):
        yield from _trees(name, value.__wrapped__, depth)
    elif isinstance(value, types.FunctionType) and depth:
        for variable, held in variables_of(value).items():
            yield from _trees(variable, held, depth - 1)


def _starts_with_cells(value: object, depth: int = 4) -> bool:
    """Checks only the first item of each container, since a list may be a whole data set."""
    if not isinstance(value, list | tuple | dict) or not depth:
        return isinstance(value, Cell | Module)
    first = next(iter(value.values() if isinstance(value, dict) else value), None)
    return _starts_with_cells(first, depth - 1)


def _paths(name: str, tree: PyTree) -> dict[Cell, str]:
    paths: dict[Cell, str] = {}
    with contextlib.suppress(ValueError):  # A tree with a cycle has no paths beyond it.
        for path, leaf in leaves(tree):
            if isinstance(leaf, Cell) and join(name, path):
                paths.setdefault(source_of(leaf), join(name, path))
    return paths
