"""Opens a safetensors file, or a set of them, and reads its arrays one at a time."""

import contextlib
import dataclasses
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from cellax.arguments.files import check_regular
from cellax.io.casting import cast_into
from cellax.io.format import DTYPES, DTYPES_KEY, VERSION, VERSION_KEY, Encoding

# An open file can be read even after it is replaced, but a process may have as few as 256 open.
MOST_KEPT_OPEN = 64
_CAST_AT_ONCE = 2**17  # Entries, few enough to stay in the processor's cache.


class File:
    """A file whose reads raise if it has changed since it was first opened."""

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self.path, self._stream, self._version = path, stream, _version_of(stream)
        self.metadata: dict[str, str] = {}

    @contextlib.contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        with contextlib.ExitStack() as closing:
            stream = self._stream
            if stream.closed:
                stream = closing.enter_context(_open(self.path))
            yield stream
            if _version_of(stream) != self._version:
                raise self.changed()

    def check_unchanged(self) -> None:
        with self.reading():
            pass

    def changed(self) -> ValueError:
        return ValueError(
            f"{self.path} changed while it was being loaded. Load again once it is whole."
        )


@dataclasses.dataclass(frozen=True)
class Stored:
    """One array in a file, or some of its rows. `is_ours` says whether `save` wrote the file."""

    name: str
    file: File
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
        """Fills a contiguous array, with a cast if it has another dtype than the file."""
        flat, dtype = array.reshape(-1), DTYPES[self.encoding.code]
        with self.file.reading() as stream:
            stream.seek(self.offset)
            if flat.dtype == dtype:
                self._read_next(stream, flat)
                return
            scratch = np.empty(min(flat.size, _CAST_AT_ONCE), dtype)
            for start in range(0, flat.size, _CAST_AT_ONCE):
                piece = scratch[: flat.size - start]
                self._read_next(stream, piece)
                cast_into(flat[start : start + piece.size], piece)

    def _read_next(self, stream: BinaryIO, flat: np.ndarray) -> None:
        # The safetensors library would map the file, whose pages count as the process's memory.
        if stream.readinto(flat.view(np.uint8)) != flat.nbytes:  # type: ignore[attr-defined]
            raise self.file.changed()

    def read(self) -> np.ndarray:
        array = np.empty(self.encoding.shape, DTYPES[self.encoding.code])
        self.read_into(array)
        return self.encoding.decode(array)


def open_files(path: Path, closing: contextlib.ExitStack) -> dict[File, list[Stored]]:
    """The file at `path`, or those of the set that it is the index of, with their arrays."""
    stream = closing.enter_context(_open(path))
    # `save` takes any name. Its files start with a length whose upper half is zero, unlike text.
    if path.suffix.lower() != ".json" or stream.read(8)[4:] == bytes(4):
        file = File(path, stream)
        return {file: _arrays_in(file, stream)}
    files = _weight_map(path, stream)
    opened = {}
    for count, name in enumerate(dict.fromkeys(files.values())):
        part = path.parent / name
        try:
            stream = closing.enter_context(_open(part))
        except FileNotFoundError as error:
            error.add_note(f"{path} lists that file. Fetch the whole set into one folder.")
            raise
        file = File(part, stream)
        opened[file] = [x for x in _arrays_in(file, stream) if files.get(x.name) == name]
        if count >= MOST_KEPT_OPEN:
            stream.close()
    present = {array.name for arrays in opened.values() for array in arrays}
    if absent := sorted(files.keys() - present):
        raise ValueError(
            f"{path} lists {absent}, but the files that it names lack them. Fetch the set again."
        )
    return opened


def _open(path: Path) -> BinaryIO:
    check_regular(path, "Give a .safetensors file, or the index.json of a set.")
    return path.open("rb")


def _version_of(stream: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(stream.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _weight_map(path: Path, stream: BinaryIO) -> dict[str, str]:
    stream.seek(0)
    index = _json_object(stream.read())
    files = None if index is None else index.get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(
            f"{path} is not the index of a set of safetensors files: it needs JSON with a "
            "'weight_map' from the names of arrays to the names of files."
        )
    return files


def _arrays_in(file: File, stream: BinaryIO) -> list[Stored]:
    """Reads the header, and gives `file` its metadata."""
    path = file.path
    try:
        # The library checks the header, and that the arrays fill the file exactly.
        with safetensors.safe_open(path, "numpy"):
            stream.seek(0)
            (length,) = struct.unpack("<Q", stream.read(8))
            header = json.loads(stream.read(length))
    except (safetensors.SafetensorError, OSError, ValueError, struct.error) as error:
        raise ValueError(
            f"{path} is cut short, damaged, or not a safetensors file ({error}). Copy it again, "
            "or convert it to safetensors."
        ) from error
    file.metadata = metadata = header.pop("__metadata__", None) or {}
    _check_version(path, metadata.get(VERSION_KEY))
    notes = _json_object(metadata.get(DTYPES_KEY, "{}"))
    if notes is None or not all(note and isinstance(note, str) for note in notes.values()):
        raise damaged(path, DTYPES_KEY, "a JSON object from names to dtypes")
    arrays = []
    for name, entry in header.items():
        encoding = Encoding(entry["dtype"], tuple(entry["shape"]), notes.get(name))
        offset = 8 + length + entry["data_offsets"][0]
        arrays.append(Stored(name, file, offset, encoding, is_ours=VERSION_KEY in metadata))
    return arrays


def _check_version(path: Path, version: str | None) -> None:
    if version is None or version in map(str, range(1, VERSION + 1)):
        return
    if not (version.isascii() and version.isdecimal()) or version.startswith("0"):
        raise damaged(path, VERSION_KEY, "the number of a format")
    raise ValueError(
        f"{path} has cellax format {version}, but this release reads up to {VERSION}. Upgrade "
        "cellax."
    )


def _json_object(text: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def damaged(path: Path, key: str, expected: str) -> ValueError:
    return ValueError(f"{path} is damaged: its metadata '{key}' is not {expected}. Copy it again.")
