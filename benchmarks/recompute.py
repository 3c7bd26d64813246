"""`jit(memory=)`: the FLOPs and the compiles that it takes to fit three models into budgets."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from recompute_models import Transformer, UNet, Wrap, unwrapped
from table import HEADER, Row

import cellax as cx

MIB, AMPLE = 2**20, 2**40
_compiles: list[str] = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _compiles.append(event) if "backend_compile" in event else None
)


class Measured(NamedTuple):
    step: Callable[[], Any]
    temp_bytes: int
    flops: int
    compiles: int


def measure(model: Any, memory: int, wrap: Wrap = unwrapped) -> Measured:
    batch = model.batch()
    step = cx.jit(cx.grad(lambda batch: model.loss(batch, wrap), wrt=model), memory=memory)
    start = len(_compiles)
    analysis = step.lower(batch).compile().memory_analysis()
    flops = cx.inspect(step, batch).flops
    return Measured(lambda: step(batch), analysis.temp_size_in_bytes, flops, len(_compiles) - start)


def budgets() -> Iterator[Row]:
    cx.jit(cx.State(0).addupdate)(1)  # A process's first step compiles a check of JAX.
    for name, model, goals in (
        ("The transformer", Transformer(), {256: 1.01, 160: 1.07, 64: 1.21}),
        ("The `LayerScan`", Transformer(scan={}), {256: 1.04, 160: 1.10, 64: 1.24}),
        ("The U-Net", UNet(), {110: 1.03, 75: 1.20}),
    ):
        plain = measure(model, AMPLE)
        for mebibytes, goal in goals.items():
            # The scan gets shares of its own need: 68%, 43% and 17%.
            budget = plain.temp_bytes * mebibytes // 375 if "Scan" in name else mebibytes * MIB
            ours, other = measure(model, budget), "nothing recomputed"
            work = f'{name}, `jit(memory="{budget / MIB:.0f}MiB")`'
            yield Row(work, other, "B", ours.temp_bytes, plain.temp_bytes, most=budget)
            flops = [round(each.flops / 1e9, 2) for each in (ours, plain)]
            yield Row(f"{work}: GFLOP", other, "", *flops, most_ratio=goal)
            # The plain step is compiled already, and equal programs share an executable.
            compiles = plain.compiles + ours.compiles
            yield Row(f"{work}: compiles", other, "", compiles, plain.compiles, most=5)


BENCHMARKS = [budgets]

if __name__ == "__main__":
    print(HEADER)
    for row in budgets():
        print(row, flush=True)
