"""Checks of the arguments that the layers share."""

import math
import numbers
import reprlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from cellax.arguments.checks import check_flag
from cellax.base.messages import check_unmasked
from cellax.base.types import Shape
from cellax.core.cell import Cell
from cellax.core.kinds import Rng, State
from cellax.private_jax.internals import is_eager


def is_integer(value: object, least: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= least


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not is_integer(size, 1):
            raise ValueError(f"{name} must be an integer from 1 up, not {size!r}.")


def check_divides(name: str, parts: int, **sizes: int) -> None:
    for size_name, size in sizes.items():
        if size % parts:
            raise ValueError(f"{name} must divide {size_name}, but {parts} does not divide {size}.")


def checked_range(name: str, value: Any, most: float = math.inf) -> float:
    wanted = "a number from 0 up" if most == math.inf else f"a number between 0 and {most}"
    try:
        is_within = 0 <= value <= most
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be {wanted}, not {reprlib.repr(value)}.") from None
    if not is_within:
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return value


def checked_rate(rate: Any) -> float | State:
    if not isinstance(rate, Cell):
        return float(checked_range("rate", rate, 1))
    if not isinstance(rate, State) or rate.shape:
        raise TypeError(f"rate must be a number, or a State that holds one, not {rate!r}.")
    if is_eager():
        checked_range("rate", float(rate[...]), 1)
    return rate


def checked_axis_name(axis_name: object) -> Hashable:
    if not isinstance(axis_name, Hashable):
        raise TypeError(f"axis_name must be a name or a tuple of names, not {axis_name!r}.")
    return axis_name


def check_initializers(**initializers: object) -> None:
    for name, initializer in initializers.items():
        if not (initializer is None or callable(initializer)):
            raise TypeError(
                f"{name} must be a function of (key, shape, dtype), such as "
                f"jax.nn.initializers.zeros, not a {type(initializer).__name__}."
            )


def check_rng(rng: object) -> None:
    if not isinstance(rng, Rng):
        raise TypeError(
            f"rng must be a cx.Rng, not a {type(rng).__name__}. Pass cx.Rng(seed_or_key)."
        )


def check_dtype(dtype: DTypeLike, kind: type = jnp.floating) -> None:
    """Weights that a layer draws need floats. Others may be of any `kind` of number."""
    try:
        is_right = jnp.issubdtype(jnp.dtype(dtype), kind)
    except TypeError:
        is_right = False
    if not is_right:
        raise TypeError(f"dtype must be a float dtype such as jnp.float32, not {dtype!r}.")


def check_bias(bias: object) -> None:
    check_flag("bias", bias, "whether the layer has one")


def check_out_sharding(sharding: object) -> None:
    if sharding is not None and not isinstance(sharding, jax.NamedSharding | jax.P):
        raise TypeError(
            "out_sharding must be a PartitionSpec such as jax.P('data'), a NamedSharding or None, "
            f"not {reprlib.repr(sharding)}."
        )


def check_implementation(implementation: object, head_width: int) -> None:
    if not (isinstance(implementation, str | None) and implementation in (None, "xla", "cudnn")):
        raise ValueError(f"implementation must be None, 'xla' or 'cudnn', not {implementation!r}.")
    if implementation == "cudnn" and head_width % 8:
        raise ValueError(
            "implementation='cudnn' needs features / heads to be a multiple of 8, but it is "
            f"{head_width}. Change heads, or leave out implementation."
        )


def check_python_bool(layer: object, name: str, flag: object) -> None:
    if isinstance(flag, jax.core.Tracer):
        raise TypeError(
            f"{type(layer).__name__} needs {name} as a Python bool. Under jit, pass "
            f"static_argnames={name!r}."
        )
    if np.ndim(flag) and np.size(flag) != 1:  # type: ignore[arg-type]
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(flag)}.")
    if not isinstance(flag, jax.Array | np.ndarray):
        check_flag(name, flag, f"this call of a {type(layer).__name__}")


def as_array(name: str, value: object) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        check_unmasked(name, value)
        raise TypeError(f"{name} must be an array, not {reprlib.repr(value)}.") from error


def with_features(layer: object, x: ArrayLike, features: int, name: str = "x") -> jax.Array:
    x = as_array(name, x)
    if x.shape[-1:] != (features,):
        raise ValueError(
            f"This {type(layer).__name__} takes {features} features on the last axis, but {name} "
            f"has shape {x.shape}."
        )
    return x


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
