"""`save`: the cells of a tree in one safetensors file, which is replaced atomically."""

import contextlib
import json
import os
import secrets
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from cellax.core import refs
from cellax.core.cell import Cell
from cellax.core.protocol import describe, ref_of
from cellax.core.types import PyTree
from cellax.io.arguments import check_regular, local_path
from cellax.io.format import DTYPES, DTYPES_KEY, VERSION, VERSION_KEY, Encoding
from cellax.private_jax import internals
from cellax.trees.omissions import warn_of_hidden_cells, warn_of_plain_values
from cellax.trees.paths import cells


def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Saves the cells of `tree` by path. Whatever happens, `path` is the old file or the new one.

    >>> cx.save("model.safetensors", {"w": cx.Param(1.0)})
    >>> from safetensors.numpy import load_file
    >>> load_file("model.safetensors")
    {'w': array(1., dtype=float32)}
    """
    path = local_path(path, tree, "save")
    found = cells_for_file(tree, "save")
    if "__metadata__" in found:
        raise ValueError("safetensors reserves the path '__metadata__'. Rename that cell.")
    live = [ref_of(cell) for cell in found.values()]
    with refs.locked(live):
        values = {name: refs.held(ref) for name, ref in zip(found, live, strict=True)}
        for name, value in values.items():
            if not (value.is_fully_addressable or value.is_fully_replicated):
                raise ValueError(
                    f"{describe(found[name])} is spread over several processes. Save "
                    "cx.read(cx.cells(tree)) with Orbax, and restore it with cx.write."
                )
        # Wide dtypes go first, so that every array is aligned.
        encodings = {name: Encoding.of(value) for name, value in values.items()}
        encodings = dict(sorted(encodings.items(), key=lambda e: -DTYPES[e[1].code].itemsize))
        # We write by hand: the library wants all arrays in host memory at once.
        with _replacing(path) as file:
            file.write(_header(encodings))
            for name in encodings:
                # Of a copy, for an array keeps its host value, and could not be donated then.
                on_host = jax.device_get(internals.buffer_of(found[name].get()))
                file.write(np.ascontiguousarray(on_host).reshape(-1).view(np.uint8).data)


def cells_for_file(tree: PyTree, action: str) -> dict[str, Cell]:
    if not internals.is_eager():
        raise RuntimeError(f"{action} works on values, so call it outside every transform.")
    found = cells(tree)
    if not found:
        raise ValueError(
            f"tree, a {type(tree).__name__}, holds no cells to {action}. Give a module, a cell, or "
            "a dict or list of them. For plain arrays, use cx.wrap."
        )
    warn_of_hidden_cells(tree, action)
    warn_of_plain_values(tree, action)
    return found


def _header(encodings: dict[str, Encoding]) -> bytes:
    notes = {name: encoding.note for name, encoding in encodings.items() if encoding.note}
    entries: dict[str, Any] = {
        "__metadata__": {VERSION_KEY: str(VERSION), DTYPES_KEY: json.dumps(notes)}
    }
    end = 0
    for name, encoding in encodings.items():
        start, end = end, end + encoding.nbytes
        entries[name] = {
            "dtype": encoding.code,
            "shape": encoding.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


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
    # The new name lasts through a power cut only once its folder is synced, where one can be.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
