"""`atomic`: all of a function's writes land, or none."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cellax.arguments.checks import check_callback
from cellax.base import numerics
from cellax.base.types import Args, Kwargs, P, R
from cellax.core.protocol import cell_of, describe, traits
from cellax.core.refs import Use
from cellax.program.trace import name_of, trace_call
from cellax.runtime.as_python import call_on_arrays, try_as_python
from cellax.runtime.run import run
from cellax.transforms.atomic.commit import all_or_none
from cellax.transforms.atomic.verdict import Verdict
from cellax.transforms.transformed import Transformed
from cellax.trees.naming import paths_in_call


def atomic(
    fn: Callable[P, R], *, check: Callable[[R], Any] | None = None
) -> Callable[P, tuple[R, Verdict]]:
    """Returns `(out, verdict)`. All of `fn`'s writes land, or none.

    By default none land if one would turn a finite entry non-finite. With `check`, `check(out)`
    alone decides. An `Rng`, and a `State` with `rollback=False`, always land.

    >>> w, steps = cx.Param(1.0), cx.State(0)
    >>> @cx.atomic
    ... def step(x):
    ...     steps.addupdate(1)
    ...     w[...] /= x
    >>> _, verdict = step(0.0)
    >>> print(verdict.ok, w[...], steps[...], len(verdict.culprits()))
    False 1.0 0 1
    """
    if check is not None:
        check_callback("check", check, "result", "bool")
    return _Atomic(fn, check)


class _Atomic(Transformed):
    def __init__(self, fn: Callable[..., Any], check: Callable[[Any], Any] | None) -> None:
        super().__init__(fn)
        self._check = check

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def checked(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            out = self._fn(*args, **kwargs)
            return out, None if self._check is None else _as_decision(self._check(out))

        checked.__name__ = name_of(self._fn)
        # Plain Python has no program to check, so its writes are traced after it has run.
        done = try_as_python(lambda: call_on_arrays(checked, args, kwargs))
        program, arrays = (
            trace_call(done.commit, (), {}) if done else trace_call(checked, args, kwargs)
        )
        watched = [i for i in program.written if not self._check and _is_checked(program.refs[i])]
        names = _names_of([program.refs[i] for i in watched], self._fn, args, kwargs)
        pure = functools.partial(all_or_none, program, watched, names, self._check is not None)
        uses = list(program.uses)
        for i in watched:
            uses[i] |= Use.CHECK
        outputs, (ok, flags, where, keys) = run(program.refs, uses, pure, arrays, compiled=True)
        return program.outputs.fill(outputs)[0], Verdict(ok, flags, where, names, keys)


def _names_of(refs: list[jax.Ref], fn: object, args: Args, kwargs: Kwargs) -> tuple[str, ...]:
    paths = paths_in_call(fn, args, kwargs, map(cell_of, refs))
    return tuple(" at ".join(filter(None, [describe(r), paths.get(cell_of(r))])) for r in refs)


def _as_decision(answer: object) -> jax.Array:
    if (
        not isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array)
        or jnp.shape(answer) != ()
        or jnp.result_type(answer) != np.bool_
    ):
        raise TypeError(
            f"check must return one bool, as jnp.isfinite(loss).all() does, not {answer!r}."
        )
    return jnp.asarray(answer)


def _is_checked(ref: jax.Ref) -> bool:
    cell = cell_of(ref)
    return numerics.is_inexact(ref.dtype) and (cell is None or traits(cell).checked)
