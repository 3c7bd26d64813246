"""A loop or map over rows of a stack runs on stand-ins for them, which are then put back."""

from collections.abc import Callable, Sequence

import jax

from cellax.base.types import Arrays, PyTree
from cellax.core.cell import Cell
from cellax.core.protocol import describe, part_of, ref_of, type_of, with_part
from cellax.core.refs import Use
from cellax.core.rows import Rows
from cellax.program.trace import Program, trace
from cellax.runtime.run import run
from cellax.trees.copying import substitute
from cellax.trees.stack.stack import unwrap


def rows_among(leaves: Sequence[PyTree], places: Sequence[int]) -> list[Rows]:
    parts = (part for i in places for part in unwrap(leaves[i]).parts)
    return list(dict.fromkeys(part for part in parts if isinstance(part, Rows)))


def call_on_rows(
    call: Callable[[list[PyTree]], PyTree],
    leaves: Sequence[PyTree],
    places: Sequence[int],
    name: str,
) -> PyTree:
    """`call(leaves)`, with plain cells for the rows in the leaves at these places."""
    rows = rows_among(leaves, places)

    def on_stand_ins(_: Arrays, stand_ins: list[Cell]) -> PyTree:
        replacements = dict(zip(map(id, rows), stand_ins, strict=True))
        twins = dict(
            zip(places, substitute([leaves[i] for i in places], replacements), strict=True)
        )
        return call([twins.get(i, leaf) for i, leaf in enumerate(leaves)])

    program = trace(on_stand_ins, [], [(row, type_of(row)) for row in rows], name)
    row_at = dict(enumerate(rows, len(program.refs)))

    def pure(state: list[jax.Array], _: Arrays) -> tuple[PyTree, Arrays]:
        seen = [part_of(row_at[i], x) if i in row_at else x for i, x in enumerate(state)]
        outputs, new = program(seen, [])
        pairs = zip(program.written, new, strict=True)
        return outputs, [
            with_part(row_at[i], state[i], x, program.uses[i]) if i in row_at else x
            for i, x in pairs
        ]

    state = whole_state(program, program.refs, rows)
    return program.outputs.fill(run(state, program.uses, pure, [], compiled=True))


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
