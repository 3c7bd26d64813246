"""Arithmetic that the layers share. It also works with rank and dtype promotion turned off."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cellax.base.placement import mesh_axes, without_axes
from cellax.base.types import Arrays, DType, Shape
from cellax.base.wide_sums import is_narrow
from cellax.core.kinds import Param
from cellax.trees.views import uncast

Initializer = Callable[[jax.Array, Shape, DTypeLike], jax.Array]
OutSharding = jax.NamedSharding | jax.P | None


def uniform_within(bound: float) -> Initializer:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)


class Vector(NamedTuple):
    """A bias or a norm's weight."""

    value: jax.Array
    source: jax.Array | None  # If the value has 16 bits: the array as stored, for its gradient.


def vector_of(cell: Param | None) -> Vector | None:
    if cell is None:
        return None
    value = cell[...]
    if not is_narrow(value.dtype):
        return Vector(value, None)
    return Vector(value, value if (stored := uncast(cell)) is cell else stored[...])


def spec_of(x: jax.Array) -> tuple[object, ...]:
    """For each axis of `x`, the explicit mesh axes that it is sharded along, or None."""
    return tuple(jax.typeof(x).sharding.spec)


def sharding_for(x: jax.Array, *spec: object) -> jax.NamedSharding | None:
    """`spec` on the mesh of `x`, or None if that has no explicit axes."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.NamedSharding(mesh, jax.P(*spec)) if mesh.explicit_axes else None


def resharded(x: jax.Array, *spec: object) -> jax.Array:
    """`x` with this spec. An array that is whole on each device fits any other, so it stays."""
    if not any(spec_of(x)) or spec_of(x) == spec:
        return x
    return _reshard(x, sharding_for(x, *spec))


# Outside `jit`, `reshard` works only under `jax.set_mesh`.
_reshard = jax.jit(jax.sharding.reshard, static_argnums=1, inline=True)


def gathered(weight: jax.Array, *inputs: jax.Array) -> jax.Array:
    """`weight`, whole along the mesh axes that split the batch. Along others it stays sharded."""
    if not any(spec_of(weight)):
        return weight
    taken = mesh_axes(tuple(spec_of(x)[:-1] for x in inputs))
    return resharded(weight, *without_axes(jax.P(*spec_of(weight)), taken))


def along_features(vector: jax.Array, x: jax.Array) -> jax.Array:
    """`vector` with the rank of `x`, and sharded like its features."""
    return jnp.expand_dims(resharded(vector, spec_of(x)[-1]), tuple(range(x.ndim - 1)))


def plus_bias(y: jax.Array, bias: Vector | None) -> jax.Array:
    if bias is None:
        return y
    return _plus(y, bias.value) if bias.source is None else _plus_narrow(y, bias.value, bias.source)


def _plus(y: jax.Array, bias: jax.Array) -> jax.Array:
    return y + along_features(bias, y)


@jax.custom_jvp
def _plus_narrow(y: jax.Array, bias: jax.Array, source: jax.Array) -> jax.Array:
    return _plus(y, bias)


@_plus_narrow.defjvp
def _plus_in_float32(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    """The tangents are added in float32, so the bias's gradient is summed over the rows in it."""
    out, (y, _, source) = _plus(*primals[:2]), tangents
    wide = at_least_float32(out.dtype)
    return out, _plus(y.astype(wide), source.astype(wide)).astype(out.dtype)


# In eager code, `jit` makes this one dispatch instead of several.
@functools.partial(jax.jit, static_argnames="out_sharding", inline=True)
def affine(
    x: jax.Array, weight: jax.Array, bias: Vector | None, out_sharding: OutSharding = None
) -> jax.Array:
    y = jnp.tensordot(x, gathered(weight, x), (-1, -1), out_sharding=out_sharding)
    return plus_bias(y, bias)


def at_least_float32(dtype: DTypeLike) -> DType:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype, jnp.float32)


def widened_with_dtype(x: jax.Array) -> tuple[jax.Array, DType]:
    """`x` in at least float32, and the dtype in which to return a result."""
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
    return x.astype(at_least_float32(dtype)), dtype
