"""Running a transform's function as plain Python, on real numbers, under `jax.disable_jit()`."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax

from cellax.base import numerics
from cellax.base.types import Args, Kwargs, PyTree, R
from cellax.core import refs, scope
from cellax.core.protocol import cell_of, invalidate
from cellax.private_jax import internals
from cellax.program.evaluate import as_jax_array
from cellax.program.skeleton import is_numeric, split
from cellax.runtime.journal import Journal, NeedsTrace


class Uncommitted(NamedTuple):
    """A call that has returned, and whose writes have not landed."""

    result: PyTree
    journal: Journal
    changed: list[jax.Ref]

    @property
    def new_values(self) -> list[jax.Array]:
        return [self.journal.values[id(ref)] for ref in self.changed]

    def commit(self) -> PyTree:
        refs.store_all(self.changed, self.new_values)
        return self.result


def runs_as_python() -> bool:
    return internals.jit_is_disabled() and internals.has_values()


def call_in_journal(
    fn: Callable[[], PyTree],
    initial: Iterable[tuple[jax.Ref, jax.Array]] = (),
    *,
    ends_new_cells: bool = True,
) -> Uncommitted:
    """Calls `fn`, in which some refs have `initial` values. Raises `NeedsTrace` where it must."""
    with Journal(initial).opened() as journal:
        result = fn()
    for ref in journal.made.values():
        if (cell := cell_of(ref)) is None:
            continue
        if ends_new_cells:
            invalidate(cell, scope.WAS_LOCAL)
        elif (outer := scope.current.mode) is not None:
            outer.add_new(ref, journal.values[id(ref)], has_gradient=True)
    written = (ref for i, ref in journal.accessed.items() if i in journal.written_ids)
    return Uncommitted(result, journal, [ref for ref in written if cell_of(ref) is not None])


def try_as_python(fn: Callable[[], PyTree], *, ends_new_cells: bool = True) -> Uncommitted | None:
    """None if the caller has to trace. Then no cell has changed."""
    if runs_as_python():
        with contextlib.suppress(NeedsTrace):
            return call_in_journal(fn, ends_new_cells=ends_new_cells)
    return None


def call_uncompiled(fn: Callable[..., R], args: Args, kwargs: Kwargs) -> R:
    """A plain call in place of a compiled one. As there, an exception changes no cell."""
    call = functools.partial(fn, *args, **kwargs)
    is_ours = internals.is_eager() or scope.current.mode is not None
    done = try_as_python(call, ends_new_cells=False) if is_ours else None
    return call() if done is None else done.commit()


def call_on_arrays(fn: Callable[..., PyTree], args: Args, kwargs: Kwargs) -> PyTree:
    """As in a trace, `fn` sees no NumPy array, and the numbers that it returns become arrays."""
    args, kwargs = with_jax_arrays((args, kwargs), numerics.is_array)
    return with_jax_arrays(fn(*args, **kwargs))


def with_jax_arrays(tree: PyTree, is_chosen: Callable[[object], bool] = is_numeric) -> PyTree:
    arrays, skeleton = split(tree, is_chosen)
    return skeleton.fill(map(as_jax_array, arrays))
