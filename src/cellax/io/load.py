"""`load`: fills the cells of a tree from safetensors files, after checking everything."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from cellax.core import numerics, refs
from cellax.core.cell import Cell
from cellax.core.kinds import Rng
from cellax.core.numerics import loses_its_kind
from cellax.core.protocol import ref_of
from cellax.core.types import PyTree
from cellax.io.format import DTYPES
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
    found = cells_for_file(tree, "load")
    with contextlib.ExitStack() as closing:
        arrays = open_arrays(Path(path), closing)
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
        problems = pairing.problems + [
            p for n, c in found.items() for p in _misfits(n, c, pairing.sources.get(c, []), cast)
        ]
        if (strict or not pairing.sources) and (missing or unexpected or not pairing.sources):
            problems += [f"the file lacks {_listed(missing)}"] * bool(missing)
            problems += [f"no cell takes {_listed(unexpected)}"] * bool(unexpected)
            problems.append(
                "rename= maps names to paths"
                + (
                    ", and strict=False loads the rest"
                    if pairing.sources
                    else "; nothing matches now"
                )
            )
        if problems:
            more = [f"and {len(problems) - _MOST_LISTED} more"] * (len(problems) > _MOST_LISTED)
            raise ValueError(
                "\n- ".join(
                    [
                        f"{path} does not fit, and nothing was written:",
                        *problems[:_MOST_LISTED],
                        *more,
                    ]
                )
            )

        with refs.locked([ref_of(cell) for cell in pairing.sources]):
            for cell, (source, *_) in pairing.sources.items():
                value = source.parts[0].encoding.decode(stacked(source.parts, source.lengths))
                # Straight to its devices, and done before the next array is read.
                refs.store(
                    ref_of(cell),
                    value if value.dtype == cell.dtype else value.astype(cell.dtype),
                )
                refs.held(ref_of(cell)).block_until_ready()
    return missing, unexpected


def _renamed(arrays: list[Stored], rename: Callable[[str], str | None] | None) -> dict[str, Stored]:
    by_path: dict[str, Stored] = {}
    for array in arrays:
        path = array.name if rename is None else rename(array.name)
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


def _misfits(path: str, cell: Cell, sources: list[Source], cast: bool) -> Iterator[str]:
    for source in sources:
        for part in source.parts:
            problem = _misfit(part, source, cell, cast)
            if problem:
                yield f"'{part.name}' {problem}, but '{path}' is {cell.dtype}{list(cell.shape)}"
                return
    first = stacked(sources[0].parts, sources[0].lengths) if len(sources) > 1 else None
    for other in sources[1:]:
        if not numerics.same_bits(first, stacked(other.parts, other.lengths)):
            names = f"'{sources[0].parts[0].name}' and '{other.parts[0].name}'"
            yield f"{names} differ, but are one tied cell here; skip one with rename"


def _misfit(part: Stored, source: Source, cell: Cell, cast: bool) -> str | None:
    if part.encoding.code not in DTYPES:
        return f"has the unsupported dtype {part.encoding.code}"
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
    return (
        None if np.array_equal(values, values.astype(cell.dtype)) else "holds values out of range"
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"'{name}'" for name in names[:_MOST_LISTED]) + more
