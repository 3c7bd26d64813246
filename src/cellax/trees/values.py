"""Between trees of cells and trees of values: `read` and `write`."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from cellax.arguments.checks import check_array, check_flag, check_instance, no_cells_in
from cellax.base import numerics
from cellax.base.messages import shown
from cellax.base.numerics import type_text
from cellax.base.types import PyTree, T
from cellax.base.warning import warn
from cellax.core import pending, refs
from cellax.core.cell import Cell
from cellax.core.kinds import Rng
from cellax.core.opaque import Composite, stood_for
from cellax.core.protocol import conform, describe, is_part, ref_of, source_of, type_of, with_part
from cellax.core.view import View
from cellax.private_jax import internals
from cellax.trees import paths
from cellax.trees.copying import substitute
from cellax.trees.overlaps import conflicts
from cellax.trees.paths import cell_paths


@overload
def read(tree: Cell) -> jax.Array: ...  # type: ignore[overload-overlap]


@overload
def read(tree: Mapping[str, Cell]) -> dict[str, jax.Array]: ...  # type: ignore[overload-overlap]


@overload
def read(tree: T) -> T: ...


def read(tree: PyTree) -> PyTree:
    """A snapshot of `tree`: the same structure, with arrays in place of cells.

    >>> cx.read({"steps": cx.State(3), "name": "run"})
    {'steps': Array(3, dtype=int32), 'name': 'run'}
    """
    check_instance("tree", tree)
    tree = stood_for(tree)
    found = cell_paths(tree)
    with refs.locked(ref_of(cell) for cell in found):
        values = {id(cell): cell.get() for cell in found}
    return substitute(tree, values, snapshot=True)


def write(tree: PyTree, values: PyTree, *, keys: bool = True) -> None:
    """The reverse of `read`. `values` has the structure of `tree`, or is a dict by path.

    It checks every value before it writes any. `keys=False` leaves every `Rng` alone, and needs no
    value for one. Use that to copy weights, since a part shares its `Rng` with the whole model.

    >>> tree = {"layer": {"w": cx.Param(1.0)}}
    >>> cx.write(tree, {"layer.w": 2.0})
    >>> print(tree["layer"]["w"][...])
    2.0
    """
    check_flag("keys", keys, "whether to write each Rng too")
    targets, given, problem = _matched(tree, values, keys)
    if not targets and (problem or cell_paths(values)) and not cell_paths(tree):
        _check_order(tree, problem)
    if problem and stood_for(tree) is not tree:
        targets, given, problem = _matched(tree := stood_for(tree), values, keys)
    if problem:
        raise ValueError(f"The values do not match the tree. {problem}")
    views, new = paths.unlisted_views(tree), {}
    for cell, names in targets.items():
        offered = [name for name in names if name in given]
        direct = [name for name in offered if name not in views]
        changed = direct or [name for name in offered if not is_value_of(views[name], given[name])]
        if changed:
            new[cell] = _agreed_value(cell, changed, given)
        if changed and not direct:
            new[cell] = _unless_unchanged(cell, views[changed[0]], given[changed[0]], new[cell])
    _check_rows(tree, values, {p: x for p, x in given.items() if p not in views}, new)
    put_all(new)


def _check_rows(
    tree: PyTree, values: PyTree, given: Mapping[str, Any], new: Mapping[Cell, jax.Array]
) -> None:
    """Raises if a row gets two values. Those of a traced snapshot cannot be compared."""
    written = set(map(source_of, new))
    found = {p: x for p, x in paths.leaves(tree) if p in given and isinstance(x, Cell)}
    found = {path: cell for path, cell in found.items() if source_of(cell) in written}
    if not any(map(is_part, found.values())):
        return
    if any(isinstance(node, Composite) for _, node, _ in paths.walk(values)):
        found = {path: cell for path, cell in found.items() if not numerics.is_traced(given[path])}

    def value_at(path: str) -> Any:
        with jax.ensure_compile_time_eval():
            value = conform(found[path], given[path])
        return value if numerics.is_traced(value) else np.asarray(internals.buffer_of(value))

    for conflict in conflicts(found, value_at):
        raise ValueError(f"{conflict}. Give each row one value, as a dict like cx.cells(tree).")


def put_all(values: Mapping[Cell, jax.Array]) -> None:
    """Gives cells values of their shape and dtype, as `write` and `load` do: all or none."""
    wholes = {cell: value for cell, value in values.items() if not is_part(cell)}
    rows = {cell: value for cell, value in values.items() if cell not in wholes}
    with refs.locked(map(ref_of, values)):
        for cell, value in rows.items():  # Only rows can fail, so check them before any write.
            jax.eval_shape(functools.partial(with_part, cell), type_of(source_of(cell)), value)
        refs.store_all(list(map(ref_of, wholes)), list(wholes.values()), is_loading=True)
        for cell, value in rows.items():
            if id(ref := ref_of(cell)) in pending.origins and refs.is_direct(ref):
                # Only a whole value counts as loaded, for the followers of a lazy cell.
                refs.store_all([ref], [with_part(cell, refs.load(ref), value)], is_loading=True)
            else:
                cell.set(value)


def is_value_of(view: View, value: Any) -> bool:
    """Whether `value` equals a narrowed view, so that writing it would only round the source."""
    return _is_narrowed(view, value) and numerics.same_bits(value, view.get())


def _is_narrowed(view: View, value: Any) -> bool:
    has_its_type = numerics.is_array(value) and type_text(value) == type_text(view)
    is_narrower = view.dtype != source_of(view).dtype
    return has_its_type and is_narrower and not pending.is_pending(ref_of(view))


def _unless_unchanged(cell: Cell, view: View, given: Any, new: jax.Array) -> jax.Array:
    """Makes the comparison of `is_value_of` part of the program, since a trace has no values."""
    if internals.is_eager() or not _is_narrowed(view, given):
        return new
    return jnp.where(jnp.array_equal(given, view.get(), equal_nan=True), cell.get(), new)


def _check_order(tree: PyTree, problem: str | None) -> None:
    """For a tree with no cell to write, as when the arguments are swapped."""
    message = f"{no_cells_in('tree', tree)} The order is cx.write(tree, values)."
    if problem:
        raise ValueError(f"The values do not match the tree: {message} {problem}")
    warn(message)


def _matched(
    tree: PyTree, values: PyTree, keys: bool
) -> tuple[dict[Cell, list[str]], dict[str, object], str | None]:
    """The cells, the values by path, and what keeps them from fitting each other."""
    targets, present = cell_paths(tree), dict(paths.leaves(tree))
    wanted = {name for names in targets.values() for name in names}
    # A list at a cell's path is that cell's value.
    given = dict(paths.leaves(values, lambda at, x: at in wanted and isinstance(x, list | tuple)))

    targets = {cell: names for cell, names in targets.items() if keys or not isinstance(cell, Rng)}

    def would_be_lost(path: str, value: object) -> bool:
        if not keys and isinstance(value, Rng | jax.Array) and numerics.is_key(value.dtype):
            return False
        if path not in present:
            return not paths.is_mode(path, value)
        if isinstance(old := present[path], Cell) or numerics.is_traced(value):
            return False
        return numerics.is_array(value) and not numerics.same_bits(value, old)

    missing = [names[0] for names in targets.values() if given.keys().isdisjoint(names)]
    unexpected = [path for path, value in given.items() if would_be_lost(path, value)]
    problem = (
        f"Cells with no value: {missing}. Values with no cell: {unexpected}. To write a part, "
        "pass a part of cx.cells(tree) as the tree."
    )
    return targets, given, problem if missing or unexpected else None


def _agreed_value(cell: Cell, names: Iterable[str], given: dict[str, object]) -> jax.Array:
    """The one value for a cell, which may have been given under several of its paths."""
    first, *others = names
    value = conform(cell, given[first])
    for name in others:
        other = given[name]
        if other is not given[first] and not numerics.same_bits(value, conform(cell, other)):
            raise ValueError(
                f"'{first}' and '{name}' are one tied cell, {describe(cell)}, but got different "
                "values. Give it one value, or use two cells."
            )
    return value


def check_like(values: PyTree, found: Mapping[str, Cell], name: str, remedy: str) -> None:
    """Raises unless `values` is a dict with the keys of `found`, and the shapes of its cells."""
    given = set(values) if isinstance(values, Mapping) else set()
    if not isinstance(values, Mapping) or given != found.keys():
        raise ValueError(
            f"{name} must be a dict like {remedy}, but it is {shown(values)}. Missing: "
            f"{sorted(found.keys() - given)}. Unexpected: {sorted(given - found.keys(), key=str)}."
        )
    for path, cell in found.items():
        if not isinstance(values[path], jax.Array):
            check_array(f"{name}['{path}']", values[path])
        if jnp.shape(values[path]) != cell.shape:
            raise ValueError(
                f"{name}['{path}'] has shape {jnp.shape(values[path])}, but {describe(cell)} "
                f"has {cell.shape}."
            )
