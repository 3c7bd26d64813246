"""A loop or map over rows of a stack runs on stand-ins for them, which are then put back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, Self, TypeVar

import jax

from cellax.base.types import Arrays, PyTree
from cellax.core.cell import Cell
from cellax.core.protocol import describe, is_part, part_of, ref_of, type_of, with_part
from cellax.core.refs import Use
from cellax.program.trace import Program, trace
from cellax.runtime.run import run
from cellax.trees.copying import substitute
from cellax.trees.overlaps import with_distinct_keys


class MappedArguments(Protocol):
    """The arguments of a loop or map."""

    @property
    def cells(self) -> Iterable[Cell]:
        """Those that it runs over."""

    def with_cells(self, replacements: Mapping[int, Cell]) -> Self:
        """The same arguments with other cells in place of these, which go by their id."""


M = TypeVar("M", bound=MappedArguments)


def on_plain_cells(loop: Callable[[M], PyTree], arguments: M, name: str) -> PyTree:
    """Runs `loop(arguments)` with plain cells in place of any rows, so no loop has to know them."""
    rows = [cell for cell in arguments.cells if is_part(cell)]
    if not rows:
        return loop(arguments)

    def on_stand_ins(_: Arrays, stand_ins: list[Cell]) -> PyTree:
        return loop(arguments.with_cells(dict(zip(map(id, rows), stand_ins, strict=True))))

    program = trace(on_stand_ins, [], [(row, type_of(row)) for row in rows], name)
    row_at = dict(enumerate(rows, len(program.refs)))

    def pure(state: list[jax.Array], _: Arrays) -> tuple[PyTree, Arrays]:
        seen = [part_of(row_at[i], x) if i in row_at else x for i, x in enumerate(state)]
        for i, row in row_at.items():
            if program.uses[i] & Use.DRAW:
                seen[i] = with_distinct_keys(row, seen[i])
        outputs, new = program(seen, [])
        for n, i in enumerate(program.written):
            if i in row_at:
                new[n] = with_part(row_at[i], state[i], new[n], program.uses[i])
        return outputs, new

    state = whole_state(program, program.refs, rows)
    return program.outputs.fill(run(state, program.uses, pure, [], compiled=True))


def substitute_at(
    leaves: Sequence[PyTree], indices: Sequence[int], new: Mapping[int, object], rows: object = None
) -> list[PyTree]:
    """`substitute`, for only the leaves at these indices."""
    twins = substitute([leaves[i] for i in indices], new, rows=rows)
    by_index = dict(zip(indices, twins, strict=True))
    return [by_index.get(i, leaf) for i, leaf in enumerate(leaves)]


def whole_state(
    program: Program, shared: Sequence[jax.Ref], mapped: Sequence[Cell]
) -> list[jax.Ref]:
    """The refs behind the program's state: the shared ones, then the mapped ones, whole."""
    state, earlier = [*shared, *map(ref_of, mapped)], dict[int, Use]()
    for ref, use in zip(state, program.uses, strict=True):
        other = earlier.get(id(ref), Use.NONE)
        if other and use and (other | use) & Use.CHANGE:
            raise ValueError(
                f"{program.name} uses {describe(ref)} both one member at a time and whole, or by "
                "two sets of rows, and writes it. Use it one way, or read the value beforehand."
            )
        earlier[id(ref)] = other | use
    return state
