"""Traces a step under a few plans, and keeps the cheapest that fits by XLA's own figure."""

import bisect
import collections
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from cellax.core import numerics
from cellax.core.types import Arrays
from cellax.private_jax import internals
from cellax.program.flops import count_flops
from cellax.runtime.attempt import Attempt, Fit, attempting, current_attempt
from cellax.runtime.budget import temporaries
from cellax.runtime.lowering import Lowering
from cellax.runtime.traces import CachedTrace
from cellax.runtime.trial import Trial

_MOST_COMPILES = 5
_CLOSE_ENOUGH = 0.97  # Of the budget.
# XLA may do better with a milder plan than the leanest. These do not depend on the budget, so the
# least that an error names is found again.
_MILDER = (1.15, 1.6)


class _Tried(NamedTuple):
    attempt: Attempt
    cached: CachedTrace
    figure: float  # Infinite if the compiler finds it too large for the device.

    @property
    def target(self) -> float:
        return math.inf if self.attempt.target is None else self.attempt.target


class _Ladder:
    """The targets at which some gradient changes its plan, and what all of them then need."""

    def __init__(self, needs: list[list[int]]) -> None:
        self.needs = [sorted(each) for each in needs]
        self.targets = sorted({0}.union(*needs))

    def estimate(self, target: float) -> int:
        return sum(each[max(0, bisect.bisect(each, target) - 1)] for each in self.needs)

    def highest(self, estimate: float) -> int:
        """The highest target that stays within the estimate."""
        return self.targets[max(0, bisect.bisect(self.targets, estimate, key=self.estimate) - 1)]

    def next_above(self, estimate: int) -> float:
        i = bisect.bisect(self.targets, estimate, key=self.estimate)
        return self.estimate(self.targets[i]) if i < len(self.targets) else math.inf


def placement_key(key: Hashable, arrays: Arrays) -> Hashable:
    """A plan holds for one way to shard the arguments, which their types do not always tell."""
    if not internals.is_eager():
        return key, None
    shardings = [getattr(x, "sharding", None) for x in arrays]
    split = tuple((i, s) for i, s in enumerate(shardings) if s and s.num_devices > 1)
    return (key, split) if split else key


def fitted(trace: Callable[[], CachedTrace], arrays: Arrays, budget: int | None) -> CachedTrace:
    """`trace()`, within the budget. Inside a step that has one, that step's rules."""
    if attempt := current_attempt():
        cached = trace()
        attempt.at_end.append(lambda: cached.forget())  # Its key will never come again.
        return cached
    return trace() if budget is None else _Search(trace, arrays, budget).run()


class _Search:
    def __init__(self, trace: Callable[[], CachedTrace], arrays: Arrays, budget: int) -> None:
        self.trace, self.arrays, self.budget = trace, arrays, budget
        self.tried: list[_Tried] = []

    def run(self) -> CachedTrace:
        plain = self._try(None)
        if plain.figure > self.budget and plain.attempt.gradients:
            self._recompute()
        fitting = [tried for tried in self.tried if tried.figure <= self.budget]
        if not fitting:
            raise ValueError(self._refusal())
        best = max(fitting, key=lambda tried: tried.target)
        best.cached.fit = Fit(int(best.figure), self._description(best))
        return best.cached

    def _recompute(self) -> None:
        ladder = _Ladder(self._try(0).attempt.needs)
        for factor in _MILDER:
            if all(tried.figure > self.budget for tried in self.tried):
                known = {ladder.estimate(tried.target) for tried in self.tried}
                target = ladder.highest(factor * ladder.estimate(0))
                if ladder.estimate(target) not in known:
                    self._try(target)
        while len(self.tried) < _MOST_COMPILES and (between := self._next_target(ladder)):
            self._try(between)

    def _next_target(self, ladder: _Ladder) -> int | None:
        """One between the cheapest plan that fits and the next that does not, if it may help."""
        points = sorted((ladder.estimate(tried.target), tried.figure) for tried in self.tried)
        fitting = [i for i, (_, figure) in enumerate(points) if figure <= self.budget]
        if not fitting or fitting[-1] == len(points) - 1:
            return None
        (low, fits), (high, too_much) = points[fitting[-1] : fitting[-1] + 2]
        next_up = ladder.next_above(low)
        if next_up >= high or fits >= _CLOSE_ENOUGH * self.budget:
            return None
        # XLA's figure is close to linear in ours. A refusal has none, so there we go by ratio.
        slope = (too_much - fits) / (high - low) if too_much < math.inf else (fits + 1) / (low + 1)
        must_fit = len(points) == _MOST_COMPILES - 1 and fits < 0.8 * self.budget
        estimate = low + (self.budget * (0.93 if must_fit else 0.985) - fits) / slope
        return ladder.highest(max(next_up, min(estimate, high - 1)))

    def _try(self, target: int | None) -> _Tried:
        with attempting(attempt := Attempt(target)):
            cached = self.trace()
        self.tried.append(_Tried(attempt, cached, self._measure(cached)))
        return self.tried[-1]

    def _measure(self, cached: CachedTrace) -> float:
        program = cached.program
        if internals.is_eager() and not any(map(numerics.is_traced, self.arrays)):
            # The very executable that the step will run.
            lowering = Lowering(program, cached.jitted, self.arrays)
            return temporaries(lambda: lowering.compile().compiled)
        trial = Trial(program, program.refs, self.arrays, [None] * len(self.arrays), backward=False)
        lowered = trial.lower(lambda program: program.__call__, trial.variants()[0])
        return temporaries(lowered.compile) + trial.slack

    def _description(self, best: _Tried) -> str:
        plain = self.tried[0]
        line = f"The step needs {_size(best.figure)} of its {_size(self.budget)}"
        if best is plain:
            return f"{line}, and recomputes nothing."
        ours, theirs = (count_flops(tried.cached.program.jaxpr) for tried in (best, plain))
        line += f", for {ours / theirs:.2f}× the FLOPs." if theirs else "."
        line += f" With nothing recomputed it would need {_size(plain.figure)}."
        notes = collections.Counter(best.attempt.notes).items()
        return "\n".join(
            [
                line,
                *(f"{f'{n} gradients' if n > 1 else 'A gradient'}: {note}." for note, n in notes),
            ]
        )

    def _refusal(self) -> str:
        plain, least = self.tried[0], min(tried.figure for tried in self.tried)
        found = (
            f"The least that would is memory={least} ({_size(least)})."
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


def _size(count: float) -> str:
    if count == math.inf:
        return "more than the device has"
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.4g} {unit}"
    return f"{count} bytes"
