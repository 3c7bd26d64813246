"""Shardings: moving arrays to them, and deriving one from another."""

import contextlib
from collections.abc import Container, Hashable, Iterable
from typing import Any

import jax
import numpy as np

from cellax.base.types import Aval, DType, Shape
from cellax.private_jax import internals

Sharding = jax.sharding.Sharding
WIDE = frozenset(map(np.dtype, ["int64", "uint64", "float64", "complex128"]))


def keeping(dtype: DType) -> contextlib.AbstractContextManager[object]:
    """A block in which JAX does not narrow values of this dtype, even if x64 is off."""
    return (
        jax.enable_x64(True)
        if dtype in WIDE and not jax.enable_x64.value and internals.is_eager()
        else contextlib.nullcontext()
    )


def put(value: Any, sharding: Sharding) -> jax.Array:
    """`value` on `sharding`. Across processes, each must hold the same value."""
    is_local = not isinstance(value, jax.Array) or value.is_fully_addressable
    if sharding.is_fully_addressable or not is_local:
        with keeping(value.dtype if isinstance(value, jax.Array) else None):
            return jax.device_put(value, sharding)
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        bits = put(jax.random.key_data(value), sharding)
        return jax.random.wrap_key_data(bits, dtype=value.dtype)
    return jax.make_array_from_callback(
        value.shape, sharding, np.asarray(value).__getitem__, value.dtype
    )


def following(source: Sharding, source_shape: Shape, shape: Shape) -> Sharding:
    """The sharding for an array of `shape`: that of `source`, on the trailing axes that match.

    So a history of a parameter, or one row of it, is split like the parameter. A counter is not.
    """
    if shape == source_shape:
        return source
    if not isinstance(source, jax.NamedSharding):
        if source.num_devices == 1:
            return source
        raise TypeError(f"Optimiser state follows only a NamedSharding, not {source}.")
    common = max(n for n in range(len(shape) + 1) if n == 0 or shape[-n:] == source_shape[-n:])
    if not common:
        return source.update(spec=jax.P())
    spec = [*source.spec, *[None] * (len(source_shape) - len(source.spec))]
    return source.update(spec=jax.P(*[None] * (len(shape) - common), *spec[-common:]))


def everywhere(sharding: Sharding) -> Sharding:
    """Replicated over the devices of `sharding`."""
    return following(sharding, (0,), ()).with_memory_kind("device")


def automatic_mesh(mesh: jax.sharding.Mesh) -> jax.sharding.Mesh:
    types = (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    return jax.sharding.Mesh(mesh.devices, mesh.axis_names, types)


def automatic(sharding: Any) -> Sharding:
    """The same sharding on automatic axes, where it is no part of an array's type."""
    is_named = isinstance(sharding, jax.NamedSharding)
    return sharding.update(mesh=automatic_mesh(sharding.mesh)) if is_named else sharding


def mesh_axes(entry: object) -> tuple[Hashable, ...]:
    """The mesh axes that a `PartitionSpec`, or one entry of it, names."""
    if isinstance(entry, tuple | jax.P):
        return tuple(axis for part in entry for axis in mesh_axes(part))
    return () if entry is None else (entry,)


def without_axes(spec: jax.P, dropped: Container[Hashable]) -> jax.P:
    return jax.P(
        *(tuple(a for a in mesh_axes(entry) if a not in dropped) or None for entry in spec)
    )


def varying_axes(aval: Aval) -> frozenset[Hashable]:
    """Inside `shard_map`: the mesh axes along which devices may hold different values."""
    return aval.manual_axis_type.varying


def as_type(value: jax.Array, aval: Aval) -> jax.Array:
    """`value` with the memory and explicit sharding of `aval`, and varying wherever that does."""
    given = jax.typeof(value)
    if given.memory_space != aval.memory_space:
        value = jax.device_put(value, aval.memory_space)
    if tuple(given.sharding.spec) != tuple(aval.sharding.spec) or (
        given.sharding.mesh.empty
        and aval.sharding.mesh.explicit_axes
        and isinstance(value, jax.core.Tracer)
    ):
        value = jax.sharding.reshard(value, aval.sharding)
    lacking = varying_axes(aval) - varying_axes(given)
    return jax.lax.pcast(value, tuple(sorted(lacking, key=str)), to="varying") if lacking else value


def varying_type(aval: Aval, axes: Iterable[Hashable]) -> Aval:
    varying = varying_axes(aval) | set(axes)
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(varying=varying))
