"""Finds which bad entries of an operation's results it was handed, and which it made.

No primitive needs a rule. One that is not pointwise runs again, with NaN for the entries of one
fault and 1 for all other floats, which shows where those entries go.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from cellax.base.numerics import is_key, type_text
from cellax.diagnose.entries import bad_entries, first_of, is_clean, is_float, nan_entries
from cellax.diagnose.tracking import Blame, Fault, Value, root_cause
from cellax.program.primitives import Role, lookup
from cellax.program.rules import Function
from cellax.trees.sites import Site

Known = dict[Hashable, Fault]  # The faults found so far, so that a recomputed one counts once.


class Operation:
    """`fn` of these operands. In a `shard_map`, the first `lead` axes are the devices'."""

    def __init__(
        self, fn: Function, operands: Sequence[Value], site: Site, lead: int, known: Known
    ) -> None:
        self.fn, self.operands, self.site, self.lead, self.known = fn, operands, site, lead, known
        faults = {fault for value in operands for fault in value.blame.faults}
        self.sources = sorted(faults, key=lambda fault: fault.rank)
        self.made: list[Fault] = []
        self._primitive = lookup(site.eqn)
        self._selects = site.operation == "select_n"
        self._by_entry = self._primitive.is_pointwise and not self._selects

    def results(self) -> list[Value]:
        arrays = self.fn([value.array for value in self.operands])
        results = [
            Value(x, self._blame(i, x)) if is_float(x) else Value(x, tested=self._tested(x))
            for i, x in enumerate(arrays)
        ]
        for fault in self.sources if self._selects else ():
            fault.was_masked |= fault not in results[0].blame.faults
        return results

    def _tested(self, result: Any) -> Fault | None:
        tested = self.sources[:1] if jax.typeof(result).dtype == bool else []
        return root_cause([*tested, *(value.tested for value in self.operands)])

    def _blame(self, index: int, result: Any) -> Blame:
        if is_clean(result):
            return Blame()
        nan = nan_entries(result)
        is_all_nan = bool(nan.all())
        if self._has_nan_operand():
            return Blame((self.sources[0],), None, is_all_nan)
        left, parts = bad_entries(result), []
        for fault in self.sources:
            reached = left & self._reach(fault, index, result.ndim)
            parts += self._passed_on(fault, reached, nan, result)
            if not (left := left & ~reached).any():
                return Blame.of(parts, is_all_nan)
        if self.sources and not self._by_entry:  # It may move entries by value, as sort does.
            moved = left & ~bad_entries(self._run_again(_without_bad_entries)[index])
            parts += self._passed_on(self.sources[0], moved, nan, result)
            left = left & ~moved
        parts += [(self._new_fault(result, e), e) for e in (left & nan, left & ~nan) if e.any()]
        return Blame.of(parts, is_all_nan)

    def _has_nan_operand(self) -> bool:
        """Whether an operand that is all NaN decides the blame, as in most of a failed step."""
        meets_all = self._by_entry or self._primitive.role is Role.PRODUCT or len(self.sources) == 1
        return meets_all and any(
            value.blame.is_all_nan and value.blame.faults == (self.sources[0],)
            for value in self.operands
        )

    def _reach(self, fault: Fault, index: int, ndim: int) -> np.ndarray:
        """The entries of a result that depend on those of `fault`."""
        if self._primitive.role is Role.CALLBACK:  # It must not fire again.
            return np.asarray(True)
        if self._by_entry:
            holders = [value for value in self.operands if fault in value.blame.faults]
            return functools.reduce(
                np.logical_or, [padded(value.entries_of(fault), ndim) for value in holders]
            )
        probed = self._run_again(lambda v, one: np.where(v.entries_of(fault), one * np.nan, one))
        return nan_entries(probed[index])

    def _run_again(self, change: Callable[[Value, np.ndarray], np.ndarray]) -> Sequence[Any]:
        def changed(value: Value) -> Any:
            dtype = jax.typeof(value.array).dtype
            new = change(value, np.ones((), dtype)).astype(dtype, copy=False)
            is_committed = isinstance(value.array, jax.Array) and value.array.committed
            return jax.device_put(new, value.array.sharding) if is_committed else new

        return self.fn([changed(v) if is_float(v.array) else v.array for v in self.operands])

    def _passed_on(
        self, fault: Fault, entries: np.ndarray, nan: np.ndarray, result: Any
    ) -> list[tuple[Fault, np.ndarray]]:
        """Blames `fault` for `entries`. Where its infinities became NaN, a new fault begins."""
        parts = []
        if not fault.is_nan and (turned := entries & nan).any():
            own = self._new_fault(result, turned, None if fault.is_deliberate else fault)
            parts, entries = [(own, turned)], entries & ~nan
        return [*parts, (fault, entries)] if entries.any() else parts

    def _new_fault(self, result: Any, entries: np.ndarray, cause: Fault | None = None) -> Fault:
        site, counted = self.site, entries & padded(self.site.active, entries.ndim)
        entry = first_of(counted if counted.any() else entries)
        fault = Fault(
            site.operation,
            np.asarray(result)[entry].item(),
            entry[self.lead :],
            site,
            ", ".join(self._shown(value.array, entry) for value in self.operands),
            site.rows(entries, entry, self.lead),
            entry[: self.lead],
            cause=cause,
        )
        path = site.call_stack.path(fault.rows)
        key = site.frames, path, site.operation, entry, fault.operands, cause
        # In a backward pass, a checkpoint may only have computed it again.
        if not (site.is_transposed and key in self.known):
            self.known[key] = fault
            self.made.append(fault)
        return self.known[key]

    def _shown(self, array: Any, entry: tuple[int, ...]) -> str:
        if is_key(jax.typeof(array).dtype):
            return "a key"
        numbers = padded(np.asarray(array), len(entry) if self._primitive.is_pointwise else 0)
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


def padded(array: np.ndarray, ndim: int) -> np.ndarray:
    """`array` with trailing axes of length 1, so that it broadcasts along the leading ones."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


def _without_bad_entries(value: Value, one: np.ndarray) -> np.ndarray:
    return np.where(bad_entries(value.array), one, np.asarray(value.array))
