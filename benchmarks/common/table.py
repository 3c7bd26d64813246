"""The results: one row for each comparison, written as a table and drawn as a chart."""

import dataclasses
import importlib.metadata
import math
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import jax


@dataclasses.dataclass
class Row:
    """Our figure for some work beside another's, in seconds ("s"), bytes ("B") or a count ("").

    The goal, if any, is an upper bound: `most_ratio` on the ratio, or `most` on our figure.
    """

    work: str
    other: str
    unit: str
    ours: float
    theirs: float
    ratio: float = math.nan
    quartiles: tuple[float, float] | None = None
    most_ratio: float | None = None
    most: float | None = None

    def __post_init__(self) -> None:
        if math.isnan(self.ratio) and self.theirs > 0:
            self.ratio = self.ours / self.theirs

    @property
    def missed(self) -> bool:
        if self.most is not None:
            return self.ours > self.most
        return self.most_ratio is not None and round(self.ratio, 2) > self.most_ratio

    def __str__(self) -> str:
        ratio = "" if math.isnan(self.ratio) else f"{self.ratio:.2f}×"
        spread = "{:.2f} to {:.2f}".format(*self.quartiles) if self.quartiles else ""
        goal = "" if self.most_ratio is None else f"≤ {self.most_ratio:g}×"
        goal = goal if self.most is None else f"≤ {self._in_units(self.most)}"
        goal = f"**{goal}, missed**" if self.missed else goal
        ours, theirs = self._in_units(self.ours), self._in_units(self.theirs)
        return f"| {' | '.join([self.work, ours, self.other, theirs, ratio, spread, goal])} |"

    def _in_units(self, value: float) -> str:
        if self.unit == "s":
            size, name = next(u for u in [(1, "s"), (1e-3, "ms"), (1e-6, "µs")] if value >= u[0])
            return f"{value / size:.3g} {name}"
        return f"{value / 1e6:.1f} MB" if self.unit == "B" else f"{value:g}"


HEADER = "| Work | cellax | Against | Its figure | Ratio | Quartiles | Goal |\n" + "|---" * 7 + "|"

# The chart shows what a user chooses a library by, and the table has the rest.
CHARTED = [
    ("The README's step", "JAX by hand, with no guard"),
    ("The README's step", "JAX by hand, guarded"),
    ("The small step", "JAX by hand"),
    ("The small step", "Flax NNX"),
    ("The small step", "Equinox"),
    ("The small step", "ninjax"),
    ("The small step under `atomic`", "JAX by hand"),
    ("The small step's first call", "JAX by hand"),
    ("Acting, from NumPy to NumPy", "JAX by hand"),
    ("A training step of ResNet-18", "Flax NNX"),
    ("Adam under `atomic(check=...)`", "`optax.apply_if_finite`"),
    ('`smap(memory="8MiB")`', "NIFTy"),
]


def setting(packages: Sequence[str]) -> str:
    """The hardware and the versions."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"{cores} cores of {model[1] if model else platform.machine()}, JAX on "
        f"{jax.devices()[0].device_kind}. Python {platform.python_version()}, {versions}."
    )


def write_for_a_gpu(rows: Sequence[Row], machine: str, folder: Path) -> Path:
    lines = ["# Results on a GPU", "", f"Written by `make gpu`, on {machine}", ""]
    page = folder / "results-gpu.md"
    page.write_text("\n".join([*lines, HEADER, *map(str, rows), ""]), encoding="utf-8")
    return page


def write(rows: Sequence[Row], machine: str, folder: Path) -> Path:
    lines = ["# Results", "", f"Written by `make bench`, on {machine}", ""]
    lines += ["![The main ratios of the table](results.png)", "", HEADER, *map(str, rows), ""]
    (folder / "results.md").write_text("\n".join(lines), encoding="utf-8")
    timed = [row for row in rows if row.quartiles]
    charted = [row for row in timed if (row.work, row.other) in CHARTED]
    _draw(charted or timed, machine, folder / "results.png")
    return folder / "results.md"


def _draw(rows: Sequence[Row], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and only the last step needs it.
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(10, 1.4 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        colour = "tab:red" if row.missed else "tab:blue"
        axes.barh(y, row.ratio - 1, left=1, color=colour, height=0.7)
        axes.plot(row.quartiles, [y, y], color="black", linewidth=1)
        if row.most_ratio is not None:
            axes.plot(row.most_ratio, y, marker="|", color="tab:orange", markersize=11, mew=2)
    labels = [f"{row.work}, against {row.other}".replace("`", "") for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=9)
    axes.set(xscale="log", ylim=(len(rows), -1))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(
        "Our time over theirs; left is faster\nBlack: quartiles. Orange: goal. Red: missed"
    )
    figure.suptitle(machine.replace(". Python", ".\nPython"), fontsize=8)
    figure.savefig(path, dpi=100)
