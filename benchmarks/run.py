"""Runs the benchmarks, and writes one table and one chart. Exits with 1 if a goal is missed."""

import argparse
import concurrent.futures
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))
from benchmarks.common import table
from benchmarks.memory import budgets, loops
from benchmarks.resnet import step as resnet
from benchmarks.steps import calls, eager, growth, guards, percentiles, readme, training, views

MODULES = readme, training, calls, resnet, eager, percentiles, guards, loops, budgets, views, growth
ALL = {benchmark.__name__: benchmark for module in MODULES for benchmark in module.BENCHMARKS}
PACKAGES = ["jax", "flax", "equinox", "ninjax", "optax", "nifty", "folx"]


def rows_of(benchmark: Callable[[], Iterator[table.Row]]) -> list[table.Row]:
    return list(benchmark())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(ALL)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("build"), help="folder for the results")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ALL):
        parser.error(f"there is no benchmark {sorted(unknown)}; choose from {list(ALL)}")
    print(table.HEADER, flush=True)
    rows = []
    for name in options.names or ALL:
        # Each benchmark gets its own process, so that none inherits another's caches and heap.
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            new = pool.submit(rows_of, ALL[name]).result()
        print(*new, sep="\n", flush=True)
        rows += new
    machine = table.setting(PACKAGES)
    table.write(rows, machine, options.out)
    print(f"\n{machine}\nThe table and the chart are {options.out / 'results'}.md and .png.")
    return int(any(row.missed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
