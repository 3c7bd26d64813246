"""What `step.lower(...)` and its `.compile()` give: JAX's objects, but called as the step is."""

from collections.abc import Callable
from typing import Any, Generic

import jax

from cellax.base.types import P, R
from cellax.runtime.lowering import Lowering


class Compiled(Generic[P, R]):
    """Has the analyses of `jax.stages.Compiled`."""

    def __init__(self, compiled: jax.stages.Compiled, call: Callable[P, R]) -> None:
        self._compiled, self._call = compiled, call

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_compiled"), name)


class Lowered(Generic[P, R]):
    """Has the text and analyses of `jax.stages.Lowered`."""

    def __init__(self, lowering: Lowering, call: Callable[P, R]) -> None:
        self._step, self._call = lowering, call

    def compile(self) -> Compiled[P, R]:
        return Compiled(self._step.compile().compiled, self._call)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_step").lowered, name)
