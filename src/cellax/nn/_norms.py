"""Normalising layers. They compute in at least float32, whatever the dtype of their input."""

import functools
import math
from collections.abc import Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cellax.arguments.checks import check_flag
from cellax.arguments.layers import (
    as_array,
    broadcasts_to,
    check_bias,
    check_divides,
    check_dtype,
    check_sizes,
    checked_axis_name,
    checked_range,
    is_integer,
    with_features,
)
from cellax.base.types import DType
from cellax.base.wide_sums import with_gradients_to
from cellax.core.kinds import Param, State
from cellax.nn._arrays import (
    Vector,
    along_features,
    at_least_float32,
    vector_of,
    widened_with_dtype,
)
from cellax.nn._settings import Adjustable, Checks, Setting, is_training
from cellax.nn._windows import spatial_shape


class _Norm(Adjustable):
    features, eps = Setting[int](), Setting[float]()
    _cx_checks: ClassVar[Checks] = {"eps": functools.partial(checked_range, "eps")}

    def __init__(
        self, features: int, eps: float, affine: bool, bias: bool, dtype: DTypeLike
    ) -> None:
        check_sizes(features=features)
        check_flag("affine", affine, "whether the layer has weights")
        check_bias(bias)
        check_dtype(dtype, jnp.number)
        self._features, self._eps = features, checked_range("eps", eps)
        self.weight = Param(jnp.ones(features, dtype)) if affine else None
        self.bias = Param(jnp.zeros(features, dtype)) if affine and bias else None

    def _widened(self, x: ArrayLike) -> tuple[jax.Array, DType]:
        """The input in at least float32, and the dtype of the result."""
        return widened_with_dtype(with_features(self, x, self._features))

    def _scaled(self, centred: jax.Array, variance: jax.Array, dtype: DTypeLike) -> jax.Array:
        # Multiplying the two factors first saves BatchNorm's gradient a pass over the batch.
        scale = jax.lax.rsqrt(variance + self._eps)
        if weight := vector_of(self.weight):
            scale = scale * _weight_like(weight, centred)
        y = centred * scale
        if bias := vector_of(self.bias):
            y = y + _weight_like(bias, y)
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
        super().__init__(features, eps, affine, bias, dtype)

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


class GroupNorm(_Norm):
    """Gives each group of features mean 0 and variance 1, over the `rank` spatial axes before them.

    Then it applies `weight` and `bias`, which have one entry for each feature.

    >>> print(cx.nn.GroupNorm(2, 4, rank=0, eps=0.0)(jnp.array([1.0, 5.0, 30.0, 22.0])))
    [-1.  1.  1. -1.]
    """

    groups, rank = Setting[int](), Setting[int]()

    def __init__(
        self,
        groups: int,
        features: int,
        *,
        rank: int,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(features, eps, affine, bias, dtype)
        check_sizes(groups=groups)
        check_divides("groups", groups, features=features)
        if not is_integer(rank, 0):
            raise ValueError(
                f"rank must be the number of spatial axes, such as 2 for images, not {rank!r}."
            )
        self._groups, self._rank = groups, rank

    def __call__(self, x: ArrayLike) -> jax.Array:
        x, dtype = self._widened(x)
        spatial_shape("This GroupNorm", x, self._rank)
        centred = x - self._group_mean(x)
        return self._scaled(centred, self._group_mean(jnp.square(centred)), dtype)

    def _group_mean(self, x: jax.Array) -> jax.Array:
        """For each feature, the mean of its group."""
        size = self._features // self._groups
        means = x.mean(tuple(range(-self._rank - 1, -1)), keepdims=True)
        grouped = means.reshape(*means.shape[:-1], self._groups, size)
        return jnp.repeat(grouped.mean(-1), size, axis=-1)


class BatchNorm(_Norm):
    """Normalises each feature by the batch in training, and by running statistics otherwise.

    As in PyTorch, `momentum` is the weight of the new batch and `running_var` is unbiased. With
    `axis_name`, the members of that `vmap` or `shard_map` together hold the batch. A call needs
    `train`, unless it goes through `view(training=...)`.

    `mask` has one entry for each row of features, and is true for those that count. The others
    may hold anything, and give zeros. If fewer than two rows count, the statistics stay.

    >>> norm = cx.nn.BatchNorm(1, momentum=0.5)
    >>> y = norm(jnp.array([[1.0], [3.0]]), train=True)
    >>> print(norm.running_mean[...], norm.running_var[...])
    [1.] [1.5]
    """

    training: bool | None = None
    momentum, axis_name = Setting[float](), Setting[Hashable]()
    _cx_checks: ClassVar[Checks] = {
        **_Norm._cx_checks,
        "momentum": functools.partial(checked_range, "momentum", most=1),
        "axis_name": checked_axis_name,
    }

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        bias: bool = True,
        axis_name: Hashable = None,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(features, eps, affine, bias, dtype)
        self._momentum = checked_range("momentum", momentum, 1)
        self._axis_name = checked_axis_name(axis_name)
        wide = at_least_float32(dtype)
        self.running_mean = State(jnp.zeros(features, wide), merge="mean")
        self.running_var = State(jnp.ones(features, wide), merge="mean")
        self.num_batches_tracked = State(0, merge="mean")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The pickles of the first release lack this attribute.
        super().__setstate__(state | {"_axis_name": state.get("_axis_name")})

    def __call__(
        self, x: ArrayLike, *, train: bool | None = None, mask: ArrayLike | None = None
    ) -> jax.Array:
        train = is_training(self, train)
        x, dtype = self._widened(x)
        counted = None if mask is None else _counted_rows(mask, x)
        x = _only(counted, x)
        mean, variance = (
            self._learn(x, counted) if train else (self.running_mean[...], self.running_var[...])
        )
        return _only(counted, self._scaled(x - _like(mean, x), _like(variance, x), dtype))

    def _learn(self, x: jax.Array, counted: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        rows = math.prod(x.shape[:-1]) * self._members()
        if rows < 2:
            raise ValueError(
                f"BatchNorm needs two or more rows to train, but x has shape {x.shape}. Pass a "
                "batch, or train=False. Under a map over examples, give the layer and the map one "
                "axis_name."
            )
        count = (
            jnp.asarray(rows, x.dtype)
            if counted is None
            else self._total(counted.astype(x.dtype))[0]
        )
        mean = self._total(x) / jnp.maximum(count, 1)
        squares = self._total(jnp.square(_only(counted, x - along_features(mean, x))))
        is_enough = count >= 2
        for cell, value in (
            (self.running_mean, mean),
            (self.running_var, squares / jnp.maximum(count - 1, 1)),
        ):
            old = cell[...]
            new = old + self._momentum * (value.astype(old.dtype) - old)
            cell[...] = jnp.where(is_enough, new, old)
        self.num_batches_tracked.addupdate(is_enough.astype(self.num_batches_tracked.dtype))
        return mean, squares / jnp.maximum(count, 1)

    def _members(self) -> int:
        try:
            return 1 if self._axis_name is None else jax.lax.axis_size(self._axis_name)
        except NameError:
            raise NameError(
                f"This BatchNorm has axis_name={self._axis_name!r}, so it trains only inside a "
                "cx.vmap with that axis_name, or a cx.shard_map over that axis."
            ) from None

    def _total(self, x: jax.Array) -> jax.Array:
        total = x.sum(tuple(range(x.ndim - 1)))
        return total if self._axis_name is None else jax.lax.psum(total, self._axis_name)


def _like(vector: jax.Array, x: jax.Array) -> jax.Array:
    return along_features(vector.astype(x.dtype), x)


def _weight_like(weight: Vector, x: jax.Array) -> jax.Array:
    value, source = weight
    if source is not None:
        (value,) = with_gradients_to({0: source}, [value.astype(x.dtype)])
    return _like(value, x)


def _counted_rows(mask: ArrayLike, x: jax.Array) -> jax.Array:
    """`mask` as booleans of the shape `(*x.shape[:-1], 1)`."""
    mask, shape = as_array("mask", mask), (*x.shape[:-1], 1)
    rows = mask if mask.ndim == x.ndim else mask[..., None]
    # With fewer axes, a mask of the batch would silently line up with the last spatial axis.
    if rows.ndim != x.ndim or not broadcasts_to(rows.shape, shape):
        raise ValueError(
            f"mask must have one entry for each row of features, so the shape {x.shape[:-1]} or "
            f"that with some axes of size 1, but it has shape {mask.shape}."
        )
    return jnp.broadcast_to(rows.astype(bool), shape)


def _only(counted: jax.Array | None, x: jax.Array) -> jax.Array:
    return x if counted is None else jnp.where(counted, x, 0)
