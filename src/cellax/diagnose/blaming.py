"""Finds which bad entries of an operation's results it was handed, and which it made.

No primitive needs a rule. One that is not pointwise runs again, with NaN for the entries of one
origin and 1 for all other floats, which shows where those entries go.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from cellax.base.numerics import is_key, type_text
from cellax.diagnose.sites import Site
from cellax.diagnose.values import (
    Blame,
    Origin,
    Value,
    bad_entries,
    first_of,
    foremost,
    is_clean,
    is_float,
    nan_entries,
)
from cellax.program.primitives import Role, lookup

Function = Callable[[Sequence[Any]], Sequence[Any]]


class Operation:
    """`fn` of these operands. Inside `shard_map`, arrays have `lead` more axes, for the devices."""

    def __init__(
        self,
        fn: Function,
        operands: Sequence[Value],
        site: Site,
        lead: int,
        known: dict[Hashable, Origin],  # The origins so far, by all that tells one from another.
    ) -> None:
        self.fn, self.operands, self.site, self.lead, self.known = fn, operands, site, lead, known
        origins = {origin for value in operands for origin in value.blame.origins}
        self.sources = sorted(origins, key=lambda origin: origin.rank)
        self.made: list[Origin] = []
        self._primitive = lookup(site.eqn)
        self._selects = site.operation == "select_n"
        self._mixes = self._primitive.is_pointwise and not self._selects

    def results(self) -> list[Value]:
        arrays = self.fn([value.array for value in self.operands])
        results = [
            Value(x, self._blame(i, x)) if is_float(x) else Value(x, doubt=self._doubt(x))
            for i, x in enumerate(arrays)
        ]
        for origin in self.sources if self._selects else ():
            origin.was_masked |= origin not in results[0].blame.origins
        return results

    def _doubt(self, result: Any) -> Origin | None:
        tested = self.sources[:1] if jax.typeof(result).dtype == bool else []
        return foremost([*tested, *(value.doubt for value in self.operands)])

    def _blame(self, index: int, result: Any) -> Blame:
        if is_clean(result):
            return Blame()
        nan = nan_entries(result)
        is_total = bool(nan.all())
        if self._is_flooded():
            return Blame((self.sources[0],), None, is_total)
        left, parts = bad_entries(result), []
        for origin in self.sources:
            reached = left & self._reach(origin, index, result.ndim)
            parts += self._passed_on(origin, reached, nan, result)
            if not (left := left & ~reached).any():
                return Blame.of(parts, is_total)
        if self.sources and not self._mixes:  # It may move entries by their values, as sort does.
            moved = left & ~bad_entries(self._run_again(_without_bad_entries)[index])
            parts += self._passed_on(self.sources[0], moved, nan, result)
            left = left & ~moved
        parts += [(self._own(result, e), e) for e in (left & nan, left & ~nan) if e.any()]
        return Blame.of(parts, is_total)

    def _is_flooded(self) -> bool:
        """A shortcut for most of a spoiled step, where an operand is NaN throughout."""
        meets_all = self._mixes or self._primitive.role is Role.PRODUCT or len(self.sources) == 1
        return meets_all and any(
            value.blame.is_total and value.blame.origins == (self.sources[0],)
            for value in self.operands
        )

    def _reach(self, origin: Origin, index: int, ndim: int) -> np.ndarray:
        """The entries of a result that depend on those of `origin`."""
        if self._primitive.role is Role.CALLBACK:  # It must not fire again.
            return np.asarray(True)
        if self._mixes:
            holders = [value for value in self.operands if origin in value.blame.origins]
            return functools.reduce(
                np.logical_or, [_padded(value.entries_of(origin), ndim) for value in holders]
            )
        dyed = self._run_again(lambda v, one: np.where(v.entries_of(origin), one * np.nan, one))
        return nan_entries(dyed[index])

    def _run_again(self, change: Callable[[Value, np.ndarray], np.ndarray]) -> Sequence[Any]:
        def changed(value: Value) -> Any:
            dtype = jax.typeof(value.array).dtype
            new = change(value, np.ones((), dtype)).astype(dtype, copy=False)
            is_placed = isinstance(value.array, jax.Array) and value.array.committed
            return jax.device_put(new, value.array.sharding) if is_placed else new

        return self.fn([changed(v) if is_float(v.array) else v.array for v in self.operands])

    def _passed_on(
        self, origin: Origin, entries: np.ndarray, nan: np.ndarray, result: Any
    ) -> list[tuple[Origin, np.ndarray]]:
        parts = []
        if not origin.is_nan and (turned := entries & nan).any():
            own = self._own(result, turned, None if origin.is_deliberate else origin)
            parts, entries = [(own, turned)], entries & ~nan
        return [*parts, (origin, entries)] if entries.any() else parts

    def _own(self, result: Any, entries: np.ndarray, cause: Origin | None = None) -> Origin:
        site, counted = self.site, entries & _padded(self.site.active, entries.ndim)
        entry = first_of(counted if counted.any() else entries)
        origin = Origin(
            site.operation,
            np.asarray(result)[entry].item(),
            entry[self.lead :],
            site,
            ", ".join(self._shown(value.array, entry) for value in self.operands),
            site.rows(entries, entry, self.lead),
            entry[: self.lead],
            cause=cause,
        )
        path = site.place.path(origin.rows)
        key = site.frames, path, site.operation, entry, origin.operands, cause
        # In a backward pass, a checkpoint may only have computed it again.
        if not (site.is_transposed and key in self.known):
            self.known[key] = origin
            self.made.append(origin)
        return self.known[key]

    def _shown(self, array: Any, entry: tuple[int, ...]) -> str:
        if is_key(jax.typeof(array).dtype):
            return "a key"
        numbers = _padded(np.asarray(array), len(entry) if self._primitive.is_pointwise else 0)
        if self._primitive.is_pointwise:
            return text_of(numbers[tuple(np.minimum(entry, np.array(numbers.shape, int) - 1))])
        numbers = np.asarray(numbers[entry[: self.lead]])
        if numbers.size == 0 or numbers.dtype.kind == "c":
            return type_text(numbers)
        with np.errstate(all="ignore"):
            span = f"from {text_of(numbers.min())} to {text_of(numbers.max())}"
        return f"{type_text(numbers)} {span}" if numbers.ndim else text_of(numbers)


def text_of(number: Any) -> str:
    number = np.asarray(number).item()
    return str(number) if isinstance(number, int) else f"{number:.3g}".replace("nan", "NaN")


def _padded(array: np.ndarray, ndim: int) -> np.ndarray:
    """A scalar operand has only the axes of the devices, which come first."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


def _without_bad_entries(value: Value, one: np.ndarray) -> np.ndarray:
    return np.where(bad_entries(value.array), one, np.asarray(value.array))
