"""A table of the modules in a traced step, with their parameters, bytes and FLOPs."""

import collections
import functools
from collections.abc import Iterator, Mapping

from jax.extend.core import ClosedJaxpr

from cellax.base.types import PyTree
from cellax.core.kinds import Param
from cellax.core.nodes import join, references
from cellax.core.protocol import source_of
from cellax.program.flops import counted_equations
from cellax.program.primitives import all_equations
from cellax.trees import paths
from cellax.trees.ancestors import ancestors_of, living_ancestor
from cellax.trees.calls import CallStack
from cellax.trees.module import Module

_HEADER = ("Path", "Class", "Parameters", "Bytes", "FLOPs")


def summary(program: ClosedJaxpr, variables: Mapping[str, PyTree]) -> str:
    """Each row includes the modules below it. `variables` give the outermost ones their names."""
    roots = _outermost([*_modules_among(variables), *_modules_that_ran(program)])
    rows: dict[object, tuple[str, Module, tuple[object, ...]]] = {}
    for name, root in roots:
        above: list[tuple[str, object]] = []
        for path, node, _ in paths.walk(root, path=name if len(roots) > 1 else ""):
            if isinstance(node, Module) and (token := ancestors_of(node)[-1][0]) not in rows:
                above = [*(x for x in above if _is_within(path, x[0])), (path, token)]
                rows[token] = path, node, tuple(token for _, token in above)

    flops, total = collections.Counter[object](), 0
    for eqn, around, count in counted_equations(program):
        calls = functools.reduce(CallStack.at, (*around, eqn), CallStack()).calls
        tokens = (token for call in reversed(calls) for token, _ in reversed(call.ancestors))
        if row := next(filter(None, map(rows.get, tokens)), None):
            flops.update(dict.fromkeys(row[2], count))
        total += count

    lines = [
        (path or "(root)", type(module).__name__, *_figures(module, flops[token]))
        for token, (path, module, _) in rows.items()
    ]
    return _table([_HEADER, *lines, ("Total", "", *_figures([root for _, root in roots], total))])


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def _modules_among(variables: Mapping[str, PyTree]) -> Iterator[tuple[str, Module]]:
    seen: dict[int, object] = {}
    pending = collections.deque(variables.items())
    while pending:
        path, node = pending.popleft()
        if isinstance(node, Module):
            yield path, node
        elif id(node) not in seen:
            seen[id(node)] = node
            pending.extend((join(path, name), x) for name, x in references(node))


def _modules_that_ran(program: ClosedJaxpr) -> Iterator[tuple[str, Module]]:
    calls = (call for eqn in all_equations(program.jaxpr) for call in CallStack().at(eqn).calls)
    for call in dict.fromkeys(calls):
        if isinstance(module := living_ancestor(call.ancestors), Module):
            yield type(module).__name__, module


def _outermost(found: list[tuple[str, Module]]) -> list[tuple[str, Module]]:
    first: dict[int, tuple[str, Module]] = {}
    inner: set[int] = set()
    for name, module in found:
        if id(module) not in first and id(module) not in inner:
            first[id(module)] = name, module
            inner.update(id(node) for _, node, _ in paths.walk(module) if node is not module)
    return [pair for key, pair in first.items() if key not in inner]


def _figures(tree: PyTree, flops: int) -> tuple[str, ...]:
    own = paths.cells(tree).values()
    parameters = sum(cell.size for cell in own if isinstance(cell, Param))
    size = sum(cell.size * source_of(cell).dtype.itemsize for cell in own)
    return f"{parameters:,}", f"{size:,}", f"{flops:,}"


def _table(lines: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, line, "<<>>>", widths)) for line in lines)
