"""Runs a traced program with plain values in place of its refs.

JAX has such a pass too, but it is meant to run after differentiation: it drops custom derivative
rules, and carries refs that are only read through a loop, whose gradient then saves the weights
once for every step. Here a loop or branch carries only what it writes.
"""

import functools
from collections.abc import Sequence

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from cellax.base.types import Arrays
from cellax.private_jax import internals
from cellax.program.evaluate import Hook, bind, evaluate, step_into
from cellax.program.rules import Box, Values


def discharge(
    program: ClosedJaxpr, state: Arrays, arrays: Arrays, hook: Hook = bind
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The outputs of a program whose first inputs are refs, and those refs' last values."""
    boxes = [Box(value) for value in state]

    def without_refs(eqn: JaxprEqn, operands: Values) -> Values:
        if internals.has_ref_effects(eqn) or any(isinstance(x, Box) for x in operands):
            return step_into(eqn, operands, functools.partial(evaluate, hook=without_refs))
        return hook(eqn, operands)

    return list(evaluate(program, [*boxes, *arrays], without_refs)), [box.value for box in boxes]


def discharged(program: ClosedJaxpr, state_count: int, written: Sequence[int]) -> ClosedJaxpr:
    """From the refs' values and the other inputs, to the outputs and the `written` values."""

    def pure(state: Arrays, arrays: Arrays) -> list[jax.Array]:
        outputs, last = discharge(program, state, arrays)
        return [*outputs, *(last[i] for i in written)]

    refs, others = program.in_avals[:state_count], program.in_avals[state_count:]
    return jax.make_jaxpr(pure)([ref.inner_aval for ref in refs], others)
