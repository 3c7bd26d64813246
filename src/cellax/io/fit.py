"""Whether the arrays that a file offers fit their cells: shapes, dtypes, ranges and ties."""

import hashlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import numerics
from cellax.base.types import DType
from cellax.base.warning import warn
from cellax.core.cell import Cell
from cellax.io.casting import as_dtype
from cellax.io.sources import Part, Source, read_each


def misfits(
    found: dict[str, Cell], sources: dict[str, list[Source]], cast: bool
) -> dict[str, list[str]]:
    """What is wrong with the arrays, by the path of each cell that cannot take its own."""
    problems = {
        path: list(_wrong_types(path, found[path], offered, cast))
        for path, offered in sources.items()
    }
    narrowed = [
        (path, part)
        for path, offered in sources.items()
        if not problems[path] and jnp.issubdtype(found[path].dtype, jnp.integer)
        for source in offered
        for part in source.parts
        if part.encoding.value_dtype != found[path].dtype
    ]
    for path, name in _out_of_range(found, narrowed).items():
        problems[path].append(f"'{name}' holds values out of range, {_but(path, found[path])}")
    return {path: texts for path, texts in problems.items() if texts}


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


def warn_of_overflow(found: dict[str, Cell], sources: dict[str, Source]) -> None:
    narrowed = [
        (path, part)
        for path, source in sources.items()
        if _may_overflow(source.encoding.value_dtype, found[path].dtype)
        for part in source.parts
    ]
    for path, name in _out_of_range(found, narrowed).items():
        warn(
            f"'{name}' holds values that overflow in '{path}', which is {found[path].dtype}. "
            "Give that cell a wider dtype."
        )


def _wrong_types(path: str, cell: Cell, sources: list[Source], cast: bool) -> Iterator[str]:
    for source in sources:
        for part in source.parts:
            if problem := part.encoding.problem:
                yield f"'{part.name}' {problem}"
                return
            if problem := _wrong_type(part, source, cell, cast):
                yield f"'{part.name}' {problem}, {_but(path, cell)}"
                return


def _wrong_type(part: Part, source: Source, cell: Cell, cast: bool) -> str | None:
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


def _but(path: str, cell: Cell) -> str:
    return f"but '{path}' is {cell.dtype}{list(cell.shape)}"


def _may_overflow(given: DType, dtype: DType) -> bool:
    if given == dtype or not numerics.is_inexact(dtype):
        return False
    # The margin is for float32 to bfloat16, which is too common to read twice.
    return not numerics.is_inexact(given) or _reach(given) >= 1.01 * _reach(dtype)


def _reach(dtype: DType) -> float:
    return float(jnp.finfo(dtype).max)


def _out_of_range(found: dict[str, Cell], parts: list[tuple[str, Part]]) -> dict[str, str]:
    """For each path, the name of its first part with a value that the cell's dtype lacks."""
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
