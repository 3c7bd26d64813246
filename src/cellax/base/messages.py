"""How errors describe a wrong value. It is not in `arguments/` because cells need it too."""

import numbers
import reprlib
import types
from typing import Any, NoReturn

import jax
import numpy as np

from cellax.base.numerics import is_array, type_text
from cellax.base.warning import warn


def shown(value: object) -> str:
    """A few words for a value of any size."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isinstance(value, types.FunctionType | types.MethodType):
        return f"the function {value.__name__}"
    if isinstance(value, jax.Array | np.ndarray):
        return f"an array {type_text(value)}"
    if is_snapshot(value):
        return f"a snapshot of a {type(value).__name__}"
    if value is None or isinstance(value, str | numbers.Number | np.generic | jax.P):
        return reprlib.repr(value)
    if type(value) in (list, tuple, set):
        return f"the {type(value).__name__} {reprlib.repr(value)}"
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"


def refuse(name: str, value: object, wanted: str) -> NoReturn:
    raise TypeError(f"{name} must be {wanted}, not {shown(value)}.") from None


def check_flag(name: str, value: object, meaning: str) -> None:
    if value is True or value is False or value is None:
        return
    if is_array(value) and value.size != 1:
        refuse(name, value, f"True or False, for {meaning}")
    if not ((is_array(value) and value.dtype == bool) or (is_index(value) and value in (0, 1))):
        warn(
            f"{name} takes True or False, for {meaning}. {reprlib.repr(value)} counts as "
            f"{bool(value)}."
        )


def check_unmasked(name: str, value: object) -> None:
    """To convert a NumPy masked array, or a list of them, would bring back what it hides."""
    leaves = jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]
    if any(isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x) for x in leaves):
        raise ValueError(
            f"{name} is a NumPy masked array, and its mask would be lost. Say what stands for the "
            "masked entries, as with array.filled(np.nan)."
        )


def is_snapshot(value: object) -> bool:
    return hasattr(type(value), "_cx_arrays") and value._cx_arrays() is not None  # type: ignore[attr-defined]


def is_index(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray):
        return value.ndim == 0 and jax.dtypes.issubdtype(value.dtype, np.integer)
    return hasattr(value, "__index__")
