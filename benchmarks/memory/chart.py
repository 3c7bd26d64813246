"""Draws time against memory: `jit(memory=)` beside checkpoints by hand and JAX's policies.

The budgets are the memory that a checkpoint around each block needs, under each policy. Two
models fit theirs only in pieces.
"""

import argparse
import concurrent.futures
import re
from pathlib import Path
from typing import Any

import jax
from matplotlib.figure import Figure

import cellax as cx
from benchmarks.common.table import setting
from benchmarks.common.timing import Times, check_same, race_fresh
from benchmarks.memory.budgets import (
    AMPLE,
    MIB,
    Measured,
    first_gradient,
    measure,
    same_cut_by_hand,
)
from benchmarks.memory.models import LongAttention, SmallGpt, Transformer, UNet, Wrap

PLAIN, OURS = "Nothing recomputed", "jit(memory=)"
UNBATCHED = "Each, dots_with_no_batch_dims_saveable"
POLICIES = {
    "Each block": None,
    "Each, dots_saveable": jax.checkpoint_policies.dots_saveable,
    UNBATCHED: jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}
HALF, TWO_LEVELS, CUT = "Every other block", "remat=2", "Cut by hand with smap"
MARKERS = dict(zip([PLAIN, *POLICIES, HALF, TWO_LEVELS, CUT], "Xs^vDP*", strict=True))
MODELS = {
    "The transformer": Transformer,
    "The same as a LayerScan": lambda: Transformer(scan={}),
    "The U-Net": UNet,
}
IN_PIECES = {"The small GPT": SmallGpt, "Long attention": LongAttention}


def checkpoints(policy: Any, every: int = 1) -> Wrap:
    return lambda i, block: block if i % every else cx.checkpoint(block, policy=policy)


def by_hand(name: str, model: Any) -> dict[str, Measured]:
    if "LayerScan" in name:
        options = {way: {"remat": 1, "policy": policy} for way, policy in POLICIES.items()}
        options[TWO_LEVELS] = {"remat": 2}
        return {way: measure(Transformer(scan), AMPLE) for way, scan in options.items()}
    wraps = {way: checkpoints(policy) for way, policy in POLICIES.items()}
    if "U-Net" in name:  # This policy saves no convolution, so it equals having no policy.
        del wraps[UNBATCHED]
    wraps[HALF] = checkpoints(None, every=2)
    return {way: measure(model, AMPLE, wrap) for way, wrap in wraps.items()}


def within(model: Any, budget: int) -> Measured:
    """Measures the model in `budget`, or if it cannot fit that, in the least that it can."""
    try:
        return measure(model, budget)
    except ValueError as error:
        if least := re.search(r"The least that would is memory=(\d+)", str(error)):
            return measure(model, int(least[1]))
        raise


def points_in_pieces(model: Any) -> dict[str, Measured]:
    ours = {f"{OURS} {size} MiB": measure(model, size * MIB) for size in (64, 256)}
    theirs = {"Each block": measure(model, AMPLE, checkpoints(None))}
    theirs[CUT] = same_cut_by_hand(model, ours[f"{OURS} 64 MiB"])
    return {PLAIN: measure(model, AMPLE), **theirs, **ours}


def points_of(name: str) -> dict[str, Measured]:
    if name in IN_PIECES:
        return points_in_pieces(IN_PIECES[name]())
    model = MODELS[name]()
    theirs = by_hand(name, model)
    budgets = sorted({theirs[way].temp_bytes for way in POLICIES if way in theirs})
    ours = {f"{OURS} {budget / MIB:.1f} MiB": within(model, budget) for budget in budgets}
    return {PLAIN: measure(model, AMPLE), **theirs, **ours}


def timed(points: dict[str, Measured], rounds: int) -> Times:
    results = {}

    def run(way: str) -> None:
        results[way] = first_gradient(jax.block_until_ready(points[way].step()))

    times = race_fresh({way: lambda way=way: lambda: run(way) for way in points}, 1, rounds)
    check_same(results, 1e-3)
    return times


def draw(column: Any, name: str, points: dict[str, Measured], times: Times) -> None:
    sizes = {way: point.temp_bytes / MIB for way, point in points.items()}
    seconds = {way: min(times.rounds[way]) for way in points}
    flops = {way: point.flops for way, point in points.items()}
    curve = sorted([PLAIN, *(way for way in points if way.startswith(OURS))], key=sizes.__getitem__)
    for axes, label, values in zip(column, ("Time", "FLOPs"), (seconds, flops), strict=True):
        ratios = {way: value / values[PLAIN] for way, value in values.items()}
        axes.plot([sizes[way] for way in curve], [ratios[way] for way in curve], "o-", label=OURS)
        for i, (way, marker) in enumerate(MARKERS.items(), start=1):
            shown = ([sizes[way]], [ratios[way]]) if way in points else ([], [])
            axes.plot(*shown, marker, color=f"C{i}", fillstyle="none", ms=10, mew=1.5, label=way)
        axes.set(xlim=(0, None), ylabel=f"{label}, over nothing recomputed")
        axes.yaxis.set_major_formatter("{x:.2f}×")
    column[0].set_title(name)
    column[1].set_xlabel("XLA's temporaries, MiB")
    for way in points:
        ratios = f"{seconds[way] / seconds[PLAIN]:.2f}× | {flops[way] / flops[PLAIN]:.3f}×"
        print(f"| {name} | {way} | {sizes[way]:.1f} | {ratios} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), help="folder for memory.png")
    parser.add_argument("--rounds", type=int, default=3, help="each point shows its best round")
    options, names = parser.parse_args(), [*IN_PIECES, *MODELS]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:  # One traces while the other compiles.
        found = list(pool.map(points_of, names))
    print("| Gradient of | Checkpoints | MiB | Time | FLOPs |\n" + "|---" * 5 + "|")
    figure = Figure(figsize=(16, 7), layout="constrained")
    columns = figure.subplots(2, len(names), sharex="col").T
    for column, name, points in zip(columns, names, found, strict=True):
        draw(column, name, points, timed(points, options.rounds))
    figure.legend(*columns[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(setting(["jax"]), fontsize=9)
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out / "memory.png", dpi=90)


if __name__ == "__main__":
    main()
