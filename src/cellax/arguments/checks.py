"""Checks of the arguments that many public functions share.

Each names the parameter, what it got and what would do. A value that works, though almost surely
not as it was meant, gets a warning and no error.
"""

import functools
import inspect
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any

from cellax.base.annotate import as_written
from cellax.base.messages import check_flag as check_flag
from cellax.base.messages import is_index, is_snapshot, refuse, shown
from cellax.base.numerics import is_array
from cellax.base.types import PyTree
from cellax.base.warning import warn
from cellax.core.opaque import Composite, Opaque

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_HASHABLE = "hashable, such as a number or a tuple"


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        refuse(name, value, wanted)


def check_function(fn: object, name: str = "fn") -> None:
    if not callable(fn):
        remedy = " Pass the function itself, not its result." if is_array(fn) else ""
        raise TypeError(f"{name} takes a function, not {shown(fn)}.{remedy}")


def check_callback(name: str, fn: object, parameters: str, result: str) -> None:
    """For a function that we call with the `parameters`, such as "path, cell"."""
    wanted = f"a function ({parameters}) -> {result}"
    if not callable(fn):
        refuse(name, fn, wanted)
    plain = _as_written(fn)
    inner = plain.func if isinstance(plain, functools.partial) else plain
    if hasattr(inner.__init__ if isinstance(inner, type) else inner, "__wrapped__"):  # type: ignore[misc]
        return  # A decorator may itself supply some of the arguments in the signature.
    try:
        signature = inspect.signature(plain, follow_wrapped=False)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return
    try:
        signature.bind(*parameters.split())
    except TypeError:
        names = ", ".join(signature.parameters)
        raise TypeError(f"{name} must be {wanted}, but {shown(fn)} takes ({names}).") from None


def _as_written(fn: Any) -> Any:
    if isinstance(fn, functools.partial):
        return functools.partial(_as_written(fn.func), *fn.args, **fn.keywords)
    is_module = isinstance(fn, Composite) and not hasattr(fn, "__wrapped__")
    return as_written(fn.__call__ if is_module else fn)


def check_count(count: object, name: str) -> None:
    if count is not None and (
        isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1
    ):
        raise ValueError(f"{name} must be None or an integer from 1 up, not {count!r}.")


def check_integer(name: str, value: object) -> None:
    if not is_index(value):
        refuse(name, value, "an integer")


def check_integers(name: str, value: Any, wanted: str, single: Any = int) -> None:
    """For one integer of the type `single`, or several of any type."""
    if isinstance(value, single | Iterator):  # To look into an iterator would use it up.
        return
    is_sequence = is_iterable(value) and not isinstance(value, Opaque | Mapping)
    if not (is_sequence and all(map(is_index, value))):
        refuse(name, value, wanted)


def check_number(name: str, value: Any) -> None:
    if not (isinstance(value, numbers.Number) or (is_array(value) and value.ndim == 0)):
        refuse(name, value, "a number")


def check_array(name: str, value: object) -> None:
    if value is None or isinstance(value, (str, dict, type, Composite, *_FUNCTIONS)):
        refuse(name, value, "an array")


def check_iterable(name: str, value: object, wanted: str = "a list or other iterable") -> None:
    if not is_iterable(value):
        refuse(name, value, wanted)


def check_hashable(name: str, value: object, wanted: str = _HASHABLE) -> None:
    try:
        hash(value)
    except TypeError:
        refuse(name, value, wanted)


def check_instance(name: str, tree: PyTree) -> None:
    if isinstance(tree, type) and issubclass(tree, Opaque):
        warn(no_cells_in(name, tree))


def check_live(name: str, tree: PyTree) -> None:
    """Warns of a function or a snapshot, in which there are no cells. `cells` warns of a class."""
    if isinstance(tree, _FUNCTIONS) or is_snapshot(tree):
        warn(no_cells_in(name, tree))


def no_cells_in(name: str, tree: PyTree, what: str = "cells") -> str:
    """The message for a tree without cells, with the remedy for its likeliest cause."""
    if isinstance(tree, type):
        remedy = f"Pass an instance, such as {tree.__name__}(...)"
    elif is_snapshot(tree):
        remedy = "Pass the live model that it was read from"
    elif tree is None or isinstance(tree, (str, numbers.Number, *_FUNCTIONS)):
        remedy = "Pass a module, or a dict or list of modules and cells"
    else:
        remedy = (
            "Turn arrays into cells with cx.wrap, and let a class that holds cells inherit from "
            "cx.Module"
        )
    return f"{name}, {shown(tree)}, holds no {what}. {remedy}."


def is_iterable(value: object) -> bool:
    if is_array(value):
        return value.ndim > 0
    kind = type(value)
    return hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
