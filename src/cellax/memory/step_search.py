"""`jit(memory=)`: compiles a step under a few plans, and keeps the cheapest that XLA says fits."""

import collections
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cellax.base import numerics
from cellax.base.types import Arrays
from cellax.memory.attempt import Attempt, Estimate, attempting, current_attempt
from cellax.memory.loop_search import temporaries
from cellax.memory.trial import Trial
from cellax.private_jax import internals
from cellax.program.flops import count_flops
from cellax.runtime.lowering import Lowering
from cellax.runtime.traces import CachedTrace, Fit

_MOST_COMPILES = 5
_WORTH_A_COMPILE = 0.03  # Another plan must be expected to save this share of the recomputed work.
# While nothing fits, we try these multiples of the smallest plan's size, as XLA may do better with
# a larger plan. They ignore the budget, so that the least budget which an error names does work.
_FALLBACKS = (1, 1.15, 1.6)
# How far off a predicted size may be: a share of the budget, plus a share of the distance to the
# nearest plan that was compiled, since a prediction is worse the further it is from a measurement.
_ERROR_OF_BUDGET, _ERROR_OF_DISTANCE = 0.02, 0.05
_REJECTED_SIZE = 1.2  # A plan that the compiler rejects counts as at least so many budgets.


class _Tried(NamedTuple):
    attempt: Attempt
    cached: CachedTrace
    figure: float  # XLA's temporary bytes. Infinite if it finds the step too large for the device.


_Known = dict[Estimate, _Tried]


def _total(estimates: Iterable[Estimate]) -> Estimate:
    """The sum over all the gradients in a step."""
    return Estimate(*map(sum, zip((0, 0), *estimates, strict=True)))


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
        if plain.figure > self.budget and plain.attempt.gradients:
            known = self._recompute(plain)
            best = known[min(known, key=lambda plan: (known[plan].figure > self.budget, plan.cost))]
        if best.figure > self.budget:
            raise ValueError(self._does_not_fit())
        best.cached.fit = Fit(int(best.figure), self._description(best))
        return best.cached

    def _recompute(self, plain: _Tried) -> _Known:
        # Start with what a checkpoint around each layer would give. Nested checkpoints save little
        # more unless a scan is long, and our estimates are too rough to tell.
        first = self._try(0, may_nest=False)
        needs = first.attempt.needs

        def plan_for(target: float) -> Estimate:
            return _total(next((p for p in each if p.size <= target), each[-1]) for each in needs)

        targets = {plan_for(size): size for each in needs for size, _ in each}
        known = {plan_for(math.inf): plain, _total(first.attempt.chosen): first}
        for factor in _FALLBACKS:
            small = max((p for p in targets if p.size <= factor * plan_for(0).size), default=None)
            if small and small not in known and all(t.figure > self.budget for t in self.tried):
                known[small] = self._try(targets[small])
        while len(self.tried) < _MOST_COMPILES and (plan := self._next_plan(targets, known)):
            known[plan] = self._try(targets[plan])
        return known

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

    def _try(self, target: float | None, may_nest: bool = True) -> _Tried:
        with attempting(attempt := Attempt(target, may_nest, self.plans)):
            cached = self.trace()
        self.tried.append(_Tried(attempt, cached, self._measure(cached)))
        return self.tried[-1]

    def _measure(self, cached: CachedTrace) -> float:
        program = cached.program
        if internals.is_eager() and not any(map(numerics.is_traced, self.arrays)):
            # This is the executable that the step will run, so the compile is not wasted.
            lowering = Lowering(program, cached.jitted, self.arrays)
            return temporaries(lambda: lowering.compile().compiled)
        trial = Trial(program, program.refs, self.arrays, [None] * len(self.arrays), backward=False)
        lowered = trial.lower(lambda program: program.__call__, trial.variants()[0])
        return temporaries(lowered.compile) + trial.slack

    def _description(self, best: _Tried) -> str:
        plain = self.tried[0]
        line = f"The step needs {_size_text(best.figure)} of its {_size_text(self.budget)}"
        if best is plain:
            return f"{line}, and recomputes nothing."
        ours, theirs = (count_flops(tried.cached.program.jaxpr) for tried in (best, plain))
        line += f", for {ours / theirs:.2f}× the FLOPs." if theirs else "."
        line += f" With nothing recomputed it would need {_size_text(plain.figure)}."
        notes = collections.Counter(best.attempt.notes).items()
        plans = (f"{f'{n} gradients' if n > 1 else 'A gradient'}: {note}." for note, n in notes)
        return "\n".join([line, *plans])

    def _does_not_fit(self) -> str:
        plain, least = self.tried[0], min(tried.figure for tried in self.tried)
        found = (
            f"The least that would is memory={least} ({_size_text(least)})."
            if least < math.inf
            else "Under every plan, the compiler finds it too large for the device."
        )
        remedy = (
            "For less, pass microbatch= to the gradient, or shard the batch."
            if plain.attempt.gradients
            else "It holds no cx.grad, cx.vjp or minimize, and only those can recompute. Use one "
            "in place of JAX's, or give a map its own budget with smap(memory=)."
        )
        name = plain.cached.program.name
        return f"{name} does not fit in memory={self.budget} bytes. {found} {remedy}"


def _size_text(count: float) -> str:
    if count == math.inf:
        return "more than the device has"
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.4g} {unit}"
    return f"{count} bytes"
