"""`jit(memory=)`: the FLOPs and the compiles that it takes to fit models into budgets."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import check_same, race
from benchmarks.memory.models import (
    LongAttention,
    SmallGpt,
    Transformer,
    UNet,
    Wrap,
    each_checkpointed,
    unwrapped,
)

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
    plan: str


def measure(model: Any, memory: int, wrap: Wrap = unwrapped) -> Measured:
    batch = model.batch()
    step = cx.jit(cx.grad(lambda batch: model.loss(batch, wrap), wrt=model), memory=memory)
    start = len(_compiles)
    analysis = step.lower(batch).compile().memory_analysis()
    report, count = cx.inspect(step, batch), len(_compiles) - start
    return Measured(
        lambda: step(batch), analysis.temp_size_in_bytes, report.flops, count, report.plan
    )


def budgets() -> Iterator[Row]:
    cx.jit(cx.State(0).addupdate)(1)  # A process's first step compiles a check of JAX.
    unrolled, scanned, unet = Transformer(), Transformer(scan={}), UNet()
    plain = {model: measure(model, AMPLE) for model in (unrolled, scanned, unet)}
    share = plain[scanned].temp_bytes / plain[unrolled].temp_bytes
    for name, model, goals in (
        ("The transformer", unrolled, {256: 1.01, 160: 1.07, 64: 1.21}),
        ("The `LayerScan`", scanned, {256 * share: 1.04, 160 * share: 1.10, 64 * share: 1.24}),
        ("The U-Net", unet, {110: 1.03, 75: 1.20}),
    ):
        base, other, extra = plain[model], "nothing recomputed", 0
        for mebibytes, goal in goals.items():
            budget = int(mebibytes) * MIB
            ours, work = measure(model, budget), f'{name}, `jit(memory="{budget // MIB}MiB")`'
            yield Row(work, other, "B", ours.temp_bytes, base.temp_bytes, most=budget)
            flops = [round(each.flops / 1e9, 2) for each in (ours, base)]
            yield Row(f"{work}: GFLOP", other, "", *flops, most_ratio=goal)
            extra = max(extra, ours.compiles)  # The plain step is compiled already.
        yield Row(f"{name}: most compiles", other, "", base.compiles + extra, base.compiles, most=5)


def same_cut_by_hand(model: Any, ours: Measured) -> Measured:
    """With `smap`, in as many pieces as the budget has cut the largest array into."""
    count = int(re.findall(r"In (\d+) pieces", ours.plan)[0])
    tokens = 8 * 256 if isinstance(model, SmallGpt) else len(model.batch())
    return measure(type(model)(tokens // count), AMPLE, each_checkpointed)


def pieces() -> Iterator[Row]:
    for name, model, goal in (
        ("The small GPT", SmallGpt(), 1.05),
        ("Long attention", LongAttention(), 1.4),
    ):
        base, ours = measure(model, AMPLE), measure(model, 64 * MIB)
        work, theirs = f'{name}, `jit(memory="64MiB")`', same_cut_by_hand(model, ours)
        yield Row(work, "nothing cut", "B", ours.temp_bytes, base.temp_bytes, most=64 * MIB)
        flops = [round(each.flops / 1e9, 2) for each in (ours, base)]
        yield Row(f"{work}: GFLOP", "nothing cut", "", *flops, most_ratio=goal)
        steps = {"cellax": ours.step, "cut by hand": theirs.step, "nothing cut": base.step}
        check_same({way: first_gradient(step()) for way, step in steps.items()}, 1e-3)
        times = race(steps, 1, 7)
        yield from (times.row(work, "cut by hand", 1.1), times.row(work, "nothing cut"))


def first_gradient(gradients: dict[str, jax.Array]) -> jax.Array:
    return next(iter(gradients.values()))


BENCHMARKS = [budgets, pieces]
