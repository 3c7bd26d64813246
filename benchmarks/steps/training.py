"""The time of a training step, and of its first call."""

import itertools
from collections.abc import Iterator

import jax

from benchmarks.common.table import Row
from benchmarks.common.timing import Run, check_same, race, race_fresh
from benchmarks.steps.learners import LEARNERS, PEERS, by_hand, checked, guarded, in_cellax, problem

RATE = 0.02


def _step(work: str, width: int, depth: int, calls: int, goal: float, ahead: bool) -> Iterator[Row]:
    steps = {name: make(*problem(width, depth), RATE) for name, make in LEARNERS.items()}
    check_same({name: [step() for _ in range(3)] for name, step in steps.items()}, 1e-3)
    times = race(steps, calls, rounds=201 if width > 32 else 101)
    yield times.row(work, "JAX by hand", goal)
    yield from (times.row(work, peer, 1 if ahead else None) for peer in PEERS)


def small_step() -> Iterator[Row]:
    return _step("The small step", 32, 8, calls=100, goal=1, ahead=True)


def many_cells() -> Iterator[Row]:
    return _step("The step with 1,000 cells", 32, 125, calls=8, goal=1, ahead=True)


def wide_step() -> Iterator[Row]:
    return _step("The step at width 256", 256, 8, calls=10, goal=1.03, ahead=False)


def large_step() -> Iterator[Row]:
    """Large enough that a GPU's work, and not the launch of its kernels, takes the time."""
    given, other = (*problem(1024, 12, rows=1024), RATE), "JAX by hand"
    ours = {
        "The large step": in_cellax,
        "The large step under `atomic(check=...)`": checked,
        "The large step under `atomic`": guarded,
    }
    steps = {name: make(*given) for name, make in {other: by_hand, **ours}.items()}
    check_same({name: [step() for _ in range(3)] for name, step in steps.items()}, 1e-3)
    times = race(steps, calls=10)
    yield from (times.row(work, other, ours=work) for work in ours)


def first_call() -> Iterator[Row]:
    given = problem(32, 8)
    # Each round has a new constant, so that no cache has seen its program.
    rates = (RATE + number * 1e-6 for number in itertools.count(1))
    makers = {name: lambda make=make: make(*given, next(rates)) for name, make in LEARNERS.items()}
    check_same({name: make()() for name, make in makers.items()})
    times = race_fresh(makers, calls=1, rounds=15)
    work = "The small step's first call"
    yield times.row(work, "JAX by hand", 1.2)
    yield from (times.row(work, peer) for peer in PEERS)

    def second_model(name: str) -> int:
        LEARNERS[name](*given, RATE)()
        return _compiles(LEARNERS[name](*given, RATE))

    counts = second_model("cellax"), second_model("JAX by hand")
    yield Row("Compiles for a second model", "JAX by hand", "", *counts, most=0)


def _compiles(run: Run) -> int:
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    run()
    jax.monitoring.clear_event_listeners()
    return sum("backend_compile" in name for name in events)


BENCHMARKS = [small_step, many_cells, wide_step, first_call]
