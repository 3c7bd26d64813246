"""A Llama-style language model, with the paths of its published weights, and a decoder for it."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cellax as cx

# Entries of `config.json` that change what a model computes, and what this one implements.
IMPLEMENTED = {
    "model_type": ["llama"],
    "tie_word_embeddings": [True],
    "hidden_act": ["silu", "swish"],
    "rope_type": ["default", "linear", "llama3"],
    "partial_rotary_factor": [None, 1],
    "rope_interleaved": [None, False],
    "attention_bias": [None, False],
    "mlp_bias": [None, False],
    "attention_dropout": [None, 0],
    "sliding_window": [None],
    "quantization_config": [None],
}
# What `transformers` takes for an entry that is left out.
DEFAULTS = {
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "eos_token_id": 2,
}
# The files beside a model's weights and `config.json` that `transformers` reads.
COMPANIONS = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
]


@dataclasses.dataclass(frozen=True)
class Config:
    """The entries of a model's `config.json` that matter here."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int | tuple[int, ...] | None
    rope_stretch: float | tuple[float, ...] = 1.0  # What each of RoPE's frequencies is divided by.

    @classmethod
    def from_folder(cls, folder: Path) -> "Config":
        path = folder / "config.json"
        entries = read_entries(path)
        for name, values in IMPLEMENTED.items():
            if entries.get(name) not in values:
                raise ValueError(
                    f"{path} has {name} = {json.dumps(entries.get(name))}, but this example "
                    f"implements only {' or '.join(map(json.dumps, values))}. Use another model."
                )
        try:
            entries["rope_stretch"] = rope_stretch(entries)
            config = cls(**{field.name: entries[field.name] for field in dataclasses.fields(cls)})
        except KeyError as error:
            raise ValueError(f"{path} lacks the entry {error}. Fetch it again.") from error
        if entries.get("head_dim") not in (None, config.head_size):
            raise ValueError(
                f"{path} has head_dim = {entries['head_dim']}, but this example implements only "
                f"hidden_size / num_attention_heads, {config.head_size}. Use another model."
            )
        return config

    @property
    def end_tokens(self) -> tuple[int, ...]:
        ends = self.eos_token_id
        return (ends,) if isinstance(ends, int) else ends or ()

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


def read_entries(path: Path) -> dict[str, Any]:
    """A `config.json` with its defaults, in one form for every version of `transformers`."""
    try:
        entries = DEFAULTS | json.loads(path.read_bytes())
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object ({error}). Fetch it again.") from error
    rope = entries.get("rope_scaling") or entries.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError(f"{path} has RoPE for each kind of layer, which this example lacks.")
    entries |= {"rope_type": rope.get("type", "default")} | rope
    if entries.get("num_key_value_heads") is None:
        entries["num_key_value_heads"] = entries.get("num_attention_heads")
    if isinstance(entries["eos_token_id"], list):
        entries["eos_token_id"] = tuple(entries["eos_token_id"])
    return entries


def rope_stretch(entries: dict[str, Any]) -> float | tuple[float, ...]:
    if entries["rope_type"] == "default":
        return 1.0
    if entries["rope_type"] == "linear":
        return entries["factor"]
    # Llama 3 lowers only the frequencies that complete few turns within its original context.
    half = entries["hidden_size"] // entries["num_attention_heads"] // 2
    context = entries.get("original_max_position_embeddings") or entries["max_position_embeddings"]
    turns = context * entries["rope_theta"] ** (-np.arange(half) / half) / (2 * np.pi)
    bounds = entries["low_freq_factor"], entries["high_freq_factor"]
    return tuple((1 / np.interp(turns, bounds, [1 / entries["factor"], 1])).tolist())


class Cache(cx.Module):
    """One layer's keys and values, as (heads, positions, features)."""

    def __init__(self, config: Config, length: int) -> None:
        shape = (config.num_key_value_heads, length, config.head_size)
        self.keys, self.values = cx.State(jnp.zeros(shape)), cx.State(jnp.zeros(shape))

    def __call__(self, keys: jax.Array, values: jax.Array, positions: jax.Array) -> Any:
        for cell, new in ((self.keys, keys), (self.values, values)):
            cell[...] = jax.lax.dynamic_update_slice_in_dim(cell[...], new, positions[0], axis=1)
        return self.keys[...], self.values[...]


def rotate(x: jax.Array, positions: jax.Array, theta: float, stretch: Any = 1.0) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.outer(positions, theta ** (-jnp.arange(half) / half) / jnp.array(stretch))[None]
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
    """Causal grouped-query attention: several query heads share one head of keys and values."""
    grouped = q.reshape(len(k), -1, *q.shape[1:])
    scores = jnp.einsum("hgtd,hsd->hgts", grouped, k) / q.shape[-1] ** 0.5
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))  # For the softmax.
    visible = jnp.arange(k.shape[1])[None] <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible[None, None], scores, -jnp.inf)).astype(v.dtype)
    return jnp.einsum("hgts,hsd->thgd", weights, v).reshape(len(positions), -1)


def linear(inputs: int, outputs: int, rng: cx.Rng) -> cx.nn.Linear:
    return cx.nn.Linear(inputs, outputs, rng=rng, bias=False)


class Attention(cx.Module):
    def __init__(self, config: Config, rng: cx.Rng) -> None:
        self.config, width = config, config.hidden_size
        shared = config.num_key_value_heads * config.head_size
        self.q_proj, self.o_proj = linear(width, width, rng), linear(width, width, rng)
        self.k_proj, self.v_proj = linear(width, shared, rng), linear(width, shared, rng)

    def __call__(self, x: jax.Array, positions: jax.Array, cache: Cache | None) -> jax.Array:
        q, k, v = (
            project(x).reshape(len(x), -1, self.config.head_size).swapaxes(0, 1)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        theta, stretch = self.config.rope_theta, self.config.rope_stretch
        q, k = (rotate(part, positions, theta, stretch) for part in (q, k))
        if cache is not None:
            k, v = cache(k, v, positions)
        return self.o_proj(attend(q, k, v, positions))


class Mlp(cx.Module):
    def __init__(self, config: Config, rng: cx.Rng) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = linear(width, inner, rng), linear(width, inner, rng)
        self.down_proj = linear(inner, width, rng)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(cx.Module):
    def __init__(self, config: Config, rng: cx.Rng) -> None:
        self.self_attn, self.mlp = Attention(config, rng), Mlp(config, rng)
        self.input_layernorm = cx.nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.post_attention_layernorm = cx.nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)

    def __call__(self, x: jax.Array, positions: jax.Array, cache: Cache | None = None) -> jax.Array:
        x = x + self.self_attn(self.input_layernorm(x), positions, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(cx.Module):
    def __init__(self, config: Config, rng: cx.Rng) -> None:
        self.config = config
        self.embed_tokens = cx.nn.Embed(config.vocab_size, config.hidden_size, rng=rng)
        self.layers = cx.LayerScan(lambda: Layer(config, rng), config.num_hidden_layers)
        self.norm = cx.nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)

    @staticmethod
    def from_folder(folder: Path) -> "Llama":
        config = Config.from_folder(folder)
        model = cx.lazy(lambda: Llama(config, cx.Rng(0)))
        whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        # Some files also hold the tied head, which must then equal the embedding.
        tree = {"model": model, "lm_head": model.embed_tokens}
        # The file has `model.layers.0.…` in bfloat16, in which small Adam steps would vanish.
        cx.load(index if index.exists() and not whole.exists() else whole, tree, cast=True)
        return model

    def to_folder(self, folder: Path, source: Path) -> None:
        """Writes the model for `transformers`, with the tokenizer and settings in `source`."""
        cx.save(folder / "model.safetensors", {"model": self}, unstack=True)
        entries = json.loads((source / "config.json").read_bytes())
        # Without this, `transformers` would round the weights to the published dtype.
        entries["dtype"] = entries["torch_dtype"] = self.norm.weight.dtype.name
        (folder / "config.json").write_text(json.dumps(entries, indent=2) + "\n")
        for name in COMPANIONS:
            if (source / name).exists():
                shutil.copyfile(source / name, folder / name)

    def logits(self, x: jax.Array) -> jax.Array:
        return jnp.inner(self.norm(x), self.embed_tokens.weight[...])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The logits after each token of one sequence."""
        return self.logits(self.layers(self.embed_tokens(tokens), jnp.arange(len(tokens))))


class Decoder(cx.Module):
    """Greedy generation, from the layers' weights as they are now.

    It unstacks the layers, because a scan would copy each layer's weights and cache out of the
    stack for every token.
    """

    def __init__(self, model: Llama, length: int) -> None:
        self.model, self.length, self.position = model, length, cx.State(0)
        self.layers = model.layers.unstack()
        self.caches = [Cache(model.config, length) for _ in self.layers]

    @cx.jit
    def feed(self, tokens: jax.Array) -> jax.Array:
        """Takes in more tokens, and returns the likeliest next one, as an array of one."""
        x, positions = self.model.embed_tokens(tokens), self.position[...] + jnp.arange(len(tokens))
        for layer, cache in zip(self.layers, self.caches, strict=True):
            x = layer(x, positions, cache)
        self.position.addupdate(len(tokens))
        return self.model.logits(x[-1:]).argmax(-1)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        if not prompt or len(prompt) + count > self.length:
            raise ValueError(f"The prompt needs from 1 to {self.length - count} tokens.")
        self.position[...] = 0
        tokens = [jnp.array(prompt)]
        for _ in range(count):
            tokens.append(self.feed(tokens[-1]))
        return [int(token[0]) for token in jax.device_get(tokens[1:])]
