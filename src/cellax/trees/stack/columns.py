"""From a list of members to the columns of cells that a stack is made of."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cellax.base import numerics
from cellax.base.types import PyTree
from cellax.core import refs
from cellax.core.cell import Cell
from cellax.core.protocol import cell_like, describe, is_part
from cellax.core.reach import reachable, reachable_cells
from cellax.program.trace import trace
from cellax.trees.copying import substitute
from cellax.trees.matching import Match
from cellax.trees.paths import cell_paths

Columns = dict[Cell, list[Cell]]


def without_rows(members: list[PyTree]) -> list[PyTree]:
    """Copies any rows of another stack into plain cells, except those that all members share."""
    found = [{c for c in cell_paths(member) if is_part(c)} for member in members]
    shared = set.intersection(*found) if len(found) > 1 else set()
    copies = ({id(c): cell_like(c, c.get()) for c in rows - shared} for rows in found)
    triples = zip(members, found, copies, strict=True)
    return [substitute(member, new) if rows else member for member, rows, new in triples]


def columns_of(members: list[PyTree]) -> Columns:
    """For each cell of the first member, the matching cell of every member."""
    first = members[0]
    columns = {cell: [cell] for _, cell in reachable_cells(first)}
    for number, member in enumerate(members[1:], start=1):
        for cell, partner in Match(first, member, number).partners.items():
            columns[cell].append(partner)
    taken: set[Cell] = set()
    for column in columns.values():
        distinct = set(column)
        if len(distinct) not in (1, len(column)) or not taken.isdisjoint(distinct):
            repeated = next(cell for cell in column if cell in taken or column.count(cell) > 1)
            raise ValueError(
                f"{describe(repeated)} stands in several places of a Stack, but not in the same "
                "place of every member. Share a cell among all members, or among none."
            )
        taken |= distinct
    return columns


def traced_arrays(members: list[PyTree]) -> dict[int, Cell | jax.Array]:
    """Stacks the members' traced arrays too, since we cannot tell whether they are equal."""
    found = [[x for _, x in reachable(member) if numerics.is_traced(x)] for member in members]
    columns = zip(*found, strict=True)
    return {id(column[0]): jnp.stack(column) for column in columns if column[0] is not column[-1]}


def sample_member(factory: Callable[[], PyTree]) -> PyTree:
    """A member to take shapes from, for an empty stack. The factory's writes are undone."""

    def make_and_drop(*_: object) -> None:
        factory()

    program = trace(make_and_drop, [])
    changed = [program.refs[i] for i in program.written]
    before = [refs.load(ref) for ref in changed]
    member = factory()
    refs.store_all(changed, before)
    return member
