"""Checks of the arguments that many public functions share.

Each names the parameter, what it got and what would do. A value that works, though almost surely
not as it was meant, gets a warning and no error.
"""

import functools
import inspect
import numbers
import reprlib
import types
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from cellax.core.labels import as_written
from cellax.core.numerics import is_array, type_text
from cellax.core.opaque import Composite, Opaque, hides_arrays
from cellax.core.types import Policy, PyTree
from cellax.core.warning import warn

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_POLICY_MAKERS = [
    maker
    for name, maker in vars(jax.checkpoint_policies).items()
    if name.startswith(("save_", "offload_"))
]


def shown(value: object) -> str:
    """A few words for a value of any size."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isinstance(value, types.FunctionType | types.MethodType):
        return f"the function {value.__name__}"
    if isinstance(value, jax.Array | np.ndarray):
        return f"an array {type_text(value)}"
    if _is_snapshot(value):
        return f"a snapshot of a {type(value).__name__}"
    if value is None or isinstance(value, str | numbers.Number | np.generic | jax.P):
        return reprlib.repr(value)
    if type(value) in (list, tuple, set):
        return f"the {type(value).__name__} {reprlib.repr(value)}"
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"


def refuse(name: str, value: object, wanted: str) -> NoReturn:
    raise TypeError(f"{name} must be {wanted}, not {shown(value)}.") from None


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
        return  # A decorator may supply some of the arguments that it shows.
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


def check_transformation(name: str, tx: object) -> None:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        refuse(name, tx, "an optax transformation, such as optax.adam(1e-3)")


def checked_policy(policy: Policy | None) -> Policy | None:
    """A wrong policy raises once a gradient asks it, since the forward pass works without one."""
    if not policy or (callable(policy) and policy not in _POLICY_MAKERS):
        return policy
    wanted = "one of jax.checkpoint_policies, such as dots_saveable or save_only_these_names('h')"
    return lambda *_, **__: refuse("policy", policy, wanted)


def check_count(count: object, name: str) -> None:
    if count is not None and (
        isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1
    ):
        raise ValueError(f"{name} must be None or an integer from 1 up, not {count!r}.")


def check_integer(name: str, value: object) -> None:
    if not _is_integer(value):
        refuse(name, value, "an integer")


def check_integers(name: str, value: Any, wanted: str, single: Any = int) -> None:
    """For one integer of the type `single`, or several of any type."""
    if isinstance(value, single | Iterator):  # To look into an iterator would use it up.
        return
    if isinstance(value, Opaque | Mapping) or not _is_iterable(value):
        refuse(name, value, wanted)
    if not all(map(_is_integer, value)):
        refuse(name, value, wanted)


def check_static(name: str, value: Any, single: type, wanted: str) -> None:
    if value is None or isinstance(value, single) or _is_iterable(value):
        return
    if value:
        refuse(name, value, wanted)
    if value is not False:
        warn(f"{name} takes {wanted}, not {shown(value)}, which makes no argument static.")


def check_length(name: str, length: Any) -> None:
    if length is None or jax.export.is_symbolic_dim(length):
        return
    is_digits = isinstance(length, str) and length.isdigit()
    if not (is_digits or isinstance(length, numbers.Real)):
        refuse(name, length, "None or a Python integer")
    if is_digits or length < 0 or length % 1:
        warn(f"{name} takes a whole number from 0 up, not {shown(length)}.")


def check_unroll(unroll: Any, kind: Any = numbers.Integral) -> None:
    wanted = "True, False or an integer from 0 up"
    if not isinstance(unroll, kind | np.bool_) or unroll % 1:
        refuse("unroll", unroll, wanted)
    if unroll < 0:
        raise ValueError(f"unroll must be {wanted}, not {unroll}.")


def check_number(name: str, value: Any) -> None:
    if not (isinstance(value, numbers.Number) or (is_array(value) and value.ndim == 0)):
        refuse(name, value, "a number")


def check_array(name: str, value: object) -> None:
    if value is None or isinstance(value, (str, dict, type, Composite, *_FUNCTIONS)):
        refuse(name, value, "an array")


def check_flag(name: str, value: object, meaning: str) -> None:
    if value is True or value is False or value is None:
        return
    if is_array(value) and value.size != 1:
        refuse(name, value, f"True or False, for {meaning}")
    if not ((is_array(value) and value.dtype == bool) or (_is_integer(value) and value in (0, 1))):
        warn(
            f"{name} takes True or False, for {meaning}. {reprlib.repr(value)} counts as "
            f"{bool(value)}."
        )


def check_iterable(name: str, value: object, wanted: str = "a list or other iterable") -> None:
    if not _is_iterable(value):
        refuse(name, value, wanted)


def check_hashable(name: str, value: object, wanted: str) -> None:
    try:
        hash(value)
    except TypeError:
        refuse(name, value, wanted)


def check_specs(name: str, specs: PyTree) -> None:
    for spec in jax.tree.leaves(specs, hides_arrays):
        if isinstance(spec, int) and spec == 0:
            warn(f"{name} takes PartitionSpecs, such as jax.P('x'). 0 counts as jax.P(), no split.")
        elif not isinstance(spec, jax.P):
            refuse(name, spec, "a PartitionSpec such as jax.P('x'), None, or a tree of those")


def check_instance(name: str, tree: PyTree) -> None:
    if isinstance(tree, type) and issubclass(tree, Opaque):
        warn(no_cells_in(name, tree))


def check_live(name: str, tree: PyTree) -> None:
    """For a call that does nothing to a class, a function or a snapshot."""
    if isinstance(tree, (type, *_FUNCTIONS)) or _is_snapshot(tree):
        warn(no_cells_in(name, tree))


def no_cells_in(name: str, tree: PyTree, what: str = "cells") -> str:
    """The message for a tree without cells, with the remedy for its likeliest cause."""
    if isinstance(tree, type):
        remedy = f"Pass an instance, such as {tree.__name__}(...)"
    elif _is_snapshot(tree):
        remedy = "Pass the live model that it was read from"
    elif tree is None or isinstance(tree, (str, numbers.Number, *_FUNCTIONS)):
        remedy = "Pass a module, or a dict or list of modules and cells"
    else:
        remedy = (
            "Turn arrays into cells with cx.wrap, and let a class that holds cells inherit from "
            "cx.Module"
        )
    return f"{name}, {shown(tree)}, holds no {what}. {remedy}."


def _is_snapshot(value: object) -> bool:
    return isinstance(value, Composite) and hasattr(value, "_cx_snapshot")


def _is_integer(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray):
        return value.ndim == 0 and jax.dtypes.issubdtype(value.dtype, np.integer)
    return hasattr(value, "__index__")


def _is_iterable(value: object) -> bool:
    if is_array(value):
        return value.ndim > 0
    kind = type(value)
    return hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
