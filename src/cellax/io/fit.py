"""Whether the arrays that a file offers fit their cells: shapes, dtypes, ranges and ties."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import numerics
from cellax.base.warning import warn
from cellax.core.cell import Cell
from cellax.io.casting import as_dtype
from cellax.io.sources import Part, Source, read_each
from cellax.trees.overlaps import conflicts


def misfits(found: dict[str, Cell], sources: dict[str, list[Source]], cast: bool) -> dict[str, str]:
    """What is wrong with the arrays, by the path of each cell that they do not fit."""
    problems = {path: _wrong_type(path, found[path], each, cast) for path, each in sources.items()}
    narrowed = [
        (path, part)
        for path, offered in sources.items()
        if not problems[path] and jnp.issubdtype(found[path].dtype, jnp.integer)
        for source in offered
        for part in source.parts
        if part.encoding.value_dtype != found[path].dtype
    ]
    for path, name in _out_of_range(found, narrowed).items():
        problems[path] = f"'{name}' holds values out of range, {_but_cell_is(path, found[path])}"
    return {path: problem for path, problem in problems.items() if problem}


def broken_ties(sources: dict[str, list[Source]]) -> list[str]:
    tied = {
        (path, i): source
        for path, offered in sources.items()
        for i, source in enumerate(offered)
        if len(offered) > 1
    }
    contents = {}

    def remember(key: tuple[str, int], stored: np.ndarray) -> None:
        # A hash, so that only one of the arrays is in memory.
        digest = hashlib.sha256(stored.reshape(-1).view(np.uint8).data).digest()
        contents[key] = stored.shape, stored.dtype, digest

    read_each(tied, remember)
    return [
        f"'{tied[path, 0].parts[0].name}' and '{source.parts[0].name}' differ, but are one tied "
        "cell here; skip one with rename"
        for (path, i), source in tied.items()
        if contents[path, i] != contents[path, 0]
    ]


def unequal_rows(offered: dict[str, tuple[Cell, Source]]) -> list[str]:
    def value_at(path: str) -> np.ndarray:
        (cell, source), held = offered[path], dict[str, np.ndarray]()
        read_each({path: source}, held.__setitem__)
        is_key = numerics.is_key(cell.dtype)
        value = held[path] if is_key else as_dtype(source.encoding.decode(held[path]), cell.dtype)
        # An array of another shape agrees with no row.
        return value if value.shape[: cell.ndim] == cell.shape else np.empty((*cell.shape, 0))

    found = {path: cell for path, (cell, _) in offered.items()}
    return [f"{conflict}; skip one with rename" for conflict in conflicts(found, value_at)]


def warn_of_overflow(found: dict[str, Cell], sources: dict[str, Source]) -> None:
    narrowed = [
        (path, part)
        for path, source in sources.items()
        if numerics.may_overflow(source.encoding.value_dtype, found[path].dtype)
        for part in source.parts
    ]
    for path, name in _out_of_range(found, narrowed).items():
        warn(
            f"'{name}' holds values that overflow in '{path}', which is {found[path].dtype}. "
            "Give that cell a wider dtype."
        )


def _wrong_type(path: str, cell: Cell, sources: list[Source], cast: bool) -> str | None:
    for source in sources:
        for part in source.parts:
            if problem := part.encoding.problem:
                return f"'{part.name}' {problem}"
            if problem := _difference(part, source, cell, cast):
                return f"'{part.name}' {problem}, {_but_cell_is(path, cell)}"
    return None


def _difference(part: Part, source: Source, cell: Cell, cast: bool) -> str | None:
    dtype = part.encoding.value_dtype
    if (*source.lengths, *part.shape) != cell.shape:
        return f"has shape {list(part.shape)}"
    if part.encoding != source.encoding:
        return f"is {dtype}, unlike '{source.parts[0].name}'"
    if dtype == cell.dtype:
        return None
    if numerics.loses_its_kind(dtype, cell.dtype):
        return f"is {dtype}"
    # PyTorch counts in 64 bits, which JAX has only on request.
    is_integer = jnp.issubdtype(cell.dtype, jnp.integer)
    if cast or (is_integer and jax.dtypes.canonicalize_dtype(dtype) == cell.dtype):
        return None
    return f"is {dtype} (cast=True converts it)"


def _but_cell_is(path: str, cell: Cell) -> str:
    return f"but '{path}' is {cell.dtype}{list(cell.shape)}"


def _out_of_range(found: dict[str, Cell], parts: list[tuple[str, Part]]) -> dict[str, str]:
    """For each path, the name of its first part with a value that overflows the cell's dtype."""
    names: dict[str, str] = {}

    def check(key: tuple[str, Part], stored: np.ndarray) -> None:
        path, part = key
        values = part.encoding.decode(stored)
        narrow = as_dtype(values, found[path].dtype)
        if numerics.is_inexact(narrow.dtype):
            fits = not (np.isfinite(values) & ~np.isfinite(narrow)).any()
        else:
            fits = np.array_equal(values, narrow)
        if not fits:
            names.setdefault(path, part.name)

    read_each({(path, part): Source([part]) for path, part in parts}, check)
    return names
