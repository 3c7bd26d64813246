"""Statistics of one batch, made of sums alone, so that it may be spread over devices or members."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax


class BatchStatistics:
    """Statistics of the `valid` entries of `x`, over `axes` and a named axis. Results are per
    feature, and mean nothing for a feature whose `count` is 0."""

    def __init__(
        self, x: jax.Array, valid: jax.Array, axes: tuple[int, ...], axis_name: Hashable
    ) -> None:
        self.x, self.valid, self.axes, self.axis_name = x, valid, axes, axis_name
        self.count = self._total(valid)

    def _total(self, values: jax.Array) -> jax.Array:
        total = jnp.sum(values, self.axes, dtype=jnp.int32 if values.dtype == bool else None)
        return total if self.axis_name is None else lax.psum(total, self.axis_name)

    def _per_entry(self, per_feature: jax.Array) -> jax.Array:
        return jnp.expand_dims(per_feature, self.axes)

    def moments(self) -> tuple[jax.Array, jax.Array]:
        """The mean and the variance. A second pass corrects the rounding of the first."""

        def average(values: jax.Array) -> jax.Array:
            count = jnp.maximum(self.count, 1).astype(values.dtype)
            return self._total(jnp.where(self.valid, values, 0)) / count

        rough = average(self.x)
        centred = self.x - self._per_entry(rough)
        error = average(centred)
        return rough + error, jnp.maximum(average(centred * centred) - error * error, 0)

    def percentiles(self, percents: Sequence[float]) -> list[jax.Array]:
        """As in NumPy, but with no sort: it finds each bit of a result by counting entries."""
        dtype, bits = self.x.dtype, 8 * self.x.dtype.itemsize
        top = jnp.asarray(2**bits - 1, f"uint{bits}")
        codes = jnp.where(self.valid, _encode(self.x), top)
        ranks, fractions = zip(*(_position(self.count, p, dtype) for p in percents), strict=True)

        def decide_bit(code: jax.Array, bit: jax.Array, rank: jax.Array) -> jax.Array:
            below = self._total(codes < self._per_entry(code | bit))
            return jnp.where(below <= rank, code | bit, code)

        def decide_bits(found: list[jax.Array], bit: jax.Array) -> tuple[list[jax.Array], None]:
            return [decide_bit(c, bit, rank) for c, rank in zip(found, ranks, strict=True)], None

        zeros = [jnp.zeros_like(self.count, top.dtype)] * len(percents)
        each_bit = 1 << jnp.arange(bits, dtype=top.dtype)
        found, _ = lax.scan(decide_bits, zeros, each_bit, reverse=True)

        results = []
        for code, rank, fraction in zip(found, ranks, fractions, strict=True):
            above = codes > self._per_entry(code)
            following = jnp.min(jnp.where(above, codes, top), self.axes, initial=top)
            if self.axis_name is not None:
                following = lax.pmin(following, self.axis_name)
            next_is_same = (self._total(~above) > rank + 1) | (rank + 1 >= self.count)
            low = _decode(code, dtype)
            high = jnp.where(next_is_same, low, _decode(following, dtype))
            results.append(low + fraction * (high - low))
        return results


def _position(count: jax.Array, percent: float, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """The whole and the fractional part of `(count - 1) * percent / 100`."""
    # Split off the hundreds, since float32 has too few digits for a large count and its fraction.
    hundreds, rest = jnp.divmod(jnp.maximum(count - 1, 0), 100)
    whole, part = divmod(percent, 1)
    small = hundreds.astype(dtype) * part + rest.astype(dtype) * percent / 100
    rank = hundreds * int(whole) + jnp.floor(small).astype(count.dtype)
    return jnp.minimum(rank, jnp.maximum(count - 1, 0)), small - jnp.floor(small)


def _encode(x: jax.Array) -> jax.Array:
    """Maps floats to unsigned integers that sort in the same order."""
    bits = 8 * x.dtype.itemsize
    raw = lax.bitcast_convert_type(x, f"uint{bits}")
    sign = jnp.asarray(2 ** (bits - 1), raw.dtype)
    return jnp.where(raw >= sign, ~raw, raw | sign)


def _decode(code: jax.Array, dtype: jnp.dtype) -> jax.Array:
    sign = jnp.asarray(2 ** (8 * code.dtype.itemsize - 1), code.dtype)
    return lax.bitcast_convert_type(jnp.where(code >= sign, code ^ sign, ~code), dtype)
