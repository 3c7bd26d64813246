"""Cuts the program of a whole step, which reads and writes cells."""

import dataclasses
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from cellax.base.numerics import is_traced
from cellax.base.types import Arrays
from cellax.memory.footprint import bytes_of
from cellax.memory.pieces.cutting import Cutter
from cellax.memory.pieces.flatten import flatten
from cellax.program.discharge import discharged
from cellax.program.evaluate import bind, evaluate
from cellax.program.primitives import AnyJaxpr, all_equations, inner_programs
from cellax.program.trace import Program

_SMALLEST = 2**17  # Bytes. A loop is not worth it for less.
_OF_THE_LARGEST = 1 / 256  # Nor for an array that is so much smaller than another that we cut.


def pure_program(program: Program) -> ClosedJaxpr:
    return discharged(program.jaxpr, len(program.refs), program.written)


def device_count(program: Program, arrays: Arrays) -> int:
    held: list[Any] = [x for x in (*program.refs, *program.consts, *arrays) if not is_traced(x)]
    return max((x.sharding.num_devices for x in held if getattr(x, "sharding", None)), default=1)


def finest_cutter(program: Program, arrays: Arrays, above: float = 0) -> Cutter | None:
    """One that leaves the least in memory, if each device has an inflated array `above` this size.

    Beyond that, it does not depend on a budget.
    """
    devices = device_count(program, arrays)
    least = max(_SMALLEST, above * devices)
    made = (var for eqn in all_equations(program.jaxpr.jaxpr) for var in eqn.outvars)
    if all(bytes_of(var) < least for var in made):
        return None
    largest = _largest_inflated(pure_program(program))
    smallest = max(_SMALLEST, _OF_THE_LARGEST * largest)
    return Cutter(smallest, devices=devices) if largest >= least else None


def _largest_inflated(program: AnyJaxpr) -> int:
    flat, inflation = flatten(program)
    inner = (_largest_inflated(body) for eqn in flat.jaxpr.eqns for body in inner_programs(eqn))
    return max([0, *map(bytes_of, inflation.origins.keys() - inflation.repeats), *inner])


def in_pieces(program: Program, cutter: Cutter) -> Program:
    """It reads all its cells first, and writes them last."""
    pure, count = cutter.cut(pure_program(program)), len(program.refs)

    def on_refs(*inputs: Any) -> Arrays:
        results = evaluate(pure, [*(ref[...] for ref in inputs[:count]), *inputs[count:]], bind)
        for i, value in zip(program.written, results[len(program.output_types) :], strict=True):
            inputs[i][...] = value
        return results[: len(program.output_types)]

    return dataclasses.replace(program, jaxpr=jax.make_jaxpr(on_refs)(*program.jaxpr.in_avals))
