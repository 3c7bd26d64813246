"""SmolLM2's decoding in float32, against `transformers` and against pure JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llama import Config, Decoder, attend, rotate

import cellax as cx
from benchmarks.common.table import HEADER
from benchmarks.common.timing import race
from benchmarks.llm.check import COUNT, check_published, published, their_tokens

CACHE = 4096


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def pure_step(config: Config, weights: Any, state: Any, token: jax.Array) -> tuple[Any, jax.Array]:
    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps) * gain

    (embedding, final, layers), (position, caches), new = weights, state, []
    x, positions = embedding[token], position[None]
    for w, (keys, values) in zip(layers, caches, strict=True):
        h = norm(x, w["input_layernorm.weight"])
        q, k, v = (
            jnp.inner(h, w[f"self_attn.{n}_proj.weight"]).reshape(-1, 1, config.head_size)
            for n in "qkv"
        )
        q, k = (rotate(part, positions, config.rope_theta) for part in (q, k))
        new.append(
            [
                jax.lax.dynamic_update_slice_in_dim(c, row, position, 1)
                for c, row in ((keys, k), (values, v))
            ]
        )
        x += jnp.inner(attend(q, *new[-1], positions), w["self_attn.o_proj.weight"])
        h = norm(x, w["post_attention_layernorm.weight"])
        h = jax.nn.silu(jnp.inner(h, w["mlp.gate_proj.weight"])) * jnp.inner(
            h, w["mlp.up_proj.weight"]
        )
        x += jnp.inner(h, w["mlp.down_proj.weight"])
    return (position + 1, new), jnp.inner(norm(x, final), embedding).argmax(-1)


def by_hand(decoder: Decoder) -> Callable[[jax.Array], jax.Array]:
    model, layers = decoder.model, [cx.read(cx.cells(layer)) for layer in decoder.layers]
    weights = (model.embed_tokens.weight[...], model.norm.weight[...], layers)
    state = (decoder.position[...], [[c.keys[...], c.values[...]] for c in decoder.caches])

    def feed(token: jax.Array) -> jax.Array:
        nonlocal state
        state, token = pure_step(model.config, weights, state, token)
        return token

    return feed


def run() -> bool:
    ours, theirs, prompt = published()
    check_published(ours, theirs, prompt)
    short, long = Decoder(ours, 64), Decoder(ours, CACHE)
    runs = {
        "cellax": lambda: short.generate(prompt, COUNT),
        "transformers": lambda: their_tokens(theirs, prompt),
    }
    times = race(runs, calls=1, rounds=7)
    print("  " + ", ".join(f"{name} {COUNT / times.median(name):.1f} tokens/s" for name in runs))
    feeds, token = {"cellax": long.feed, "by hand": by_hand(long)}, jnp.array(prompt[:1])
    np.testing.assert_array_equal(
        *([feed(jnp.array([t])) for t in prompt] for feed in feeds.values())
    )
    per_token = race({name: functools.partial(feed, token) for name, feed in feeds.items()}, 4, 15)
    print(f"  temporaries for one token: {cx.inspect(long.feed, token).temp_bytes / 1e6:.1f} MB")
    rows = [
        times.row(f"Decoding {COUNT} tokens", "transformers", 1),
        per_token.row(f"A token with a cache of {CACHE}", "by hand", 1.2),
    ]
    print(HEADER, *rows, sep="\n")
    return not any(row.missed for row in rows)
