"""Times contestants side by side, in alternating rounds, so that drift hits all of them alike."""

import dataclasses
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


@dataclasses.dataclass
class Times:
    """Seconds for one call, by contestant, for each round."""

    rounds: dict[str, list[float]]

    def median(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def ratios(self, name: str, baseline: str) -> list[float]:
        return [a / b for a, b in zip(self.rounds[name], self.rounds[baseline], strict=True)]

    def report(self, title: str, name: str, baseline: str, goal: float) -> bool:
        low, ratio, high = statistics.quantiles(self.ratios(name, baseline), n=4)
        print(
            f"{title}: {ratio:.2f}x (quartiles {low:.2f} to {high:.2f}; goal {goal}x, "
            f"{'met' if ratio <= goal else 'MISSED'}). {name} {in_units(self.median(name))}, "
            f"{baseline} {in_units(self.median(baseline))}"
        )
        return ratio <= goal


def race(contestants: Mapping[str, Callable[[], Any]], calls: int, rounds: int = 41) -> Times:
    """Each round waits for the last call's result, which must depend on all the work."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for run in contestants.values():
        jax.block_until_ready([run(), run()])
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            run, start = contestants[name], time.perf_counter()
            for _ in range(calls):
                result = run()
            jax.block_until_ready(result)
            times[name].append((time.perf_counter() - start) / calls)
    return Times(times)


def in_units(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def machine() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {platform.machine()}, "
        f"{cores} cores, Python {platform.python_version()}"
    )
