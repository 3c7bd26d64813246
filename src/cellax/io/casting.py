"""Casts on the host. `load` checks ranges before its first write, so these do not."""

import jax.numpy as jnp
import numpy as np

from cellax.base.types import DType


def as_dtype(value: np.ndarray, dtype: DType) -> np.ndarray:
    if value.dtype == dtype:
        return value
    result = np.empty(value.shape, dtype)
    cast_into(result, value)
    return result


def cast_into(target: np.ndarray, value: np.ndarray) -> None:
    if value.dtype == jnp.bfloat16 and target.dtype == np.float32:
        # The usual cast of published weights. A shift of the bits is quicker than NumPy's own.
        np.left_shift(value.view(np.uint16), 16, out=target.view(np.uint32), dtype=np.uint32)
        return
    if not np.can_cast(value.dtype, target.dtype, "unsafe"):  # Some narrow dtypes lack a way.
        value = value.astype(np.float32)
    with np.errstate(all="ignore"):
        np.copyto(target, value, "unsafe")
