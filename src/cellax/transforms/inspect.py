"""`inspect`: what a function would do to cells, without running it."""

import functools
import itertools
import string
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from jax.extend.core import DropVar, JaxprEqn, Literal, Var

from cellax.core import boundary, jaxprs
from cellax.core.cell import Cell
from cellax.core.executable import temporary_bytes
from cellax.core.numerics import type_text
from cellax.core.reach import reachable, variables_of
from cellax.core.refs import Use, mark_of, owner_of
from cellax.transforms.signature import Parameters


def inspect(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Inspection":
    """Traces `fn(*args, **kwargs)` and runs nothing. Print the result to see the program.

    The result has `reads`, `writes` and `accumulates`, which are lists of cells, and
    `temp_bytes`, which is XLA's figure for the temporary memory of the compiled call.

    >>> calls, gain = cx.State(0), cx.Param(2.0)
    >>> def scale(x):
    ...     calls.addupdate(1)
    ...     return x * gain[...]
    >>> print(cx.inspect(scale, jnp.ones(())))
    scale(a: float32[]):
      calls[...] += 1
      b <- gain[...]
      c: float32[] = mul a b
      return c
    """
    program, arrays = boundary.trace_call(fn, args, kwargs)
    return Inspection(program, arrays, _variable_names(fn, args, kwargs))


class Inspection:
    def __init__(
        self, program: boundary.Program, arrays: list[Any], names: Mapping[Cell, str]
    ) -> None:
        self._program, self._arrays = program, arrays
        owners = [owner_of(ref) for ref in program.refs]
        labels = ["ref" if c is None else c._name or names.get(c) or c._label() for c in owners]
        self._labels = list(_made_distinct(labels))

        def used(how: Use) -> list[Cell]:
            pairs = zip(owners, program.uses, strict=True)
            return [cell for cell, use in pairs if cell is not None and use & how]

        self.reads, self.accumulates = used(Use.READ), used(Use.ADD)
        self.writes = used(Use.WRITE | Use.DRAW)

    @functools.cached_property
    def temp_bytes(self) -> int:
        return temporary_bytes(self._program, self._arrays)

    def __repr__(self) -> str:
        jaxpr, count = self._program.jaxpr.jaxpr, len(self._labels)
        names = dict(zip(jaxpr.invars[:count], self._labels, strict=True))
        return "\n".join(_Printer().block(self._program.name, jaxpr, names))


def _variable_names(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Cell, str]:
    """Names for the cells that no module has named: the variables and arguments that hold them."""
    variables = Parameters(fn, (), ()).named_leaves(args, kwargs)
    while hasattr(fn, "__wrapped__"):
        fn = fn.__wrapped__
    if isinstance(function := getattr(fn, "__func__", fn), types.FunctionType):
        variables |= variables_of(function)
    return {held: path for path, held in reachable(variables) if isinstance(held, Cell)}


def _made_distinct(labels: list[str]) -> Iterator[str]:
    for i, label in enumerate(labels):
        earlier = labels[:i].count(label)
        yield f"{label}#{earlier + 1}" if earlier else label


class _Printer:
    def __init__(self) -> None:
        self.variables: dict[Var, str] = {}
        self.fresh = (
            "".join(letters)
            for length in itertools.count(1)
            for letters in itertools.product(string.ascii_lowercase, repeat=length)
        )

    def block(self, title: str, jaxpr: Any, cells: Mapping[Var, str]) -> Iterator[str]:
        inputs = [self.typed(var) for var in (*jaxpr.constvars, *jaxpr.invars) if var not in cells]
        yield f"{title}({', '.join(inputs)}):"
        eqns = _without_stops(jaxpr.eqns)
        updates = _updates(eqns)
        folded = {id(part) for parts in updates.values() for part in parts}
        for eqn in eqns:
            if id(eqn) not in folded:
                yield from (f"  {line}" for line in self.equation(eqn, cells, updates.get(id(eqn))))
        yield f"  return {', '.join(self.atom(var, cells) for var in jaxpr.outvars)}".rstrip()

    def equation(self, eqn: JaxprEqn, cells: Mapping[Var, str], update: Any) -> Iterator[str]:
        name = eqn.primitive.name
        if update is not None:
            *_, change = update
            *positions, value = (self.atom(var, cells) for var in change.invars[1:])
            arrow = "<-" if change.primitive.name == "scatter" else "+="
            index = ", ".join(positions) or "..."
            yield f"{self.atom(eqn.invars[0], cells)}[{index}] {arrow} {value}"
            return
        operands = [self.atom(var, cells) for var in eqn.invars]
        if name == "get":
            yield f"{self.atom(eqn.outvars[0], cells)} <- {operands[0]}[...]"
        elif name in ("swap", "addupdate"):
            yield f"{operands[0]}[...] {'<-' if name == 'swap' else '+='} {operands[1]}"
        else:
            results = ", ".join(map(self.typed, eqn.outvars))
            call = " ".join([eqn.params["name"] if name == "jit" else name, *operands])
            yield f"{results} = {call}" if results else call
            for body, passed in jaxprs.bodies(eqn):
                if body.effects or name in ("scan", "while", "cond"):
                    inner = jaxprs.passed_on(cells, body, passed)
                    yield from (f"  {line}" for line in self.block("body", body, inner))

    def atom(self, atom: Any, cells: Mapping[Var, str]) -> str:
        if isinstance(atom, Literal):
            return str(np.asarray(atom.val))
        if isinstance(atom, DropVar):
            return "_"
        if atom not in cells and atom not in self.variables:
            self.variables[atom] = next(self.fresh)
        return cells.get(atom) or self.variables[atom]

    def typed(self, var: Any) -> str:
        return (
            f"{self.atom(var, {})}: {type_text(var.aval)}"
            if hasattr(var.aval, "dtype")
            else self.atom(var, {})
        )


def _without_stops(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    """Leaves out the `stop_gradient` that is part of each write to a `State`."""
    kept: list[JaxprEqn] = []
    for eqn in eqns:
        stop = kept[-1] if kept and kept[-1].primitive.name == "stop_gradient" else None
        if stop and eqn.primitive.name == "swap" and eqn.invars[1] is stop.outvars[0]:
            kept[-1] = eqn.replace(invars=[eqn.invars[0], *stop.invars])
        else:
            kept.append(eqn)
    return kept


def _updates(eqns: list[JaxprEqn]) -> dict[int, tuple[JaxprEqn, JaxprEqn]]:
    """The read and the change before each write that ends an `addupdate` or an indexed `set`."""
    makers = {var: eqn for eqn in eqns for var in eqn.outvars}

    def maker(atom: Any) -> Any:
        return None if isinstance(atom, Literal) else makers.get(atom)

    found = {}
    for write in eqns:
        change = maker(write.invars[1]) if write.primitive.name == "swap" else None
        if change is not None and change.primitive.name in ("add", "scatter", "scatter-add"):
            read = maker(change.invars[0])
            if (
                read is not None
                and read.invars[:1] == write.invars[:1]
                and mark_of(read) is Use.NONE
            ):
                found[id(write)] = (read, change)
    return found
