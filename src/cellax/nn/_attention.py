"""Attention with several heads."""

import functools
import operator
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cellax.arguments.layers import (
    as_array,
    broadcasts_to,
    check_divides,
    check_dtype,
    check_implementation,
    check_python_bool,
    check_rng,
    check_sizes,
    with_features,
)
from cellax.base.numerics import type_text, widened
from cellax.base.types import Shape
from cellax.core.kinds import Param, Rng
from cellax.nn._arrays import (
    Vector,
    affine,
    gathered,
    resharded,
    uniform_within,
    vector_of,
    widened_with_dtype,
)
from cellax.nn._cudnn import fused_attention
from cellax.nn._linear import Linear
from cellax.nn._settings import Setting
from cellax.trees.module import Module


class MultiheadAttention(Module):
    """Attention from `x`, of shape `(..., T, features)`, to `context`, `(..., S, features)`.

    Without a `context`, `x` attends to itself. `mask` is true for what is seen, broadcasts to
    `(..., T, S)` and serves all heads. With `causal`, a position sees none after it. A row that
    sees nothing attends to nothing, and so gives `out_proj.bias`. A call's `bias` is added to the
    scores, and broadcasts to `(..., heads, T, S)`. Where it is `-inf`, the key is not seen.

    `implementation="cudnn"` runs cuDNN's fused kernel, which needs an NVIDIA GPU and 16-bit floats.
    None and `"xla"` run anywhere.

    >>> attention = cx.nn.MultiheadAttention(8, 2, rng=cx.Rng(0))
    >>> attention(jnp.ones((5, 7, 8)), causal=True).shape
    (5, 7, 8)
    """

    features = Setting[int](lambda layer: layer.in_proj_weight.shape[-1])
    heads = Setting[int]()
    _implementation: str | None = None  # Older pickles lack this attribute.

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        rng: Rng,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        implementation: Literal["xla", "cudnn"] | None = None,
    ) -> None:
        check_sizes(features=features, heads=heads)
        check_divides("heads", heads, features=features)
        check_rng(rng)
        check_dtype(dtype)
        check_implementation(implementation, features // heads)
        self._heads = heads
        if implementation is not None:  # A default layer still matches one from an older pickle.
            self._implementation = implementation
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
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        check_python_bool(self, "causal", causal)
        x = self._sequence("x", x)
        source = x if context is None else self._sequence("context", context)
        if not broadcasts_to(source.shape[:-2], x.shape[:-2]):
            raise ValueError(
                f"The leading axes of context must broadcast to those of x, {x.shape[:-2]}, but "
                f"context has shape {source.shape}."
            )
        if causal and x.shape[-2] != source.shape[-2]:
            raise ValueError(
                f"causal=True needs x and context of one length, not {x.shape[-2]} and "
                f"{source.shape[-2]}. Pass a mask that says how they line up, such as "
                "jnp.tri(T, S, S - T, dtype=bool)."
            )
        # The fused kernel is causal by itself, so without a mask it needs no array of T by S.
        is_fused, shape = self._implementation == "cudnn", (*x.shape[:-1], source.shape[-2])
        seen = None if is_fused and mask is None else _seen(mask, causal, shape)
        added = None
        if bias is not None:
            added = _checked_bias(bias, (*shape[:-2], self._heads, *shape[-2:]))
            # The fused kernel must know of each row that sees nothing.
            seen = _seen(None, causal, shape) if seen is None else seen
            is_open = ~jnp.isneginf(added)
            added, seen = jnp.where(is_open, added, 0), is_open if seen is None else seen & is_open
        weight, offset = self.in_proj_weight[...], vector_of(self.in_proj_bias)
        if not is_fused:
            return self.out_proj(_attend(x, source, weight, offset, seen, added, self._heads))
        query, key, value = _project(x, source, weight, offset, self._heads)
        y = fused_attention(query, key, value, seen, added, bool(causal))
        return self.out_proj(y.reshape(x.shape))

    def _sequence(self, name: str, value: ArrayLike) -> jax.Array:
        value = with_features(self, value, self.in_proj_weight.shape[-1], name)
        if value.ndim < 2:
            raise ValueError(
                f"MultiheadAttention takes {name} of shape (..., length, features), not "
                f"{value.shape}."
            )
        return value


def _seen(mask: ArrayLike | None, causal: bool, shape: Shape) -> jax.Array | None:
    """`mask` and `causal` as one mask of the shape `(..., 1, T, S)`, or None for neither."""
    seen = None
    if mask is not None:
        mask = as_array("mask", mask)
        if jnp.issubdtype(mask.dtype, jnp.inexact):
            raise TypeError(
                f"mask must be true for what is seen, but it holds {mask.dtype}. For a mask of 0 "
                "and -inf that is added to the scores, pass mask == 0."
            )
        if not broadcasts_to(mask.shape, shape):
            raise ValueError(
                f"mask must broadcast to (..., T, S) = {shape}, with no axis for the heads, but "
                f"it has shape {mask.shape}. For a mask of the keys, pass mask[..., None, :]."
            )
        seen = jax.lax.broadcast_to_rank(mask.astype(bool), len(shape))
    if causal:
        earlier = jax.lax.broadcast_to_rank(jnp.tri(shape[-1], dtype=bool), len(shape))
        seen = earlier if seen is None else seen & earlier
    return None if seen is None else seen[..., None, :, :]


def _checked_bias(bias: ArrayLike, shape: Shape) -> jax.Array:
    bias = as_array("bias", bias)
    if bias.dtype == bool or not broadcasts_to(bias.shape, shape):
        raise ValueError(
            f"bias must hold numbers, and broadcast to (..., heads, T, S) = {shape}, but it is "
            f"{type_text(bias)}."
        )
    return jax.lax.broadcast_to_rank(widened(bias), len(shape))


def _project(
    x: jax.Array, context: jax.Array, weight: jax.Array, bias: Vector | None, heads: int
) -> Iterator[jax.Array]:
    """The queries, keys and values, each of shape `(..., length, heads, width)`."""
    features, weight = x.shape[-1], gathered(weight, x, context)
    bias = jax.tree.map(resharded, bias)
    for part, source in enumerate((x, context, context)):
        rows = operator.itemgetter(slice(part * features, (part + 1) * features))
        y = affine(source, rows(weight), jax.tree.map(rows, bias))
        y = jax.lax.broadcast_to_rank(y, x.ndim)
        yield y.reshape(*y.shape[:-1], heads, features // heads)


@functools.partial(jax.jit, static_argnames="heads", inline=True)
def _attend(
    x: jax.Array,
    context: jax.Array,
    weight: jax.Array,
    bias: Vector | None,
    seen: jax.Array | None,
    added: jax.Array | None,
    heads: int,
) -> jax.Array:
    query, key, value = (y.swapaxes(-2, -3) for y in _project(x, context, weight, bias, heads))
    scores, dtype = widened_with_dtype((query * query.shape[-1] ** -0.5) @ key.mT)
    if added is not None:
        scores += added.astype(scores.dtype)
    if seen is None:
        weights = jax.nn.softmax(scores)
    else:
        # With -inf in place of a finite number, a row that sees nothing would give NaN.
        lowest = jnp.finfo(scores.dtype).min
        weights = jnp.where(seen, jax.nn.softmax(jnp.where(seen, scores, lowest)), 0)
    return (weights.astype(dtype) @ value).swapaxes(-2, -3).reshape(x.shape)
