"""Attention by cuDNN's fused kernel, which never holds all the scores."""

import functools

import jax
import jax.numpy as jnp

from cellax.nn._arrays import sharding_for, spec_of


@functools.partial(jax.jit, static_argnames="causal", inline=True)
def fused_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, seen: jax.Array | None, causal: bool
) -> jax.Array:
    """The first three are `(..., length, heads, width)`, and `seen` broadcasts to `(..., T, S)`."""
    if query.dtype != key.dtype or query.dtype not in (jnp.bfloat16, jnp.float16):
        raise TypeError(
            "implementation='cudnn' needs inputs and weights that are all bfloat16 or all float16, "
            f"but the queries are {query.dtype} and the keys {key.dtype}. Cast the inputs, and "
            "call cx.view(model, dtype=jnp.bfloat16)."
        )
    arrays = [query, key, value, *([] if seen is None else [seen])]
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
    causal: bool, query: jax.Array, key: jax.Array, value: jax.Array, seen: jax.Array | None = None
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
        rows = leading if any(size > 1 for size in seen.shape[:-2]) else seen.shape[:-2]
        mask = jnp.broadcast_to(seen | is_blind, (*rows, *lengths)).reshape(-1, 1, *lengths)
    try:
        y = jax.nn.dot_product_attention(
            flat(query), flat(key), flat(value), mask=mask, is_causal=causal, implementation="cudnn"
        ).reshape(query.shape)
    except RuntimeError as error:
        error.add_note(
            "This MultiheadAttention has implementation='cudnn', which needs an NVIDIA GPU and "
            "sizes that cuDNN supports. Without that option it runs anywhere."
        )
        raise
    return y if seen is None else jnp.where(is_blind[..., None], 0, y)
