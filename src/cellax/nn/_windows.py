"""The sizes of the windows that convolutions and pools slide over the spatial axes."""

from collections.abc import Sequence

import jax

from cellax.arguments.layers import is_integer
from cellax.base.types import Shape

Padding = tuple[tuple[int, int], ...]  # Before and after each spatial axis.


def window_sizes(name: str, sizes: Sequence[int]) -> Shape:
    if not (isinstance(sizes, Sequence) and sizes and all(is_integer(n, 1) for n in sizes)):
        raise ValueError(
            f"{name} must be a tuple of integers from 1 up, one for each spatial axis, such as "
            f"(3,) for sequences or (3, 3) for images. It is {sizes!r}."
        )
    return tuple(map(int, sizes))


def per_axis(name: str, value: int | Sequence[int], rank: int, least: int) -> Shape:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank or not all(is_integer(n, least) for n in values):
        raise ValueError(
            f"{name} must be an integer from {least} up, or a tuple of {rank} such, one for each "
            f"spatial axis. It is {value!r}."
        )
    return tuple(map(int, values))


def spatial_shape(owner: str, x: jax.Array, rank: int) -> Shape:
    if x.ndim <= rank:
        raise ValueError(
            f"{owner} needs x with {rank} spatial axes and then the features, but x has shape "
            f"{x.shape}."
        )
    return x.shape[-rank - 1 : -1]


def check_fits(owner: str, x: jax.Array, least: Shape) -> None:
    if any(n < m for n, m in zip(spatial_shape(owner, x, len(least)), least, strict=True)):
        raise ValueError(
            f"With this padding, {owner} needs spatial axes of at least {least} before the "
            f"features, but x has shape {x.shape}. Pass a larger x, or change padding."
        )


def least_input(spans: Shape, padding: Padding) -> Shape:
    """The smallest input in which one window fits."""
    return tuple(max(span - sum(pad), 1) for span, pad in zip(spans, padding, strict=True))
