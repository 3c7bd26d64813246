"""Finds the checkpointing plans for a gradient for which no other is both smaller and cheaper.

A plan cuts the program into segments. A segment has no checkpoint, or one that saves only its
costliest products and kernels. A loop or branch that is its own segment has plans for its bodies.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Var

from cellax.memory.footprint import Footprint, Need, bytes_of, is_float, variables
from cellax.private_jax import internals
from cellax.program.flops import runs_of
from cellax.program.primitives import (
    Atom,
    Body,
    Saves,
    can_open,
    is_scan,
    lookup,
)

_MOST_SEGMENTS = 256  # This limit and the next keep planning quick on large programs.
_MOST_PRODUCT_SETS = 6  # About so many choices of products to save are tried for a segment.
_SIZE_RESOLUTION = math.log(1.005)  # Plans whose sizes are within 0.5% count as one.
_WIDTH_RATIO = 1.4  # Each way to cut the program has segments so many times lighter than the last.


class Inside(NamedTuple):
    """The plan for the inside of a loop or branch: one `Plan` for each of its bodies."""

    need: Need
    plans: tuple["Plan", ...] = ()
    blocks: tuple[int, ...] = ()  # A scan runs in checkpointed blocks of these nested lengths.


class Segment(NamedTuple):
    need: Need
    span: range
    kept: frozenset[int] | None = None  # The products that its checkpoint keeps, if it has one.
    inside: Inside | None = None


class Plan(NamedTuple):
    need: Need
    first: Segment | None = None
    rest: "Plan | None" = None

    def segments(self) -> Iterator[Segment]:
        plan: Plan | None = self
        while plan and plan.first:
            yield plan.first
            plan = plan.rest

    def nests(self) -> bool:
        insides = (segment.inside for segment in self.segments() if segment.inside)
        return any(inside.blocks or any(map(Plan.nests, inside.plans)) for inside in insides)


PlanOrInside = TypeVar("PlanOrInside", Plan, Inside)


class Planner:
    def __init__(
        self, must_run_once: Callable[[JaxprEqn], bool], smallest_cut: float = math.inf
    ) -> None:
        self.must_run_once, self.smallest_cut = must_run_once, smallest_cut

    def plans(
        self,
        jaxpr: Jaxpr,
        active: Iterable[Var],
        wanted: Sequence[Atom],
        carried: Iterable[Var] = (),
        runs: int = 1,
        is_body: bool = False,
    ) -> list[Plan]:
        """From cheapest to smallest. A loop's body saves its residuals `runs` times."""
        footprint = Footprint(jaxpr, active, wanted, carried, self.smallest_cut, is_body)
        insides = {
            i: self._insides(eqn, footprint)
            for i, eqn in enumerate(jaxpr.eqns)
            if i in footprint.differentiated and can_open(eqn)
        }
        footprint.inner = {i: choices[0].need for i, choices in insides.items()}
        outside = {i for i, eqn in enumerate(jaxpr.eqns) if self._stays_outside(eqn, footprint)}

        # Plan from the end: a segment's residuals stay live while all later segments run backward.
        found: dict[int, list[Plan]] = {len(jaxpr.eqns): [Plan(Need(0, 0, 0))]}
        for start, spans in sorted(_spans(footprint, outside).items(), reverse=True):
            plans = [
                Plan(_followed_by(segment.need, rest.need), segment, rest)
                for span in spans
                for segment in _segments(footprint, span, insides, start in outside)
                for rest in found[span.stop]
            ]
            found[start] = _pareto_front(plans, runs)
        return found[0]

    def _stays_outside(self, eqn: JaxprEqn, footprint: Footprint) -> bool:
        """Whether it must not be in a checkpoint. One with no results can be moved after it."""
        if lookup(eqn).saves is Saves.ROW_INDICES:  # Else each step would save the whole array.
            return not footprint.carried.isdisjoint(variables(eqn.invars[:1]))
        return bool(eqn.outvars) and self.must_run_once(eqn)

    def _insides(self, eqn: JaxprEqn, footprint: Footprint) -> list[Inside]:
        def active(body: Body) -> list[Var]:
            return list(body.inputs_of(dict.fromkeys(footprint.active.intersection(operands))))

        operands, bodies = variables(eqn.invars), lookup(eqn).bodies(eqn)
        if is_scan(eqn):
            return self._of_scan(eqn, bodies[0].jaxpr, active(bodies[0]))
        each = [
            self.plans(body.jaxpr, active(body), body.jaxpr.outvars, is_body=True)
            for body in bodies
        ]
        insides = []
        for peak in {plan.need.peak for plans in each for plan in plans}:
            chosen = tuple(cheapest_within(plans, peak) for plans in each)
            saved = sum(plan.need.saved for plan in chosen)  # A `cond` saves for all its branches.
            peak = saved + max(plan.need.peak - plan.need.saved for plan in chosen)
            need = min(saved, _most_saved(eqn)), peak, max(plan.need.cost for plan in chosen)
            insides.append(Inside(Need._make(runs_of(eqn) * x for x in need), chosen))
        return _pareto_front(insides)

    def _of_scan(self, eqn: JaxprEqn, body: Jaxpr, active: list[Var]) -> list[Inside]:
        length, (const_count, carry_count) = eqn.params["length"], internals.scan_counts(eqn)
        carried = body.invars[const_count : const_count + carry_count]
        carry = max(1, sum(map(bytes_of, carried)))
        plans = self.plans(
            body, [*active, *filter(is_float, carried)], body.outvars, carried, max(1, length), True
        )
        forward = Footprint(body, (), ())
        one_pass = length * sum(map(forward.work, range(len(body.eqns))))
        # Memory is least at about log(length) levels. Under four steps, blocks save nothing.
        deepest = 0 if length < 4 or self.must_run_once(eqn) else max(1, int(math.log(length)))
        insides = []
        for plan in plans:
            step = plan.need
            for levels in range(deepest + 1):
                blocks = _block_lengths(length, levels, step.saved / carry)
                lengths = (length, *blocks)
                held = [carry * -(-a // b) for a, b in zip(lengths, blocks, strict=False)]
                held.append(lengths[-1] * step.saved)
                peak = sum(held) + step.peak - step.saved + carry
                cost = length * step.cost + len(blocks) * one_pass
                insides.append(Inside(Need(held[0], peak, cost), (plan,), blocks))
        return _pareto_front(insides)


def cheapest_within(plans: list[Plan], peak: float) -> Plan:
    """The cheapest plan whose peak is at most `peak`, or the smallest if there is none."""
    return next((plan for plan in plans if plan.need.peak <= peak), plans[-1])


def _most_saved(eqn: JaxprEqn) -> float:
    """A checkpoint of the user's saves only what its policy allows."""
    params = internals.params_of(eqn)
    if "policy" not in params:
        return math.inf
    policy, (body,) = params["policy"], lookup(eqn).bodies(eqn)
    return sum(
        sum(map(bytes_of, inner.outvars))
        for inner in body.jaxpr.eqns
        if policy
        and policy(inner.primitive, *(x.aval for x in inner.invars), **inner.params) is True
    )


def _block_lengths(length: int, levels: int, saved_in_carries: float) -> tuple[int, ...]:
    """Block lengths at which each level's carries take as much memory as the innermost block."""
    count = max(2.0, (length * saved_in_carries) ** (1 / (levels + 1)))
    blocks: list[int] = []
    while len(blocks) < levels and (length := math.ceil(length / round(count))) > 1:
        blocks.append(length)
    return tuple(blocks)


def _spans(footprint: Footprint, outside: set[int]) -> dict[int, list[range]]:
    """Candidate segments by their start. Coarse and fine cuts share points, so plans mix them."""
    weights = footprint.weights
    # No cut can make a segment lighter than its heaviest operation.
    finest = max([1, *(w for i, w in enumerate(weights) if i not in footprint.inner)])
    found, width = set[range](), float(sum(weights))
    while True:
        spans = footprint.cut(max(width, finest), outside)
        found.update(spans)
        if width <= finest or len(spans) > _MOST_SEGMENTS + 2 * len(outside):
            break
        width /= _WIDTH_RATIO
    if 0 < len(footprint.inner) <= _MOST_SEGMENTS:
        found.update(footprint.cut(math.inf, outside | footprint.inner.keys()))
    by_start: dict[int, list[range]] = {}
    for span in sorted(found, key=len, reverse=True):
        by_start.setdefault(span.start, []).append(span)
    return by_start


def _segments(
    footprint: Footprint, span: range, insides: dict[int, list[Inside]], stays_outside: bool
) -> Iterator[Segment]:
    plain = footprint.plain(span)
    if len(span) == 1 and span.start in insides:
        own = plain.saved - footprint.inner[span.start].saved
        for inside in insides[span.start]:
            saved, peak, cost = inside.need
            peak = own + max(peak, saved + footprint.scratch(span.start))
            yield Segment(Need(own + saved, peak, cost), span, None, inside)
            if not stays_outside:
                saved, again = footprint.checkpointed(span, frozenset())
                yield Segment(Need(saved, peak, cost + again), span, frozenset(), inside)
        return
    # XLA cannot fuse a loop's forward pass into its backward pass, which is another loop.
    no_checkpoint = footprint.plain(span, fused=False) if footprint.carried else plain
    escaping = footprint.escaping(span)
    no_checkpoint = Need(no_checkpoint.saved + escaping, no_checkpoint.peak + escaping, 0)
    yield Segment(no_checkpoint, span)
    for kept in [] if stays_outside else _products_to_keep(footprint, span):
        saved, cost = footprint.checkpointed(span, kept)
        if saved < no_checkpoint.saved:
            yield Segment(Need(saved, plain.peak, cost), span, kept)


def _products_to_keep(footprint: Footprint, span: range) -> list[frozenset[int]]:
    """Sets of products to save, from all to none. Those with the fewest FLOPs a byte go first."""
    density = {
        i: footprint.flops[i] / max(1, footprint.bytes(footprint.eqns[i].outvars))
        for i in span
        if footprint.is_costly(i) and footprint.in_pieces.isdisjoint(footprint.eqns[i].outvars)
    }
    order = sorted(density, key=density.__getitem__)
    starts = [n for n, i in enumerate(order) if not n or density[i] > density[order[n - 1]]]
    if len(order) <= 2 * _MOST_PRODUCT_SETS:
        starts = list(range(len(order)))
    elif len(starts) > _MOST_PRODUCT_SETS:
        starts = starts[:: -(-len(starts) // _MOST_PRODUCT_SETS)]
    # A checkpoint's policy cannot tell one kernel from another, so it keeps all or none.
    kernels = footprint.kernels.intersection(span)
    sets = (frozenset(order[n:]) for n in starts)
    return [
        *dict.fromkeys(kept | kernels if kept & kernels else kept for kept in sets),
        frozenset(),
    ]


def _followed_by(first: Need, rest: Need) -> Need:
    peak = max(first.peak, first.saved + rest.peak)
    return Need(first.saved + rest.saved, peak, first.cost + rest.cost)


def _pareto_front(choices: list[PlanOrInside], runs: int = 1) -> list[PlanOrInside]:
    """The choices that are clearly smaller than every cheaper one, and the smallest of all."""

    def size(choice: PlanOrInside) -> int:
        return (runs - 1) * choice.need.saved + choice.need.peak

    choices = sorted(choices, key=lambda choice: (choice.need.cost, size(choice)))
    front: list[PlanOrInside] = []
    bound = math.inf
    for choice in choices:
        if (step := math.log1p(size(choice)) // _SIZE_RESOLUTION) < bound:
            front.append(choice)
            bound = step
    least = min(choices, key=size)
    if least is not front[-1]:
        front.append(least)
    return front
