"""A key that is equal for two traces only if running them computes the same."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives
from jax.sharding import Mesh

from cellax.program.primitives import AnyJaxpr, Atom, opened

# Their rules are new functions in each trace, and matter only to a derivative.
_HAVE_RULES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


def fingerprint(program: ClosedJaxpr) -> Hashable | None:
    """None for a program that holds a function or an array. It does not cover derivatives."""
    try:
        return _of_program(program)
    except TypeError:
        return None


def _of_program(program: AnyJaxpr) -> Hashable:
    jaxpr, numbers = opened(program), dict[Var, int]()
    if jaxpr.constvars:
        raise TypeError

    def made(variables: list[Var]) -> Hashable:
        for var in variables:
            numbers.setdefault(var, len(numbers))
        return tuple(var.aval for var in variables)

    def used(atoms: list[Atom]) -> Hashable:
        return tuple(
            (x.aval, np.asarray(x.val).tobytes()) if isinstance(x, Literal) else numbers[x]
            for x in atoms
        )

    inputs = made(jaxpr.invars)
    steps = tuple((_of_operation(e), used(e.invars), made(e.outvars)) for e in jaxpr.eqns)
    return inputs, steps, used(jaxpr.outvars)


def _of_operation(eqn: JaxprEqn) -> Hashable:
    names = ["call_jaxpr"] if eqn.primitive in _HAVE_RULES else eqn.params
    return eqn.primitive, eqn.ctx, *((name, _of_setting(eqn.params[name])) for name in names)


def _of_setting(value: Any) -> object:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _of_program(value)
    if isinstance(value, tuple):
        return type(value), *map(_of_setting, value)
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)
    # A function may hold a model, or give another result next time.
    if callable(value) and not isinstance(value, Mesh):
        raise TypeError
    hash(value)
    return type(value), value
