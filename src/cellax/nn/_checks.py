"""Checks and broadcasting that the layers share."""

import numbers

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.core.kinds import Rng


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not (isinstance(size, numbers.Integral) and int(size) >= 1):
            raise ValueError(f"{name} must be an integer from 1 up, not {size!r}.")


def check_rng(rng: object) -> None:
    if not isinstance(rng, Rng):
        raise TypeError(
            f"rng must be a cx.Rng, not a {type(rng).__name__}. Pass cx.Rng(seed_or_key)."
        )


def check_mode(layer: object, train: object) -> None:
    if isinstance(train, jax.core.Tracer):
        raise TypeError(
            f"{type(layer).__name__} needs train as a Python bool. Under jit, pass "
            "static_argnames='train'."
        )


def with_features(layer: object, x: ArrayLike, features: int) -> jax.Array:
    x = jnp.asarray(x)
    if x.shape[-1:] != (features,):
        raise ValueError(
            f"This {type(layer).__name__} takes {features} features on the last axis, but x has "
            f"shape {x.shape}."
        )
    return x


def along_features(vector: jax.Array, x: jax.Array) -> jax.Array:
    """`vector` with the rank of `x`, so that layers also work with rank promotion turned off."""
    return jnp.expand_dims(vector, tuple(range(x.ndim - 1)))
