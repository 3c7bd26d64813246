"""The one evaluator of programs. A pass over a program is a hook, which runs each equation."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from cellax.private_jax import internals
from cellax.program.primitives import AnyJaxpr, Atom, lookup, opened
from cellax.program.rules import Function, Values

Hook = Callable[[JaxprEqn, Values], Values]  # From an equation's operands to its results.


def bind(eqn: JaxprEqn, operands: Values) -> Values:
    """The hook that changes nothing."""
    with context_of(eqn):
        return internals.bind(eqn, operands)


def step_into(eqn: JaxprEqn, operands: Values, run: Callable[[AnyJaxpr, Values], Values]) -> Values:
    """Runs the equation by its rule, with `run(program, inputs)` for each program inside it."""
    primitive = lookup(eqn)
    bodies: list[Function] = [functools.partial(run, b.program) for b in primitive.bodies(eqn)]
    with context_of(eqn):
        return primitive.rule(eqn, operands, *bodies)


def evaluate(
    program: AnyJaxpr, inputs: Values, hook: Hook, constant: Callable[[Any], Any] = lambda x: x
) -> Values:
    """The outputs of `program`. A hook that has values of its own makes them with `constant`."""
    jaxpr, values = opened(program), Environment(program, inputs, constant)
    last_use = last_uses(jaxpr)
    for index, eqn in enumerate(jaxpr.eqns):
        values.run([eqn], hook)
        for atom in *eqn.invars, *eqn.outvars:  # Real arrays must not all stay in memory.
            if isinstance(atom, Var) and last_use.get(atom, index) == index:
                values.known.pop(atom, None)
    return values.outputs()


class Environment:
    """The values of a program's variables, for a pass that runs its equations in several parts."""

    def __init__(
        self, program: AnyJaxpr, inputs: Values, constant: Callable[[Any], Any] = lambda x: x
    ) -> None:
        self._jaxpr, self._constant = opened(program), constant
        given = [*map(constant, getattr(program, "consts", ())), *inputs]
        self.known = dict(zip([*self._jaxpr.constvars, *self._jaxpr.invars], given, strict=True))

    def run(self, eqns: Iterable[JaxprEqn], hook: Hook) -> Self:
        for eqn in eqns:
            self.known.update(zip(eqn.outvars, hook(eqn, self.read(eqn.invars)), strict=True))
        return self

    def read(self, atoms: Iterable[Atom]) -> list[Any]:
        return [self._constant(x.val) if isinstance(x, Literal) else self.known[x] for x in atoms]

    def outputs(self) -> list[Any]:
        return [
            self._constant(as_jax_array(x.val)) if isinstance(x, Literal) else self.known[x]
            for x in self._jaxpr.outvars
        ]

    def fork(self) -> Self:
        """A copy for an inner trace, whose tracers must not stay in this one."""
        twin = copy.copy(self)
        twin.known = dict(self.known)
        return twin


def last_uses(jaxpr: Jaxpr) -> dict[Var, int]:
    """The index of the last equation that reads each variable. The outputs come after them all."""
    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    return {x: i for i, atoms in enumerate(readers) for x in atoms if isinstance(x, Var)}


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """The source line, names and settings under which the equation was traced."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield


def as_jax_array(x: Any) -> jax.Array:
    is_zero_tangent = getattr(x, "dtype", None) == jax.dtypes.float0
    return x if isinstance(x, jax.Array) or is_zero_tangent else jnp.asarray(x)
