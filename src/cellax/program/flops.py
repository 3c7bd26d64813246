"""Counts the FLOPs of a program: of products, convolutions and kernels, two a multiply-add."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from cellax.private_jax import internals
from cellax.program.primitives import AnyJaxpr, Role, all_equations, inner_programs, lookup, opened

Guess = Callable[[JaxprEqn], int]  # The FLOPs to assume for a kernel whose count is not known.


class Counted(NamedTuple):
    eqn: JaxprEqn
    around: tuple[JaxprEqn, ...]  # The equations that hold it, outermost first.
    flops: int  # Of all its runs, on all devices.


def count_flops(program: AnyJaxpr) -> int:
    """A `while` loop counts as one round, and a `cond` as its costliest branch."""
    return sum(counted.flops for counted in counted_equations(program))


def counted_equations(program: AnyJaxpr, guess: Guess | None = None) -> Iterator[Counted]:
    """Each equation that adds to `count_flops`, in the order of the program."""
    for eqn in opened(program).eqns:
        yield from counted_in(eqn, guess)


def counted_in(eqn: JaxprEqn, guess: Guess | None = None) -> Iterator[Counted]:
    """The equation itself if it is a product or a kernel, and else those that it holds."""
    primitive = lookup(eqn)
    if primitive.multiply_adds is not None:
        yield Counted(eqn, (), 2 * primitive.multiply_adds(eqn))
        return
    if primitive.role is Role.KERNEL:
        flops, is_known = _of_kernel(eqn)
        yield Counted(eqn, (), flops if is_known or not guess else max(flops, guess(eqn)))
        return
    bodies = [list(counted_equations(body, guess)) for body in inner_programs(eqn)]
    if "branches" in eqn.params:
        bodies = [max(bodies, key=lambda body: sum(counted.flops for counted in body))]
    for body in bodies:
        for inner, around, flops in body:
            yield Counted(inner, (eqn, *around), runs_of(eqn) * flops)


def _of_kernel(eqn: JaxprEqn) -> tuple[int, bool]:
    """The FLOPs that can be seen, and whether those are all. Only Pallas shows any."""
    if internals.primitive_name(eqn) != "pallas_call":
        return 0, False
    if estimate := eqn.params["cost_estimate"]:
        return estimate.flops, True
    body, grid = opened(eqn.params["jaxpr"]), eqn.params["grid_mapping"].grid
    fixed = [size for size in grid if isinstance(size, int)]
    flops = math.prod(fixed) * count_flops(body)
    has_while = any(internals.primitive_name(inner) == "while" for inner in all_equations(body))
    # A kernel that shows no product may multiply by an instruction of its device.
    return flops, flops > 0 and len(fixed) == len(grid) and not has_while


def runs_of(eqn: JaxprEqn) -> int:
    """How often the equation runs its body: once for each step of a scan, or on each device."""
    name = internals.primitive_name(eqn)
    if name == "shard_map":
        return math.prod(eqn.params["mesh"].shape[a] for a in eqn.params["newly_manual_axes"])
    return eqn.params["length"] if name == "scan" else 1
