"""Small questions about arrays and dtypes, which must also work on keys and tracers."""

from collections.abc import Callable
from typing import Any, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import mapped_aval, unmapped_aval
from jax.interpreters.ad import zeros_like_aval

from cellax.base.placement import as_type
from cellax.base.types import Aval, DType, PyTree
from cellax.private_jax import internals


def is_array(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_key(dtype: DType) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_inexact(dtype: DType) -> bool:
    return jax.dtypes.issubdtype(dtype, jnp.inexact)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_explicit(aval: Aval) -> bool:
    """Whether an array's sharding is part of its type."""
    return bool(aval.sharding.mesh.explicit_axes)


def same_bits(a: Any, b: Any) -> bool:
    """Whether two values are known to be the same. NaN equals NaN."""
    if a is b or is_traced(a) or is_traced(b):
        return a is b
    a, b = (np.asarray(internals.buffer_of(x)) for x in (a, b))
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def without_axis(aval: Aval, axis: int) -> Aval:
    return cast(Aval, mapped_aval(aval.shape[axis], axis, aval))


def with_axis(aval: Aval, axis: int, length: int) -> Aval:
    return cast(Aval, unmapped_aval(length, axis, aval))


def zeros_of(aval: Aval) -> jax.Array:
    """Zeros of exactly this type, including its sharding and `weak_type`."""
    if is_key(aval.dtype):
        return as_type(jnp.zeros(aval.shape, aval.dtype), aval)
    return zeros_like_aval(aval)


def zeros_for(fn: Callable[..., Any], *args: PyTree) -> PyTree:
    """Zeros of the types that `fn` returns, which is not run."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(zeros_of, traced.out_avals))


def widened(x: jax.Array) -> jax.Array:
    """`x` in a dtype in which a long sum keeps its digits."""
    dtype = x.dtype if is_inexact(x.dtype) else jnp.result_type(float)
    return x.astype(dtype if dtype.itemsize >= 4 else jnp.float32)


def add_exactly(pair: jax.Array, more: jax.Array) -> jax.Array:
    """Compensated summation, in which a long sum does not drift. Adds up `more` along axis -2.

    Along that axis, `pair` and the result have two entries: the sum, and its rounding error.
    """
    high, low = jnp.split(pair, 2, -2)
    step = more.sum(-2, keepdims=True)
    total = high + step
    taken = total - high
    low += (high - (total - taken)) + (step - taken)
    low = jnp.where(jnp.isfinite(low), low, 0)
    high = total + low
    return jnp.concatenate([high, jnp.where(jnp.isfinite(high), low - (high - total), 0)], -2)


def type_text(value: Any) -> str:
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"


def would_wrap(value: object, dtype: DType | None = None) -> bool:
    """Whether NumPy integers are out of range for a narrower `dtype`, by default JAX's for them."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "iu":
        return False
    dtype = jax.dtypes.canonicalize_dtype(value.dtype) if dtype is None else dtype
    if not (value.size and jnp.issubdtype(dtype, jnp.integer)):
        return False
    limits, array = jnp.iinfo(dtype), np.asarray(value)
    is_narrower = limits.bits < 8 * array.itemsize
    return is_narrower and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max


def loses_its_kind(given: DType, dtype: DType) -> bool:
    """Whether a cast involves keys, or drops the fraction or the imaginary part."""
    if is_key(given) or is_key(dtype):
        return True
    return any(
        jnp.issubdtype(given, kind) and not jnp.issubdtype(dtype, kind)
        for kind in (jnp.inexact, jnp.complexfloating)
    )


def may_overflow(given: DType, dtype: DType) -> bool:
    """Whether a cast to the float `dtype` is worth checking for values that are too large."""
    if given == dtype or not is_inexact(dtype):
        return False
    if not is_inexact(given):
        return True
    # The margin exempts float32 to bfloat16, a cast that is too common to pay for a check.
    return float(jnp.finfo(given).max) >= 1.01 * float(jnp.finfo(dtype).max)
