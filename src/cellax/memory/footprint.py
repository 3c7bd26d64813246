"""Estimates a gradient's memory for a span of equations, and the work that it recomputes."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from cellax.base import numerics
from cellax.memory.pieces.inflation import Inflation
from cellax.private_jax import internals
from cellax.program.flops import counted_in
from cellax.program.primitives import (
    Atom,
    Role,
    Saves,
    holds,
    is_kernel,
    lookup,
    touches_refs,
)

# The cost of recomputing one byte, in FLOPs. It is low, since XLA fuses most such work.
_FLOPS_FOR_A_BYTE = 0.5
# The same for a kernel of unknown cost. It is more than for any usual product, so it is kept first.
_FLOPS_FOR_A_KERNELS_BYTE = 2**14
# We expect XLA to recompute an elementwise result from this many arrays, of this relative size.
_MOST_FUSED_SOURCES, _MOST_FUSED_GROWTH = 7, 1.25


class Need(NamedTuple):
    saved: int  # Bytes of residuals, which the forward pass saves for the backward pass.
    peak: int  # The most bytes in use at one time, residuals included.
    cost: float  # The recomputed work, in FLOPs.


class Footprint:
    """The memory of the gradient of `wanted` with respect to `active`, equation by equation.

    Inputs are in memory anyway and do not count, but each step of a loop must save its `carried`.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        active: Iterable[Var],
        wanted: Sequence[Atom],
        carried: Iterable[Var] = (),
        smallest_cut: float = math.inf,
        is_body: bool = False,
    ) -> None:
        self.eqns, self.carried, self.active = jaxpr.eqns, set(carried), set(active)
        self.producer = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.operands = [variables(eqn.invars) for eqn in self.eqns]
        self.last_use = {var: i for i, operands in enumerate(self.operands) for var in operands}
        self.size = {var: bytes_of(var) for var in (*self.producer, *self.carried)}
        inflated = Inflation(
            [*jaxpr.constvars, *jaxpr.invars], self.eqns if smallest_cut < math.inf else ()
        )
        # An array that is cut takes next to no memory, unless it must leave a loop or a branch.
        self.in_pieces = {var for var in inflated.origins if self.size[var] >= smallest_cut}
        self.in_pieces -= set(variables(jaxpr.outvars))
        self.size |= dict.fromkeys(self.in_pieces, 0)
        self.is_body = is_body
        self.flops = [sum(each.flops for each in counted_in(eqn, _guess)) for eqn in self.eqns]
        self.kernels = frozenset(i for i, eqn in enumerate(self.eqns) if is_kernel(eqn))
        self.differentiated = self._find_differentiated(wanted)
        self.residuals = [self._residuals(i) for i in range(len(self.eqns))]
        self.sources: dict[Var, set[Var]] = {}
        for eqn, operands in zip(self.eqns, self.operands, strict=True):
            if lookup(eqn).role is Role.ELEMENTWISE:
                self._fuse(eqn.outvars[0], operands)
        self.stored = [self._stored(i) for i in range(len(self.eqns))]
        self.inner: dict[int, Need] = {}  # What each loop or branch needs with no checkpoint.

    def _find_differentiated(self, wanted: Sequence[Atom]) -> set[int]:
        for eqn, operands in zip(self.eqns, self.operands, strict=True):
            if lookup(eqn).saves is not Saves.NO_GRADIENT and self.active.intersection(operands):
                self.active.update(filter(is_float, eqn.outvars))
        reached, found = self.active.intersection(variables(wanted)), set()
        for i in reversed(range(len(self.eqns))):
            if reached.intersection(self.eqns[i].outvars):
                found.add(i)
                reached |= self.active.intersection(self.operands[i])
        return found

    def _residuals(self, i: int) -> list[Var]:
        """The values that the backward pass of one equation reads."""
        eqn, operands = self.eqns[i], self.operands[i]
        if i not in self.differentiated:
            return []
        if i in self.kernels:  # Its rule may save anything that it computes, as attention's does.
            return [*operands, *eqn.outvars]
        match lookup(eqn).saves:
            case Saves.RESULTS:
                return list(eqn.outvars)
            case Saves.OTHER_FACTOR:
                count = sum(var in self.active for var in operands)
                return [var for var in operands if count > (var in self.active)]
            case Saves.INDICES | Saves.ROW_INDICES:
                return [var for var in operands if not is_float(var)]
        return operands

    def _fuse(self, result: Var, operands: list[Var]) -> None:
        """XLA saves an elementwise result's operands in its place, if they are about as small."""
        sources = set().union(*(self.sources.get(var, {var}) for var in operands))
        most_bytes = _MOST_FUSED_GROWTH * self.size[result]
        if len(sources) <= _MOST_FUSED_SOURCES and self.bytes(sources) <= most_bytes:
            self.sources[result] = sources & self.size.keys()

    def _stored(self, i: int) -> set[Var]:
        """The arrays that XLA really keeps for an equation's residuals, after fusion."""
        if self.is_costly(i):  # Nothing is fused into a product or a kernel.
            return set(self.residuals[i])
        return set().union(*(self.sources.get(var, {var}) for var in self.residuals[i]))

    def is_costly(self, i: int) -> bool:
        """Whether it is a product or a kernel, whose results a checkpoint may keep."""
        return i in self.kernels or lookup(self.eqns[i]).role is Role.PRODUCT

    def bytes(self, values: Iterable[Var]) -> int:
        return sum(self.size.get(var, 0) for var in values)

    def plain(self, span: range, fused: bool = True) -> Need:
        """The need of a span with no checkpoint. The backward pass frees residuals as it goes."""
        stored = set[Var]().union(*(self.stored[i] if fused else self.residuals[i] for i in span))
        saved = peak = self.bytes(stored & self.carried)
        for i in span:
            inner = self.inner.get(i, Need(0, 0, 0))
            saved += self._saved_bytes(i, span, stored) + inner.saved
            peak = max(peak, saved + max(inner.peak - inner.saved, self.scratch(i)))
        return Need(saved, peak, 0)

    def escaping(self, span: range) -> int:
        """The bytes of the arrays that could be cut, but would be residuals of a loop or branch."""
        saved = (var for i in span for var in self.residuals[i]) if self.is_body else ()
        return sum(map(bytes_of, self.in_pieces.intersection(saved)))

    def scratch(self, i: int) -> int:
        """The bytes of the cotangents that go into an equation and come out of it."""
        return 2 * self.bytes(self.eqns[i].outvars) * (i in self.differentiated)

    def checkpointed(self, span: range, kept: frozenset[int]) -> tuple[int, float]:
        """The bytes saved and the cost, under a checkpoint that saves only `kept` results."""
        wanted = {var for i in span for var in self.residuals[i]}
        saved, cost = set(), 0.0
        for i in reversed(span):
            results = self.eqns[i].outvars
            if i in kept:
                saved.update(wanted.intersection(results))
            elif i in self.inner or not wanted.isdisjoint(results):
                wanted.update(self.operands[i])
                cost += self.work(i)
        charged = sum(self._saved_bytes(i, span, saved) for i in span)
        if self.is_body:
            charged += sum(
                bytes_of(v) for v in wanted & self.in_pieces if self.producer[v] not in span
            )
        return charged + self.bytes(wanted & self.carried), cost

    def work(self, i: int) -> float:
        made = self.bytes(self.eqns[i].outvars) + (self.inner[i].saved if i in self.inner else 0)
        return self.flops[i] + _FLOPS_FOR_A_BYTE * made

    def _saved_bytes(self, i: int, span: range, held: set[Var]) -> int:
        """The bytes of an equation's results that its span holds, or hands to a later span."""
        made = self.eqns[i].outvars
        return self.bytes(v for v in made if v in held or self.last_use.get(v, 0) >= span.stop)

    @functools.cached_property
    def weights(self) -> list[int]:
        """The bytes that each equation leaves for the backward pass."""
        stored = set().union(*self.stored)
        return [
            self.bytes(stored.intersection(eqn.outvars))
            + (self.inner[i].peak if i in self.inner else 0)
            for i, eqn in enumerate(self.eqns)
        ]

    @functools.cached_property
    def _live_bytes(self) -> list[int]:
        """The bytes that would cross a cut before each equation, and after the last."""
        changes = [0] * (len(self.eqns) + 1)
        for var, i in self.producer.items():
            changes[i + 1] += bytes_of(var)
            changes[self.last_use.get(var, i) + 1] -= bytes_of(var)
        return list(itertools.accumulate(changes))

    def cut(self, width: float, alone: set[int]) -> list[range]:
        """Splits the program into spans of `weights` up to `width`, with the fewest bytes live
        across the cuts. Each equation in `alone` gets a span of its own."""
        totals = [0, *itertools.accumulate(self.weights)]
        crossing, previous = [0], [0]
        starts = collections.deque([0])  # Where the last span could start, the cheapest first.
        for stop in range(1, len(totals)):
            is_forced = stop - 1 in alone or stop - 2 in alone
            while starts[0] < stop - 1 and (is_forced or totals[stop] - totals[starts[0]] > width):
                starts.popleft()
            previous.append(starts[0])
            crossing.append(crossing[starts[0]] + self._live_bytes[stop] + 1)
            while starts and crossing[starts[-1]] >= crossing[stop]:
                starts.pop()
            starts.append(stop)
        spans, stop = [], len(self.eqns)
        while stop:
            spans.append(range(previous[stop], stop))
            stop = previous[stop]
        return spans


def _guess(kernel: JaxprEqn) -> int:
    return _FLOPS_FOR_A_KERNELS_BYTE * sum(map(bytes_of, kernel.outvars))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def is_float(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and numerics.is_inexact(atom.aval.dtype)


def bytes_of(atom: Any) -> int:
    aval = atom.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def must_run_once(eqn: JaxprEqn) -> bool:
    """Whether it must not be recomputed. Even a `pure_callback` may be slow, or not quite pure."""
    return internals.has_side_effects(eqn) or touches_refs(eqn) or holds(eqn, Role.CALLBACK)
