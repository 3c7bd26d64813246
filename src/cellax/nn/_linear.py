"""Layers that are one matrix."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cellax.arguments.layers import (
    as_array,
    check_bias,
    check_dtype,
    check_rng,
    check_sizes,
    with_features,
)
from cellax.core.kinds import Param, Rng
from cellax.nn._arrays import Initializer, affine, uniform_within, value_of
from cellax.trees.module import Module


class Linear(Module):
    """`x @ weight.T + bias`, with `weight` of shape `(out_features, in_features)`.

    Both start uniform within ±1/√in_features. `weight_init` and `bias_init` take the
    initializers of `jax.nn.initializers`, and see the weight as `(in_features, out_features)`.

    >>> cx.nn.Linear(3, 2, rng=cx.Rng(0))(jnp.ones((5, 3))).shape
    (5, 2)
    """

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
        _check_initializers(weight_init=weight_init, bias_init=bias_init)
        is_drawn = weight_init is None or (bias and bias_init is None)
        check_dtype(dtype, jnp.floating if is_drawn else jnp.number)
        uniform = uniform_within(in_features**-0.5)
        self.weight = Param((weight_init or uniform)(rng(), (in_features, out_features), dtype).T)
        self.bias = Param((bias_init or uniform)(rng(), (out_features,), dtype)) if bias else None

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = with_features(self, x, self.weight.shape[-1])
        return affine(x, self.weight[...], value_of(self.bias))


class Embed(Module):
    """The rows of `weight`, of shape `(count, features)`, which starts standard normal.

    An id that is negative or past the end gives NaN, so that it does not go unnoticed.

    >>> cx.nn.Embed(10, 4, rng=cx.Rng(0))(jnp.array([1, 7])).shape
    (2, 4)
    """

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
        _check_initializers(weight_init=weight_init)
        check_dtype(dtype, jnp.inexact if weight_init is None else jnp.number)
        self.weight = Param((weight_init or jax.random.normal)(rng(), (count, features), dtype))

    def __call__(self, ids: ArrayLike) -> jax.Array:
        ids = as_array("ids", ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"Embed takes integer ids, not {ids.dtype}.")
        return self.weight[...].at[ids].get(mode="fill", wrap_negative_indices=False)


def _check_initializers(**initializers: object) -> None:
    for name, initializer in initializers.items():
        if not (initializer is None or callable(initializer)):
            raise TypeError(
                f"{name} must be a function of (key, shape, dtype), such as "
                f"jax.nn.initializers.zeros, not a {type(initializer).__name__}."
            )
