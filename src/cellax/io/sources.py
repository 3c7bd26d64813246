"""Where the value for a cell comes from: arrays of a file, or what `convert` makes of them."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from cellax.base import numerics
from cellax.base.types import DType, Shape
from cellax.io.casting import cast_into
from cellax.io.convert import Conversion, Convert, check_distinct
from cellax.io.format import DTYPES, Encoding
from cellax.io.reading import Stored

Key = TypeVar("Key")

# On a CPU, JAX uses a buffer that starts at a multiple of this without copying it.
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Converted:
    """One result of `convert` for the array `origin`, or the part of it at `index`."""

    name: str
    encoding: Encoding
    origin: Stored
    conversion: Conversion
    index: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.encoding.value_shape

    def part(self, index: tuple[int, ...]) -> "Converted":
        inner = dataclasses.replace(self.encoding, shape=self.encoding.shape[len(index) :])
        return dataclasses.replace(self, encoding=inner, index=self.index + index)


Part = Stored | Converted


@dataclasses.dataclass
class Source:
    """The value for a cell: one array, or one for each index of the leading axes `lengths`."""

    parts: list[Part]
    lengths: tuple[int, ...] = ()

    @property
    def encoding(self) -> Encoding:
        return self.parts[0].encoding


def converted(arrays: list[Stored], convert: Convert | None) -> dict[str, Part]:
    """The arrays by name, after `convert`. No value is kept."""
    parts = [part for array in arrays for part in _results(array, convert)]
    check_distinct("convert", ((origin_of(part).name, part.name) for part in parts))
    return {part.name: part for part in parts}


def origin_of(part: Part) -> Stored:
    return part.origin if isinstance(part, Converted) else part


def read_each(
    sources: Mapping[Key, Source],
    use: Callable[[Key, np.ndarray], None],
    casts: Mapping[Key, DType] | None = None,
) -> None:
    """Hands `use` each source as it is stored, in a buffer that nobody else holds.

    They come in order, except that those which need one call of `convert` are filled together.
    Those in `casts`, whose encodings have no note, are cast as they are read.
    """
    wanted = collections.defaultdict(list)
    for key, source in sources.items():
        for row, part in enumerate(source.parts):
            wanted[origin_of(part)].append((key, row, part))
    buffers: dict[Key, np.ndarray] = {}
    rows_left = {key: len(source.parts) for key, source in sources.items()}

    def fill(rows: list[tuple[Key, int, Part]]) -> None:
        results: dict[str, np.ndarray] = {}
        for key, row, part in rows:
            if key not in buffers:
                dtype = (casts or {}).get(key, DTYPES[part.encoding.code])
                buffers[key] = _aligned((len(sources[key].parts), *part.encoding.shape), dtype)
            target = buffers[key][row, ...]
            if isinstance(part, Stored):
                part.read_into(target)
            else:
                results = results or part.conversion.again(part.origin.read())
                cast_into(part.encoding.decode(target), results[part.name][part.index])

    for rows in wanted.values():
        fill(rows)
        for key, _, part in rows:
            rows_left[key] -= 1
            if not rows_left[key]:
                use(key, buffers.pop(key).reshape((*sources[key].lengths, *part.encoding.shape)))


def _results(array: Stored, convert: Convert | None) -> list[Part]:
    if convert is None or array.encoding.problem or numerics.is_key(array.encoding.value_dtype):
        return [array]
    conversion = Conversion(convert, array.name, array.read())
    if conversion.changes_nothing:
        return [array]
    return [
        Converted(name, summary.encoding, array, conversion)
        for name, summary in conversion.summaries.items()
    ]


def _aligned(shape: Shape, dtype: DType) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
