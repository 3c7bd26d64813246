"""Cells in host memory. A step fetches them to the device, and sends their new values back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from cellax.base.annotate import annotated, annotations_of
from cellax.base.types import Arrays, PyTree
from cellax.program.discharge import discharge
from cellax.program.evaluate import bind
from cellax.program.inline import inline
from cellax.program.rules import Values

_DEVICE, _HOST = jax.memory.Space.Device, jax.memory.Space.Host


class _InHostMemory(NamedTuple):
    """The annotation of a barrier, with a flag for each operand that passes it on the host."""

    flags: tuple[bool, ...]


def barrier_on_host(arrays: Arrays, flags: Sequence[bool], after: PyTree) -> list[jax.Array]:
    """An `optimization_barrier`. Flagged arrays leave the device before it, and return after it."""
    with annotated(_InHostMemory(tuple(flags))):
        return jax.lax.optimization_barrier((list(arrays), after))[0]


def discharge_on_device(
    program: ClosedJaxpr, state: Arrays, arrays: Arrays
) -> tuple[list[jax.Array], list[jax.Array]]:
    """As `discharge`, for a whole step. Each piece of state ends in the memory that it began in."""
    spaces = [ref.memory_space or _DEVICE for ref in program.in_avals[: len(state)]]
    if _HOST not in spaces:
        return discharge(program, state, arrays)
    sources: dict[int, tuple[jax.Array, jax.Array]] = {}  # By id: a fetched array, and its source.

    def moved(x: jax.Array, space: Any) -> jax.Array:
        if jax.typeof(x).memory_space == space:
            return x
        if id(x) in sources:
            return sources[id(x)][1]
        result = jax.device_put(x, space)
        if space == _DEVICE:
            sources[id(result)] = result, x
        return result

    def hook(eqn: JaxprEqn, operands: Values) -> Values:
        if eqn.primitive is primitives.stop_gradient_p:  # Nothing differentiates a whole step.
            return operands
        match annotations_of(eqn)[-1:]:
            case [_InHostMemory(flags)] if eqn.primitive is jax.lax.optimization_barrier_p:
                sent = [moved(x, _HOST) if f else x for x, f in zip(operands, flags, strict=False)]
                results = bind(eqn, [*sent, *operands[len(sent) :]])
                return [moved(x, _DEVICE) for x in results]
        return bind(eqn, operands)

    outputs, last = discharge(inline(program), [moved(x, _DEVICE) for x in state], arrays, hook)
    return outputs, list(map(moved, last, spaces))
