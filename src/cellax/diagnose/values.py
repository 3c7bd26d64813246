"""An array of the running program, with the origin of each of its entries that is not finite."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base.numerics import is_inexact
from cellax.diagnose.sites import Site

_serials = itertools.count()


@dataclasses.dataclass(eq=False)
class Origin:
    """The NaNs, or else the infinities, that one operation made or one input held."""

    operation: str  # For an input: "argument", "cell" or "constant".
    value: Any  # That of the first bad entry.
    entry: tuple[int, ...]
    site: Site | None = None  # For an input, that of its first use.
    operands: str = ""
    rows: dict[object, int] = dataclasses.field(default_factory=dict)
    device: tuple[int, ...] = ()  # Its place in the mesh of a `shard_map`.
    holder: object = None  # The name of the argument, or the ref of the cell.
    cause: "Origin | None" = None  # The infinity from which it made these NaNs.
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
        """An infinity that the program spells out, such as that of a mask, is no fault itself."""
        is_batch = bool(self.entry) and self.value.real > 0
        return self.operation == "constant" and not (self.is_nan or is_batch)

    @property
    def rank(self) -> tuple[object, ...]:
        """Where origins meet, the lowest is blamed. Masks are negative, and often lie in cells."""
        if self.is_nan:
            return 0, (self.cause or self).serial
        return 1, self.is_deliberate, self.value.real < 0, self.operation == "cell", self.serial


def foremost(origins: Iterable[Origin | None]) -> Origin | None:
    return min(filter(None, origins), key=lambda origin: origin.rank, default=None)


class Blame(NamedTuple):
    origins: tuple[Origin, ...] = ()
    which: np.ndarray | None = None  # With several, an index for each entry. It may broadcast.
    is_total: bool = False  # Whether all entries are NaN.

    @classmethod
    def of(cls, parts: Sequence[tuple[Origin, np.ndarray]], is_total: bool) -> "Blame":
        origins = tuple(origin for origin, _ in parts)
        if len(parts) < 2:
            return cls(origins, None, is_total)
        which = np.zeros(parts[0][1].shape, np.min_scalar_type(len(parts)))
        for index, (_, entries) in enumerate(parts):
            which[entries] = index
        return cls(origins, which, is_total)


@dataclasses.dataclass(eq=False)
class Value:
    array: Any
    blame: Blame = dataclasses.field(default_factory=Blame)
    doubt: Origin | None = None  # For a truth value: the bad input of the test that gave it.
    trail: Any = None  # See `passes.py`.

    def entries_of(self, origin: Origin) -> np.ndarray:
        if origin not in self.blame.origins:
            return np.zeros(np.shape(self.array), bool)
        bad, which = bad_entries(self.array), self.blame.which
        return bad if which is None else bad & (which == self.blame.origins.index(origin))


def is_float(array: Any) -> bool:
    return is_inexact(jax.typeof(array).dtype)


def bad_entries(array: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(~np.isfinite(np.asarray(array)))


def nan_entries(array: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(np.isnan(np.asarray(array)))


def is_clean(array: Any) -> bool:
    if not is_float(array):
        return True
    # NumPy reads a CPU's buffer in place, and compiles nothing.
    if isinstance(array, jax.Array) and [d.platform for d in array.devices()] != ["cpu"]:
        return bool(_all_finite(array))
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.asarray(array)).all())


@jax.jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def first_of(entries: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(entries.argmax(), entries.shape)))


def given(array: Any, kind: str, holder: object = None) -> Value:
    """An input of the program, whose bad entries are their own origin."""
    if is_clean(array):
        return Value(array)
    nan, numbers = nan_entries(array), np.asarray(array)
    parts = [
        (Origin(kind, numbers[first_of(entries)].item(), first_of(entries), holder=holder), entries)
        for entries in (nan, bad_entries(array) & ~nan)
        if entries.any()
    ]
    return Value(array, Blame.of(parts, bool(nan.all())))
