"""`checkpoint`: recompute in the backward pass, without repeating a write."""

from collections.abc import Callable
from typing import Any

import jax

from cellax.arguments.transforms import checked_policy
from cellax.base.types import P, Policy, R
from cellax.program.primitives import has_control_flow
from cellax.program.trace import trace_call
from cellax.runtime.as_python import call_on_arrays, try_as_python
from cellax.runtime.run import run
from cellax.transforms.transformed import Transformed


def checkpoint(fn: Callable[P, R], *, policy: Policy | None = None) -> Callable[P, R]:
    """As `jax.checkpoint`. The backward pass sees the cells and keys that the forward pass saw.

    >>> r = cx.Cell(2.0)
    >>> def f(x):
    ...     r.addupdate(1)
    ...     return x * x * r[...]
    >>> print(cx.grad(cx.checkpoint(f))(1.0), r[...])
    6.0 3.0
    """
    return _Checkpoint(fn, policy)


class _Checkpoint(Transformed):
    def __init__(self, fn: Callable[..., Any], policy: Policy | None) -> None:
        super().__init__(fn)
        self._policy = policy

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        policy = checked_policy(self._policy)
        if done := try_as_python(lambda: call_on_arrays(self._fn, args, kwargs)):
            return done.commit()
        program, arrays = trace_call(self._fn, args, kwargs)
        pure = jax.checkpoint(program.__call__, policy=policy)
        compiled = has_control_flow(program.jaxpr)
        outputs = run(program.refs, program.uses, pure, arrays, compiled=compiled)
        return program.outputs.fill(outputs)
