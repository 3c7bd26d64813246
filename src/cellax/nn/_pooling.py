"""The maximum and the mean of windows."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from cellax.arguments.layers import as_array
from cellax.base.types import Shape
from cellax.nn._arrays import widened_with_dtype
from cellax.nn._windows import Padding, check_fits, least_input, per_axis, window_sizes

_MOST_SLICES = 27  # Beyond this, a slice for each entry of a window takes too long to compile.


def max_pool(
    x: ArrayLike,
    window: Sequence[int],
    *,
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
) -> jax.Array:
    """The maximum of each window of `x`, of shape `(..., *spatial, features)`.

    `stride` is `window` by default. Padding is never the maximum, and of equal entries the first
    gets the gradient.

    >>> print(cx.nn.max_pool(jnp.array([[1.0], [3.0], [2.0], [0.0]]), (2,))[:, 0])
    [3. 2.]
    """
    x = as_array("x", x)
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"max_pool takes x of floats or integers, not {x.dtype}. Use x.astype().")
    return _maximum(x, *_on_all_axes("max_pool", x, window, stride, padding))


def avg_pool(
    x: ArrayLike,
    window: Sequence[int],
    *,
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
) -> jax.Array:
    """The mean of each window of `x`, of shape `(..., *spatial, features)`.

    `stride` is `window` by default. Padding counts as zeros.

    >>> print(cx.nn.avg_pool(jnp.array([[1.0], [3.0], [2.0], [0.0]]), (2,))[:, 0])
    [2. 1.]
    """
    x = as_array("x", x)
    return _mean(x, *_on_all_axes("avg_pool", x, window, stride, padding))


def _on_all_axes(
    owner: str,
    x: jax.Array,
    window: Sequence[int],
    stride: int | Sequence[int] | None,
    padding: int | Sequence[int],
) -> tuple[Shape, Shape, Padding]:
    """The checked options, extended to the leading axes and the features."""
    window = window_sizes("window", window)
    stride = window if stride is None else per_axis("stride", stride, len(window), 1)
    pairs = tuple((n, n) for n in per_axis("padding", padding, len(window), 0))
    if any(sum(pair) > size for pair, size in zip(pairs, window, strict=True)):
        raise ValueError(f"padding must be at most half of window {window}, not {padding!r}.")
    check_fits(owner, x, least_input(window, pairs))
    leading = x.ndim - len(window) - 1
    ones = (1,) * leading
    return (*ones, *window, 1), (*ones, *stride, 1), (*((0, 0),) * leading, *pairs, (0, 0))


def _compiled(pool: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return jax.jit(pool, static_argnames=("window", "stride", "padding"), inline=True)


@_compiled
def _maximum(x: jax.Array, window: Shape, stride: Shape, padding: Padding) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    lowest = np.array(-np.inf if is_float else jnp.iinfo(x.dtype).min, x.dtype)
    if math.prod(window) > _MOST_SLICES:
        return lax.reduce_window(x, lowest, lax.max, window, stride, padding)
    # On a CPU, the gradient of slices is several times as fast as that of `reduce_window`.
    padded = jnp.pad(x, padding, constant_values=lowest)
    reach = np.subtract(padded.shape, window) + 1
    slices = [
        lax.slice(padded, start, (reach + start).tolist(), stride)
        for start in itertools.product(*map(range, window))
    ]
    # `maximum` would split the gradient between equal entries.
    return functools.reduce(lambda a, b: jnp.where((b > a) | jnp.isnan(b), b, a), slices)


@_compiled
def _mean(x: jax.Array, window: Shape, stride: Shape, padding: Padding) -> jax.Array:
    x, dtype = widened_with_dtype(x)
    total = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, window, stride, padding)
    return (total / math.prod(window)).astype(dtype)
