"""`scan` as a Python loop, under `jax.disable_jit()`. It leaves each error to the traced one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cellax.base.types import Arrays, PyTree
from cellax.core import refs
from cellax.core.cell import Cell
from cellax.core.protocol import cell_like, is_part, part_of, ref_of
from cellax.program.evaluate import as_jax_array
from cellax.program.skeleton import Skeleton, is_numeric, split
from cellax.runtime.as_python import call_in_journal
from cellax.runtime.journal import Journal, NeedsTrace
from cellax.transforms.loops.members import Members
from cellax.trees.frozen import thaw


def python_scan(
    f: Callable[[Any, Any], PyTree], init: PyTree, members: Members, reverse: bool
) -> tuple[PyTree, PyTree]:
    carry, carry_skeleton = _arrays_in(thaw(init))
    arrays, stacked = list(map(as_jax_array, members.arrays)), list(members.cell_axes)
    wholes = [part_of(cell, refs.load(ref_of(cell))) for cell in stacked]
    rows: list[list[jax.Array]] = [[] for _ in stacked]
    ys: list[tuple[Arrays, Skeleton]] = []
    written: set[int] = set()

    def step(carry: PyTree, index: int) -> tuple[PyTree, list[jax.Ref]]:
        stand_ins = [cell_like(cell, x[index]) for cell, x in zip(stacked, wholes, strict=True)]
        member = members.member([x[index] for x in arrays], stand_ins)
        return f(carry, member), [ref_of(cell) for cell in stand_ins]

    order = slice(None, None, -1 if reverse else 1)
    for index in range(members.count)[order]:
        done = call_in_journal(functools.partial(step, carry_skeleton.fill(carry), index))
        result, row_refs = done.commit()
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise NeedsTrace
        new, skeleton = _arrays_in(thaw(result[0]))
        ys.append(_arrays_in(result[1]))
        if not (_alike((carry, carry_skeleton), (new, skeleton)) and _alike(ys[0], ys[-1])):
            raise NeedsTrace
        carry = new
        for i, (cell, ref) in enumerate(zip(stacked, row_refs, strict=True)):
            _trace_if_writes_may_clash(done.journal, cell, ref)
            if id(ref) in done.journal.written_ids:
                written.add(i)
            rows[i].append(done.journal.values[id(ref)])
    for i in sorted(written):
        refs.store(ref_of(stacked[i]), jnp.stack(rows[i][order]))
    columns = zip(*(arrays for arrays, _ in ys[order]), strict=True)
    return carry_skeleton.fill(carry), ys[0][1].fill(map(jnp.stack, columns))


def _arrays_in(tree: PyTree) -> tuple[list[jax.Array], Skeleton]:
    arrays, skeleton = split(tree, is_numeric)
    return list(map(as_jax_array, arrays)), skeleton


def _alike(old: tuple[Arrays, Skeleton], new: tuple[Arrays, Skeleton]) -> bool:
    """A Python number may take the dtype that the loop gives it."""
    return old[1].is_like(new[1]) and all(
        a.shape == b.shape
        and (a.dtype == b.dtype or (jax.typeof(a).weak_type and jnp.result_type(a, b) == b.dtype))
        for a, b in zip(old[0], new[0], strict=True)
    )


def _trace_if_writes_may_clash(journal: Journal, cell: Cell, row: jax.Ref) -> None:
    """A step may use a cell both whole and through its row, or a row may be chosen twice."""
    both = {id(ref_of(cell)), id(row)}
    if both <= journal.accessed.keys() and both & journal.written_ids:
        raise NeedsTrace
    if is_part(cell) and id(row) in journal.written_ids:
        raise NeedsTrace  # Only a trace tells an addition from an assignment.
