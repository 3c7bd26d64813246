"""XLA's figures for steps that fit a budget only in pieces. Nothing runs."""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from jax.experimental import topologies

import cellax as cx
from benchmarks.memory.models import LongAttention, SmallGpt, by_label

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.append(str(EXAMPLES))
from llama import Config, Llama  # noqa: E402

SMOLLM2 = Config(49152, 576, 1536, 30, 9, 3, 1e-5, 1e5, None)
LLAMA_3_8B = Config(128256, 4096, 14336, 32, 32, 8, 1e-5, 5e5, None)


class Training(cx.Module):
    def __init__(self, model: Any) -> None:
        self.model, self.opt = model, cx.Optimizer(model, optax.adamw(1e-3))

    def __call__(self, batch: jax.Array) -> jax.Array:
        return self.opt.minimize(self.model.loss, batch)


class Gradient(cx.Module):
    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, batch: jax.Array) -> dict[str, jax.Array]:
        return cx.grad(self.model.loss, wrt=self.model)(batch)


class FineTuning(cx.Module):
    """Adam on all weights, which stay in float32."""

    def __init__(self, config: Config, dtype: str, is_tied: bool) -> None:
        self.model, self.dtype = Llama(config, cx.Rng(0)), dtype
        sizes = config.hidden_size, config.vocab_size
        self.head = None if is_tied else cx.nn.Linear(*sizes, bias=False, rng=cx.Rng(1))
        self.opt = cx.Optimizer([self.model, self.head], optax.adam(1e-4))

    def logits(self, tokens: jax.Array) -> jax.Array:
        model, head = cx.view((self.model, self.head), dtype=self.dtype)
        x = model.layers(model.embed_tokens(tokens), jnp.arange(len(tokens)))
        return head(model.norm(x)) if head else model.logits(x)

    def loss(self, tokens: jax.Array) -> jax.Array:
        logits = cx.vmap(self.logits)(tokens[:, :-1])
        return by_label(logits.astype(jnp.float32), tokens[:, 1:]).mean()

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.opt.minimize(self.loss, tokens)


class Goal(NamedTuple):
    build: Callable[[], Any]
    shape: tuple[int, ...]
    dtype: str
    memory: str
    cards: int = 1


GOALS = {
    "gpt": Goal(lambda: Training(SmallGpt()), (8, 257), "int32", "64MiB"),
    "attention": Goal(lambda: Gradient(LongAttention()), (4096, 64), "float32", "64MiB"),
    "smollm2": Goal(lambda: FineTuning(SMOLLM2, "float32", True), (1, 2049), "int32", "1GiB"),
    "llama": Goal(
        lambda: FineTuning(LLAMA_3_8B, "bfloat16", False), (8, 32769), "int32", "56GB", 8
    ),
}


def cards(count: int) -> jax.sharding.Mesh:
    card = (EXAMPLES / "h100.txtpb").read_text()
    found = topologies.get_topology_desc(
        platform="cuda", target_config=card, topology=f"1x1x{count}"
    )
    return jax.sharding.Mesh(np.array(found.devices), ("data",), (jax.sharding.AxisType.Auto,))


def along_last_axis(path: str, cell: cx.Cell) -> P:
    return P(*[None] * (cell.ndim - 1), "data") if cell.ndim else P()


def report(name: str, is_for_gpu: bool) -> None:
    goal = GOALS[name]
    with jax.set_mesh(cards(goal.cards)) if is_for_gpu else contextlib.nullcontext():
        model = cx.lazy(goal.build, along_last_axis if is_for_gpu else None)
        batch = jax.ShapeDtypeStruct(
            goal.shape, goal.dtype, sharding=P("data") if is_for_gpu else None
        )
        step = cx.jit(model, memory=goal.memory)
        print(f"{name}: {cx.inspect(step, batch).plan}")
        memory = step.lower(batch).compile().memory_analysis()
    print(
        f"Cells and arguments take {memory.argument_size_in_bytes / 1e9:.3g} GB more.", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(GOALS)} (default: all)")
    parser.add_argument("--h100", action="store_true", help="compile for H100s; needs no GPU")
    options = parser.parse_args()
    for name in options.names or [n for n, g in GOALS.items() if options.h100 or g.cards == 1]:
        report(name, options.h100)
