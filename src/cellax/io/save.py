"""`save`: the cells of a tree in one safetensors file, which is replaced atomically."""

import collections
import contextlib
import dataclasses
import json
import os
import secrets
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import jax
import numpy as np

from cellax.arguments.checks import check_flag
from cellax.arguments.files import check_regular, check_rename_and_convert, local_path
from cellax.base import numerics
from cellax.base.types import PyTree
from cellax.core import refs
from cellax.core.cell import Cell
from cellax.core.protocol import describe, ref_of, stack_depths, traits
from cellax.io.convert import Conversion, Convert, Rename, check_distinct, new_names
from cellax.io.format import DTYPES, DTYPES_KEY, METADATA_KEY, VERSION, VERSION_KEY, Encoding
from cellax.io.metadata import metadata_text
from cellax.private_jax import internals
from cellax.trees.omissions import warn_of_hidden_cells, warn_of_plain_values
from cellax.trees.paths import cells, member_path

_LONGEST_HEADER = 100_000_000  # Bytes. The safetensors library opens no file with more.


@dataclasses.dataclass
class _Piece:
    """The part of a cell at `index`, and the arrays that it gives, by their names before rename."""

    path: str
    index: tuple[int, ...]
    encodings: dict[str, Encoding]
    conversion: Conversion | None = None

    def within(self, value: np.ndarray) -> np.ndarray:
        return np.asarray(value[self.index])


def save(
    path: str | os.PathLike[str],
    tree: PyTree,
    *,
    metadata: object = None,
    rename: Rename | None = None,
    convert: Convert | None = None,
    unstack: bool = False,
) -> None:
    """Saves the cells of `tree` by path. Whatever happens, `path` is the old file or the new one.

    Args:
        path: The file.
        tree: The cells to save.
        metadata: Anything that JSON holds, for `load_metadata` to give back. NumPy and JAX
            scalars become Python numbers.
        rename: Gives the name in the file for a path, or None to leave the array out.
        convert: Takes a path and its read-only NumPy array, and gives an array or a dict from
            names to arrays. It comes after `unstack` and before `rename`, and sees no keys. It
            may run twice on an array, and must then give the same.
        unstack: Whether to write `blocks.0.w`, `blocks.1.w`… for a stack's `blocks.w`.

    >>> cx.save("model.safetensors", {"w": cx.Param(1.0)})
    >>> from safetensors.numpy import load_file
    >>> load_file("model.safetensors")
    {'w': array(1., dtype=float32)}
    >>> stack = cx.Stack(lambda: {"w": cx.Param(1.0)}, 2)
    >>> cx.save("model.safetensors", stack, unstack=True, rename="layers.{}".format)
    >>> sorted(load_file("model.safetensors"))
    ['layers.0.w', 'layers.1.w']
    """
    path = local_path(path, tree, "save")
    check_rename_and_convert(rename, convert, "a path to a name in the file")
    check_flag("unstack", unstack, "whether to write each member of a stack apart")
    found = cells_for_file(tree, "save")
    text = None if metadata is None else metadata_text(metadata)
    with refs.locked(map(ref_of, found.values())):
        pieces = {cell: _pieces(cell, at, unstack) for at, cell in found.items()}
        every_piece = [piece for listed in pieces.values() for piece in listed]
        _check_paths(every_piece)
        if convert is not None:
            for cell, listed in pieces.items():
                _plan_conversions(cell, listed, convert)
        check_distinct("convert", ((p.path, name) for p in every_piece for name in p.encodings))
        encodings = {name: e for piece in every_piece for name, e in piece.encodings.items()}
        names = _names_in_file(list(encodings), rename)
        header, offsets = _header({new: encodings[name] for name, new in names.items()}, text)
        starts = {name: len(header) + offsets[new] for name, new in names.items()}
        # We write by hand: the library wants all arrays in host memory at once.
        with _replacing(path) as file:
            file.write(header)
            for cell, listed in pieces.items():
                _write(file, cell, listed, starts)


def cells_for_file(tree: PyTree, action: str) -> dict[str, Cell]:
    if not internals.is_eager():
        raise RuntimeError(f"{action} works on values, so call it outside every transform.")
    found = {path: cell for path, cell in cells(tree).items() if traits(cell).saved}
    if not found:
        raise ValueError(
            f"tree, a {type(tree).__name__}, holds no cells to {action}. Give a module, a cell, or "
            "a dict or list of them. For plain arrays, use cx.wrap."
        )
    warn_of_hidden_cells(tree, action)
    warn_of_plain_values(tree, action)
    return found


def _get(cell: Cell) -> np.ndarray:
    """The cell's value on the host. For keys, it is their data."""
    held = refs.held(ref_of(cell))
    if not (held.is_fully_addressable or held.is_fully_replicated):
        raise ValueError(
            f"{describe(cell)} is spread over several processes. Save "
            "cx.read(cx.cells(tree)) with Orbax, and restore it with cx.write."
        )
    # Fetch a copy: an array caches its host value, and then cannot be donated.
    return np.asarray(jax.device_get(internals.buffer_of(cell.get())))


def _pieces(cell: Cell, path: str, unstack: bool) -> list[_Piece]:
    lengths = cell.shape[: len(stack_depths(cell, path))] if unstack else ()
    # An empty stack stays whole, or `load` would miss it.
    if not lengths or 0 in lengths:
        return [_Piece(path, (), {path: Encoding.of(cell.shape, cell.dtype)})]
    encoding = Encoding.of(cell.shape[len(lengths) :], cell.dtype)
    paths = {index: member_path(cell, path, index) for index in np.ndindex(lengths)}
    return [_Piece(member, index, {member: encoding}) for index, member in paths.items()]


def _check_paths(pieces: list[_Piece]) -> None:
    for path, count in collections.Counter(piece.path for piece in pieces).items():
        if count > 1:
            raise ValueError(
                f"With unstack=True, two arrays have the path '{path}'. Rename one of the keys or "
                "attributes that lead to them."
            )


def _plan_conversions(cell: Cell, pieces: list[_Piece], convert: Convert) -> None:
    if numerics.is_key(cell.dtype):
        return
    value = _get(cell)
    for piece in pieces:
        conversion = Conversion(convert, piece.path, piece.within(value))
        if not conversion.changes_nothing:
            piece.conversion = conversion
            piece.encodings = {name: s.encoding for name, s in conversion.summaries.items()}


def _names_in_file(paths: list[str], rename: Rename | None) -> dict[str, str]:
    names = new_names(paths, rename)
    if not names:
        raise ValueError(
            "rename and convert leave no array to save. Have them return a name and an array for "
            "each that is to stay."
        )
    if "__metadata__" in names.values():
        raise ValueError("safetensors reserves the name '__metadata__'. Rename that array.")
    return names


def _write(file: BinaryIO, cell: Cell, pieces: list[_Piece], starts: dict[str, int]) -> None:
    pieces = [piece for piece in pieces if any(name in starts for name in piece.encodings)]
    if not pieces:
        return
    value = _get(cell)
    for piece in pieces:
        part = piece.within(value)
        arrays = piece.conversion.again(part) if piece.conversion else {piece.path: part}
        for name, array in arrays.items():
            if name in starts:
                file.seek(starts[name])
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _header(encodings: dict[str, Encoding], metadata: str | None) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and how far after it each array begins."""
    notes = {name: encoding.note for name, encoding in encodings.items() if encoding.note}
    # `transformers` 4 opens no file without a format that it knows.
    about = {"format": "pt", VERSION_KEY: str(VERSION), DTYPES_KEY: json.dumps(notes)}
    if metadata is not None:
        about[METADATA_KEY] = metadata
    entries: dict[str, object] = {"__metadata__": about}
    offsets, end = {}, 0
    # Wide dtypes go first, so that every array is aligned.
    for name, encoding in sorted(encodings.items(), key=lambda e: -DTYPES[e[1].code].itemsize):
        offsets[name], end = end, end + encoding.nbytes
        span = offsets[name], end
        entries[name] = {"dtype": encoding.code, "shape": encoding.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(
            f"metadata and the arrays' names take {len(text):,} bytes, but safetensors allows "
            f"{_LONGEST_HEADER:,}. Put large data in the tree, as a cx.State."
        )
    return struct.pack("<Q", len(text)) + text, offsets


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    check_regular(path, "Give the name of a file to save to.")
    path = path.resolve()
    # File systems limit a name's bytes, not its characters.
    stem = os.fsencode(path.name)[:100].decode("ascii", "ignore")
    partial = path.with_name(f".{stem}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        os.replace(partial, path)
    except OSError as error:
        error.add_note(f"Nothing was saved, and {path} is as it was.")
        raise
    finally:
        with contextlib.suppress(OSError):  # It is gone, or the first error says more.
            partial.unlink()
    # The rename survives a power cut only once its folder is synced. Not every system can do that.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
