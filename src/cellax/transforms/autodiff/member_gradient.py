"""The gradient for one member of a stack, without one for the whole stack, which is mostly zeros.

The traced loss is rewritten to add a perturbation, an array of zeros, wherever it takes the member
out of a stacked cell. The gradient of those zeros is the member's.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from cellax.base import numerics
from cellax.base.types import Arrays, PyTree, Shape
from cellax.core.cell import Cell
from cellax.core.indexing import updated
from cellax.core.kinds import Param
from cellax.core.protocol import part_of, type_of
from cellax.private_jax import internals
from cellax.program.evaluate import bind, context_of, evaluate
from cellax.program.primitives import AnyJaxpr, Atom, can_open, is_scan, lookup, opened
from cellax.program.rules import Values
from cellax.transforms.autodiff.objective import Objective, Stage
from cellax.trees.stack.rows import Rows

_SLICES = (primitives.slice_p, primitives.dynamic_slice_p)


def is_of_one_member(cell: Cell) -> bool:
    return isinstance(cell, Rows) and cell.is_one_row


class MemberObjective(Objective):
    """For params that all belong to one member."""

    def __init__(self, *args: Any, params: Sequence[Param], **options: Any) -> None:
        super().__init__(*args, params=params, **options)
        # By the index in the state. A gradient may not use cells, so we ask for their types now.
        self._members = {i: (params[n], type_of(params[n])) for n, i in self._used.items()}

    def _points(self, state: Arrays, arrays: Arrays) -> list[jax.Array]:
        return [numerics.zeros_of(aval) for _, aval in self._members.values()]

    def _run_at(self, stage: Stage, state: Arrays, arrays: Arrays, points: Arrays) -> PyTree:
        traced, shapes = jax.make_jaxpr(lambda xs: stage(xs, arrays), return_shape=True)(state)
        added: list[_Perturbation | None] = [None] * len(state)
        for (i, (param, _)), zeros in zip(self._members.items(), points, strict=True):
            added[i] = _Perturbation(_position(param, state[i].shape), zeros)
        return jax.tree.unflatten(jax.tree.structure(shapes), _perturbed(traced, added, state))

    def _gradient_of(self, param: Param, found: jax.Array | None) -> jax.Array:
        return numerics.zeros_of(type_of(param)) if found is None else found


class _Perturbation(NamedTuple):
    position: tuple[jax.Array, ...]  # The member's index along each of the leading axes.
    zeros: jax.Array


def _position(param: Param, stacked_shape: Shape) -> tuple[jax.Array, ...]:
    leading = stacked_shape[: len(stacked_shape) - param.ndim]
    number = part_of(param, jnp.arange(math.prod(leading)).reshape(leading))
    return jnp.unravel_index(number, leading)


def _perturbed(program: AnyJaxpr, added: Sequence[_Perturbation | None], inputs: Values) -> Values:
    """Runs the program as if each input had its perturbation added."""
    jaxpr = opened(program)
    waiting = dict(zip(jaxpr.invars, added, strict=True))

    def waiting_for(atoms: Sequence[Atom]) -> list[_Perturbation | None]:
        return [waiting.get(x) if isinstance(x, Var) else None for x in atoms]

    def hook(eqn: JaxprEqn, operands: Values) -> Values:
        found = waiting_for(eqn.invars)
        if not any(found):
            return bind(eqn, operands)
        with context_of(eqn):
            if found[0] and (part := _perturbed_slice(found[0], eqn, operands)) is not None:
                return [part]
            # A body adds the perturbations of what it gets unchanged. All others are added here.
            count = _passed_unchanged(eqn)
            operands = [*operands[:count], *map(_added_to_stack, found[count:], operands[count:])]
            if not any(found[:count]):
                return internals.bind(eqn, operands)
            inner = [*found[:count], *[None] * (len(found) - count)]
            bodies = [
                functools.partial(_perturbed, body.program, inner[-len(body.operands) :])
                for body in lookup(eqn).bodies(eqn)
            ]
            return lookup(eqn).rule(eqn, operands, *bodies)

    return list(map(_added_to_stack, waiting_for(jaxpr.outvars), evaluate(program, inputs, hook)))


def _passed_unchanged(eqn: JaxprEqn) -> int:
    """How many of the first operands reach the equation's bodies as they are."""
    if not can_open(eqn) or internals.primitive_name(eqn) == "shard_map":
        return 0
    return internals.scan_counts(eqn)[0] if is_scan(eqn) else len(eqn.invars)


def _perturbed_slice(added: _Perturbation, eqn: JaxprEqn, operands: Values) -> jax.Array | None:
    """The perturbed result, if the equation takes a block from one member, whichever that is."""
    count, zeros = len(added.position), added.zeros
    if eqn.primitive not in _SLICES or set(eqn.params.get("strides") or [1]) != {1}:
        return None
    (block,) = internals.bind(eqn, operands)
    if block.shape[:count] != (1,) * count:
        return None
    starts = eqn.params.get("start_indices", operands[1:])
    if block.size < zeros.size:
        sizes = block.shape[count:]
        zeros = lax.dynamic_slice(zeros, starts[count:], sizes, allow_negative_indices=False)
    for start, length, index in zip(starts, operands[0].shape, added.position, strict=False):
        zeros = jnp.where(jnp.clip(start, 0, length - 1) == index, zeros, 0)
    return block + zeros.reshape(block.shape)


def _added_to_stack(added: _Perturbation | None, whole: jax.Array) -> jax.Array:
    """Perturbs the whole stack. That is always correct, but the gradient is as large as it."""
    return whole if added is None else updated(whole, added.position, added.zeros, "add")
