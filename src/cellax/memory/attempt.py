"""One trace of a step under `jit(memory=)`: a target for its gradients, and the plans they take."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

# A user context is part of every cache key, so an inner `jit` never reuses another attempt's plan.
_current = jax.make_user_context(None)


class Estimate(NamedTuple):
    """A plan's size and cost, as the planner estimates them. Only XLA knows the true size."""

    size: float  # The peak memory, in bytes.
    cost: float  # The recomputed work, in FLOPs.


@dataclass(eq=False)
class Attempt:
    target: float | None  # The most bytes that each gradient should need. None recomputes nothing.
    may_nest: bool = True  # Whether a scan may run in nested checkpoints, which recompute more.
    plans: dict[Hashable, Any] = field(default_factory=dict)  # A cache that all attempts share.
    smallest_cut: float = math.inf  # Inflated arrays of so many bytes will be cut into pieces.
    gradients: int = 0  # How many have been traced. Each adds to the next three lists.
    needs: list[list[Estimate]] = field(default_factory=list)  # The plans that it could take.
    chosen: list[Estimate] = field(default_factory=list)  # The plan that it took.
    notes: list[str] = field(default_factory=list)  # That plan in words, for `inspect`.
    at_end: list[Callable[[], object]] = field(default_factory=list)


def current_attempt() -> Attempt | None:
    return _current.value


@contextlib.contextmanager
def attempting(attempt: Attempt) -> Iterator[None]:
    try:
        with _current(attempt):
            yield
    finally:
        while attempt.at_end:
            attempt.at_end.pop()()
        attempt.plans = {}  # JAX's caches keep the attempt alive, but need not keep its plans.


def outside_attempts() -> contextlib.AbstractContextManager[None]:
    """For work that is the same in every attempt, so that it is cached across them."""
    return _current(None)
