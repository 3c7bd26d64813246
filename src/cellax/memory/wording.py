"""The words of `jit(memory=)`: for what it has cut, and for what remains if nothing fits."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import Var

from cellax.base.numerics import type_text
from cellax.base.types import Arrays
from cellax.memory.footprint import bytes_of
from cellax.memory.pieces.cutting import CutArray
from cellax.memory.pieces.flatten import flatten
from cellax.memory.pieces.inflation import entries
from cellax.memory.pieces.step import device_count, pure_program
from cellax.program.primitives import AnyJaxpr, inner_programs
from cellax.program.trace import Program
from cellax.trees.sites import Site

# Their results take no memory of their own.
_PASS_ON = ("broadcast_in_dim", "iota", "optimization_barrier", "reshape", "shard_map", "transpose")


def size_text(count: float) -> str:
    if count == math.inf:
        return "more than the device has"
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.4g} {unit}"
    return f"{count} bytes"


def cut_arrays(done: list[CutArray]) -> Iterator[str]:
    """One sentence for each array, but only one for those of many like layers."""
    alike = collections.defaultdict(list)
    for each in done:
        alike[type_text(each.var.aval), each.site.frames[0], each.axis, each.pieces].append(each)
    for first, *others in alike.values():
        more = f", and {len(others)} more from that line" if others else ""
        where = _describe(first.var, first.site)
        yield f"In {first.pieces} pieces along axis {first.axis}: {where}{more}."


def largest_in(program: AnyJaxpr) -> list[tuple[Var, Site]]:
    """Largest first. Arrays with equally many entries are mostly one, so they count once."""
    found: dict[int, tuple[Var, Site]] = {}

    def visit(outer: Site | None, closed: AnyJaxpr) -> None:
        flat, inflation = flatten(closed)
        fused = inflation.from_inputs - inflation.stored  # XLA computes these where they are used.
        for eqn in flat.jaxpr.eqns:
            site = Site(outer, eqn)
            for inner in inner_programs(eqn):
                visit(site, inner)
            if eqn.primitive.name not in _PASS_ON:
                for var in (var for var in eqn.outvars if var not in fused):
                    found.setdefault(entries(var), (var, site))

    visit(None, program)
    return sorted(found.values(), key=lambda pair: -bytes_of(pair[0]))


def _describe(var: Any, site: Site) -> str:
    frame, path = site.frames[0], site.call_stack.path()
    return (
        type_text(var.aval) + (f" at {frame}" if frame else "") + (f" in '{path}'" if path else "")
    )


def what_remains(
    program: Program, arrays: Arrays, figure: float, has_gradients: bool, is_outermost: bool
) -> Iterator[str]:
    """The three largest arrays of a step, and those remedies that can help against the first."""
    # XLA never stores an array that is larger than its figure for the whole step.
    most = figure * device_count(program, arrays) if is_outermost else math.inf
    largest = [each for each in largest_in(pure_program(program)) if bytes_of(each[0]) <= most][:3]
    if largest:
        listed = (f"{_describe(var, site)} ({size_text(bytes_of(var))})" for var, site in largest)
        yield f"The largest arrays that remain are {'; '.join(listed)}."
    shape = next((getattr(var.aval, "shape", ()) for var, _ in largest), ())
    # A batch's axis occurs once in an array. That of a sequence occurs twice in its scores.
    batches = {x.shape[0] for x in (*arrays, *program.consts) if np.ndim(x) > 1} - {1}
    if not is_outermost:
        yield "Arrays are cut into pieces only if the outermost jit has the budget."
    if not has_gradients:
        yield (
            "It holds no cx.grad, cx.vjp or minimize, and only those can recompute. Use one in "
            "place of JAX's, or give a map its own budget with smap(memory=)."
        )
    elif shape in (ref.shape for ref in program.refs):
        yield "The first has the shape of a cell, so train fewer weights, or shard them."
    elif any(shape.count(rows) == 1 and rows in shape[:2] for rows in batches):
        yield "For less, pass microbatch= to the gradient, or shard the batch."
