"""Convolutions over any number of spatial axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from cellax.arguments.layers import (
    check_bias,
    check_divides,
    check_dtype,
    check_initializers,
    check_rng,
    check_sizes,
    is_integer,
    with_features,
)
from cellax.base.placement import mesh_axes
from cellax.base.types import Shape
from cellax.core.kinds import Param, Rng
from cellax.nn._arrays import (
    Initializer,
    Vector,
    plus_bias,
    resharded,
    sharding_for,
    spec_of,
    uniform_within,
    vector_of,
)
from cellax.nn._settings import Setting
from cellax.nn._windows import Padding, check_fits, least_input, per_axis, window_sizes
from cellax.trees.module import Module

PaddingLike = int | Sequence[int | Sequence[int]] | str


class _Convolution(Module):
    in_features, out_features, groups = Setting[int](), Setting[int](), Setting[int]()
    kernel_size, stride, dilation = Setting[Shape](), Setting[Shape](), Setting[Shape]()
    padding = Setting[Shape | Padding](lambda layer: _shortest(layer._padding))

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sequence[int],
        stride: int | Sequence[int],
        padding: PaddingLike,
        dilation: int | Sequence[int],
        groups: int,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features, groups=groups)
        check_divides("groups", groups, in_features=in_features, out_features=out_features)
        self._in_features, self._out_features, self._groups = in_features, out_features, groups
        self._kernel_size = window_sizes("kernel_size", kernel_size)
        self._stride = per_axis("stride", stride, len(self._kernel_size), 1)
        self._dilation = per_axis("dilation", dilation, len(self._kernel_size), 1)
        self._spans = tuple(
            d * (k - 1) + 1 for k, d in zip(self._kernel_size, self._dilation, strict=True)
        )
        self._padding = _padding(padding, self._spans, self._stride)

    def _draw(
        self,
        rng: Rng,
        bias: bool,
        dtype: DTypeLike,
        weight_init: Initializer | None,
        bias_init: Initializer | None,
        *,
        transposed: bool,
    ) -> None:
        check_rng(rng)
        check_bias(bias)
        check_dtype(dtype)
        check_initializers(weight_init=weight_init, bias_init=bias_init)
        inputs, outputs, groups = self._in_features, self._out_features, self._groups
        rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
        shape = (rows, columns // groups, *self._kernel_size)
        uniform = uniform_within(math.prod(shape[1:]) ** -0.5)
        if weight_init is None:
            weight = uniform(rng(), shape, dtype)
        else:  # JAX's initializers take the fans from the last two axes.
            weight = weight_init(rng(), (*self._kernel_size, inputs // groups, outputs), dtype)
            weight = jnp.moveaxis(weight, (-1, -2), (0, 1))
            weight = _transposed(weight, groups) if transposed else weight
        self.weight = Param(weight)
        self.bias = Param((bias_init or uniform)(rng(), (outputs,), dtype)) if bias else None


class Conv(_Convolution):
    """A convolution of `x`, of shape `(..., *spatial, in_features)`.

    `kernel_size` has one entry for each spatial axis. `weight` has the shape
    `(out_features, in_features // groups, *kernel_size)`. `padding` is a number of zeros for both
    ends of each axis, a pair `(before, after)` for each axis, `"valid"` for none, or `"same"`,
    which keeps the size and needs stride 1. `weight_init` sees the weight as JAX's initializers
    expect it: `(*kernel_size, in_features // groups, out_features)`.

    >>> conv = cx.nn.Conv(3, 8, (3, 3), stride=2, padding=1, rng=cx.Rng(0))
    >>> conv(jnp.ones((5, 32, 32, 3))).shape
    (5, 16, 16, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sequence[int],
        *,
        rng: Rng,
        stride: int | Sequence[int] = 1,
        padding: PaddingLike = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        super().__init__(in_features, out_features, kernel_size, stride, padding, dilation, groups)
        self._draw(rng, bias, dtype, weight_init, bias_init, transposed=False)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = with_features(self, x, self._in_features)
        check_fits("this Conv", x, least_input(self._spans, self._padding))
        return _convolve(
            x,
            resharded(self.weight[...]),
            vector_of(self.bias),
            self._padding,
            self._dilation,
            self._groups,
            stride=self._stride,
        )


class ConvTranspose(_Convolution):
    """The transpose of the `Conv` with the same options, so a stride makes the result larger.

    `weight` has the shape `(in_features, out_features // groups, *kernel_size)`. A strided `Conv`
    maps several sizes to one; `output_padding` is added to the least of them.

    >>> up = cx.nn.ConvTranspose(8, 3, (4, 4), stride=2, padding=1, rng=cx.Rng(0))
    >>> up(jnp.ones((5, 16, 16, 8))).shape
    (5, 32, 32, 3)
    """

    output_padding = Setting[Shape]()

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sequence[int],
        *,
        rng: Rng,
        stride: int | Sequence[int] = 1,
        padding: PaddingLike = 0,
        output_padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        super().__init__(in_features, out_features, kernel_size, stride, padding, dilation, groups)
        self._output_padding = per_axis("output_padding", output_padding, len(self._spans), 0)
        limits = tuple(map(max, self._stride, self._dilation))
        if any(n >= limit for n, limit in zip(self._output_padding, limits, strict=True)):
            raise ValueError(
                f"output_padding must be below the larger of stride and dilation, {limits}, but "
                f"it is {output_padding!r}."
            )
        self._draw(rng, bias, dtype, weight_init, bias_init, transposed=True)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = with_features(self, x, self._in_features)
        axes = zip(self._spans, self._padding, self._output_padding, strict=True)
        padding = tuple(
            (span - 1 - before, span - 1 - after + extra) for span, (before, after), extra in axes
        )
        # n entries, spread out by the stride, have a length of (n - 1) * stride + 1.
        lengths = zip(least_input(self._spans, padding), self._stride, strict=True)
        check_fits("this ConvTranspose", x, tuple(math.ceil((n - 1) / s) + 1 for n, s in lengths))
        weight = _transposed(resharded(self.weight[...]), self._groups)
        return _convolve(
            x,
            weight,
            vector_of(self.bias),
            padding,
            self._dilation,
            self._groups,
            spread=self._stride,
        )


def _padding(padding: PaddingLike, spans: Shape, stride: Shape) -> Padding:
    if not isinstance(padding, str):
        axes = padding if isinstance(padding, Sequence) else [padding] * len(spans)
        pairs: Any = [tuple(x) if isinstance(x, Sequence) else (x, x) for x in axes]
        are_counts = all(len(x) == 2 and all(is_integer(n, 0) for n in x) for x in pairs)
        if len(pairs) != len(spans) or not are_counts:
            raise ValueError(
                f"padding must be an integer from 0 up, or a tuple of {len(spans)} such or of "
                f"pairs (before, after), one for each spatial axis. It is {padding!r}."
            )
        return tuple((int(before), int(after)) for before, after in pairs)
    if padding.lower() == "valid":  # JAX and Flax write these in capitals.
        return ((0, 0),) * len(spans)
    if padding.lower() != "same":
        raise ValueError(f"padding must be 'same', 'valid' or numbers, not {padding!r}.")
    # With a stride, libraries disagree on which end gets the zeros, and PyTorch raises too.
    if max(stride) > 1:
        raise ValueError(
            f"padding='same' needs a stride of 1, not {stride}. Give numbers, such as "
            f"padding={tuple((span - 1) // 2 for span in spans)}."
        )
    return tuple(((span - 1) // 2, span // 2) for span in spans)


def _shortest(padding: Padding) -> Shape | Padding:
    before, after = zip(*padding, strict=True)
    return before if before == after else padding


@functools.partial(jax.jit, static_argnames="groups", inline=True)
def _transposed(weight: jax.Array, groups: int) -> jax.Array:
    """The kernel mirrored, and with the inputs and outputs of each group swapped."""
    inputs, outputs, *kernel_size = weight.shape
    grouped = weight.reshape(groups, inputs // groups, outputs, *kernel_size)
    swapped = grouped.swapaxes(1, 2).reshape(groups * outputs, inputs // groups, *kernel_size)
    return jnp.flip(swapped, range(2, weight.ndim))


@functools.partial(
    jax.jit, static_argnames=("padding", "dilation", "groups", "stride", "spread"), inline=True
)
def _convolve(
    x: jax.Array,
    weight: jax.Array,
    bias: Vector | None,
    padding: Padding,
    dilation: Shape,
    groups: int,
    stride: Shape | None = None,
    spread: Shape | None = None,
) -> jax.Array:
    rank, dtype = weight.ndim - 2, jnp.result_type(x, weight)
    leading, spatial = x.shape[: -rank - 1], x.shape[-rank - 1 : -1]
    # The leading axes become one, which is sharded along all of their mesh axes.
    spec = spec_of(x)[: len(leading)]
    merged = (
        sharding_for(x, mesh_axes(spec) or None, *spec_of(x)[len(leading) :]) if any(spec) else None
    )
    batch = x.reshape(math.prod(leading), *spatial, x.shape[-1], out_sharding=merged).astype(dtype)
    features_last = (0, rank + 1, *range(1, rank + 1))
    layouts = lax.ConvDimensionNumbers(features_last, tuple(range(rank + 2)), features_last)
    y = lax.conv_general_dilated(
        batch,
        weight.astype(dtype),
        stride or (1,) * rank,
        padding,
        spread,
        dilation,
        layouts,
        groups,
    )
    apart = sharding_for(y, *spec, *spec_of(y)[1:]) if any(spec) else None
    return plus_bias(y.reshape(*leading, *y.shape[1:], out_sharding=apart), bias)
