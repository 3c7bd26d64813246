"""Layers that are one matrix."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cellax.arguments.layers import (
    as_array,
    check_bias,
    check_dtype,
    check_initializers,
    check_out_sharding,
    check_rng,
    check_sizes,
    with_features,
)
from cellax.base.types import DType
from cellax.base.wide_sums import is_narrow, with_gradients_to
from cellax.core.kinds import Param, Rng
from cellax.nn._arrays import (
    Initializer,
    OutSharding,
    affine,
    gathered,
    sharding_for,
    spec_of,
    uniform_within,
    vector_of,
)
from cellax.nn._settings import Setting
from cellax.trees.module import Module
from cellax.trees.views import uncast


class Linear(Module):
    """`x @ weight.T + bias`, with `weight` of shape `(out_features, in_features)`.

    Both start uniform within ±1/√in_features. `weight_init` and `bias_init` take the
    initializers of `jax.nn.initializers`, and see the weight as `(in_features, out_features)`.
    On explicit mesh axes, a call's `out_sharding` is the sharding of its result.

    >>> cx.nn.Linear(3, 2, rng=cx.Rng(0))(jnp.ones((5, 3))).shape
    (5, 2)
    """

    in_features = Setting[int](lambda layer: layer.weight.shape[-1])
    out_features = Setting[int](lambda layer: layer.weight.shape[-2])

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        rng: Rng,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        check_rng(rng)
        check_bias(bias)
        check_initializers(weight_init=weight_init, bias_init=bias_init)
        is_drawn = weight_init is None or (bias and bias_init is None)
        check_dtype(dtype, jnp.floating if is_drawn else jnp.number)
        uniform = uniform_within(in_features**-0.5)
        self.weight = Param((weight_init or uniform)(rng(), (in_features, out_features), dtype).T)
        self.bias = Param((bias_init or uniform)(rng(), (out_features,), dtype)) if bias else None

    def __call__(self, x: ArrayLike, *, out_sharding: OutSharding = None) -> jax.Array:
        check_out_sharding(out_sharding)
        x = with_features(self, x, self.weight.shape[-1])
        return affine(x, self.weight[...], vector_of(self.bias), out_sharding)


class Embed(Module):
    """The rows of `weight`, of shape `(count, features)`, which starts standard normal.

    An id that is negative or past the end gives NaN, so that it does not go unnoticed. On explicit
    mesh axes the result is sharded like the ids, unless the call gives an `out_sharding`.

    >>> cx.nn.Embed(10, 4, rng=cx.Rng(0))(jnp.array([1, 7])).shape
    (2, 4)
    """

    count = Setting[int](lambda layer: layer.weight.shape[-2])
    features = Setting[int](lambda layer: layer.weight.shape[-1])

    def __init__(
        self,
        count: int,
        features: int,
        *,
        rng: Rng,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer | None = None,
    ) -> None:
        check_sizes(count=count, features=features)
        check_rng(rng)
        check_initializers(weight_init=weight_init)
        check_dtype(dtype, jnp.inexact if weight_init is None else jnp.number)
        self.weight = Param((weight_init or jax.random.normal)(rng(), (count, features), dtype))

    def __call__(self, ids: ArrayLike, *, out_sharding: OutSharding = None) -> jax.Array:
        check_out_sharding(out_sharding)
        ids = as_array("ids", ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"Embed takes integer ids, not {ids.dtype}.")
        # A view's cast comes after the lookup, so a frequent id's gradient is summed in float32.
        stored = uncast(self.weight)
        dtype = None if stored is self.weight else self.weight.dtype
        return _rows(stored[...], ids, dtype, out_sharding)


@functools.partial(jax.jit, static_argnames=("dtype", "out_sharding"), inline=True)
def _rows(
    table: jax.Array, ids: jax.Array, dtype: DType | None, out_sharding: OutSharding
) -> jax.Array:
    sharded = [x for x in (ids, table) if any(spec_of(x))]
    if sharded:
        # From 0.11, JAX would add a microbatch's gradient into the total row by row, which fails
        # on explicit axes. This copy prevents that, and XLA drops it.
        table = table.copy()
    if out_sharding is None and sharded:
        features = spec_of(gathered(table, ids[..., None]))[1]
        out_sharding = sharding_for(sharded[0], *spec_of(ids), features)

    def look_up(table: jax.Array) -> jax.Array:
        return table.at[ids].get(
            mode="fill", wrap_negative_indices=False, out_sharding=out_sharding
        )

    rows = look_up(table)
    if is_narrow(table.dtype):
        (rows,) = with_gradients_to({0: look_up(table.astype(jnp.float32))}, [rows])
    return rows if dtype is None else rows.astype(dtype)
