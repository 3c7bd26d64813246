"""`lmap`: an ordinary Python loop with the axes of `vmap`."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cellax.arguments.checks import check_count, check_flag
from cellax.base import numerics
from cellax.base.annotate import annotated
from cellax.base.types import Args, Arrays, Index, Kwargs, P, PyTree, R
from cellax.core import refs, scope
from cellax.core.cell import Cell
from cellax.core.protocol import cell_like, describe, invalidate
from cellax.private_jax import internals
from cellax.program.annotations import Rounds
from cellax.program.trace import Program, name_of, trace
from cellax.runtime.run import run
from cellax.transforms.jit.jit import jit
from cellax.transforms.loops.members import Members
from cellax.transforms.loops.resolving import on_plain_cells
from cellax.transforms.maps.axes import members_of_call
from cellax.transforms.maps.mapped_call import MappedCall, trace_member
from cellax.transforms.maps.outputs import Results
from cellax.transforms.maps.vmap import Map

_FETCH_ROWS, _FETCH_BYTES = 64, 2**22  # The most that one dispatch takes out of a JAX array.


def lmap(
    fun: Callable[P, R],
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    *,
    batch_size: int | None = None,
    progress: bool = False,
) -> Callable[P, R]:
    """A Python loop with the axes of `vmap`. Writes to cells happen in order.

    `fun` need not be traceable, and inputs may be memory-mapped NumPy arrays. With a `batch_size`,
    a `fun` that can be traced and writes no cell runs compiled, that many rows at a time.

    >>> print(cx.lmap(lambda x: len(str(x)))(np.array([7, 42, 1000])))
    [1 2 4]
    """
    check_flag("progress", progress, "whether to show a progress bar")
    check_count(batch_size, "batch_size")
    return _Lmap(fun, in_axes, out_axes, batch_size or 1, progress)


class _Lmap(Map):
    def __init__(
        self, fun: Callable[..., Any], in_axes: PyTree, out_axes: PyTree, size: int, progress: bool
    ) -> None:
        super().__init__(fun, in_axes, out_axes)
        self._size, self._progress = size, progress

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        members = members_of_call(self._in_axes, args, kwargs)
        if members.count and internals.is_eager():  # Then it indexes rows like any other cell.
            return self._run(members)
        return on_plain_cells(self._run, members, name_of(self._fn))

    def _run(self, members: Members) -> PyTree:
        if members.count == 0:
            return self._of_nothing(members)
        program, members.loop.count = self._batchable(members), None
        results = Results(members.count, self._out_axes, name_of(self._fn))
        size = self._size if program else 1
        pieces = self._batches(program, members) if program else self._elements(members)
        starts: Iterable[int] = range(0, members.count, size)
        if self._progress:
            from tqdm import tqdm  # Imported late, to keep `import cellax` quick.

            starts = tqdm(starts, desc=name_of(self._fn), unit="batch" if program else "element")
        try:
            for start in starts:
                try:
                    results.add(start, next(pieces), is_batch=program is not None)
                except Exception as error:
                    last = min(start + size, members.count) - 1
                    which = f"element {start}" if last == start else f"elements {start} to {last}"
                    error.add_note(f"This happened in {which} of {members.count} of an lmap.")
                    raise
        finally:
            pieces.close()
        return results.finish()

    def _of_nothing(self, members: Members) -> Any:
        try:
            program = trace_member(self._fn, members)
        except Exception as error:
            error.add_note(
                "With no element to run, lmap must trace its function to learn the shapes."
            )
            raise
        results = Results(0, self._out_axes, program.name)
        empty = [jnp.zeros(aval.shape, aval.dtype) for aval in program.output_types]
        results.start(program.outputs.fill(empty))
        if results.has_unmapped:
            return MappedCall(program, members, self._out_axes, "lmap").run_at_once(compiled=False)
        return results.finish()

    def _batchable(self, members: Members) -> Program | None:
        if self._size == 1 or members.loop.watchers:  # They are to see each element's call.
            return None
        if any(map(numerics.would_wrap, members.arrays)):  # A loop over NumPy's rows does not wrap.
            return None
        try:
            program = trace_member(self._fn, members)
        except Exception:  # The loop either needs no tracing, or meets the same error.
            return None
        return None if program.written else program

    def _batches(self, program: Program, members: Members) -> Generator[PyTree, None, None]:
        call = MappedCall(program, members, self._out_axes, "lmap")

        @jit
        def batch(inputs: list[jax.Array]) -> Any:
            shared = [refs.load(ref) for ref in program.refs]
            indices = jnp.arange(inputs[0].shape[call.in_axes[0]])
            return program.outputs.fill(call.batch(program, shared, indices, inputs)[0])

        wholes: list[Cell | jax.Array] = [*members.cell_axes, *members.arrays]
        for start in range(0, members.count, self._size):
            rows = slice(start, start + self._size)
            yield batch([x[_at(axis, rows)] for x, axis in zip(wholes, call.in_axes, strict=True)])

    def _elements(self, members: Members) -> Generator[PyTree, None, None]:
        columns = list(map(_rows, members.arrays, members.array_axes))
        all_rows = ([next(column) for column in columns] for _ in range(members.count))
        if members.cell_axes and not internals.is_eager():
            for index, rows in enumerate(all_rows):
                with annotated(Rounds(members.loop, index)):
                    result = self._traced(members, index, rows)
                yield result
            return
        # One set of stand-ins serves all elements, so that a jitted function traces once.
        axes = members.cell_axes.items()
        stand_ins = [cell_like(cell, cell[_at(axis, 0)]) for cell, axis in axes]
        build = members.builder(stand_ins)
        try:
            for index, rows in enumerate(all_rows):
                args, kwargs = build(rows)
                if stand_ins:
                    yield self._with_cells(members, stand_ins, index, args, kwargs)
                else:
                    yield self._fn(*args, **kwargs)
        finally:
            for cell in stand_ins:
                invalidate(cell, scope.WAS_A_STAND_IN)

    def _with_cells(
        self, members: Members, stand_ins: list[Cell], index: int, args: Args, kwargs: Kwargs
    ) -> Any:
        indices = [(whole, _at(axis, index)) for whole, axis in members.cell_axes.items()]
        before = [whole[at] for whole, at in indices]
        for cell, value in zip(stand_ins, before, strict=True):
            cell.set(value)
        try:
            return self._fn(*args, **kwargs)
        finally:
            for cell, (whole, at), old in zip(stand_ins, indices, before, strict=True):
                # An unchanged row is left alone: the function may have written the whole cell.
                if numerics.same_bits(old, cell.get()):
                    continue
                if not numerics.same_bits(old, whole[at]):
                    raise ValueError(
                        f"{name_of(self._fn)} writes {describe(whole)} both one member at a time "
                        "and whole, and one write would undo the other. Write it one way."
                    )
                whole[at] = cell.get()

    def _traced(self, members: Members, index: int, rows: list[jax.Array]) -> Any:
        """Under a trace there are no values to compare, so the program tells what is written."""
        call = functools.partial(members.call, self._fn, rows)
        program = trace(lambda _, cells: call(cells), [], members.stand_ins, name_of(self._fn))
        axes = members.cell_axes.values()
        indices = {i: _at(axis, index) for i, axis in enumerate(axes, len(program.refs))}

        def pure(state: list[jax.Array], _: Arrays) -> tuple[Any, list[jax.Array]]:
            outputs, new = program([x[indices.get(i, ...)] for i, x in enumerate(state)], [])
            pairs = zip(program.written, new, strict=True)
            return outputs, [
                state[i].at[indices[i]].set(x) if i in indices else x for i, x in pairs
            ]

        return program.outputs.fill(run(members.state(program), program.uses, pure, []))


def _at(axis: int, index: int | slice) -> Index:
    return (*[slice(None)] * axis, index)


def _rows(x: jax.Array | np.ndarray, axis: int) -> Iterator[Any]:
    if isinstance(x, np.ndarray):
        yield from np.moveaxis(x, axis, 0)
        return
    # One dispatch for many rows costs far less than one for each.
    count = x.shape[axis]
    step = max(1, min(_FETCH_ROWS, _FETCH_BYTES * count // max(x.size * x.dtype.itemsize, 1)))
    for start in range(0, count, step):
        yield from _unstack(x, start, min(step, count - start), axis)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _unstack(x: jax.Array, start: int, size: int, axis: int) -> tuple[jax.Array, ...]:
    return jnp.unstack(jax.lax.dynamic_slice_in_dim(x, start, size, axis), axis=axis)
