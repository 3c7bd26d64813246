"""Attention by cuDNN's fused kernel, which never holds all the scores."""

import functools
from typing import NoReturn

import jax
import jax.numpy as jnp

from cellax.base.types import Arrays
from cellax.nn._arrays import sharding_for, spec_of


@functools.partial(jax.jit, static_argnames="causal", inline=True)
def fused_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    seen: jax.Array | None,
    bias: jax.Array | None,
    causal: bool,
) -> jax.Array:
    """Three arrays are `(..., length, heads, width)`, and two broadcast to `(..., heads, T, S)`.

    With a `bias` there is always a `seen`.
    """
    if query.dtype != key.dtype or query.dtype not in (jnp.bfloat16, jnp.float16):
        raise TypeError(
            "implementation='cudnn' needs inputs and weights that are all bfloat16 or all float16, "
            f"but the queries are {query.dtype} and the keys {key.dtype}. Cast the inputs, and "
            "call cx.view(model, dtype=jnp.bfloat16)."
        )
    arrays = [query, key, value, *(x for x in (seen, bias) if x is not None)]
    attend, batch = functools.partial(_on_one_device, causal), spec_of(query)[:-3]
    if not (mesh := jax.typeof(query).sharding.mesh).explicit_axes:
        return attend(*arrays)
    # JAX has no rule for this kernel on explicit axes, so each device runs it on its own rows.
    specs = tuple(
        jax.P(*(axes if size > 1 else None for axes, size in zip(batch, x.shape, strict=False)))
        for x in arrays
    )
    arrays = jax.sharding.reshard(arrays, [sharding_for(query, *spec) for spec in specs])
    options = {"mesh": mesh, "axis_names": set(mesh.explicit_axes), "check_vma": False}
    return jax.shard_map(attend, in_specs=specs, out_specs=specs[0], **options)(*arrays)


def _on_one_device(
    causal: bool,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    seen: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    leading, lengths = query.shape[:-3], (query.shape[-3], key.shape[-3])

    def flat(x: jax.Array) -> jax.Array:
        if x.shape[:-3] != leading:  # The gradient of a shared context is summed in float32.
            x = jnp.broadcast_to(x.astype(jnp.float32), (*leading, *x.shape[-3:])).astype(x.dtype)
        return x.reshape(-1, *x.shape[-3:])

    mask = None
    if seen is not None:
        # A query that sees nothing is shown every key, which keeps it finite, and is zeroed below.
        is_blind = ~seen.any(-1, keepdims=True)
        is_shared = all(size == 1 for size in seen.shape[:-3])
        last = (1 if bias is None else query.shape[-2], *lengths)
        shape = (*(seen.shape[:-3] if is_shared else leading), *last)
        mask = jnp.broadcast_to(seen | is_blind, shape).reshape(-1, *last)
        if bias is not None:
            bias = jnp.broadcast_to(bias if is_shared else _without_gradient(bias), shape)
            limit = float(jnp.finfo(query.dtype).max)
            bias = jnp.clip(bias, -limit, limit).astype(query.dtype).reshape(mask.shape)
    try:
        y = jax.nn.dot_product_attention(
            flat(query),
            flat(key),
            flat(value),
            bias,
            mask,
            is_causal=causal,
            implementation="cudnn",
        ).reshape(query.shape)
    except RuntimeError as error:
        error.add_note(
            "This MultiheadAttention has implementation='cudnn', which needs an NVIDIA GPU and "
            "sizes that cuDNN supports. Without that option it runs anywhere."
        )
        raise
    return y if seen is None else jnp.where(is_blind.swapaxes(-2, -3), 0, y)


@jax.custom_jvp
def _without_gradient(bias: jax.Array) -> jax.Array:
    return bias


@_without_gradient.defjvp
def _refuse_gradient(primals: Arrays, tangents: Arrays) -> NoReturn:
    # Some versions of JAX would give zeros for it.
    raise TypeError(
        "implementation='cudnn' gives bias a gradient only if it and mask are the same for the "
        "whole batch. Leave out implementation, or use jax.lax.stop_gradient(bias)."
    )
