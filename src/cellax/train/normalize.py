"""`Normalize`: a running offset and scale for observations, returns or advantages."""

import numbers
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.arguments.checks import check_array, check_flag
from cellax.arguments.training import check_normalize
from cellax.base.messages import check_unmasked, shown
from cellax.base.warning import warn
from cellax.core.cell import Cell
from cellax.core.kinds import State
from cellax.train.statistics import BatchStatistics
from cellax.transforms.jit.jit import jit
from cellax.trees.module import Module

_AVERAGES = {"meanstd": ("mean", "var"), "perc": ("low", "high"), "none": ()}


class Normalize(Module):
    """Moving statistics of a stream of batches, as an offset and a scale with no gradient.

    Args:
        impl: "meanstd" (mean and standard deviation), "perc" (the low percentile and the distance
            to the high one) or "none" (0 and 1).
        shape: The trailing axes, over which the statistics are per feature.
        rate: The weight of each new batch. None weighs all entries equally ("meanstd" only).
        limit: The least scale.
        perclo: The low percentile.
        perchi: The high percentile.
        debias: Whether to correct for the averages having started at 0.
        axis_name: The axis of a `vmap` or `shard_map` whose members together hold the batch.

    >>> norm = cx.Normalize("meanstd")
    >>> offset, scale = norm(jnp.array([1.0, 5.0, jnp.nan]), update=True)
    >>> print(offset, scale, norm.normalize(7.0))
    3.0 2.0 2.0
    """

    # The two averages, by `impl`. Each is debiased already if that was asked for.
    mean: State
    var: State
    low: State
    high: State

    def __init__(
        self,
        impl: str,
        *,
        shape: int | Sequence[int] = (),
        rate: float | None = 0.01,
        limit: float = 1e-8,
        perclo: float = 5.0,
        perchi: float = 95.0,
        debias: bool = True,
        axis_name: Hashable = None,
    ) -> None:
        check_normalize(impl, list(_AVERAGES), shape, rate, limit, perclo, perchi)
        check_flag("debias", debias, "whether to correct for the start at 0")
        self._impl, self._limit, self._debias = impl, float(limit), debias
        self._rate = None if rate is None else float(rate)
        self._percents = (float(perclo), float(perchi))
        self._shape = (int(shape),) if isinstance(shape, numbers.Integral) else tuple(shape)  # type: ignore[arg-type]
        if min(self._shape, default=0) < 0:
            raise ValueError(f"shape must have sizes from 0 up, not {shape!r}.")
        self._dtype, self._axis_name = jnp.result_type(float), axis_name
        if impl != "none":
            for name in _AVERAGES[impl]:
                setattr(self, name, State(jnp.zeros(self._shape, self._dtype)))
            # The average of the constant 1 or, with no rate, the number of entries seen.
            self.weight = State(jnp.zeros(self._shape, self._dtype))
            # The rounding errors of those three cells, kept so that small steps still add up.
            self.rounding = State(jnp.zeros((3, *self._shape), self._dtype))

    def __call__(self, x: ArrayLike, update: bool | jax.Array) -> tuple[jax.Array, jax.Array]:
        """Updates with `x` if asked, and returns `stats()`."""
        if isinstance(update, jax.Array):
            self.update(x, mask=update)
            return self.stats()
        check_flag("update", update, "whether to take in x")
        if update:
            self.update(x)
        return self.stats()

    def stats(self) -> tuple[jax.Array, jax.Array]:
        """`(offset, scale)`, each of the shape `shape`."""
        if self._impl == "none":
            return jnp.zeros(self._shape, self._dtype), jnp.ones(self._shape, self._dtype)
        offset, other = (getattr(self, name)[...] for name in _AVERAGES[self._impl])
        scale = jnp.sqrt(jnp.maximum(other, 0)) if self._impl == "meanstd" else other - offset
        return offset, jnp.maximum(jnp.where(self.weight[...] > 0, scale, 1), self._limit)

    def normalize(self, x: ArrayLike) -> jax.Array:
        """`(x - offset) / scale`."""
        x, offset, scale = self._aligned(x)
        return (x - offset) / scale

    def denormalize(self, y: ArrayLike) -> jax.Array:
        """`y * scale + offset`."""
        check_array("y", y)
        y, offset, scale = self._aligned(y)
        return y * scale + offset

    def update(self, x: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Takes in a batch, but for entries that are not finite or whose `mask` is False.

        `mask` has one entry for each row of features, or else broadcasts to the shape of `x`.
        """
        if isinstance(mask, str) or (callable(mask) and not isinstance(mask, Cell)):
            warn(f"mask takes an array of bools. It got {shown(mask)}, which counts as one bool.")
        x = self._checked(x)
        if jnp.iscomplexobj(x):
            raise TypeError("Normalize takes real values. Split complex ones into two features.")
        check_unmasked("mask", mask)
        mask = jnp.asarray(True if mask is None else mask, bool)
        if mask.shape == x.shape[: x.ndim - len(self._shape)]:
            mask = mask.reshape(mask.shape + (1,) * len(self._shape))
        try:
            mask = jnp.broadcast_to(mask, x.shape)
        except ValueError:
            raise ValueError(
                f"A mask of shape {mask.shape} does not fit x of shape {x.shape}."
            ) from None
        if self._impl != "none":
            self._take_in(x, mask)

    @jit
    def _take_in(self, x: jax.Array, mask: jax.Array) -> None:
        x = jax.lax.stop_gradient(x).astype(self._dtype)
        valid = mask & jnp.isfinite(x)
        batch = BatchStatistics(x, valid, _batch_axes(x, self._shape), self._axis_name)
        cells = [*(getattr(self, name) for name in _AVERAGES[self._impl]), self.weight]
        old, rounding = jnp.stack([cell[...] for cell in cells]), self.rounding[...]
        first, _, weight = old

        # `gain` is what the batch adds to the weight, and `share` its part in the new averages.
        if self._rate is None:
            gain = batch.count.astype(self._dtype)
            share = gain / jnp.maximum(weight + gain, 1)
        else:
            gain = self._rate * (1 - weight - rounding[2])
            share = (
                self._rate / (weight + gain) if self._debias else jnp.full_like(gain, self._rate)
            )

        if self._impl == "meanstd":
            mean, var = batch.moments()
            distance = mean - first - rounding[0]
            # The variance of a mixture, which needs no difference of large squares.
            targets = jnp.stack([mean, var + (1 - share) * distance * distance])
        else:
            targets = jnp.stack(batch.percentiles(self._percents))

        share = share[None]
        step = jnp.concatenate([share * (targets - old[:2] - rounding[:2]), gain[None]]) + rounding
        new = old + step
        error = step - (new - old)
        # Where a batch outweighs a large old average, `old + step` would lose the batch's digits.
        new = new.at[:2].set(
            jnp.where(share > 0.5, (1 - share) * old[:2] + share * targets, new[:2])
        )
        error = error.at[:2].set(jnp.where(share > 0.5, 0, error[:2]))
        is_accepted = ((batch.count > 0) & jnp.isfinite(new).all(axis=0))[None]
        for cell, value in zip(cells, jnp.where(is_accepted, new, old), strict=True):
            cell[...] = value
        self.rounding[...] = jnp.where(is_accepted, error, rounding)

    def _checked(self, x: ArrayLike) -> jax.Array:
        check_array("x", x)
        check_unmasked("x", x)
        x = jnp.asarray(x)
        if x.shape[max(x.ndim - len(self._shape), 0) :] != self._shape:
            raise ValueError(
                f"This Normalize has shape={self._shape}, so x must end in those axes, but its "
                f"shape is {x.shape}."
            )
        return x

    def _aligned(self, x: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
        x = self._checked(x)
        (offset, scale), axes = self.stats(), _batch_axes(x, self._shape)
        return x, jnp.expand_dims(offset, axes), jnp.expand_dims(scale, axes)


def _batch_axes(x: jax.Array, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(range(x.ndim - len(shape)))
