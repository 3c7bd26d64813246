"""All that the rest of the package may do with a cell, beyond its public methods.

| To | Use |
|---|---|
| Reach its value in this trace, and get back | `ref_of`, `cell_of` |
| Name it in an error | `describe`, `give_name` |
| Ask how transforms must treat it | `traits` |
| Check a value before it is written | `conform` |
| Make another of its kind | `cell_like`, `stand_in` |
| Tell which of its axes are a stack's | `stack_depths`, `set_stack_depths` |
| End it, or give it a value of another type | `invalidate`, `is_valid`, `rebind` |

A `View` reads and writes through another cell, and answers all of these as that cell does.
"""

from typing import NamedTuple, TypeVar

import jax

from cellax.core import refs
from cellax.core.cell import Cell
from cellax.core.view import View

CellT = TypeVar("CellT", bound=Cell)


class Traits(NamedTuple):
    name: str | None  # That of the first attribute that held it, such as "Linear.weight".
    merge: str | None
    rollback: bool
    may_differ: bool  # Whether the members of a map may each write their own value to it.
    serial: int  # Higher for a cell that got its ref later.
    ref_kind: str | None


def ref_of(cell: Cell) -> jax.Ref:
    """The ref to read or write here and now. Raises if the cell may not be used."""
    return cell._live_ref()


def cell_of(ref: jax.Ref) -> Cell | None:
    """The cell around `ref`, or None for a bare `jax.Ref`."""
    return refs.owners.get(id(ref))


def describe(cell: Cell | jax.Ref) -> str:
    """Such as "Linear.weight (created at model.py:41)"."""
    return _source(cell)._describe() if isinstance(cell, Cell) else refs.describe(cell)


def traits(cell: Cell) -> Traits:
    c = _source(cell)
    return Traits(c._name, c._merge, c._rollback, c._may_differ, c._serial, c._kind)


def conform(cell: Cell, value: object) -> jax.Array:
    """`value` with the cell's shape and dtype, or the error that a write would raise."""
    return _source(cell)._conform(value)


def cell_like(cell: CellT, value: jax.Array) -> CellT:
    """A new cell of the same class, name and options. Fewer axes mean a member of its stack."""
    return cell._holding(value)


def stand_in(cell: CellT, ref: jax.Ref) -> CellT:
    """As `cell_like`, around an input of the current trace. It ends with that trace."""
    return cell._like(ref, stand_in=True)


def give_name(cell: Cell, name: str) -> None:
    """Unless it has one."""
    cell._name = cell._name or name or None


def stack_depths(cell: Cell, path: str) -> tuple[int, ...]:
    """For each leading axis that a Stack gave it: how many parts of `path` lie within a member."""
    moved = [entry for entry in cell._moved if f".{path}".endswith(f".{entry[0]}")]
    return max(moved, key=lambda entry: len(entry[0]))[1] if moved else cell._member_depths


def set_stack_depths(cell: Cell, depths: tuple[int, ...], only_at: str | None = None) -> None:
    """`only_at` is its path within the members of a second stack that shares it."""
    if only_at is None:
        cell._member_depths, cell._moved = depths, ()
    elif stack_depths(cell, only_at) != depths:
        cell._moved = (*cell._moved, (only_at, depths))


def invalidate(cell: Cell, reason: str) -> None:
    """Frees the cell's value. Any later use raises "<the cell> <reason>"."""
    cell._invalidate(reason)


def is_valid(cell: Cell) -> bool:
    return _source(cell)._ref is not None


def rebind(cell: Cell, value: jax.Array) -> None:
    """Gives the cell a new ref, where `value` lies. Traces that hold the old one must go."""
    ref = refs.create(value, cell._kind, stay=True)
    cell._invalidate("is being moved")
    cell._bind(ref)


def _source(cell: Cell) -> Cell:
    while isinstance(cell, View):
        cell = cell._source
    return cell
