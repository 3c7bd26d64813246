"""Runs the benchmarks, and writes one table and one chart. Exits with 1 if a goal is missed."""

import argparse
import concurrent.futures
import dataclasses
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))
from benchmarks.common import table
from benchmarks.memory import budgets, loops
from benchmarks.resnet import step as resnet
from benchmarks.steps import (
    calls,
    capture,
    eager,
    growth,
    guards,
    percentiles,
    readme,
    training,
    views,
)

MODULES = readme, training, calls, resnet, eager, percentiles, guards, loops, budgets, views
MODULES += capture, growth
ALL = {benchmark.__name__: benchmark for module in MODULES for benchmark in module.BENCHMARKS}
ON_A_GPU = [
    readme.readme_step,
    training.small_step,
    training.many_cells,
    training.large_step,
    calls.numpy_step,
    calls.guarded_steps,
    calls.acting,
    calls.replay,
    resnet.resnet_step,
    guards.guards,
    views.view,
    views.row,
]
PACKAGES = ["jax", "flax", "equinox", "ninjax", "optax", "nifty", "folx"]


def rows_of(benchmark: Callable[[], Iterator[table.Row]]) -> list[table.Row]:
    return list(benchmark())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(ALL)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("build"), help="folder for the results")
    parser.add_argument("--gpu", action="store_true", help="run those of `make gpu`, with no goals")
    options = parser.parse_args()
    known = {benchmark.__name__: benchmark for benchmark in ON_A_GPU} if options.gpu else ALL
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no benchmark {sorted(unknown)}; choose from {list(known)}")
    print(table.HEADER, flush=True)
    rows = []
    for name in options.names or known:
        # Each benchmark gets its own process, so that none inherits another's caches and heap.
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            new = pool.submit(rows_of, known[name]).result()
        if options.gpu:  # The goals for time were set on a CPU.
            new = [dataclasses.replace(row, most_ratio=None) for row in new]
        print(*new, sep="\n", flush=True)
        rows += new
    machine = table.setting(PACKAGES)
    options.out.mkdir(parents=True, exist_ok=True)
    page = (table.write_for_a_gpu if options.gpu else table.write)(rows, machine, options.out)
    print(f"\n{machine}\nThe results are in {page}.")
    return int(any(row.missed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
