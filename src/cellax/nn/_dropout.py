"""Dropout."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.arguments.layers import as_array, check_rng, checked_rate
from cellax.base.numerics import widened
from cellax.core.kinds import Rng, State
from cellax.nn._arrays import sharding_for, spec_of
from cellax.nn._settings import Adjustable, Checks, Setting, is_training


class Dropout(Adjustable):
    """In training, zeroes each entry with probability `rate` and scales up the others.

    It keeps `rng`, and draws one key from it for each call. For a schedule or a sweep, `rate` may
    be a scalar `State`. That is kept as the cell `rate`, and is clipped to [0, 1] at each read.
    A call needs `train`, unless it goes through `view(training=...)`.

    >>> print(cx.nn.Dropout(0.5, rng=cx.Rng(0))(jnp.ones(3), train=False))
    [1. 1. 1.]
    """

    training: bool | None = None
    rate = Setting[Any]()
    _cx_checks: ClassVar[Checks] = {"rate": checked_rate}

    def __init__(self, rate: float | State, *, rng: Rng) -> None:
        self._rate = checked_rate(rate)
        check_rng(rng)
        self.rng = rng

    def __call__(self, x: ArrayLike, *, train: bool | None = None) -> jax.Array:
        train, x = is_training(self, train), as_array("x", x)
        fixed = self._rate if isinstance(self._rate, float) else None
        if not train or fixed == 0:
            return x
        if fixed == 1:
            return jnp.zeros_like(x)
        if not callable(self.rng):
            raise TypeError("A snapshot cannot draw keys. Call the live model, or use cx.pure.")
        # Without a sharding, each device would draw the mask of the whole batch.
        sharding = sharding_for(x, *spec_of(x)) if any(spec_of(x)) else None
        share: ArrayLike
        divisor: ArrayLike
        if not isinstance(self._rate, float):
            share = jnp.clip(1 - widened(self._rate[...]), 0, 1)
            # At a rate of 1 nothing is kept, but a division by 0 would make the gradient NaN.
            divisor = jnp.where(share == 0, 1, share).astype(jnp.result_type(x, 1.0))
        else:
            share = divisor = 1 - self._rate
        kept = jax.random.bernoulli(self.rng(), share, x.shape, out_sharding=sharding)
        return jnp.where(kept, x / divisor, 0)
