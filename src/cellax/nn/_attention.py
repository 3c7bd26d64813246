"""Attention with several heads."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cellax.arguments.layers import (
    as_array,
    broadcasts_to,
    check_divides,
    check_dtype,
    check_python_bool,
    check_rng,
    check_sizes,
    with_features,
)
from cellax.base.types import Shape
from cellax.core.kinds import Param, Rng
from cellax.nn._arrays import affine, uniform_within, value_of, widened
from cellax.nn._linear import Linear
from cellax.trees.module import Module


class MultiheadAttention(Module):
    """Attention from `x`, of shape `(..., T, features)`, to `context`, `(..., S, features)`.

    Without a `context`, `x` attends to itself. `mask` is true for what is seen, broadcasts to
    `(..., T, S)` and serves all heads. With `causal`, a position sees none after it. A row that
    sees nothing attends to nothing, and so gives `out_proj.bias`.

    >>> attention = cx.nn.MultiheadAttention(8, 2, rng=cx.Rng(0))
    >>> attention(jnp.ones((5, 7, 8)), causal=True).shape
    (5, 7, 8)
    """

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        rng: Rng,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        check_sizes(features=features, heads=heads)
        check_divides("heads", heads, features=features)
        check_rng(rng)
        check_dtype(dtype)
        self._heads = heads
        glorot = uniform_within((6 / (features + 3 * features)) ** 0.5)
        self.in_proj_weight = Param(glorot(rng(), (3 * features, features), dtype))
        self.in_proj_bias = Param(jnp.zeros(3 * features, dtype)) if bias else None
        self.out_proj = Linear(
            features, features, rng=rng, bias=bias, dtype=dtype, bias_init=jax.nn.initializers.zeros
        )

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        causal: bool = False,
    ) -> jax.Array:
        check_python_bool(self, "causal", causal)
        x = self._sequence("x", x)
        source = x if context is None else self._sequence("context", context)
        if not broadcasts_to(source.shape[:-2], x.shape[:-2]):
            raise ValueError(
                f"The leading axes of context must broadcast to those of x, {x.shape[:-2]}, but "
                f"context has shape {source.shape}."
            )
        seen = _seen(mask, causal, (*x.shape[:-1], source.shape[-2]))
        weight, bias = self.in_proj_weight[...], value_of(self.in_proj_bias)
        return self.out_proj(_attend(x, source, weight, bias, seen, self._heads))

    def _sequence(self, name: str, value: ArrayLike) -> jax.Array:
        value = with_features(self, value, self.in_proj_weight.shape[-1], name)
        if value.ndim < 2:
            raise ValueError(
                f"MultiheadAttention takes {name} of shape (..., length, features), not "
                f"{value.shape}."
            )
        return value


def _seen(mask: ArrayLike | None, causal: bool, shape: Shape) -> jax.Array | None:
    """What each position sees, with the rank of `shape`, or None for everything."""
    seen = None
    if mask is not None:
        mask = as_array("mask", mask)
        if jnp.issubdtype(mask.dtype, jnp.inexact):
            raise TypeError(
                f"mask must be true for what is seen, but it holds {mask.dtype}. For a mask that "
                "is added to the scores, pass mask == 0."
            )
        if not broadcasts_to(mask.shape, shape):
            raise ValueError(
                f"mask must broadcast to (..., T, S) = {shape}, with no axis for the heads, but "
                f"it has shape {mask.shape}. For a mask of the keys, pass mask[..., None, :]."
            )
        seen = jax.lax.broadcast_to_rank(mask.astype(bool), len(shape))
    if causal:
        if shape[-2] != shape[-1]:
            raise ValueError(
                f"causal=True needs x and context of one length, not {shape[-2]} and {shape[-1]}. "
                "Pass a mask that says how they line up, such as jnp.tri(T, S, S - T, dtype=bool)."
            )
        earlier = jax.lax.broadcast_to_rank(jnp.tri(shape[-1], dtype=bool), len(shape))
        seen = earlier if seen is None else seen & earlier
    return seen


@functools.partial(jax.jit, static_argnames="heads", inline=True)
def _attend(
    x: jax.Array,
    context: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    seen: jax.Array | None,
    heads: int,
) -> jax.Array:
    features = x.shape[-1]
    width = features // heads

    def project(source: jax.Array, part: int) -> jax.Array:
        rows = slice(part * features, (part + 1) * features)
        y = affine(source, weight[rows], None if bias is None else bias[rows])
        y = jax.lax.broadcast_to_rank(y, x.ndim)
        return y.reshape(*y.shape[:-1], heads, width).swapaxes(-2, -3)

    query, key, value = project(x, 0), project(context, 1), project(context, 2)
    scores, dtype = widened((query * width**-0.5) @ key.mT)
    if seen is None:
        shares = jax.nn.softmax(scores)
    else:
        # A finite fill keeps NaN out of a row that sees nothing, and out of its gradient.
        seen, lowest = seen[..., None, :, :], jnp.finfo(scores.dtype).min
        shares = jnp.where(seen, jax.nn.softmax(jnp.where(seen, scores, lowest)), 0)
    return (shares.astype(dtype) @ value).swapaxes(-2, -3).reshape(x.shape)
