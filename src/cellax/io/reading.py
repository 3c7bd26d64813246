"""Opens a safetensors file, or a set of them, and reads its arrays one at a time."""

import contextlib
import dataclasses
import json
import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from cellax.io.format import DTYPES, DTYPES_KEY, VERSION, VERSION_KEY, Encoding


@dataclasses.dataclass(frozen=True)
class Stored:
    """One array in an open file, or the part of it at `index`."""

    name: str
    file: BinaryIO
    offset: int
    encoding: Encoding
    is_ours: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.encoding.value_shape

    def part(self, index: tuple[int, ...]) -> "Stored":
        if not index:
            return self
        inner = dataclasses.replace(self.encoding, shape=self.encoding.shape[len(index) :])
        rows = int(np.ravel_multi_index(index, self.shape[: len(index)]))
        return dataclasses.replace(self, offset=self.offset + rows * inner.nbytes, encoding=inner)

    def read_into(self, array: np.ndarray) -> None:
        # Not by the library's memory map, whose pages would count against the process.
        self.file.seek(self.offset)
        raw: Any = array.reshape(-1).view(np.uint8)
        if self.file.readinto(raw) != raw.size:  # type: ignore[attr-defined]
            raise ValueError(f"{self.file.name} was cut short while it was being read.")

    def read(self) -> np.ndarray:
        array = np.empty(self.encoding.shape, DTYPES[self.encoding.code])
        self.read_into(array)
        return array


def open_arrays(path: Path, closing: contextlib.ExitStack) -> list[Stored]:
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Give a .safetensors file in it, or the index.json of a set."
        )
    if path.suffix.lower() != ".json":
        return _open_file(path, closing)
    try:
        files = dict(json.loads(path.read_bytes())["weight_map"])
        parts = {name: path.parent / name for name in files.values()}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not the index of a set of safetensors files: it needs JSON with a "
            "'weight_map'."
        ) from error
    arrays = [
        a
        for name, part in parts.items()
        for a in _open_file(part, closing)
        if files.get(a.name) == name
    ]
    if absent := sorted(files.keys() - {array.name for array in arrays}):
        raise ValueError(
            f"{path} lists {absent}, but the files that it names lack them. Fetch the set again."
        )
    return arrays


def _open_file(path: Path, closing: contextlib.ExitStack) -> list[Stored]:
    file = closing.enter_context(path.open("rb"))
    try:
        # The library checks the header, and that the arrays fill the file exactly.
        with safetensors.safe_open(path, "numpy"):
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(
            f"{path} is cut short, damaged, or not a safetensors file ({error}). Copy it again, "
            "or convert it to safetensors."
        ) from error
    metadata = header.pop("__metadata__", None) or {}
    version = metadata.get(VERSION_KEY)
    if version is not None and version not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has cellax format {version}, but this release reads up to {VERSION}. Upgrade "
            "cellax."
        )
    notes = json.loads(metadata.get(DTYPES_KEY, "{}"))
    return [
        Stored(
            name,
            file,
            8 + length + entry["data_offsets"][0],
            Encoding(entry["dtype"], tuple(entry["shape"]), notes.get(name)),
            version is not None,
        )
        for name, entry in header.items()
    ]


def stacked(parts: list[Stored], lengths: tuple[int, ...]) -> np.ndarray:
    """The parts, read straight into one array with the leading axes `lengths`."""
    encoding = parts[0].encoding
    rows = np.empty((math.prod(lengths), *encoding.shape), DTYPES[encoding.code])
    for i, part in enumerate(parts):
        part.read_into(rows[i : i + 1])
    return rows.reshape((*lengths, *encoding.shape))
