"""The pass that cuts a whole step: it chooses the arrays, their axes and the number of pieces."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from cellax.base import placement
from cellax.memory.footprint import bytes_of, variables
from cellax.memory.pieces.axes import Cut, is_indexed, shape_of
from cellax.memory.pieces.flatten import flatten, pruned
from cellax.memory.pieces.inflation import RATIO, Inflation, entries
from cellax.memory.pieces.loop import Partition, run_loop
from cellax.memory.pieces.nested import with_bodies_run_by
from cellax.memory.pieces.regions import Graph, Inserted, Operation, Region
from cellax.program.evaluate import Environment, bind
from cellax.program.primitives import Role, can_open, equations_in, lookup, touches_refs
from cellax.program.rules import Values
from cellax.trees.sites import Site


class CutArray(NamedTuple):
    """An array that was cut."""

    site: Site
    var: Var
    axis: int
    pieces: int


class _Choice(NamedTuple):
    cost: tuple[float, ...]
    region: Region
    pieces: Partition


@dataclasses.dataclass
class Cutter:
    """Sizes are bytes on each of `devices`, as if every large array were sharded over them all."""

    smallest: float  # No smaller array is cut.
    piece: float = 0  # The size to aim for. With 0, a piece is as small as its loop's inputs.
    devices: int = 1
    done: list[CutArray] = dataclasses.field(default_factory=list)

    def cut(self, program: ClosedJaxpr) -> ClosedJaxpr:
        """An equal program, for a caller that will not differentiate it: its rules are gone."""
        run = functools.partial(self._run, None, program)
        return pruned(jax.make_jaxpr(run)(program.in_avals))

    def _run(self, outer: Site | None, program: ClosedJaxpr, inputs: Values) -> Values:
        flat, inflation = flatten(program)
        producers = {var: eqn for eqn in flat.jaxpr.eqns for var in eqn.outvars}
        steps: list[Operation] = list(flat.jaxpr.eqns)
        for i, eqn in enumerate(flat.jaxpr.eqns):
            if self._has_large_bodies(eqn):
                run = functools.partial(self._run, Site(outer, eqn), inputs=[])
                steps[i] = with_bodies_run_by(run, eqn, inflation, producers)
        graph, tried = Graph(steps, variables(flat.jaxpr.outvars)), set[tuple[Var, int]]()
        seeds = [v for v in inflation.origins if bytes_of(v) >= self.smallest and entries(v) > 1]
        # Of equal arrays, take the first that has the most axes, since a cut survives a merge.
        for seed in sorted(seeds, key=lambda var: (-entries(var), -len(shape_of(var)))):
            if seed in graph.producer and seed not in inflation.repeats:
                choices = self._choices(graph, inflation, seed, tried)
                if best := min(choices, key=lambda choice: choice.cost, default=None):
                    graph = self._apply(outer, best)
        return Environment(flat, inputs).run(graph.steps, _run_step).outputs()  # type: ignore[arg-type]

    def _choices(
        self, graph: Graph, inflation: Inflation, seed: Var, tried: set[tuple[Var, int]]
    ) -> Iterator[_Choice]:
        for axis in reversed(range(len(shape_of(seed)))):
            if shape_of(seed)[axis] == 1 or (seed, axis) in tried:
                continue
            region = Region(graph, inflation, seed, axis)
            tried.update(
                (var, cut.axis)
                for var, cut in region.arrays.items()
                if cut.length == shape_of(var)[cut.axis]
            )
            left = region.bytes_left_whole()
            if seed not in region.arrays or not region.loops or 2 * left >= bytes_of(seed):
                continue
            size, whole = max(map(bytes_of, region.arrays)), list(_used_whole(region))
            least = max(
                [size * inflation.origins[seed] / entries(seed), *(n / RATIO for n in whole)]
            )
            wanted = max(self.piece * self._shares(seed), least)
            if pieces := self._pieces(region, math.ceil(size / wanted)):
                reached = max(left, size / pieces.number)
                eqns = (eqn for loop in region.loops for eqn in loop.eqns)
                work = sum(count(e) for e in eqns if (count := lookup(e).multiply_adds))
                traffic = pieces.number * sum(whole)
                cost = reached * (reached > 2 * wanted), work, len(region.loops), traffic
                yield _Choice(cost, region, pieces)

    def _shares(self, var: Any) -> int:
        mesh = var.aval.sharding.mesh
        return max(1, self.devices // math.prod(mesh.shape[axis] for axis in mesh.manual_axes))

    def _pieces(self, region: Region, count: int) -> Partition | None:
        """About `count` pieces, with an equal number of rows for each device that shares them."""
        found = [
            (atom, cut, eqn)
            for loop in region.loops
            for eqn, cuts in loop.eqns.items()
            for atom, cut in zip([*eqn.invars, *eqn.outvars], cuts, strict=True)
            if cut
        ]
        first = min(cut.offset for _, cut, _ in found)
        length = max(cut.offset + cut.length for _, cut, _ in found) - first
        sharded = [(atom, cut, eqn) for atom, cut, eqn in found if _shards(atom, cut) > 1]
        if any(is_indexed(eqn, cut.axis) for atom, cut, eqn in sharded if atom is eqn.invars[0]):
            return None
        shards = [(_shards(atom, cut), cut.outer(shape_of(atom)), cut) for atom, cut, _ in sharded]
        shards = [(n, outer, cut) for n, outer, cut in shards if outer % n]
        if any(outer > 1 or cut.length != length or length % n for n, outer, cut in shards):
            return None
        # On automatic axes we cannot see which axis is sharded, so we allow for any.
        mesh = region.seed.aval.sharding.mesh  # type: ignore[attr-defined]
        unseen = 1 if mesh.are_all_axes_explicit else math.gcd(length, self._shares(region.seed))
        unit = math.lcm(unseen, *(n for n, _, _ in shards))
        units = length // unit
        most = max(1, -(-units // max(count, 2)))
        even = next(rows for rows in range(most, 0, -1) if units % rows == 0)
        rows = even if shards or 2 * even > most else most
        return Partition(-(-units // rows), rows * unit, first) if units > 1 else None

    def _apply(self, outer: Site | None, choice: _Choice) -> Graph:
        _, region, pieces = choice
        calls = [
            Inserted(
                [var for var, _ in loop.inputs],
                [var for sink in loop.sinks for var in sink.outvars],
                functools.partial(run_loop, loop, pieces),
            )
            for loop in region.loops
        ]
        site = Site(outer, region.graph.producer[region.seed])  # type: ignore[arg-type]
        self.done.append(
            CutArray(site, region.seed, region.arrays[region.seed].axis, pieces.number)
        )
        return region.with_loops(calls)

    def _has_large_bodies(self, eqn: JaxprEqn) -> bool:
        if not (can_open(eqn) or lookup(eqn).role is Role.CONTROL_FLOW) or touches_refs(eqn):
            return False
        inner = (var for each in equations_in(eqn)[1:] for var in each.outvars)
        return any(bytes_of(var) >= self.smallest for var in inner)


def _run_step(step: Any, operands: Values) -> Values:
    return step.run(operands) if isinstance(step, Inserted) else bind(step, operands)


def _used_whole(region: Region) -> Iterator[int]:
    """The sizes of what each piece reads or adds to in full, such as a weight and its gradient."""
    for loop in region.loops:
        yield from (bytes_of(var) for var, cut in loop.inputs if not cut)
        yield from (bytes_of(sink.outvars[0]) for sink in loop.sinks if not loop.eqns[sink][-1])


def _shards(atom: Any, cut: Cut) -> int:
    sharding = atom.aval.sharding
    return math.prod(sharding.mesh.shape[a] for a in placement.mesh_axes(sharding.spec[cut.axis]))
