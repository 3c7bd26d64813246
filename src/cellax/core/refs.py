"""Whole reads and writes of a `jax.Ref`, which is all that cellax ever does to one."""

import contextlib
import enum
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.ad import zeros_like_aval

from cellax.core import private_jax

Ref = Any  # A `jax.Ref`, or a tracer of one.

# With the default kind, JAX repeats a write when it rematerialises.
NO_GRADIENT = "no_grad_no_remat"


class Use(enum.Flag):
    """What a program does to a ref."""

    NONE = 0
    READ = enum.auto()
    WRITE = enum.auto()
    ADD = enum.auto()
    DRAW = enum.auto()  # A key is taken from an `Rng`.
    CHANGE = WRITE | ADD | DRAW


zeros_of = zeros_like_aval  # Keeps the sharding and the weak type.
_MARK = re.compile(r"cellax_use(\d+)")


def marked(use: Use) -> contextlib.AbstractContextManager[None]:
    """Says what the accesses inside amount to, since each is a whole read or write."""
    return jax.named_scope(f"cellax_use{use.value}")


def mark_of(eqn: Any) -> Use | None:
    match = _MARK.search(str(eqn.source_info.name_stack))
    return Use(int(match[1])) if match else None


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_inexact(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jnp.inexact)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_explicit(aval: Any) -> bool:
    """Whether an array's sharding is part of its type."""
    return bool(aval.sharding.mesh.explicit_axes)


def same_bits(a: Any, b: Any) -> bool:
    """Whether two values are known to be the same. NaN equals NaN."""
    if a is b or is_traced(a) or is_traced(b):
        return a is b
    a, b = (np.asarray(private_jax.buffer_of(x)) for x in (a, b))
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def zeros_for(fn: Callable[..., Any], *args: Any) -> Any:
    """Zeros of the types that `fn` returns, which is not run."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(zeros_of, traced.out_avals))


def is_direct(ref: Ref) -> bool:
    """Whether we may work on the buffer: JAX's own eager access donates it, even to read."""
    return private_jax.is_eager() and not is_traced(ref)


def create(value: jax.Array, kind: str | None) -> Ref:
    private_jax.verify()
    if kind == NO_GRADIENT:
        value = _stop_gradient(value)
    if private_jax.is_eager():
        mesh = jax.sharding.get_mesh()
        if not mesh.empty and not isinstance(value.sharding, jax.NamedSharding):
            value = jax.device_put(value, jax.NamedSharding(mesh, jax.P()))
        elif not value.committed:
            # A step's results are committed. If its inputs were not, it would compile twice.
            value = jax.device_put(value, value.sharding)
    return jax.new_ref(value, kind=kind)


def load(ref: Ref) -> jax.Array:
    if is_direct(ref):
        held = private_jax.held_array(ref)
        return _copier(held.sharding)(held)
    return ref[...]


def store(ref: Ref, value: jax.Array) -> None:
    """Writes a value that has the ref's shape and dtype."""
    if is_direct(ref):
        adopt(ref, placed_copy(ref, value))
    else:
        ref[...] = _stop_gradient(value) if jax.typeof(ref).kind == NO_GRADIENT else value


def store_all(targets: Sequence[Ref], values: Sequence[jax.Array]) -> None:
    """Writes every value or, if one cannot be placed, none."""
    if all(map(is_direct, targets)):
        copies = [placed_copy(ref, value) for ref, value in zip(targets, values, strict=True)]
        for ref, copy in zip(targets, copies, strict=True):
            adopt(ref, copy)
    else:
        for ref, value in zip(targets, values, strict=True):
            store(ref, value)


def zeros_like(ref: Ref) -> jax.Array:
    with marked(Use.NONE):
        return jnp.zeros_like(load(ref))


def placed_copy(ref: Ref, value: jax.Array) -> jax.Array:
    """A copy of `value` that lies where the ref does."""
    sharding = private_jax.held_array(ref).sharding
    if not isinstance(value, jax.Array) or value.sharding != sharding:
        value = jax.device_put(value, sharding)
    copy = _copier(sharding)(value)
    return copy if copy.committed else jax.device_put(copy, sharding)  # Under `disable_jit`.


def adopt(ref: Ref, value: jax.Array) -> None:
    """Makes `value`, which nobody else may hold, the ref's buffer."""
    setattr(*private_jax.buffer_slot(ref), private_jax.buffer_of(value))


def _stop_gradient(value: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(value) if is_traced(value) and is_inexact(value.dtype) else value


@functools.lru_cache(maxsize=256)
def _copier(sharding: jax.sharding.Sharding) -> Any:
    def copy_cell(value: jax.Array) -> jax.Array:
        return value.copy()

    return jax.jit(copy_cell, out_shardings=sharding)
