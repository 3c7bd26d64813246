"""What a transform returns: a function that binds as a method, and that a copy rebinds."""

import numbers
import types
from collections.abc import Callable
from typing import Any, Self

from cellax.core.opaque import Composite


class Transformed(Composite):
    _fn: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any]) -> None:
        check_function(fn)
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            if hasattr(fn, name):
                setattr(self, name, getattr(fn, name))
        self.__wrapped__ = self._fn = fn

    def __get__(self, instance: object, owner: type | None = None) -> Self | types.MethodType:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def _cx_parts(self) -> dict[str, Any]:
        # A transformed module keeps its paths; a function or method owns no cells.
        return {"": self._fn}

    def __repr__(self) -> str:
        return f"<cellax {type(self).__name__.strip('_').lower()} of {self._fn!r}>"


def check_function(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"A transform takes a function, not a {type(fn).__name__}.")


def check_count(count: object, name: str) -> None:
    if count is not None and (
        isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1
    ):
        raise ValueError(f"{name} must be None or an integer from 1 up, not {count!r}.")
