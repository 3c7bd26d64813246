"""The models of the benchmarks of `jit(memory=)`. `wrap(i, block)` adds checkpoints by hand."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import cellax as cx

Wrap = Callable[[int, Callable[..., jax.Array]], Callable[..., jax.Array]]
DEPTH, WIDTH, HEADS, VOCABULARY = 12, 128, 4, 256


def unwrapped(_: int, block: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return block


class Block(cx.Module):
    def __init__(self, rng: cx.Rng) -> None:
        self.norms = [cx.nn.LayerNorm(WIDTH), cx.nn.LayerNorm(WIDTH)]
        self.attention = cx.nn.MultiheadAttention(WIDTH, HEADS, rng=rng)
        self.up = cx.nn.Linear(WIDTH, 4 * WIDTH, rng=rng)
        self.down = cx.nn.Linear(4 * WIDTH, WIDTH, rng=rng)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norms[0](x), causal=True)
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x))))


class Transformer(cx.Module):
    """With `scan`, its blocks are a `LayerScan` with those options."""

    def __init__(self, scan: dict[str, Any] | None = None) -> None:
        rng = cx.Rng(0)
        self.embed = cx.nn.Embed(VOCABULARY, WIDTH, rng=rng)
        if scan is None:
            self.blocks: Any = [Block(rng) for _ in range(DEPTH)]
        else:
            self.blocks = [cx.LayerScan(lambda: Block(rng), DEPTH, **scan)]
        self.head = cx.nn.Linear(WIDTH, VOCABULARY, rng=rng)

    @staticmethod
    def batch() -> jax.Array:
        return jax.random.randint(jax.random.key(0), (8, 257), 0, VOCABULARY)

    def loss(self, tokens: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        x = self.embed(tokens[:, :-1])
        for i, block in enumerate(self.blocks):
            x = wrap(i, block)(x)
        scores = jax.nn.log_softmax(self.head(x))
        return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()


class Convolutions(cx.Module):
    def __init__(self, before: int, after: int, rng: cx.Rng) -> None:
        self.convs = [cx.nn.Conv(n, after, (3, 3), padding=1, rng=rng) for n in (before, after)]
        self.norms = [cx.nn.GroupNorm(4, after, rank=2) for _ in range(2)]

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = jax.nn.silu(norm(conv(x)))
        return x


class UNet(cx.Module):
    """Two blocks at each of three sizes on the way down, and at two on the way up."""

    def __init__(self) -> None:
        rng = cx.Rng(0)
        before = (3, 16, 16, 32, 32, 64, 64 + 32, 32, 32 + 16, 16)
        after = (16, 16, 32, 32, 64, 64, 32, 32, 16, 16)
        self.blocks = [Convolutions(*sizes, rng) for sizes in zip(before, after, strict=True)]
        self.head = cx.nn.Conv(16, 3, (1, 1), rng=rng)

    @staticmethod
    def batch() -> jax.Array:
        return jax.random.normal(jax.random.key(0), (16, 64, 64, 3))

    def loss(self, pictures: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        x, skips = pictures, []
        for i, block in enumerate(self.blocks):
            if i in (2, 4):
                skips.append(x)
                x = cx.nn.avg_pool(x, (2, 2))
            if i in (6, 8):
                x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1)
            x = wrap(i, block)(x)
        return jnp.mean((self.head(x) - pictures) ** 2)
