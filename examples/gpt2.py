"""GPT-2 in our layers. Its published kernels are transposed, and some are fused."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import cellax as cx

# Entries of `config.json` that change what a model computes, and their usual values.
IMPLEMENTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


class Attention(cx.Module):
    def __init__(self, width: int, heads: int, rng: cx.Rng) -> None:
        self.heads = heads
        self.q, self.k, self.v, self.c_proj = (
            cx.nn.Linear(width, width, rng=rng) for _ in range(4)
        )
        self.pattern, self.per_head = cx.nn.Identity(), cx.nn.Identity()  # For capture and patch.

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = (part(x).reshape(len(x), self.heads, -1) for part in (self.q, self.k, self.v))
        scores = jnp.einsum("thd,shd->hts", q, k) / q.shape[-1] ** 0.5
        pattern = self.pattern(jax.nn.softmax(scores, where=jnp.tri(len(x), dtype=bool)[None]))
        return self.c_proj(self.per_head(jnp.einsum("hts,shd->thd", pattern, v)).reshape(x.shape))


class Mlp(cx.Module):
    def __init__(self, width: int, rng: cx.Rng) -> None:
        self.c_fc = cx.nn.Linear(width, 4 * width, rng=rng)
        self.c_proj = cx.nn.Linear(4 * width, width, rng=rng)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(jax.nn.gelu(self.c_fc(x), approximate=True))


class Block(cx.Module):
    def __init__(self, width: int, heads: int, eps: float, rng: cx.Rng) -> None:
        self.ln_1, self.attn = cx.nn.LayerNorm(width, eps=eps), Attention(width, heads, rng)
        self.ln_2, self.mlp = cx.nn.LayerNorm(width, eps=eps), Mlp(width, rng)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt2(cx.Module):
    """The model without dropout. `config` has the entries of its `config.json`."""

    def __init__(self, config: dict, rng: cx.Rng) -> None:
        for name, value in IMPLEMENTED.items():
            if config.get(name, value) != value:
                raise ValueError(f"{name} is {config[name]!r}, but this example needs {value!r}.")
        width, heads, eps = config["n_embd"], config["n_head"], config["layer_norm_epsilon"]
        self.wte = cx.nn.Embed(config["vocab_size"], width, rng=rng)
        self.wpe = cx.nn.Embed(config["n_positions"], width, rng=rng)
        self.h = cx.LayerScan(lambda: Block(width, heads, eps, rng), config["n_layer"])
        self.ln_f = cx.nn.LayerNorm(width, eps=eps)

    @staticmethod
    def from_folder(folder: Path) -> "Gpt2":
        config = json.loads((folder / "config.json").read_bytes())
        model = cx.lazy(lambda: Gpt2(config, cx.Rng(0)))
        cx.load(
            folder / "model.safetensors",
            model,
            convert=to_our_layout,
            rename=lambda name: name.removeprefix("transformer."),
        )
        return model

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The logits after each token of one sequence."""
        return self.logits(self.h(self.wte(tokens) + self.wpe(jnp.arange(len(tokens)))))

    def logits(self, x: jax.Array) -> jax.Array:
        return jnp.inner(self.ln_f(x), self.wte.weight[...])


def to_our_layout(name: str, array: np.ndarray) -> np.ndarray | dict[str, np.ndarray]:
    if name.endswith((".attn.bias", ".attn.masked_bias")):  # This is the causal mask.
        return {}
    if name.endswith(("c_attn.weight", "c_fc.weight", "c_proj.weight")):  # Stored as (in, out).
        array = array.T
    if ".c_attn." in name:
        parts = zip("qkv", np.split(array, 3), strict=True)
        return {name.replace("c_attn", letter): part for letter, part in parts}
    return array
