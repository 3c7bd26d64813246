"""Runs a traced program with plain values in place of its refs.

JAX has such a pass too, but it is meant to run after differentiation: it drops custom derivative
rules, and carries refs that are only read through a loop, whose gradient then saves the weights
once for every step. Here a loop or branch carries only what it writes.
"""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from cellax.base.types import Arrays
from cellax.private_jax import internals
from cellax.program.primitives import lookup, opened
from cellax.program.rules import Box, Values

_NO_NAMES = source_info_util.NameStack()


def discharge(
    program: ClosedJaxpr, state: Arrays, arrays: Arrays
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The outputs of a program whose first inputs are refs, and those refs' last values."""
    boxes = [Box(value) for value in state]
    return list(_evaluate(program, [*boxes, *arrays])), [box.value for box in boxes]


def _evaluate(program: Jaxpr | ClosedJaxpr, inputs: Values) -> Values:
    jaxpr, values = opened(program), [*getattr(program, "consts", ()), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
    for eqn in jaxpr.eqns:
        operands = [v.val if isinstance(v, Literal) else known[v] for v in eqn.invars]
        with context_of(eqn):
            if internals.has_ref_effects(eqn) or any(isinstance(x, Box) for x in operands):
                primitive = lookup(eqn)
                bodies = [functools.partial(_evaluate, b.program) for b in primitive.bodies(eqn)]
                results = primitive.rule(eqn, operands, *bodies)
            else:
                results = internals.bind(eqn, operands)
        known.update(zip(eqn.outvars, results, strict=True))
    return [as_array(v) if isinstance(v, Literal) else known[v] for v in jaxpr.outvars]


def as_array(literal: Literal) -> jax.Array:
    is_float0 = getattr(literal.aval, "dtype", None) == jax.dtypes.float0
    return literal.val if is_float0 else jnp.asarray(literal.val)


@contextlib.contextmanager
def context_of(eqn: JaxprEqn, within: source_info_util.NameStack = _NO_NAMES) -> Iterator[None]:
    """The source line, names and settings under which the equation was traced."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + within + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield
