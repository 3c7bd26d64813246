"""One trace of a step with a budget: what it asks of the gradients in it, and what they report."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax

# It is part of every cache key, ours and JAX's, so no inner trace keeps another attempt's plan.
_current = jax.make_user_context(None)


class Estimate(NamedTuple):
    """The planner's estimates for a plan. Only XLA's figure can confirm them."""

    size: float
    cost: float  # The work that is repeated.


@dataclasses.dataclass(eq=False)
class Attempt:
    target: float | None  # The most that each gradient should need. None recomputes nothing.
    may_nest: bool = True  # Whether a scan may run in blocks, which can repeat work twice.
    plans: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # Of all the attempts.
    gradients: int = 0
    needs: list[list[Estimate]] = dataclasses.field(default_factory=list)  # Of each one's plans.
    chosen: list[Estimate] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # The plans, in words.
    at_end: list[Callable[[], object]] = dataclasses.field(default_factory=list)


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
        attempt.plans = {}  # JAX's caches hold the attempt for long.


def outside_attempts() -> contextlib.AbstractContextManager[None]:
    """For what is the same in every attempt, and so should be cached across them."""
    return _current(None)
