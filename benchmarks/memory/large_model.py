"""XLA's figures for the step of a model of 7B parameters on 64 H100s. It needs no GPU."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from jax.experimental import topologies

import cellax as cx

DEVICES, LAYERS, WIDTH, HEADS, HIDDEN, WORDS, TOKENS = 64, 32, 4096, 32, 11008, 32000, 4096
MICROBATCHES, QUERIES = 4, 256
CARD = Path(__file__).parents[2] / "examples/h100.txtpb"


def by_rows(x: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, P("data"))


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal attention, by blocks of queries, since cuDNN gives no figures with no GPU."""

    def block(start: jax.Array, q: jax.Array) -> tuple[jax.Array, jax.Array]:
        mask = jnp.arange(TOKENS) <= start + jnp.arange(QUERIES)[:, None]
        return start + QUERIES, by_rows(jax.nn.dot_product_attention(q, k, v, mask=mask))

    blocks = q.reshape(len(q), -1, QUERIES, *q.shape[2:]).swapaxes(0, 1)
    return cx.scan(block, jnp.int32(0), blocks, remat=1)[1].swapaxes(0, 1).reshape(q.shape)


class Block(cx.Module):
    def __init__(self, rng: cx.Rng) -> None:
        self.norms = [cx.nn.RMSNorm(WIDTH), cx.nn.RMSNorm(WIDTH)]
        self.qkv = cx.nn.Linear(WIDTH, 3 * WIDTH, bias=False, rng=rng)
        self.out = cx.nn.Linear(WIDTH, WIDTH, bias=False, rng=rng)
        self.up = cx.nn.Linear(WIDTH, 2 * HIDDEN, bias=False, rng=rng)
        self.down = cx.nn.Linear(HIDDEN, WIDTH, bias=False, rng=rng)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = by_rows(self.qkv(self.norms[0](x))).reshape(*x.shape[:2], 3 * HEADS, -1)
        x = by_rows(x + self.out(attend(*jnp.split(heads, 3, 2)).reshape(x.shape)))
        gate, value = jnp.split(by_rows(self.up(self.norms[1](x))), 2, -1)
        return by_rows(x + self.down(jax.nn.silu(gate) * value))


class Net(cx.Module):
    def __init__(self, rng: cx.Rng) -> None:
        self.embedding = cx.nn.Embed(WORDS, WIDTH, rng=rng)
        self.blocks = cx.LayerScan(lambda: Block(rng), LAYERS, remat=1)
        self.head = cx.nn.Linear(WIDTH, WORDS, bias=False, rng=rng)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return by_rows(self.head(self.blocks(by_rows(self.embedding(tokens)))))


class Learner(cx.Module):
    def __init__(self) -> None:
        self.net = Net(cx.Rng(0))
        self.opt = cx.Optimizer(self.net, optax.adam(1e-4))

    def loss(self, tokens: jax.Array) -> jax.Array:
        logits = cx.view(self.net, dtype=jnp.bfloat16)(tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @cx.jit
    def train(self, tokens: jax.Array) -> jax.Array:
        return self.opt.minimize(self.loss, tokens, microbatch=DEVICES)


def along_last_axis(path: str, cell: cx.Cell) -> P:
    return P(*[None] * (cell.ndim - 1), "data") if cell.ndim else P()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    cluster = topologies.get_topology_desc(
        platform="cuda", target_config=CARD.read_text(), topology=f"1x{DEVICES // 8}x8"
    )
    with jax.set_mesh(jax.sharding.Mesh(np.array(cluster.devices), ("data",))):
        learner = cx.lazy(Learner, along_last_axis)
        shape = (DEVICES * MICROBATCHES, TOKENS + 1)
        tokens = jax.ShapeDtypeStruct(shape, "int32", sharding=P("data"))
        print(cx.inspect(learner.train, tokens).summary())
        memory = Learner.train.lower(learner, tokens).compile().memory_analysis()
    print(f"Cells and tokens on each device: {memory.argument_size_in_bytes / 1e9:.2f} GB")
    print(f"Temporaries on each device: {memory.temp_size_in_bytes / 1e9:.1f} GB")
