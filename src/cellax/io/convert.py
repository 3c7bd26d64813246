"""Runs the user's `convert` and `rename`, and checks what they give."""

import reprlib
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from cellax.base import numerics
from cellax.base.messages import check_unmasked
from cellax.io.format import Encoding

Rename = Callable[[str], str | None]
_Array = np.ndarray | np.generic | jax.Array
Convert = Callable[[str, np.ndarray], _Array | Mapping[str, _Array]]


class Summary(NamedTuple):
    """An array's type and checksum: enough to plan with, and to tell if a second run agrees."""

    encoding: Encoding
    checksum: int

    @classmethod
    def of(cls, array: np.ndarray) -> "Summary":
        # In the order of memory, which needs no copy of a transpose.
        checksum = zlib.crc32(array.ravel("K").view(np.uint8).data)
        return cls(Encoding.of(array.shape, array.dtype), checksum)


class Conversion:
    """`convert` for one array. It keeps summaries of the results, so that they can be freed."""

    def __init__(self, convert: Convert, name: str, array: np.ndarray) -> None:
        self._convert, self._name = convert, name
        before, results = Summary.of(array), self._run(array)
        self.summaries = {name: Summary.of(result) for name, result in results.items()}
        self.changes_nothing = results.get(name) is array and self.summaries == {name: before}

    def again(self, array: np.ndarray) -> dict[str, np.ndarray]:
        results = self._run(array)
        summaries = {name: Summary.of(result) for name, result in results.items()}
        if summaries != self.summaries:
            first, second = _described(self.summaries), _described(summaries)
            change = "other values" if first == second else f"{first}, and then {second},"
            raise ValueError(
                f"convert('{self._name}', array) gave {change} when it ran again. It must give "
                "the same each time: keep no state in it, and seed any random numbers inside it."
            )
        return results

    def _run(self, array: np.ndarray) -> dict[str, np.ndarray]:
        call = f"convert('{self._name}', array)"
        try:
            result = self._convert(self._name, array)
        except Exception as error:
            error.add_note(f"This happened in {call}, with {numerics.type_text(array)}.")
            raise
        results = result if isinstance(result, Mapping) else {self._name: result}
        for name, value in results.items():
            if not (isinstance(name, str) and numerics.is_array(value)):
                raise TypeError(
                    f"{call} must give an array, or a dict from names to arrays, but gives "
                    f"{reprlib.repr(result)}. Return the array to keep it, or {{}} to leave it out."
                )
            check_unmasked(f"What {call} gives for '{name}'", value)
            if not _holds_numbers(value):
                raise TypeError(
                    f"{call} gives '{name}' the dtype {value.dtype}, but it must be one of JAX's "
                    "for numbers or booleans. Use astype."
                )
        return {name: np.asarray(jax.device_get(value)) for name, value in results.items()}


def new_names(names: Iterable[str], rename: Rename | None) -> dict[str, str]:
    """Maps each name that `rename` keeps to its new name."""
    renamed = {}
    for name in names:
        try:
            new = name if rename is None else rename(name)
        except Exception as error:
            error.add_note(f"This happened in rename('{name}'), which gives a name or None.")
            raise
        if isinstance(new, str):
            renamed[name] = new
        elif new is not None:
            raise TypeError(f"rename must give a str or None, but gives {new!r} for '{name}'.")
    check_distinct("rename", renamed.items())
    return renamed


def check_distinct(function: str, old_and_new: Iterable[tuple[str, str]]) -> None:
    """Raises if "rename" or "convert" has given two arrays one name."""
    remedy = "Give None for one" if function == "rename" else "Give each array a name of its own"
    seen: dict[str, str] = {}
    for old, new in old_and_new:
        if new in seen:
            raise ValueError(
                f"{function} gives '{new}' for both '{seen[new]}' and '{old}'. {remedy}."
            )
        seen[new] = old


def _holds_numbers(array: _Array) -> bool:
    if numerics.is_key(array.dtype) or not array.dtype.isnative:
        return False
    return Encoding.of(array.shape, array.dtype).problem is None


def _described(summaries: dict[str, Summary]) -> str:
    encodings = sorted((name, summary.encoding) for name, summary in summaries.items())
    types = (f"'{name}': {e.value_dtype}{list(e.value_shape)}" for name, e in encodings)
    return "{" + ", ".join(types) + "}"
