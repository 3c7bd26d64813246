"""How every transform ends: read the cells, run a pure function, and write the results."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.base import numerics
from cellax.base.types import Arrays, P, PyTree, R
from cellax.core import refs
from cellax.core.refs import Use
from cellax.private_jax import internals
from cellax.program.annotations import called_from_here
from cellax.program.trace import trace_call
from cellax.runtime.as_python import call_uncompiled
from cellax.runtime.executable import Executable
from cellax.runtime.lowering import jit_on_buffers

# (values of the state, arrays) -> (any result, new values of the state that is written)
Pure = Callable[[list[jax.Array], list[jax.Array]], tuple[PyTree, Arrays]]


def run(
    state: Sequence[jax.Ref],
    uses: Sequence[Use],
    pure: Pure,
    arrays: Arrays,
    *,
    compiled: bool = False,
) -> PyTree:
    """Runs `out, new = pure(values, arrays)`, where `new` is for the refs that `uses` changes.

    `compiled` is for loops and branches, which JAX would compile anew for each fresh trace.
    """
    if compiled:
        arrays = list(map(as_array, arrays))
        if not internals.jit_is_disabled():
            return run_compiled(lambda *traced: run(state, uses, pure, traced), *arrays)
    with refs.locked(state):
        return _read_run_write(state, uses, pure, arrays)


def _read_run_write(
    state: Sequence[jax.Ref], uses: Sequence[Use], pure: Pure, arrays: Arrays
) -> PyTree:
    # The annotations tell an enclosing transform what these whole reads and writes amount to.
    values = []
    for ref, use in zip(state, uses, strict=True):
        with refs.annotated_as(use & ~Use.CHANGE):
            values.append(refs.load(ref))
    with called_from_here():
        out, new = pure(values, list(arrays))
    changed = [(ref, use) for ref, use in zip(state, uses, strict=True) if use & Use.CHANGE]
    if internals.is_eager():
        refs.store_all([ref for ref, _ in changed], new)
    else:
        for (ref, use), value in zip(changed, new, strict=True):
            with refs.annotated_as(use & Use.CHANGE):
                refs.store(ref, value)
    return out


def may_compile() -> bool:
    """Whether a program can run on the cells' own buffers here."""
    return refs.is_direct() and not internals.jit_is_disabled()


def run_compiled(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `fn`. Outside any trace it runs as one executable, which equal programs share."""
    if internals.jit_is_disabled():
        return call_uncompiled(fn, args, kwargs)
    if not may_compile():
        return fn(*args, **kwargs)
    program, arrays = trace_call(fn, args, kwargs)
    executable = Executable(program, jit_on_buffers(program, donate=False), arrays)
    return program.outputs.fill(executable(arrays))


def as_array(value: ArrayLike) -> jax.Array:
    """A Python number would become part of the program, and each new one would compile."""
    return value if numerics.is_array(value) else jnp.asarray(value)
