"""`load`: fills the cells of a tree from safetensors files, after checking everything."""

import contextlib
import os
from typing import Any

import jax
import numpy as np

from cellax.arguments.checks import check_flag
from cellax.arguments.files import check_rename_and_convert, local_path
from cellax.base import numerics, placement
from cellax.base.types import PyTree
from cellax.core import refs
from cellax.core.cell import Cell
from cellax.core.kinds import Rng
from cellax.core.pending import is_pending
from cellax.core.protocol import is_part, ref_of, source_of
from cellax.core.view import View
from cellax.io.casting import as_dtype
from cellax.io.convert import Convert, Rename, new_names
from cellax.io.fit import broken_ties, misfits, unequal_rows, warn_of_overflow
from cellax.io.names import Pairing
from cellax.io.reading import open_files
from cellax.io.save import cells_for_file
from cellax.io.sources import Part, Source, converted, origin_of, read_each
from cellax.trees import paths
from cellax.trees.paths import cell_paths
from cellax.trees.values import is_value_of, put_all

_MOST_LISTED = 20


def load(
    path: str | os.PathLike[str],
    tree: PyTree,
    *,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    convert: Convert | None = None,
    keys: bool = True,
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
        keys: If False, it leaves every `Rng` alone, and no key is missing or unexpected.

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
    check_rename_and_convert(rename, convert, "a name in the file to a path")
    check_flag("strict", strict, "whether every name must match")
    check_flag("cast", cast, "whether to convert arrays to their cells' dtypes")
    check_flag("keys", keys, "whether to load each Rng too")
    found = cells_for_file(tree, "load")
    with contextlib.ExitStack() as closing:
        arrays = [array for listed in open_files(path, closing).values() for array in listed]
        parts = converted(arrays, convert)
        by_path = {new: parts[name] for name, new in new_names(parts, rename).items()}
        listed = cell_paths(tree).items()
        targets = {name: cell for cell, names in listed if names[0] in found for name in names}
        if not keys:
            found = {name: cell for name, cell in found.items() if not isinstance(cell, Rng)}
            targets = _without_keys(targets, by_path)
        rows = _rows_beside_their_stack(tree, targets, by_path)
        narrowed = _resolve_views(tree, targets, by_path)
        pairing = Pairing(by_path, targets)
        # Published weights come without random keys.
        needs_keys = any(array.is_ours for array in arrays)
        sources = {n: pairing.sources[c] for n, c in found.items() if c in pairing.sources}
        needed = [name for name, cell in found.items() if needs_keys or not isinstance(cell, Rng)]
        missing = [name for name in needed if name not in sources]
        unexpected = [a.name for a in pairing.unused.values() if keys or not _is_key(a)]

        unfit = misfits(found, {n: s for n, s in sources.items() if found[n] not in narrowed}, cast)
        unfit |= misfits(found, {n: s for n, s in sources.items() if found[n] in narrowed}, True)
        problems = [*pairing.problems, *unfit.values()]
        fitting = {name: offered for name, offered in sources.items() if name not in unfit}
        problems += broken_ties(fitting)
        problems += unequal_rows(rows | {n: (found[n], each[0]) for n, each in fitting.items()})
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
        _write(found, chosen, narrowed)
    return missing, unexpected


def _without_keys(targets: dict[str, Cell], by_path: dict[str, Part]) -> dict[str, Cell]:
    """Also drops from `by_path` whatever the file has at the path of an `Rng`."""
    for path, cell in targets.items():
        if isinstance(cell, Rng):
            by_path.pop(path, None)
    return {path: cell for path, cell in targets.items() if not isinstance(cell, Rng)}


def _is_key(array: Part) -> bool:
    return numerics.is_key(array.encoding.value_dtype)


def _rows_beside_their_stack(
    tree: PyTree, targets: dict[str, Cell], by_path: dict[str, Part]
) -> dict[str, tuple[Cell, Source]]:
    """Those for which the file has an array. Their stack's array is the one that is loaded."""
    loaded = set(map(source_of, targets.values()))
    leaves = paths.leaves(tree, lambda _, node: isinstance(node, Cell))
    rows = {p: x for p, x in leaves if is_part(x) and p in by_path and p not in targets}
    return {p: (x, Source([by_path[p]])) for p, x in rows.items() if source_of(x) in loaded}


def _resolve_views(
    tree: PyTree, targets: dict[str, Cell], by_path: dict[str, Any]
) -> dict[Cell, View]:
    """Drops a view's array from `by_path` if the file also has one for the view's source.

    Returns the other views whose array has the view's own dtype, which needs no `cast=True`.
    """
    leaves = paths.leaves(tree, lambda _, node: isinstance(node, Cell))
    views = {p: x for p, x in leaves if isinstance(x, View) and targets.get(p) is not x}
    served = {source_of(targets[p]) for p in by_path.keys() & targets.keys() - views.keys()}
    for path in [path for path, view in views.items() if source_of(view) in served]:
        by_path.pop(path, None)
    return {
        targets[path]: view
        for path, view in views.items()
        if path in by_path and path in targets and by_path[path].encoding.value_dtype == view.dtype
    }


def _write(found: dict[str, Cell], sources: dict[str, Source], narrowed: dict[Cell, View]) -> None:
    pending = dict(sources)
    casts = {
        path: found[path].dtype
        for path, source in sources.items()
        if source.encoding.note is None and found[path] not in narrowed
    }

    def write(path: str, stored: np.ndarray) -> None:
        cell, value = found[path], sources[path].encoding.decode(stored)
        if not (cell in narrowed and is_value_of(narrowed[cell], value)):
            _put(cell, as_dtype(value, cell.dtype))
        del pending[path]

    files = [origin_of(part).file for source in sources.values() for part in source.parts]
    with refs.locked(ref_of(found[path]) for path in sources):
        for file in dict.fromkeys(files):
            file.check_unchanged()
        try:
            read_each(sources, write, casts)
        except Exception as error:
            error.add_note(
                f"This happened after {len(sources) - len(pending)} of {len(sources)} cells were "
                f"written, and before '{next(iter(pending))}'. Load again before you use them."
            )
            raise


def _put(cell: Cell, value: np.ndarray | jax.Array) -> None:
    """Puts `value` straight on the cell's devices, and waits, so that one array is in flight."""
    ref = ref_of(cell)
    if is_pending(ref) and source_of(cell) is cell and isinstance(value, np.ndarray):
        # Nobody else holds the buffer, so on a CPU it becomes the cell's, with no copy to compile.
        with placement.keeping(value.dtype):
            refs.adopt([ref], [placement.put(value, ref.sharding)], is_loading=True)
    else:
        put_all({cell: value})  # type: ignore[dict-item]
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
