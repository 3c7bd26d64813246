"""Plans the loops that compute one connected set of inflated arrays in pieces.

The arrays of a region are never stored. An operation that turns them into something small is a
*sink*, and runs in the first loop that has all it needs. A later loop, such as that of attention's
backward pass, computes the region's arrays again.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from cellax.memory.footprint import bytes_of, is_float, variables
from cellax.memory.pieces.axes import Cut, Cuts, follow, shape_of
from cellax.memory.pieces.inflation import RATIO, Inflation, entries, is_costly
from cellax.program.rules import Values


@dataclasses.dataclass(eq=False)
class Inserted:
    """Stands among the equations for one that we have made ourselves, and do not look into."""

    invars: Sequence[Any]
    outvars: Sequence[Var]
    run: Callable[[Values], Values]
    effects: Collection[object] = ()


Operation = JaxprEqn | Inserted


class Graph:
    """The steps of a program that its outputs or effects need, in order."""

    def __init__(self, steps: Sequence[Operation], outputs: Iterable[Var]) -> None:
        self.outputs = set(outputs)
        needed, self.steps = set(self.outputs), list[Operation]()
        for step in reversed(steps):
            if step.effects or not needed.isdisjoint(step.outvars):
                needed.update(variables(step.invars))
                self.steps.append(step)
        self.steps.reverse()
        self.producer = {var: step for step in self.steps for var in step.outvars}
        self.users: dict[Var, list[Operation]] = {}
        for step in self.steps:
            for var in variables(step.invars):
                self.users.setdefault(var, []).append(step)


class PieceLoop(NamedTuple):
    eqns: dict[JaxprEqn, Cuts]  # In order.
    sinks: list[JaxprEqn]
    inputs: list[tuple[Var, Cut | None]]


class Region:
    """All that follows from cutting `seed` along `axis`."""

    def __init__(self, graph: Graph, inflation: Inflation, seed: Var, axis: int) -> None:
        self.graph, self.inflation, self.seed = graph, inflation, seed
        self.cuts: dict[Operation, Cuts] = {}
        self.arrays: dict[Var, Cut] = {}
        self._grow(Cut(axis, shape_of(seed)[axis]))
        self.members = {graph.producer[var] for var in self.arrays}
        self.sinks = [step for step in self.cuts if step not in self.members]
        # How many loops must have run before a value exists whole, or before a step can run whole.
        self.ready: dict[Var | Operation, int] = {}
        # The first loop in which a value exists piece by piece, and how it is cut there.
        self._inside: dict[Var, tuple[int, Cut | None]] = {}
        self._assign_loops()
        count = max((self.ready[sink] for sink in self.sinks), default=0)
        self.loops = [self._loop(number) for number in range(count)]

    def _grow(self, first: Cut) -> None:
        pending = [(self.seed, first)]
        while pending:
            var, cut = pending.pop()
            if var in self.arrays or not self._visit(
                self.graph.producer.get(var), var, cut, pending
            ):
                continue
            self.arrays[var] = cut
            for user in self.graph.users.get(var, ()) if var in self.inflation.origins else ():
                self._visit(user, var, cut, pending)

    def _visit(self, step: Operation | None, var: Var, cut: Cut, pending: list[Any]) -> bool:
        """Whether `step` takes or gives `var` with this cut. Adds its other large arrays."""
        if not isinstance(step, JaxprEqn):
            return False
        atoms = [*step.invars, *step.outvars]
        position = next(i for i, atom in enumerate(atoms) if atom is var)
        if step not in self.cuts and (cuts := follow(step, position, cut)):
            self.cuts[step] = cuts
            for atom, its_cut in zip(atoms, cuts, strict=True):
                crosses_a_product = is_costly(step) and atom is not var
                if (
                    its_cut
                    and isinstance(atom, Var)
                    and self._joins(atom)
                    and not crosses_a_product
                ):
                    pending.append((atom, its_cut))
        return step in self.cuts and self.cuts[step][position] == cut

    def _joins(self, var: Var) -> bool:
        is_large = RATIO * entries(var) >= entries(self.seed)
        return var in self.inflation.origins or (is_large and var in self.inflation.from_inputs)

    def _assign_loops(self) -> None:
        sinks, last_effect = set(self.sinks), 0
        for step in self.graph.steps:
            ready = max((self.ready.get(var, 0) for var in variables(step.invars)), default=0)
            if step.effects:  # They keep their order.
                ready = last_effect = max(ready, last_effect)
            if step in self.cuts:
                loop = self._first_loop_for(step, self.cuts[step])
                ready = loop + 1 if step in sinks else ready
                self._put_inside(step, loop)
            elif ready and isinstance(step, JaxprEqn) and not is_costly(step):
                self._try_inside(step, ready - 1)
            self.ready.update(dict.fromkeys([step, *step.outvars], ready))

    def _first_loop_for(self, step: Operation, cuts: Cuts) -> int:
        def first(var: Var, cut: Cut | None) -> int:
            loop, its_cut = self._inside.get(var, (0, None))
            return loop if cut and cut == its_cut else self.ready.get(var, 0)

        pairs = zip(step.invars, cuts, strict=False)
        return max((first(x, cut) for x, cut in pairs if isinstance(x, Var)), default=0)

    def _put_inside(self, step: Operation, loop: int) -> None:
        for var, cut in zip(step.outvars, self.cuts[step][len(step.invars) :], strict=True):
            self._inside[var] = loop, cut

    def _try_inside(self, eqn: JaxprEqn, loop: int) -> None:
        """Small work on a sink's rows, such as the log of a row's sum, can stay in its loop."""
        for position, var in enumerate(eqn.invars):
            number, cut = self._inside.get(var, (0, None)) if isinstance(var, Var) else (0, None)
            cuts = follow(eqn, position, cut) if cut and number == loop else None
            if cuts and all(cuts[len(eqn.invars) :]) and self._first_loop_for(eqn, cuts) == loop:
                self.cuts[eqn] = cuts
                self._put_inside(eqn, loop)
                return

    def _loop(self, number: int) -> PieceLoop:
        sinks = [sink for sink in self.sinks if self.ready[sink] == number + 1]
        needed, eqns, inputs = set(sinks), dict[Any, Cuts](), dict[Any, None]()
        for step in reversed(self.graph.steps):
            if step not in needed:
                continue
            eqns[step] = self.cuts[step]
            for var, cut in zip(step.invars, self.cuts[step], strict=False):
                if not isinstance(var, Var):
                    continue
                loop, its_cut = self._inside.get(var, (0, None))
                if cut and cut == its_cut and (var in self.arrays or loop == number):
                    needed.add(self.graph.producer[var])
                else:
                    inputs[var, cut] = None
        return PieceLoop(dict(reversed(eqns.items())), sinks, list(inputs))  # type: ignore[arg-type]

    def bytes_left_whole(self) -> int:
        """The size of the largest array that would exist in spite of the loops, or for them."""
        taken = {var for loop in self.loops for var, _ in loop.inputs}
        handled = self.members.union(self.sinks)
        whole = {var for var in taken if var in self.inflation.origins}
        for var in self.arrays.keys() - self.inflation.from_inputs:
            if var in self.graph.outputs or not handled.issuperset(self.graph.users.get(var, ())):
                whole.add(var)
        for step in reversed(self.graph.steps):
            if step in self.members and not whole.isdisjoint(step.outvars):
                whole.update(var for var in variables(step.invars) if var in self.arrays)
        filled = (var for sink in self.sinks for var in sink.outvars if self._inside[var][1])
        whole -= self.inflation.repeats | self.inflation.from_inputs
        if self.seed not in self.inflation.products:  # Elementwise work on as large an input.
            whole |= {var for var in taken if entries(var) == entries(self.seed) and is_float(var)}
        return max(map(bytes_of, [*whole, *filled]), default=0)

    def with_loops(self, calls: Sequence[Inserted]) -> Graph:
        """The program with one call for each loop. Whatever else needs an array still gets it."""
        sinks = set(self.sinks)
        order = {step: 2 * self.ready[step] for step in self.graph.steps if step not in sinks}
        order |= {call: 2 * number + 1 for number, call in enumerate(calls)}
        return Graph(sorted(order, key=order.__getitem__), self.graph.outputs)
