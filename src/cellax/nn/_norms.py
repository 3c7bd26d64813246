"""Normalising layers. They compute in at least float32, whatever the dtype of their input."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cellax.core.kinds import Param, State
from cellax.core.types import DType
from cellax.nn._checks import along_features, check_mode, check_sizes, with_features
from cellax.trees.module import Module


class _Norm(Module):
    def __init__(
        self, features: int, eps: float, weight: bool, bias: bool, dtype: DTypeLike
    ) -> None:
        check_sizes(features=features)
        if not eps >= 0:
            raise ValueError(f"eps must not be negative, but it is {eps!r}.")
        self._features, self._eps = features, eps
        self.weight = Param(jnp.ones(features, dtype)) if weight else None
        self.bias = Param(jnp.zeros(features, dtype)) if bias else None

    def _widened(self, x: ArrayLike) -> tuple[jax.Array, DType]:
        """The input in at least float32, and the dtype of the result."""
        x = with_features(self, x, self._features)
        dtype = jnp.result_type(x, float)
        return x.astype(jnp.promote_types(dtype, jnp.float32)), dtype

    def _scaled(self, centred: jax.Array, variance: jax.Array, dtype: DTypeLike) -> jax.Array:
        y = centred * jax.lax.rsqrt(variance + self._eps)
        if self.weight is not None:
            y = y * along_features(self.weight[...], y)
        if self.bias is not None:
            y = y + along_features(self.bias[...], y)
        return y.astype(dtype)


class LayerNorm(_Norm):
    """Gives each row mean 0 and variance 1, then applies `weight` and `bias`.

    >>> print(cx.nn.LayerNorm(2, eps=0.0)(jnp.array([1.0, 5.0])))
    [-1.  1.]
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(features, eps, affine, affine and bias, dtype)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x, dtype = self._widened(x)
        centred = x - x.mean(-1, keepdims=True)
        return self._scaled(centred, jnp.square(centred).mean(-1, keepdims=True), dtype)


class RMSNorm(_Norm):
    """Gives each row a root mean square of 1, then applies `weight`.

    >>> print(cx.nn.RMSNorm(2, eps=0.0)(jnp.array([4.0, -4.0])))
    [ 1. -1.]
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-6,
        affine: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(features, eps, affine, False, dtype)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x, dtype = self._widened(x)
        return self._scaled(x, jnp.square(x).mean(-1, keepdims=True), dtype)


class BatchNorm(_Norm):
    """Normalises each feature by the batch in training, and by running statistics otherwise.

    As in PyTorch, `momentum` is the weight of the new batch and `running_var` is unbiased.

    >>> norm = cx.nn.BatchNorm(1, momentum=0.5)
    >>> y = norm(jnp.array([[1.0], [3.0]]), train=True)
    >>> print(norm.running_mean[...], norm.running_var[...])
    [1.] [1.5]
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(features, eps, affine, affine, dtype)
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be between 0 and 1, not {momentum!r}.")
        self._momentum = momentum
        wide = jnp.promote_types(dtype, jnp.float32)
        self.running_mean = State(jnp.zeros(features, wide), merge="mean")
        self.running_var = State(jnp.ones(features, wide), merge="mean")
        self.num_batches_tracked = State(0, merge="mean")

    def __call__(self, x: ArrayLike, *, train: bool) -> jax.Array:
        check_mode(self, train)
        x, dtype = self._widened(x)
        mean, variance = (
            self._learn(x) if train else (self.running_mean[...], self.running_var[...])
        )
        return self._scaled(x - along_features(mean, x), along_features(variance, x), dtype)

    def _learn(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        count, axes = x.size // self._features, tuple(range(x.ndim - 1))
        if count < 2:
            raise ValueError(
                f"BatchNorm needs two or more rows to train, but x has shape {x.shape}. Pass a "
                "batch, or train=False."
            )
        mean = x.mean(axes)
        variance = jnp.square(x - along_features(mean, x)).mean(axes)
        for cell, value in (
            (self.running_mean, mean),
            (self.running_var, variance * count / (count - 1)),
        ):
            cell[...] += self._momentum * (value - cell[...])
        self.num_batches_tracked.addupdate(1)
        return mean, variance
