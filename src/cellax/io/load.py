"""`load`: fills the cells of a tree from safetensors files, after checking everything."""

import contextlib
import os

import jax
import numpy as np

from cellax.core import refs
from cellax.core.cell import Cell
from cellax.core.checks import check_flag
from cellax.core.kinds import Rng
from cellax.core.protocol import ref_of
from cellax.core.types import PyTree
from cellax.io.arguments import check_convert, check_rename, local_path
from cellax.io.convert import Convert, Rename, new_names
from cellax.io.fit import as_dtype, broken_ties, misfits, warn_of_overflow
from cellax.io.names import Pairing
from cellax.io.reading import open_files
from cellax.io.save import cells_for_file
from cellax.io.sources import Source, converted, origin_of, read_each
from cellax.trees.paths import cell_paths

_MOST_LISTED = 20


def load(
    path: str | os.PathLike[str],
    tree: PyTree,
    *,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    convert: Convert | None = None,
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
        convert: Takes a name in the file and its NumPy array, and gives an array or a dict from
            names to arrays. It comes before `rename`, and sees no keys. It may run again on an
            array, and must then give the same.

    Returns:
        The paths that the file lacks, and the names in it that no cell took.

    >>> cx.save("model.safetensors", {"old": cx.Param(2.0)})
    >>> w = cx.Param(0.0)
    >>> print(cx.load("model.safetensors", {"w": w}, rename={"old": "w"}.get), w[...])
    ([], []) 2.0
    >>> print(cx.load("model.safetensors", {"w": w}, convert=lambda name, x: {"w": -x}), w[...])
    ([], []) -2.0
    """
    path = local_path(path, tree, "load")
    check_rename(rename, "a name in the file to a path")
    check_convert(convert)
    check_flag("strict", strict, "whether every name must match")
    check_flag("cast", cast, "whether to convert arrays to their cells' dtypes")
    found = cells_for_file(tree, "load")
    with contextlib.ExitStack() as closing:
        arrays = [array for listed in open_files(path, closing).values() for array in listed]
        parts = converted(arrays, convert)
        by_path = {new: parts[name] for name, new in new_names(parts, rename).items()}
        targets = {name: cell for cell, names in cell_paths(tree).items() for name in names}
        pairing = Pairing(by_path, targets)
        # Published weights come without random keys.
        needs_keys = any(array.is_ours for array in arrays)
        missing = [
            n
            for n, c in found.items()
            if c not in pairing.sources and (needs_keys or not isinstance(c, Rng))
        ]
        unexpected = [array.name for array in pairing.unused.values()]
        sources = {n: pairing.sources[c] for n, c in found.items() if c in pairing.sources}

        unfit = misfits(found, sources, cast)
        problems = pairing.problems + [text for texts in unfit.values() for text in texts]
        problems += broken_ties({n: offered for n, offered in sources.items() if n not in unfit})
        skipped = [part.name for n in unfit for source in sources[n] for part in source.parts]
        remedies = [_how_to_skip(skipped, rename)] if unfit else []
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

        chosen = {name: offered[0] for name, offered in sources.items()}
        warn_of_overflow(found, chosen)
        _write(found, chosen)
    return missing, unexpected


def _write(found: dict[str, Cell], sources: dict[str, Source]) -> None:
    pending = dict(sources)

    def write(path: str, stored: np.ndarray) -> None:
        cell = found[path]
        _put(cell, as_dtype(sources[path].encoding.decode(stored), cell.dtype))
        del pending[path]

    files = [origin_of(part).file for source in sources.values() for part in source.parts]
    with refs.locked(ref_of(found[path]) for path in sources):
        for file in dict.fromkeys(files):
            file.check_unchanged()
        try:
            read_each(sources, write)
        except Exception as error:
            error.add_note(
                f"This happened after {len(sources) - len(pending)} of {len(sources)} cells were "
                f"written, and before '{next(iter(pending))}'. Load again before you use them."
            )
            raise


def _put(cell: Cell, value: np.ndarray | jax.Array) -> None:
    """Straight to the cell's devices, and done before the next array is read."""
    ref = ref_of(cell)
    refs.store(ref, value)  # type: ignore[arg-type]
    refs.held(ref).block_until_ready()


def _how_to_skip(names: list[str], rename: Rename | None) -> str:
    skipped, kept = _listed(list(dict.fromkeys(names))), "rename(name)" if rename else "name"
    return (
        "to load the rest, and leave those cells as they are, pass strict=False, "
        f"rename=lambda name: None if name in [{skipped}] else {kept}"
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"'{name}'" for name in names[:_MOST_LISTED]) + more
