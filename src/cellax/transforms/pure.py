"""`pure`: a function over cells as a function from values to values."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Concatenate

import jax

from cellax.arguments.checks import check_function, check_live
from cellax.base import numerics, placement
from cellax.base.types import Args, Kwargs, P, PyTree, R
from cellax.core import scope
from cellax.core.cell import Cell
from cellax.core.protocol import conform, describe, ref_of
from cellax.core.refs import SharedWriteError
from cellax.program.trace import trace_call
from cellax.transforms.transformed import Transformed
from cellax.trees.paths import cells
from cellax.trees.stack.rows import refuse_rows
from cellax.trees.values import check_like


def pure(
    fn: Callable[P, R], tree: PyTree
) -> Callable[Concatenate[Mapping[str, Any], P], tuple[R, dict[str, jax.Array]]]:
    """`f(values, *args) -> (out, new_values)`, keyed like `cells(tree)`. No cell changes.

    Use it with `jax.export`, `jax.linear_transpose` or any other transform that we lack.

    >>> total = cx.Cell(0.0)
    >>> add = cx.pure(total.addupdate, {"total": total})
    >>> _, new = add({"total": 1.0}, 2.0)
    >>> print(new["total"], total[...])
    3.0 0.0
    """
    check_function(fn)
    check_live("tree", tree)
    return _Pure(fn, tree)


class _Pure(Transformed):
    _cx_unviewed = ("_cells",)

    def __init__(self, fn: Callable[..., Any], tree: PyTree) -> None:
        super().__init__(fn)
        del self.__wrapped__  # The signature is not that of `fn`.
        self._cells = cells(tree)
        refuse_rows(self._cells, "pure", "")

    def __call__(self, values: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        check_like(values, self._cells, "values", "cx.read(cx.cells(tree))")
        # Inside `shard_map`, no cell is written, so each device may have values of its own.
        varying = {cell: _varying_axes(values[path]) for path, cell in self._cells.items()}
        while True:
            try:
                with _seen_as(varying):
                    return self._run(values, args, kwargs)
            except SharedWriteError as error:
                cell, axes = error._cell(), error._axes
                if cell not in varying or axes <= varying[cell]:
                    raise
                varying[cell] |= axes

    def _run(self, values: Mapping[str, Any], args: Args, kwargs: Kwargs) -> tuple[PyTree, PyTree]:
        values = {path: conform(cell, values[path]) for path, cell in self._cells.items()}
        program, arrays = trace_call(self._fn, args, kwargs)
        path_of = {id(ref_of(cell)): path for path, cell in self._cells.items()}
        for ref in program.refs:
            if id(ref) not in path_of:
                raise ValueError(
                    f"{program.name} uses {describe(ref)}, which is not in the tree given to "
                    "cx.pure. Add it, as in cx.pure(fn, {'model': model, 'rng': rng})."
                )
        touched = [path_of[id(ref)] for ref in program.refs]
        state = list(map(_varying_as, [values[path] for path in touched], program.refs))
        outputs, new = program(state, arrays)
        changes = {touched[i]: value for i, value in zip(program.written, new, strict=True)}
        return program.outputs.fill(outputs), {**values, **changes}


def _varying_axes(value: object) -> frozenset[Hashable]:
    return placement.varying_axes(jax.typeof(value)) if numerics.is_traced(value) else frozenset()


def _varying_as(value: jax.Array, ref: jax.Ref) -> jax.Array:
    aval = jax.typeof(ref).inner_aval
    return placement.as_type(value, aval) if placement.varying_axes(aval) else value


def _seen_as(
    varying: Mapping[Cell, frozenset[Hashable]],
) -> contextlib.AbstractContextManager[None]:
    if not any(varying.values()):
        return contextlib.nullcontext()
    key = frozenset((id(cell), axes) for cell, axes in varying.items())
    return scope.on_another_mesh(lambda cell: tuple(sorted(varying.get(cell, ()), key=str)), key)
