"""Layers that are one matrix."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cellax.core.kinds import Param, Rng
from cellax.nn._checks import along_features, check_rng, check_sizes, with_features
from cellax.trees.module import Module

Initializer = Callable[[jax.Array, tuple[int, ...], DTypeLike], jax.Array]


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
        bound = in_features**-0.5

        def uniform(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        self.weight = Param((weight_init or uniform)(rng(), (in_features, out_features), dtype).T)
        self.bias = Param((bias_init or uniform)(rng(), (out_features,), dtype)) if bias else None

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = with_features(self, x, self.weight.shape[-1])
        return _affine(x, self.weight[...], None if self.bias is None else self.bias[...])


@functools.partial(jax.jit, inline=True)  # Outside `jit`, one dispatch in place of several.
def _affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    y = jnp.inner(x, weight)
    return y if bias is None else y + along_features(bias, y)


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
        self.weight = Param((weight_init or jax.random.normal)(rng(), (count, features), dtype))

    def __call__(self, ids: ArrayLike) -> jax.Array:
        ids = jnp.asarray(ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"Embed takes integer ids, not {ids.dtype}.")
        return self.weight[...].at[ids].get(mode="fill", wrap_negative_indices=False)
