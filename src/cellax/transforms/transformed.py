"""What a transform returns: a callable that can be a method, and is copied with its module."""

import sys
import types
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

from cellax.arguments.checks import check_function
from cellax.core.opaque import Composite, Opaque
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
        # Annotate the inner function, so that a call that hits the cache pays nothing for it.
        if isinstance(self._fn, Transformed):
            self._fn.__set_name__(owner, name)
        elif issubclass(owner, Module) and should_annotate(name, self._fn):
            self._fn = annotating_calls(self._fn)

    def __get__(self, instance: object, owner: type | None = None) -> Self | types.MethodType:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A compiled method of ours, such as `SlowModel.update`, is pickled by name, not by code.
        owner, _, name = vars(self).get("__qualname__", "").partition(".")
        is_ours = getattr(getattr(sys.modules["cellax"], owner, None), name, None) is self
        return f"{owner}.{name}" if is_ours else super().__reduce_ex__(protocol)

    def _cx_parts(self) -> dict[str, Any]:
        # A transformed module keeps its paths; a function or method owns no cells.
        return {"": self._fn}

    def _cx_is_live(self) -> bool:
        return isinstance(self._fn, Opaque) and self._fn._cx_is_live()

    def __repr__(self) -> str:
        return f"<cellax {type(self).__name__.strip('_').lower()} of {self._fn!r}>"
