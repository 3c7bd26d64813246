"""Traces a step under a few plans, and keeps the cheapest that fits by XLA's own figure."""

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
_WORTH_A_COMPILE = 0.03  # A likely saving of this share of the repeated work.
# Sizes to try while nothing fits, over the leanest plan's: XLA may do better with a milder one.
# They do not depend on the budget, so the least that an error names is found again.
_FALLBACKS = (1, 1.15, 1.6)


class _Tried(NamedTuple):
    attempt: Attempt
    cached: CachedTrace
    figure: float  # Infinite if the compiler finds it too large for the device.


def _total(rungs: Iterable[Estimate]) -> Estimate:
    """Of all the step's gradients together."""
    return Estimate(*map(sum, zip((0, 0), *rungs, strict=True)))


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
            best = known[min(known, key=lambda rung: (known[rung].figure > self.budget, rung.cost))]
        if best.figure > self.budget:
            raise ValueError(self._refusal())
        best.cached.fit = Fit(int(best.figure), self._description(best))
        return best.cached

    def _recompute(self, plain: _Tried) -> dict[Estimate, _Tried]:
        # First what a checkpoint around each layer would give. Blocks save little more, unless a
        # scan is long, and our estimates are too rough to tell.
        first = self._try(0, may_nest=False)
        needs = first.attempt.needs

        def rung(target: float) -> Estimate:
            return _total(next((r for r in each if r.size <= target), each[-1]) for each in needs)

        targets = {rung(size): size for each in needs for size, _ in each}
        known = {rung(math.inf): plain, _total(first.attempt.chosen): first}
        for factor in _FALLBACKS:
            lean = max((r for r in targets if r.size <= factor * rung(0).size), default=None)
            if lean and lean not in known and all(t.figure > self.budget for t in self.tried):
                known[lean] = self._try(targets[lean])
        while len(self.tried) < _MOST_COMPILES:
            bet = self._best_bet(targets, {rung: tried.figure for rung, tried in known.items()})
            if bet is None:
                break
            known[bet] = self._try(targets[bet])
        return known

    def _best_bet(
        self, ladder: Iterable[Estimate], known: dict[Estimate, float]
    ) -> Estimate | None:
        """The plan whose saving, times its chance to fit, is largest, if that is worth a try."""
        fitting = [rung for rung, figure in known.items() if figure <= self.budget]
        if not fitting:
            return None
        so_far = min(fitting, key=lambda rung: rung.cost)
        scale = (known[so_far] + 1) / (so_far.size + 1)
        # XLA's figure is close to linear in ours. A refusal has none, so there we go by ratio.
        sizes, figures = np.transpose(
            [
                (size, figure if figure < math.inf else max(scale * size, 1.2 * self.budget))
                for (size, _), figure in sorted(known.items())
            ]
        )

        def gain(rung: Estimate) -> float:
            room = self.budget - np.interp(rung.size, sizes, figures)
            doubt = 1 + 0.02 * self.budget + 0.05 * scale * np.abs(sizes - rung.size).min()
            return (so_far.cost - rung.cost) * (1 + math.erf(room / doubt)) / 2

        best = max((rung for rung in ladder if rung not in known), key=gain, default=None)
        return best if best and gain(best) > _WORTH_A_COMPILE * so_far.cost else None

    def _try(self, target: float | None, may_nest: bool = True) -> _Tried:
        with attempting(attempt := Attempt(target, may_nest, self.plans)):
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
