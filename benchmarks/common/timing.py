"""Times functions in alternating rounds, so that changes in the machine's speed affect all."""

import dataclasses
import gc
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from benchmarks.common.table import Row

Run = Callable[[], Any]


@dataclasses.dataclass
class Times:
    """Seconds for one call, by contestant, for each round."""

    rounds: dict[str, list[float]]

    def median(self, name: str) -> float:
        return float(np.median(self.rounds[name]))

    def row(self, work: str, other: str, goal: float | None = None, ours: str = "cellax") -> Row:
        ratios = np.divide(self.rounds[ours], self.rounds[other])
        low, ratio, high = np.percentile(ratios, [25, 50, 75])
        figures = self.median(ours), self.median(other)
        return Row(work, other, "s", *figures, ratio, (low, high), most_ratio=goal)


def race(contestants: Mapping[str, Run], calls: int, rounds: int = 41) -> Times:
    """Warms up and times each contestant. A round waits only for the result of its last call,
    so that result must depend on all the work."""
    for run in contestants.values():
        jax.block_until_ready([run(), run()])
    return race_fresh(
        {name: lambda run=run: run for name, run in contestants.items()}, calls, rounds
    )


def race_fresh(makers: Mapping[str, Callable[[], Run]], calls: int, rounds: int) -> Times:
    """As `race`, with no warm-up. In each round, a maker returns a new function to time."""
    times: dict[str, list[float]] = {name: [] for name in makers}
    gc.collect()
    # Without this, a contestant that triggers a full collection pays for the others' objects too.
    gc.freeze()
    for number in range(rounds):
        for name in list(makers)[:: -1 if number % 2 else 1]:
            run = makers[name]()
            start = time.perf_counter()
            for _ in range(calls):
                result = run()
            jax.block_until_ready(result)
            times[name].append((time.perf_counter() - start) / calls)
    gc.unfreeze()
    return Times(times)


def check_same(results: Mapping[str, Any], tolerance: float = 1e-4) -> None:
    """Raises unless every contestant has computed what the first has."""
    first = next(iter(results.values()))
    for name, result in results.items():
        np.testing.assert_allclose(result, first, tolerance, tolerance / 100, err_msg=name)
