"""`load`: fills the cells of a tree from safetensors files, after checking everything."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cellax.core import numerics, refs
from cellax.core.cell import Cell
from cellax.core.checks import check_flag
from cellax.core.kinds import Rng
from cellax.core.numerics import loses_its_kind
from cellax.core.protocol import ref_of
from cellax.core.types import PyTree
from cellax.core.warning import warn
from cellax.io.arguments import check_rename, local_path
from cellax.io.names import Pairing, Source
from cellax.io.reading import Stored, open_arrays, stacked
from cellax.io.save import cells_for_file
from cellax.trees.paths import cell_paths

_MOST_LISTED = 20


def load(
    path: str | os.PathLike[str],
    tree: PyTree,
    *,
    rename: Callable[[str], str | None] | None = None,
    strict: bool = True,
    cast: bool = False,
) -> tuple[list[str], list[str]]:
    """Loads a safetensors file, or the `index.json` of a set, into the cells of `tree`.

    It checks every name, shape and dtype before it writes anything. It accepts any path of a tied
    cell, and converts between `blocks.w` and `blocks.0.w`, `blocks.1.w`… in both directions.

    Args:
        path: The file.
        tree: The cells to fill.
        rename: Gives the path for a name in the file, or None to skip it.
        strict: Whether every cell needs an array, and every array a cell.
        cast: Whether to convert dtypes.

    Returns:
        The paths that the file lacks, and the names in it that no cell took.

    >>> cx.save("model.safetensors", {"old": cx.Param(2.0)})
    >>> w = cx.Param(0.0)
    >>> print(cx.load("model.safetensors", {"w": w}, rename={"old": "w"}.get), w[...])
    ([], []) 2.0
    """
    path = local_path(path, tree, "load")
    check_rename(rename)
    check_flag("strict", strict, "whether every name must match")
    check_flag("cast", cast, "whether to convert arrays to their cells' dtypes")
    found = cells_for_file(tree, "load")
    with contextlib.ExitStack() as closing:
        arrays = open_arrays(path, closing)
        targets = {name: cell for cell, names in cell_paths(tree).items() for name in names}
        pairing = Pairing(_renamed(arrays, rename), targets)
        # Published weights come without random keys.
        needs_keys = any(array.is_ours for array in arrays)
        missing = [
            n
            for n, c in found.items()
            if c not in pairing.sources and (needs_keys or not isinstance(c, Rng))
        ]
        unexpected = [array.name for array in pairing.unused.values()]
        sources = {n: pairing.sources[c] for n, c in found.items() if c in pairing.sources}

        problems, unfit = _examined(found, sources, cast)
        problems = pairing.problems + problems
        remedies = [_how_to_skip(unfit, rename)] if unfit else []
        if not sources or (strict and (missing or unexpected)):
            problems += [f"the file lacks {_listed(missing)}"] if missing else []
            problems += [f"no cell takes {_listed(unexpected)}"] if unexpected else []
            rest = ", and strict=False loads the rest" if sources else "; nothing matches now"
            remedies.append(f"rename= maps names to paths{rest}")
        if problems or remedies:
            if len(problems) > _MOST_LISTED:
                problems[_MOST_LISTED:] = [f"and {len(problems) - _MOST_LISTED} more"]
            heading = f"{path} does not fit, and nothing was written:"
            raise ValueError("\n- ".join([heading, *problems, *remedies]))

        for name, (source, *_) in sources.items():
            _warn_of_overflow(name, found[name], source)
        _write({found[name]: source for name, (source, *_) in sources.items()})
    return missing, unexpected


def _write(sources: dict[Cell, Source]) -> None:
    live = [ref_of(cell) for cell in sources]
    with refs.locked(live):
        for file in dict.fromkeys(part.file for part in _parts(list(sources.values()))):
            file.check_unchanged()
        for count, (ref, source) in enumerate(zip(live, sources.values(), strict=True)):
            try:
                value = source.parts[0].encoding.decode(stacked(source.parts, source.lengths))
                # Straight to its devices, and done before the next array is read.
                refs.store(ref, _converted(value, ref.dtype))
                refs.held(ref).block_until_ready()
            except Exception as error:
                error.add_note(
                    f"This happened at '{source.parts[0].name}', after {count} of {len(live)} "
                    "cells were written. Load again before you use them."
                )
                raise


def _parts(sources: list[Source]) -> list[Stored]:
    return [part for source in sources for part in source.parts]


def _converted(value: Any, dtype: Any) -> Any:
    if value.dtype == dtype:
        return value
    if not np.can_cast(value.dtype, dtype, "unsafe"):  # Some narrow dtypes lack a direct way.
        value = value.astype(np.float32)
    with np.errstate(all="ignore"):  # Ranges are checked before the first write.
        return value.astype(dtype)


def _renamed(arrays: list[Stored], rename: Callable[[str], str | None] | None) -> dict[str, Stored]:
    by_path: dict[str, Stored] = {}
    for array in arrays:
        try:
            path = array.name if rename is None else rename(array.name)
        except Exception as error:
            error.add_note(f"This happened in rename('{array.name}'), which gives a path or None.")
            raise
        if path is None:
            continue
        if not isinstance(path, str):
            raise TypeError(
                f"rename must give a path or None, but gives {path!r} for '{array.name}'."
            )
        if by_path.setdefault(path, array) is not array:
            raise ValueError(
                f"rename gives '{path}' for both '{by_path[path].name}' and '{array.name}'. Give "
                "None for one."
            )
    return by_path


def _examined(
    found: dict[str, Cell], sources: dict[str, list[Source]], cast: bool
) -> tuple[list[str], list[str]]:
    """What is wrong with the arrays, and the names to skip in order to load the rest."""
    problems, unfit = [], []
    for path, offered in sources.items():
        if misfits := list(_misfits(path, found[path], offered, cast)):
            problems += misfits
            unfit += [part.name for part in _parts(offered)]
        else:
            problems += _broken_ties(offered)
    return problems, unfit


def _misfits(path: str, cell: Cell, sources: list[Source], cast: bool) -> Iterator[str]:
    for source in sources:
        for part in source.parts:
            if problem := part.encoding.problem:
                yield f"'{part.name}' {problem}"
                return
            if problem := _misfit(part, source, cell, cast):
                yield f"'{part.name}' {problem}, but '{path}' is {cell.dtype}{list(cell.shape)}"
                return


def _broken_ties(sources: list[Source]) -> Iterator[str]:
    first = stacked(sources[0].parts, sources[0].lengths) if len(sources) > 1 else None
    for other in sources[1:]:
        if not numerics.same_bits(first, stacked(other.parts, other.lengths)):
            names = f"'{sources[0].parts[0].name}' and '{other.parts[0].name}'"
            yield f"{names} differ, but are one tied cell here; skip one with rename"


def _misfit(part: Stored, source: Source, cell: Cell, cast: bool) -> str | None:
    dtype = part.encoding.value_dtype
    if (*source.lengths, *part.shape) != cell.shape:
        return f"has shape {list(part.shape)}"
    if part.encoding != source.parts[0].encoding:
        return f"is {dtype}, unlike '{source.parts[0].name}'"
    if dtype == cell.dtype:
        return None
    if loses_its_kind(dtype, cell.dtype):
        return f"is {dtype}"
    if not jnp.issubdtype(cell.dtype, jnp.integer):
        return None if cast else f"is {dtype} (cast=True converts it)"
    # PyTorch counts in 64 bits, which JAX has only on request.
    if not cast and jax.dtypes.canonicalize_dtype(dtype) != cell.dtype:
        return f"is {dtype} (cast=True converts it)"
    values = part.encoding.decode(part.read())
    fits = np.array_equal(values, _converted(values, cell.dtype))
    return None if fits else "holds values out of range"


def _warn_of_overflow(path: str, cell: Cell, source: Source) -> None:
    dtype = source.parts[0].encoding.value_dtype
    if dtype == cell.dtype or not numerics.is_inexact(cell.dtype):
        return
    if numerics.is_inexact(dtype) and _reach(dtype) < 1.01 * _reach(cell.dtype):
        return  # Such as float32 to bfloat16, which is too common to read twice.
    for part in source.parts:
        values = part.encoding.decode(part.read())
        if (np.isfinite(values) & ~np.isfinite(_converted(values, cell.dtype))).any():
            warn(
                f"'{part.name}' holds values that overflow in '{path}', which is {cell.dtype}. "
                "Give that cell a wider dtype."
            )
            return


def _reach(dtype: Any) -> float:
    return float(jnp.finfo(dtype).max)


def _how_to_skip(names: list[str], rename: Callable[[str], str | None] | None) -> str:
    skipped, kept = _listed(list(dict.fromkeys(names))), "rename(name)" if rename else "name"
    return (
        "to load the rest, and leave those cells as they are, pass strict=False, "
        f"rename=lambda name: None if name in [{skipped}] else {kept}"
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"'{name}'" for name in names[:_MOST_LISTED]) + more
