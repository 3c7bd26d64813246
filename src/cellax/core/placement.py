"""Where arrays lie: moving them, and the shardings that follow from another cell's."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

Sharding = jax.sharding.Sharding


def place(value: Any, sharding: Sharding) -> jax.Array:
    """`value` on `sharding`. Across processes, each must hold the same value."""
    is_local = not isinstance(value, jax.Array) or value.is_fully_addressable
    if sharding.is_fully_addressable or not is_local:
        return jax.device_put(value, sharding)
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        bits = place(jax.random.key_data(value), sharding)
        return jax.random.wrap_key_data(bits, dtype=value.dtype)
    return jax.make_array_from_callback(
        value.shape, sharding, np.asarray(value).__getitem__, value.dtype
    )


def following(leader: Sharding, leader_shape: tuple[int, ...], shape: tuple[int, ...]) -> Sharding:
    """The sharding for an array that goes with another: the same, on the trailing axes that match.

    So a history of a parameter, or one member of it, is split as it is, and a counter is not.
    """
    if shape == leader_shape or leader.num_devices == 1:
        return leader
    if not isinstance(leader, jax.NamedSharding):
        raise TypeError(f"Optimiser state follows only a NamedSharding, not {leader}.")
    common = max(n for n in range(len(shape) + 1) if n == 0 or shape[-n:] == leader_shape[-n:])
    if not common:
        return leader.update(spec=jax.P())
    spec = [*leader.spec, *[None] * (len(leader_shape) - len(leader.spec))]
    return leader.update(spec=jax.P(*[None] * (len(shape) - common), *spec[-common:]))


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """The mesh axes that a `PartitionSpec`, or one entry of it, names."""
    if isinstance(entry, tuple | jax.P):
        return tuple(axis for part in entry for axis in mesh_axes(part))
    return () if entry is None else (entry,)


def without_axes(spec: Any, dropped: Any) -> Any:
    return jax.P(
        *(tuple(a for a in mesh_axes(entry) if a not in dropped) or None for entry in spec)
    )


def varying_axes(aval: Any) -> frozenset[Any]:
    """Inside `shard_map`: the mesh axes along which devices may hold different values."""
    return aval.manual_axis_type.varying


def as_type(value: jax.Array, aval: Any) -> jax.Array:
    """`value` with the explicit sharding of `aval`, and varying wherever that does."""
    given = jax.typeof(value)
    if tuple(given.sharding.spec) != tuple(aval.sharding.spec) or (
        given.sharding.mesh.empty
        and aval.sharding.mesh.explicit_axes
        and isinstance(value, jax.core.Tracer)
    ):
        value = jax.sharding.reshard(value, aval.sharding)
    lacking = varying_axes(aval) - varying_axes(given)
    return jax.lax.pcast(value, tuple(sorted(lacking, key=str)), to="varying") if lacking else value


def varying_type(aval: Any, axes: Iterable[Any]) -> Any:
    varying = varying_axes(aval) | set(axes)
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(varying=varying))
