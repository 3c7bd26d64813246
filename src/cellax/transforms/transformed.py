"""What a transform returns: a function that binds as a method, and that a copy rebinds."""

import types
from collections.abc import Callable
from typing import Any, Self

from cellax.arguments.checks import check_function
from cellax.core.opaque import Composite
from cellax.trees.calls import annotating_calls, should_annotate
from cellax.trees.module import Module


class Transformed(Composite):
    _fn: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any]) -> None:
        check_function(fn)
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            if hasattr(fn, name):
                setattr(self, name, getattr(fn, name))
        self.__wrapped__ = self._fn = fn

    def __set_name__(self, owner: type, name: str) -> None:
        # The label goes inside, where a cached call does not pay for it.
        if isinstance(self._fn, Transformed):
            self._fn.__set_name__(owner, name)
        elif issubclass(owner, Module) and should_annotate(name, self._fn):
            self._fn = annotating_calls(self._fn)

    def __get__(self, instance: object, owner: type | None = None) -> Self | types.MethodType:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def _cx_parts(self) -> dict[str, Any]:
        # A transformed module keeps its paths; a function or method owns no cells.
        return {"": self._fn}

    def __repr__(self) -> str:
        return f"<cellax {type(self).__name__.strip('_').lower()} of {self._fn!r}>"
