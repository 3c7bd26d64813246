"""Counts the FLOPs of a program: its products and convolutions, two for each multiply-add."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from cellax.private_jax import internals
from cellax.program.primitives import AnyJaxpr, inner_programs, lookup, opened


class Counted(NamedTuple):
    eqn: JaxprEqn
    around: tuple[JaxprEqn, ...]  # The equations that hold it, outermost first.
    flops: int  # Of all its runs, on all devices.


def count_flops(program: AnyJaxpr) -> int:
    """A `while` loop counts as one round, and a `cond` as its costliest branch."""
    return sum(counted.flops for counted in counted_equations(program))


def counted_equations(program: AnyJaxpr) -> Iterator[Counted]:
    """Each equation that adds to `count_flops`, in the order of the program."""
    for eqn in opened(program).eqns:
        yield from counted_in(eqn)


def counted_in(eqn: JaxprEqn) -> Iterator[Counted]:
    """The equation itself if it is a product, and else those that it holds."""
    primitive = lookup(eqn)
    if primitive.multiply_adds is not None:
        yield Counted(eqn, (), 2 * primitive.multiply_adds(eqn))
        return
    bodies = [list(counted_equations(body)) for body in inner_programs(eqn)]
    if "branches" in eqn.params:
        bodies = [max(bodies, key=lambda body: sum(counted.flops for counted in body))]
    for body in bodies:
        for inner, around, flops in body:
            yield Counted(inner, (eqn, *around), runs_of(eqn) * flops)


def runs_of(eqn: JaxprEqn) -> int:
    """How often the equation runs its body: once for each step of a scan, or on each device."""
    name = internals.primitive_name(eqn)
    if name == "shard_map":
        return math.prod(eqn.params["mesh"].shape[a] for a in eqn.params["newly_manual_axes"])
    return eqn.params["length"] if name == "scan" else 1
