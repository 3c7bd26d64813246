"""A traced program as text, with each access to a cell by name."""

import itertools
import string
from collections.abc import Iterator, Mapping

import numpy as np
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Literal, Var, primitives

from cellax.base.numerics import type_text
from cellax.core.refs import Use, annotated_use
from cellax.private_jax import internals
from cellax.program.primitives import Atom, Role, lookup

_CHANGES = (primitives.add_p, primitives.scatter_p, primitives.scatter_add_p)


class Printer:
    def __init__(self) -> None:
        self.variables: dict[Var, str] = {}
        self.fresh = (
            "".join(letters)
            for length in itertools.count(1)
            for letters in itertools.product(string.ascii_lowercase, repeat=length)
        )

    def block(self, title: str, jaxpr: Jaxpr, cells: Mapping[Var, str]) -> Iterator[str]:
        inputs = [self.typed(var) for var in (*jaxpr.constvars, *jaxpr.invars) if var not in cells]
        yield f"{title}({', '.join(inputs)}):"
        eqns = _without_stop_gradients(jaxpr.eqns)
        updates = _updates(eqns)
        folded = {id(part) for parts in updates.values() for part in parts}
        for eqn in eqns:
            if id(eqn) not in folded:
                yield from (f"  {line}" for line in self.equation(eqn, cells, updates.get(id(eqn))))
        yield f"  return {', '.join(self.atom(var, cells) for var in jaxpr.outvars)}".rstrip()

    def equation(
        self, eqn: JaxprEqn, cells: Mapping[Var, str], update: tuple[JaxprEqn, JaxprEqn] | None
    ) -> Iterator[str]:
        primitive = lookup(eqn)
        if update is not None:
            *_, change = update
            *positions, value = (self.atom(var, cells) for var in change.invars[1:])
            arrow = "<-" if change.primitive is primitives.scatter_p else "+="
            index = ", ".join(positions) or "..."
            yield f"{self.atom(eqn.invars[0], cells)}[{index}] {arrow} {value}"
            return
        operands = [self.atom(var, cells) for var in eqn.invars]
        if primitive.use is Use.READ:
            yield f"{self.atom(eqn.outvars[0], cells)} <- {operands[0]}[...]"
        elif primitive.role is Role.ACCESS:
            yield f"{operands[0]}[...] {'<-' if primitive.use is Use.WRITE else '+='} {operands[1]}"
        else:
            results = ", ".join(map(self.typed, eqn.outvars))
            name = eqn.params.get("name") if primitive.role is Role.CALL else None
            call = " ".join([name or internals.primitive_name(eqn), *operands])
            yield f"{results} = {call}" if results else call
            for body in primitive.bodies(eqn):
                if body.jaxpr.effects or primitive.role is Role.CONTROL_FLOW:
                    lines = self.block("body", body.jaxpr, body.inputs_of(cells))
                    yield from (f"  {line}" for line in lines)

    def atom(self, atom: Atom, cells: Mapping[Var, str]) -> str:
        if isinstance(atom, Literal):
            return str(np.asarray(atom.val))
        if isinstance(atom, DropVar):
            return "_"
        if atom not in cells and atom not in self.variables:
            self.variables[atom] = next(self.fresh)
        return cells.get(atom) or self.variables[atom]

    def typed(self, var: Var) -> str:
        name = self.atom(var, {})
        return f"{name}: {type_text(var.aval)}" if hasattr(var.aval, "dtype") else name


def _without_stop_gradients(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    """Leaves out the `stop_gradient` that is part of each write to a `State`."""
    kept: list[JaxprEqn] = []
    for eqn in eqns:
        stop = kept[-1] if kept and kept[-1].primitive is primitives.stop_gradient_p else None
        if stop and eqn.primitive is primitives.swap_p and eqn.invars[1] is stop.outvars[0]:
            kept[-1] = eqn.replace(invars=[eqn.invars[0], *stop.invars])
        else:
            kept.append(eqn)
    return kept


def _updates(eqns: list[JaxprEqn]) -> dict[int, tuple[JaxprEqn, JaxprEqn]]:
    """Finds each `addupdate` and indexed `set`: the read and the change, by the id of the write."""
    producers = {id(var): eqn for eqn in eqns for var in eqn.outvars}
    found = {}
    for write in (eqn for eqn in eqns if eqn.primitive is primitives.swap_p):
        change = producers.get(id(write.invars[1]))
        if change is not None and change.primitive in _CHANGES:
            read = producers.get(id(change.invars[0]))
            if read and read.invars[:1] == write.invars[:1] and annotated_use(read) is Use.NONE:
                found[id(write)] = (read, change)
    return found
