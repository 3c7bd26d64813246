"""One trace of a step with a budget: what it asks of the gradients in it, and what they report."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from cellax.private_jax import internals
from cellax.program.primitives import all_equations

# It is part of every cache key, ours and JAX's, so no inner trace keeps another attempt's plan.
_current = jax.make_user_context(None)
KEPT = "cellax.kept"
KEEP_NAMED = jax.checkpoint_policies.save_only_these_names(KEPT)  # Of every planned checkpoint.


class Rung(NamedTuple):
    """The planner's estimates for a plan. Only XLA's figure can confirm them."""

    size: float
    cost: float  # The work that is repeated.


@dataclasses.dataclass(eq=False)
class Attempt:
    target: float | None  # The most that each gradient should need. None recomputes nothing.
    may_nest: bool = True  # Whether a scan may run in blocks, which can repeat work twice.
    plans: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # Of all the attempts.
    gradients: int = 0
    needs: list[list[Rung]] = dataclasses.field(default_factory=list)  # Of each one's plans.
    chosen: list[Rung] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # The plans, in words.
    at_end: list[Callable[[], object]] = dataclasses.field(default_factory=list)


class Fit(NamedTuple):
    """The attempt that was chosen."""

    temp_bytes: int
    description: str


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


def options_for(program: ClosedJaxpr, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The compiler's `options`, and any that the program's planned checkpoints need."""
    options = dict(options or {})
    # There XLA drops a checkpoint's barrier early, and then merges what it repeats.
    is_affected = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
    policies = (internals.params_of(eqn).get("policy") for eqn in all_equations(program.jaxpr))
    if is_affected and any(policy is KEEP_NAMED for policy in policies):
        # The second pass makes one kernel of a small loop, which fails if a barrier is left in it.
        passes = "cse_barrier_expander,small-while-loop-hoisting"
        theirs = options.get("xla_disable_hlo_passes")
        options["xla_disable_hlo_passes"] = f"{passes},{theirs}" if theirs else passes
    return options
