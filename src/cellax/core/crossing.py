"""The way back over the boundary: read the cells, run a pure function, write the results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from cellax.core import boundary, numerics, private_jax, refs
from cellax.core.boundary import Arrays
from cellax.core.executable import Executable
from cellax.core.refs import Ref, Use

Pure = Callable[[list[Any], list[Any]], tuple[Any, Arrays]]


def cross(
    state: Sequence[Ref], uses: Sequence[Use], pure: Pure, arrays: Arrays, *, compiled: bool = False
) -> Any:
    """Runs `out, new = pure(values, arrays)`, where `new` is for the refs that `uses` changes.

    `compiled` is for loops and branches, which JAX would compile anew for each fresh trace.
    """
    if compiled:
        return run_compiled(
            lambda *traced: cross(state, uses, pure, traced), *map(_as_array, arrays)
        )
    with refs.turn(state):
        return _read_run_write(state, uses, pure, arrays)


def _read_run_write(state: Sequence[Ref], uses: Sequence[Use], pure: Pure, arrays: Arrays) -> Any:
    # The marks tell an enclosing boundary what these whole reads and writes amount to.
    values = []
    for ref, use in zip(state, uses, strict=True):
        with refs.marked(use & Use.READ):
            values.append(refs.load(ref))
    out, new = pure(values, list(arrays))
    changed = [(ref, use) for ref, use in zip(state, uses, strict=True) if use & Use.CHANGE]
    if private_jax.is_eager():
        refs.store_all([ref for ref, _ in changed], new)
    else:
        for (ref, use), value in zip(changed, new, strict=True):
            with refs.marked(use & Use.CHANGE):
                refs.store(ref, value)
    return out


def run_compiled(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fn`. Outside any trace it runs as one executable, which equal programs share."""
    if not private_jax.is_eager() or private_jax.jit_is_disabled():
        return fn(*args, **kwargs)
    program, arrays = boundary.trace_call(fn, args, kwargs)
    return program.outputs.fill(Executable(program, arrays, donate=False)(arrays))


def _as_array(value: Any) -> Any:
    """A Python number would become part of the program, and each new one would compile."""
    return value if numerics.is_array(value) else jnp.asarray(value)
