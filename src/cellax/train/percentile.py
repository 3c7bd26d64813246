"""Percentiles without a sort: a search over the floats' bit patterns, one counting pass a bit."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def percentiles(
    x: jax.Array, valid: jax.Array, count: jax.Array, percents: Sequence[float]
) -> jax.Array:
    """NumPy's linearly interpolated percentiles of the valid entries of each feature of `x`.

    `count`, the valid entries per feature, has the trailing shape of `x`. The result has a row
    of that shape for each percent, and means nothing where the count is 0.
    """
    axes = tuple(range(x.ndim - count.ndim))
    bits = 8 * x.dtype.itemsize
    top = jnp.asarray(2**bits - 1, f"uint{bits}")
    codes = jnp.where(valid, _encode(x), top)
    positions = [_position(count, percent, x.dtype) for percent in percents]
    ranks = [rank for rank, _ in positions]

    def count_where(mask: jax.Array) -> jax.Array:
        return jnp.sum(mask, axes, dtype=jnp.int32)

    def settle_bit(
        _: int, carry: tuple[jax.Array, list[jax.Array]]
    ) -> tuple[jax.Array, list[jax.Array]]:
        bit, found = carry
        below = [count_where(codes < jnp.expand_dims(code | bit, axes)) for code in found]
        return bit >> 1, [
            jnp.where(n <= rank, code | bit, code)
            for n, rank, code in zip(below, ranks, found, strict=True)
        ]

    zeros = jnp.zeros_like(count, top.dtype)
    _, found = lax.fori_loop(0, bits, settle_bit, (top ^ (top >> 1), [zeros] * len(percents)))

    results = []
    for code, (rank, fraction) in zip(found, positions, strict=True):
        above = codes > jnp.expand_dims(code, axes)
        next_code = jnp.min(jnp.where(above, codes, top), axes, initial=top)
        is_repeated = count_where(~above) > rank + 1
        low = _decode(code, x.dtype)
        high = jnp.where(is_repeated | (rank + 1 >= count), low, _decode(next_code, x.dtype))
        results.append(low + fraction * (high - low))
    return jnp.stack(results)


def _position(count: jax.Array, percent: float, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """The whole and the fractional part of `(count - 1) * percent / 100`."""
    # Hundreds apart, for float32 has too few digits for a large count and its fraction.
    hundreds, rest = jnp.divmod(jnp.maximum(count - 1, 0), 100)
    whole, part = divmod(percent, 1)
    small = hundreds.astype(dtype) * part + rest.astype(dtype) * percent / 100
    rank = hundreds * int(whole) + jnp.floor(small).astype(count.dtype)
    return jnp.minimum(rank, jnp.maximum(count - 1, 0)), small - jnp.floor(small)


def _encode(x: jax.Array) -> jax.Array:
    """Unsigned integers in the order of the floats."""
    bits = 8 * x.dtype.itemsize
    raw = lax.bitcast_convert_type(x, f"uint{bits}")
    sign = jnp.asarray(2 ** (bits - 1), raw.dtype)
    return jnp.where(raw >= sign, ~raw, raw | sign)


def _decode(code: jax.Array, dtype: jnp.dtype) -> jax.Array:
    sign = jnp.asarray(2 ** (8 * code.dtype.itemsize - 1), code.dtype)
    return lax.bitcast_convert_type(jnp.where(code >= sign, code ^ sign, ~code), dtype)
