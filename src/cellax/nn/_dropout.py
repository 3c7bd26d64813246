"""Dropout."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.arguments.layers import as_array, check_python_bool, check_range, check_rng
from cellax.core.kinds import Rng
from cellax.nn._arrays import sharding_for, spec_of
from cellax.trees.module import Module


class Dropout(Module):
    """In training, zeroes each entry with probability `rate` and scales up the others.

    It keeps `rng`, and draws one key from it for each call.

    >>> print(cx.nn.Dropout(0.5, rng=cx.Rng(0))(jnp.ones(3), train=False))
    [1. 1. 1.]
    """

    def __init__(self, rate: float, *, rng: Rng) -> None:
        check_range("rate", rate, 1)
        check_rng(rng)
        self._rate = float(rate)
        self.rng = rng

    def __call__(self, x: ArrayLike, *, train: bool) -> jax.Array:
        check_python_bool(self, "train", train)
        x = as_array("x", x)
        if not train or self._rate == 0:
            return x
        if self._rate == 1:
            return jnp.zeros_like(x)
        if not callable(self.rng):
            raise TypeError("A snapshot cannot draw keys. Call the live model, or use cx.pure.")
        # Without a sharding, each device would draw the mask of the whole batch.
        sharding = sharding_for(x, *spec_of(x)) if any(spec_of(x)) else None
        kept = jax.random.bernoulli(self.rng(), 1 - self._rate, x.shape, out_sharding=sharding)
        return jnp.where(kept, x / (1 - self._rate), 0)
