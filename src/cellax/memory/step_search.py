"""`jit(memory=)`: compiles a step under a few plans, and keeps the cheapest that XLA says fits."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cellax.base import numerics
from cellax.base.types import Arrays
from cellax.memory.attempt import Attempt, Estimate, attempting, current_attempt
from cellax.memory.footprint import bytes_of
from cellax.memory.loop_search import temporaries
from cellax.memory.pieces.cutting import CutArray, Cutter
from cellax.memory.pieces.step import finest_cutter, in_pieces
from cellax.memory.trial import Trial
from cellax.memory.wording import cut_arrays, size_text, what_remains
from cellax.private_jax import internals
from cellax.program.flops import count_flops
from cellax.runtime.lowering import Lowering
from cellax.runtime.traces import CachedTrace, Fit, budgets_bind

_MOST_COMPILES = 5
_WORTH_A_COMPILE = 0.03  # Another plan must be expected to save this share of the recomputed work.
# While nothing fits, we try these multiples of the smallest plan's size, as XLA may do better with
# a larger plan. They ignore the budget, so that the least budget which an error names does work.
_FALLBACKS = (1, 1.15, 1.6)
# How far off a predicted size may be: a share of the budget, plus a share of the distance to the
# nearest plan that was compiled, since a prediction is worse the further it is from a measurement.
_ERROR_OF_BUDGET, _ERROR_OF_DISTANCE = 0.02, 0.05
_REJECTED_SIZE = 1.2  # A plan that the compiler rejects counts as at least so many budgets.
_WORTH_CUTTING = 1 / 8  # The largest array that is cut must have this share of all that remains.
_NEAR_MISS = 1.2
_PIECES_AT_ONCE = 4  # About so many arrays of a piece's size are in memory within its loop.
_LARGEST_PIECE = 2**29  # Bytes. A larger one is no quicker.
_SPARE_WORTH_A_COMPILE = 0.2  # With pieces: the share of the budget that may stay unused.


class _Tried(NamedTuple):
    attempt: Attempt
    cached: CachedTrace
    figure: float  # XLA's temporary bytes. Infinite if it finds the step too large for the device.
    cutter: Cutter | None
    cut: list[CutArray]


_Known = dict[Estimate, _Tried]


def _total(estimates: Iterable[Estimate]) -> Estimate:
    """The sum over all the gradients in a step."""
    return Estimate(*map(sum, zip((0, 0), *estimates, strict=True)))


def _plan_for(attempt: Attempt, target: float) -> Estimate:
    return _total(next((p for p in each if p.size <= target), each[-1]) for each in attempt.needs)


def _targets(attempt: Attempt) -> dict[Estimate, float]:
    """The plans that the whole step could take, each with a target that gives it."""
    return {_plan_for(attempt, size): size for each in attempt.needs for size, _ in each}


def placement_key(key: Hashable, arrays: Arrays) -> Hashable:
    """Adds the arguments' shardings to `key`. A plan depends on them, and types may omit them."""
    if not internals.is_eager():
        return key, None
    shardings = [getattr(x, "sharding", None) for x in arrays]
    split = tuple((i, s) for i, s in enumerate(shardings) if s and s.num_devices > 1)
    return (key, split) if split else key


def fitted(trace: Callable[[], CachedTrace], arrays: Arrays, budget: int | None) -> CachedTrace:
    """`trace()` under a plan that fits. Inside another step with a budget, that one applies."""
    if attempt := current_attempt():
        cached = trace()
        attempt.at_end.append(lambda: cached.forget())  # Its key holds this one attempt.
        return cached
    if budget is None or internals.jit_is_disabled():
        return trace()
    return _Search(trace, arrays, budget).run()


class _Search:
    def __init__(self, trace: Callable[[], CachedTrace], arrays: Arrays, budget: int) -> None:
        self.trace, self.arrays, self.budget = trace, arrays, budget
        self.tried: list[_Tried] = []
        self.plans: dict[Hashable, Any] = {}

    def run(self) -> CachedTrace:
        best = plain = self._try(None)
        if plain.figure > self.budget:
            best = self._save_memory(plain)
        if best.figure > self.budget:
            best = min(self.tried, key=lambda tried: tried.figure)
            best.cached.refusal = self._does_not_fit(best)
            if budgets_bind.get() or self._is_outermost():
                raise ValueError(best.cached.refusal)
            return best.cached
        flops = count_flops(best.cached.compiled.jaxpr)
        best.cached.fit = Fit(int(best.figure), flops, self._description(best))
        return best.cached

    def _save_memory(self, plain: _Tried) -> _Tried:
        """Recomputes, and cuts arrays into pieces if that is not enough."""
        if not plain.attempt.gradients:
            return self._cut(plain) or plain
        if best := self._cut(plain, above=self.budget):
            return best
        # Start with what a checkpoint around each layer would give. Nested checkpoints save little
        # more unless a scan is long, and our estimates are too rough to tell.
        first = self._try(0, may_nest=False)
        best = self._cut(plain) if first.figure > self.budget else None
        # After a near miss, XLA may yet do better with no pieces and other checkpoints.
        is_near_miss = best and self.budget < best.figure <= _NEAR_MISS * self.budget
        return best if best and not is_near_miss else self._recompute(plain, first)

    def _recompute(self, plain: _Tried, first: _Tried) -> _Tried:
        targets = _targets(first.attempt)
        known = {_plan_for(first.attempt, math.inf): plain, _total(first.attempt.chosen): first}
        self._fall_back(first, known, _FALLBACKS)
        while len(self.tried) < _MOST_COMPILES and (plan := self._next_plan(targets, known)):
            known[plan] = self._try(targets[plan])
        return known[min(known, key=lambda plan: (known[plan].figure > self.budget, plan.cost))]

    def _fall_back(self, first: _Tried, known: _Known, factors: Iterable[float]) -> None:
        targets, least = _targets(first.attempt), _plan_for(first.attempt, 0).size
        for factor in factors:
            small = max((plan for plan in targets if plan.size <= factor * least), default=None)
            if small and small not in known and all(t.figure > self.budget for t in self.tried):
                known[small] = self._try(targets[small], cutter=first.cutter)

    def _cut(self, plain: _Tried, above: float = 0) -> _Tried | None:
        """The best plan with pieces, if they cut an array `above` this size on each device."""
        # Cutting drops custom rules, so it is only for a step that nothing can differentiate.
        cutter = self._is_outermost() and finest_cutter(plain.cached.program, self.arrays, above)
        if not cutter:
            return None
        first = self._traced(0, False, cutter)
        least = max(above * cutter.devices, _WORTH_CUTTING * _total(first.attempt.chosen).size)
        if all(bytes_of(each.var) <= least for each in first.cut):
            return None
        first = self._measured(first)
        self._fall_back(first, {_total(first.attempt.chosen): first}, _FALLBACKS[:2])
        return self._spend(self.tried[-1], cutter)

    def _spend(self, best: _Tried, cutter: Cutter) -> _Tried:
        """Spends the rest of the budget on larger pieces and on fewer checkpoints."""
        reach, enough = 1.0, (1 - _SPARE_WORTH_A_COMPILE) * self.budget
        target = max((plan.size for plan in best.attempt.chosen), default=0)
        while len(self.tried) < _MOST_COMPILES and best.figure <= enough:
            spare = reach * (self.budget - best.figure)
            share = 1 / 2 if _total(best.attempt.chosen).cost else 1
            growth = min(share * spare / _PIECES_AT_ONCE, _LARGEST_PIECE - cutter.piece)
            larger = dataclasses.replace(cutter, piece=cutter.piece + growth)
            higher = target + cutter.devices * (spare - _PIECES_AT_ONCE * growth)
            tried = self._try(higher, best.attempt.may_nest, larger)
            if tried.figure <= self.budget:
                best, reach, target, cutter = tried, 1.0, higher, larger
            else:  # Aim a little short of where a straight line between the two meets the budget.
                reach *= 0.8 * max(0.1, (self.budget - best.figure) / (tried.figure - best.figure))
        return best

    def _next_plan(self, plans: Iterable[Estimate], known: _Known) -> Estimate | None:
        """The untried plan with the largest expected saving, if that is worth a compile."""
        fitting = [plan for plan, tried in known.items() if tried.figure <= self.budget]
        if not fitting:
            return None
        so_far = min(fitting, key=lambda plan: plan.cost)
        scale = (known[so_far].figure + 1) / (so_far.size + 1)

        def figure_of(plan: Estimate) -> float:
            if known[plan].figure < math.inf:
                return known[plan].figure
            return max(scale * plan.size, _REJECTED_SIZE * self.budget)

        sizes, figures = np.transpose([(plan.size, figure_of(plan)) for plan in sorted(known)])

        def saving(plan: Estimate) -> float:
            # XLA's figure is close to linear in our estimate, so we interpolate between known ones.
            room = self.budget - np.interp(plan.size, sizes, figures)
            distance = scale * np.abs(sizes - plan.size).min()
            error = 1 + _ERROR_OF_BUDGET * self.budget + _ERROR_OF_DISTANCE * distance
            chance_to_fit = (1 + math.erf(room / error)) / 2
            return (so_far.cost - plan.cost) * chance_to_fit

        best = max((plan for plan in plans if plan not in known), key=saving, default=None)
        return best if best and saving(best) > _WORTH_A_COMPILE * so_far.cost else None

    def _try(
        self, target: float | None, may_nest: bool = True, cutter: Cutter | None = None
    ) -> _Tried:
        return self._measured(self._traced(target, may_nest, cutter))

    def _traced(self, target: float | None, may_nest: bool, cutter: Cutter | None) -> _Tried:
        attempt = Attempt(target, may_nest, self.plans, cutter.smallest if cutter else math.inf)
        with attempting(attempt):
            cached = self.trace()
        cut: list[CutArray] = []
        if cutter:
            cached.compiled = in_pieces(cached.program, dataclasses.replace(cutter, done=cut))
        return _Tried(attempt, cached, math.inf, cutter, cut)

    def _measured(self, traced: _Tried) -> _Tried:
        self.tried.append(traced._replace(figure=self._measure(traced.cached)))
        return self.tried[-1]

    def _is_outermost(self) -> bool:
        return internals.is_eager() and not any(map(numerics.is_traced, self.arrays))

    def _measure(self, cached: CachedTrace) -> float:
        program = cached.program
        if self._is_outermost():
            # This is the executable that the step will run, so the compile is not wasted.
            lowering = Lowering(program, cached.jitted, self.arrays)
            return temporaries(lambda: lowering.compile().compiled)
        trial = Trial(program, program.refs, self.arrays, [None] * len(self.arrays), backward=False)
        lowered = trial.lower(lambda program: program.__call__, trial.variants()[0])
        return temporaries(lowered.compile) + trial.slack

    def _description(self, best: _Tried) -> str:
        plain = self.tried[0]
        line = f"The step needs {size_text(best.figure)} of its {size_text(self.budget)}"
        if best is plain:
            return f"{line}, and recomputes nothing."
        ours, theirs = (count_flops(tried.cached.compiled.jaxpr) for tried in (best, plain))
        line += f", for {ours / theirs:.2f}× the FLOPs." if theirs else "."
        line += f" With nothing recomputed it would need {size_text(plain.figure)}."
        notes = collections.Counter(best.attempt.notes).items()
        plans = (f"{f'{n} gradients' if n > 1 else 'A gradient'}: {note}." for note, n in notes)
        return "\n".join([line, *plans, *cut_arrays(best.cut)])

    def _does_not_fit(self, least: _Tried) -> str:
        found = (
            f"The least that would is memory={least.figure} ({size_text(least.figure)})."
            if least.figure < math.inf
            else "Under every plan, the compiler finds it too large for the device."
        )
        program, facts = least.cached.compiled, (least.attempt.gradients > 0, self._is_outermost())
        advice = " ".join(what_remains(program, self.arrays, least.figure, *facts))
        return f"{program.name} does not fit in memory={self.budget} bytes. {found} {advice}"
