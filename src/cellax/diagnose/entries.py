"""Finds the bad entries of an array: those that are NaN or infinite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base.numerics import is_inexact


def is_float(array: Any) -> bool:
    return is_inexact(jax.typeof(array).dtype)


def bad_entries(array: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(~np.isfinite(np.asarray(array)))


def nan_entries(array: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(np.isnan(np.asarray(array)))


def is_clean(array: Any) -> bool:
    if not is_float(array):
        return True
    # NumPy reads a CPU's buffer in place, and compiles nothing.
    if isinstance(array, jax.Array) and [d.platform for d in array.devices()] != ["cpu"]:
        return bool(_all_finite(array))
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.asarray(array)).all())


@jax.jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def first_of(entries: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(entries.argmax(), entries.shape)))
