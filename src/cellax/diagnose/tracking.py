"""The values that `explain` tracks: arrays, with the fault behind each NaN and infinity."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cellax.diagnose.entries import bad_entries, first_of, is_clean, nan_entries
from cellax.trees.sites import Site

_serials = itertools.count()


@dataclasses.dataclass(eq=False)
class Fault:
    """The NaNs, or else the infinities, that one operation made or one input held."""

    operation: str  # For an input: "argument", "cell" or "constant".
    value: Any  # That of the first bad entry.
    entry: tuple[int, ...]
    site: Site | None = None  # For an input, that of its first use.
    operands: str = ""
    rows: dict[object, int] = dataclasses.field(default_factory=dict)
    device: tuple[int, ...] = ()  # Its index in the mesh of a `shard_map`.
    holder: object = None  # The name of the argument, or the ref of the cell.
    cause: "Fault | None" = None  # The infinity from which it made these NaNs.
    was_masked: bool = False
    serial: int = dataclasses.field(default_factory=_serials.__next__)

    @property
    def is_nan(self) -> bool:
        return bool(self.value != self.value)

    @property
    def is_input(self) -> bool:
        return self.operation in ("argument", "cell", "constant")

    @property
    def is_deliberate(self) -> bool:
        """Whether it is an infinity that the program writes on purpose, as in a mask."""
        # A positive infinity in an array is more likely in a closed-over batch than in a mask.
        is_batch = bool(self.entry) and self.value.real > 0
        return self.operation == "constant" and not (self.is_nan or is_batch)

    @property
    def rank(self) -> tuple[object, ...]:
        """The lowest is blamed. What looks like a mask (negative, or in a cell) comes last."""
        if self.is_nan:
            return 0, (self.cause or self).serial
        return 1, self.is_deliberate, self.value.real < 0, self.operation == "cell", self.serial


def root_cause(faults: Iterable[Fault | None]) -> Fault | None:
    return min(filter(None, faults), key=lambda fault: fault.rank, default=None)


class Blame(NamedTuple):
    """Which fault is behind each bad entry of an array."""

    faults: tuple[Fault, ...] = ()
    which: np.ndarray | None = None  # For each entry, an index into `faults`, if it has several.
    is_all_nan: bool = False

    @classmethod
    def of(cls, parts: Sequence[tuple[Fault, np.ndarray]], is_all_nan: bool) -> "Blame":
        faults = tuple(fault for fault, _ in parts)
        if len(parts) < 2:
            return cls(faults, None, is_all_nan)
        which = np.zeros(parts[0][1].shape, np.min_scalar_type(len(parts)))
        for index, (_, entries) in enumerate(parts):
            which[entries] = index
        return cls(faults, which, is_all_nan)


@dataclasses.dataclass(eq=False)
class Value:
    array: Any
    blame: Blame = dataclasses.field(default_factory=Blame)
    tested: Fault | None = None  # For a bool or an integer: a fault in the floats that decided it.
    upstream: Any = None  # The faults that it depends on, even if it is finite. See `passes.py`.

    def entries_of(self, fault: Fault) -> np.ndarray:
        if fault not in self.blame.faults:
            return np.zeros(np.shape(self.array), bool)
        bad, which = bad_entries(self.array), self.blame.which
        return bad if which is None else bad & (which == self.blame.faults.index(fault))


def given(array: Any, kind: str, holder: object = None) -> Value:
    """An input of the program, with a new fault for its NaNs and one for its infinities."""
    if is_clean(array):
        return Value(array)
    nan, numbers = nan_entries(array), np.asarray(array)
    parts = []
    for entries in nan, bad_entries(array) & ~nan:
        if entries.any():
            first = first_of(entries)
            parts.append((Fault(kind, numbers[first].item(), first, holder=holder), entries))
    return Value(array, Blame.of(parts, bool(nan.all())))
