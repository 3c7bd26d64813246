"""Where the values of one call are kept: in refs that have an axis for each loop around it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import set_current_trace

from cellax.base import numerics
from cellax.base.types import Arrays, Aval, PyTree
from cellax.program.annotations import Loop
from cellax.program.rules import Values
from cellax.program.skeleton import is_numeric, split
from cellax.transforms.capture.nesting import Level
from cellax.transforms.capture.taps import CallSite, Rows
from cellax.transforms.maps.axes import with_axis_on


@dataclasses.dataclass(eq=False)
class Record:
    site: CallSite
    levels: list[Level]
    places: list[int]  # For each of those, and last for itself: how many records began before.
    # By row if only some rows of a stack are wanted, so that no other takes memory. Else by None.
    refs: dict[Rows | None, list[jax.Ref]] = dataclasses.field(default_factory=dict)

    def write(self, tree: PyTree, levels: list[Level], rounds: Values, outermost: Any) -> None:
        """Keeps what one tap holds. Its refs are made in the trace `outermost`."""
        arrays, self._skeleton = split(tree, is_numeric)
        for rows in [None] if self.site.is_every_row(self.site.paths) else self.site.paths:
            fixed = dict(zip(self.site.loops, rows or (), strict=False))
            blocks, starts, is_here = _blocks(list(map(jnp.asarray, arrays)), levels, fixed, rounds)
            if rows not in self.refs:
                counts = [level.count for level in levels if level.loop not in fixed]
                types = list(map(jax.typeof, blocks))
                with set_current_trace(outermost):
                    self.refs[rows] = [_new_ref(aval, counts) for aval in types]
            for ref, block in zip(self.refs[rows], blocks, strict=True):
                ref[...] = _put(ref[...], block, starts, is_here)

    def entries(self) -> Iterator[tuple[list[int], str, PyTree]]:
        """For each path: where it would come among the calls of plain Python, and its value."""
        by_rows = {rows: [ref[...] for ref in refs] for rows, refs in self.refs.items()}
        if None in by_rows:
            loops = [level.loop for level in self.levels]
            axes = [loops.index(loop) for loop in self.site.loops]
            columns = [_unstacked(x, axes) for x in by_rows[None]]
            by_rows = {rows: [c[i] for c in columns] for i, rows in enumerate(self.site.paths)}
        for rows, path in self.site.paths.items():
            row_of, order = dict(zip(self.site.loops, rows, strict=True)), []
            for level, place in zip(self.levels, self.places, strict=False):
                rounds = range(level.count)[:: -1 if level.runs_backward else 1]
                order += [place, rounds.index(row_of[level.loop]) if level.loop in row_of else 0]
            yield [*order, self.places[-1]], path, self._skeleton.fill(by_rows[rows])


def _blocks(
    arrays: Arrays, levels: Sequence[Level], fixed: Mapping[Loop, int], rounds: Values
) -> tuple[Arrays, list[Any], Any]:
    """The arrays with an axis for each loop that is not `fixed` at a row, where along those axes
    they start, and whether this round holds the fixed rows."""
    starts, is_here = list[Any](), True
    for level in levels:
        start, axis = level.start(rounds), len(starts)
        if level.loop in fixed:
            offset = fixed[level.loop] - start
            is_here = is_here & (offset >= 0) & (offset < (level.batch or 1))
            if level.batch:
                whole = (with_axis_on(x, axis, None) for x in arrays)
                arrays = [lax.dynamic_index_in_dim(x, offset, axis, keepdims=False) for x in whole]
        else:
            starts.append(start)
            arrays = [jnp.expand_dims(x, axis) if level.batch is None else x for x in arrays]
    return arrays, starts, is_here


def _new_ref(block: Aval, counts: Sequence[int]) -> jax.Ref:
    shape = (*counts, *block.shape[len(counts) :])
    return jax.new_ref(numerics.zeros_of(block.update(shape=shape, weak_type=False)))


def _put(whole: jax.Array, block: jax.Array, starts: Sequence[Any], is_here: Any) -> jax.Array:
    corner = [jnp.int32(x) for x in (*starts, *[0] * (block.ndim - len(starts)))]
    fills = block.shape == whole.shape
    if is_here is not True:
        old = whole if fills else lax.dynamic_slice(whole, corner, block.shape)
        block = jnp.where(is_here, block, old)
    if fills:
        return block
    return lax.dynamic_update_slice(whole, block, corner, allow_negative_indices=False)


def _unstacked(x: jax.Array, axes: Sequence[int]) -> list[jax.Array]:
    """Its parts along these axes, in the order of nested loops over them."""
    parts = [jnp.moveaxis(x, axes, range(len(axes)))]
    for _ in axes:
        parts = [row for part in parts for row in jnp.unstack(with_axis_on(part, 0, None))]
    return parts
