"""The settings of layers: how they are shown, and how `replace` changes them.

A layer computes with a private attribute, such as `_eps`. So a subclass may use the public name
for a value of its own, and that changes no result.
"""

import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic

from cellax.arguments.layers import check_python_bool
from cellax.base.types import T
from cellax.core.opaque import attributes
from cellax.trees.module import Module

# For each setting that `replace` changes, a function that checks a value and gives what to store.
Checks = Mapping[str, Callable[[Any], Any]]


class Setting(Generic[T]):
    """Shows `get(layer)`, or else the private attribute of the same name.

    Unlike a property, it gives way to an attribute that a subclass assigns.
    """

    def __init__(self, get: Callable[[Any], T] | None = None) -> None:
        self._get = get

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: object, owner: type | None = None) -> T:
        if layer is None:  # A dataclass would take it for the default of a field.
            raise AttributeError(f"Only an instance has a value for '{self._name}'.")
        return (self._get or operator.attrgetter(f"_{self._name}"))(layer)


class Adjustable(Module):
    """A layer in which `replace` reaches some private attributes, under their public names."""

    _cx_checks: ClassVar[Checks]

    def _cx_name_of(self, attribute: str) -> str:
        name = attribute.removeprefix("_")
        return name if self._cx_adjusts(name) else attribute

    def _cx_parts(self) -> dict[str, Any]:
        return {self._cx_name_of(name): part for name, part in attributes(self).items()}

    def _cx_checked(self, name: str, value: Any) -> Any:
        return self._cx_checks[name](value) if self._cx_adjusts(name) else value

    def _cx_adjusts(self, name: str) -> bool:
        """Whether `name` is such a setting, to which no subclass has given another value."""
        if name not in self._cx_checks or f"_{name}" not in vars(self):
            return False
        used = getattr(self, f"_{name}")
        shown = vars(self).get(name, used)
        are_plain = all(isinstance(x, numbers.Real | str | tuple) for x in (shown, used))
        return shown is used or (are_plain and shown == used)


def is_training(layer: Any, train: bool | None) -> bool:
    """The `train` of a call or, if that is None, what a view has set."""
    train = layer.training if train is None else train
    if train is None:
        raise TypeError(
            f"This {type(layer).__name__} does not know whether it trains. Call it with train=True "
            "or train=False, or call cx.view(model, training=True) in place of the model."
        )
    check_python_bool(layer, "train", train)
    return bool(train)
