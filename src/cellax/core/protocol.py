"""All that the rest of the package may do with a cell, beyond its public methods.

| To | Use |
|---|---|
| Get its ref, or the cell of a ref | `ref_of`, `type_of`, `cell_of`, `behind_placeholder` |
| Learn which devices it is on | `known_sharding`, `runs_on_cpu` |
| Name it in an error | `describe`, `give_name` |
| Ask how to treat it | `traits`, `treat_as_weight` |
| Tell which of its axes are a stack's | `stack_depths`, `set_stack_depths` |
| Check a value before it is written | `conform` |
| Make another of its kind | `cell_like`, `stand_in` |
| End it, or give it another ref | `invalidate`, `is_valid`, `rebind`, `leave_pending` |
| Look through a view | `source_of`, `views_in`, `identity_of`, `is_part`, `part_of`, `with_part` |

A `View` reads and writes through another cell, and has that cell's ref, name and traits.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

import jax

from cellax.base.numerics import is_key, is_traced
from cellax.base.placement import Sharding, keeping
from cellax.base.types import Aval
from cellax.core import pending, refs, scope
from cellax.core.cell import Cell
from cellax.core.merges import Merge
from cellax.core.view import View
from cellax.private_jax import internals


class Traits(NamedTuple):
    name: str | None  # That of the first attribute that held it, such as "Linear.weight".
    merge: Merge
    rollback: bool
    may_differ: bool  # Whether the members of a map may each write their own value to it.
    serial: int  # Higher for a cell that got its ref later.
    ref_kind: str | None
    is_weight: bool  # A `Param`, or a slow copy of one.
    saved: bool  # If False it is no part of the model, so files and sharding rules leave it out.
    checked: bool  # Whether the default verdict of `atomic` looks at it.


def ref_of(cell: Cell) -> jax.Ref:
    """The ref to read or write here and now. Raises if the cell may not be used."""
    return cell._live_ref()


def cell_of(ref: jax.Ref) -> Cell | None:
    """The cell around `ref`, or None for a bare `jax.Ref`."""
    return refs.owners.get(id(ref))


def behind_placeholder(ref: jax.Ref) -> jax.Ref:
    """The ref that the same cell has on the current mesh."""
    return ref if (cell := cell_of(ref)) is None else ref_of(cell)


def known_sharding(ref: jax.Ref) -> Sharding | None:
    """Where the ref's cell lies, even under a trace. None for a cell that a trace has made."""
    own = None if (cell := cell_of(ref)) is None else cell._ref
    return None if own is None or is_traced(own) else own.sharding


def runs_on_cpu(targets: Iterable[jax.Ref] = ()) -> bool:
    """Whether the current trace, which uses these refs, is for a CPU. Use it only for speed."""
    if device := jax.sharding.get_abstract_mesh().abstract_device:
        return device.device_kind == "cpu"
    others = scope.current.scope.accessed.values() if scope.current.scope else ()
    for sharding in filter(None, map(known_sharding, itertools.chain(targets, others))):
        devices: set[Any] = sharding.device_set
        return next(iter(devices)).platform == "cpu"
    return jax.default_backend() == "cpu"


def describe(cell: Cell | jax.Ref) -> str:
    """Such as "Linear.weight (created at model.py:41)"."""
    return source_of(cell)._describe() if isinstance(cell, Cell) else refs.describe(cell)


def traits(cell: Cell) -> Traits:
    c = source_of(cell)
    options = c._name, c._merge, c._rollback, c._may_differ
    return Traits(*options, c._serial, c._kind, c._is_weight, c._saved, c._checked)


def conform(cell: Cell, value: object) -> jax.Array:
    """`value` with the cell's shape and dtype, or the error that a write would raise."""
    return cell._conform(value)


def cell_like(cell: Cell, value: jax.Array, *, stay: bool = False) -> Cell:
    """A new cell of the same class, name and options. Fewer axes mean a member of its stack."""
    return source_of(cell)._holding(value, stay=stay)


def stand_in(cell: Cell, ref: jax.Ref) -> Cell:
    """As `cell_like`, around an input of the current trace. It ends with that trace."""
    return source_of(cell)._like(ref, stand_in=True)


def give_name(cell: Cell, name: str) -> None:
    """Names the cell for errors, unless it has a name already."""
    cell = source_of(cell)
    cell._name = cell._name or name or None


def treat_as_weight(cell: Cell) -> None:
    cell._is_weight = True


def stack_depths(cell: Cell, path: str) -> tuple[int, ...]:
    """For each leading axis from a Stack: how many of the last names in `path` are a member's."""
    if isinstance(cell, View):
        return stack_depths(cell._source, path)[cell._source.ndim - cell.ndim :]
    moved = [entry for entry in cell._moved if f".{path}".endswith(f".{entry[0]}")]
    return max(moved, key=lambda entry: len(entry[0]))[1] if moved else cell._member_depths


def set_stack_depths(cell: Cell, depths: tuple[int, ...], only_at: str | None = None) -> None:
    """`only_at` is its path within the members of a second stack that shares it."""
    if isinstance(cell, View):
        return
    if only_at is None:
        cell._member_depths, cell._moved = depths, ()
    elif stack_depths(cell, only_at) != depths:
        cell._moved = (*cell._moved, (only_at, depths))


def invalidate(cell: Cell, reason: str) -> None:
    """Frees the cell's value. Any later use raises "<the cell> <reason>"."""
    cell._invalidate(reason)


def is_valid(cell: Cell) -> bool:
    return source_of(cell)._ref is not None


def rebind(cell: Cell, value: jax.Array) -> None:
    """Gives the cell a new ref, sharded like `value`. The caller must clear all cached traces."""
    ref = refs.create(value, cell._kind, stay=True)
    cell._invalidate("is being moved")
    cell._bind(ref)


def leave_pending(cell: Cell, aval: Aval, sharding: Sharding, origin: pending.LazyOrigin) -> None:
    """Gives the cell a new ref with no value, which `origin` will fill."""
    with keeping(aval.dtype):
        typed = jax.typeof(jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding))
    space = None if typed.memory_space is jax.memory.Space.Device else typed.memory_space
    ref = internals.placeholder_ref(jax.ref.AbstractRef(typed, space, kind=cell._kind))
    if is_key(aval.dtype):
        aval = jax.eval_shape(jax.random.key_data, aval)
    internals.hold(ref, pending.Pending(aval.shape, aval.dtype, sharding, origin))
    pending.origins[id(ref)] = origin
    cell._bind(ref)


def source_of(cell: Cell) -> Cell:
    """The cell that has the value, behind any views."""
    while isinstance(cell, View):
        cell = cell._source
    return cell


def views_in(cell: Cell) -> Iterator[View]:
    """The cell, if it is a view, and each view that it reads through."""
    while isinstance(cell, View):
        yield cell
        cell = cell._source


def identity_of(cell: Cell) -> Hashable:
    """A cache key that equal views share while their source lives. Traced rows go by identity."""
    settings = ((view._family, *view._settings) for view in views_in(cell))
    return id(source_of(cell)), *(tuple(id(x) if is_traced(x) else x for x in s) for s in settings)


def is_part(cell: object) -> TypeGuard[View]:
    """Whether it is a view of only a part of a cell, such as some rows."""
    return isinstance(cell, View) and cell._is_part


def part_of(cell: Cell, whole: jax.Array) -> jax.Array:
    """The cell's part of a value for its ref. For most cells that is all of it."""
    return cell._from_source(part_of(cell._source, whole)) if is_part(cell) else whole


def with_part(
    cell: Cell, whole: jax.Array, part: jax.Array, use: refs.Use = refs.Use.WRITE
) -> jax.Array:
    """The reverse of `part_of`. If its `use` only adds, a row that repeats gets each addition."""
    if not is_part(cell):
        return part
    wider = cell._into_source(part_of(cell._source, whole), part, use)
    return with_part(cell._source, whole, wider, use)


def type_of(cell: Cell) -> Aval:
    """The type of the cell's value in the current trace."""
    whole = jax.typeof(ref_of(cell)).inner_aval
    if not is_part(cell):
        return whole
    return jax.make_jaxpr(lambda x: part_of(cell, x))(whole).out_avals[0]
