"""Arithmetic that the layers share. It also works with rank and dtype promotion turned off."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cellax.base.types import DType, Shape
from cellax.core.kinds import Param

Initializer = Callable[[jax.Array, Shape, DTypeLike], jax.Array]


def uniform_within(bound: float) -> Initializer:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)


def value_of(cell: Param | None) -> jax.Array | None:
    return None if cell is None else cell[...]


def along_features(vector: jax.Array, x: jax.Array) -> jax.Array:
    """`vector` with the rank of `x`."""
    return jnp.expand_dims(vector, tuple(range(x.ndim - 1)))


def plus_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + along_features(bias, y)


@functools.partial(jax.jit, inline=True)  # Outside `jit`, one dispatch in place of several.
def affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    return plus_bias(jnp.inner(x, weight), bias)


def at_least_float32(dtype: DTypeLike) -> DType:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype, jnp.float32)


def widened(x: jax.Array) -> tuple[jax.Array, DType]:
    """`x` in at least float32, and the dtype in which to return a result."""
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
    return x.astype(at_least_float32(dtype)), dtype
