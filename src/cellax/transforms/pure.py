"""`pure`: a function over cells as a function from values to values."""

from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax

from cellax.core.protocol import conform, describe, ref_of
from cellax.core.types import PyTree
from cellax.program.trace import trace_call
from cellax.transforms.transformed import Transformed
from cellax.trees.paths import cells
from cellax.trees.values import check_like

P = ParamSpec("P")
R = TypeVar("R")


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
    return _Pure(fn, tree)


class _Pure(Transformed):
    def __init__(self, fn: Callable[..., Any], tree: PyTree) -> None:
        super().__init__(fn)
        del self.__wrapped__  # The signature is not that of `fn`.
        self._cells = cells(tree)

    def __call__(self, values: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        check_like(values, self._cells, "values", "cx.read(cx.cells(tree))")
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
        outputs, new = program([values[path] for path in touched], arrays)
        changes = {touched[i]: value for i, value in zip(program.written, new, strict=True)}
        return program.outputs.fill(outputs), {**values, **changes}
