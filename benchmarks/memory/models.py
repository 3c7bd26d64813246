"""The models of the benchmarks of `jit(memory=)`. `wrap(i, block)` adds checkpoints by hand."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import cellax as cx

Wrap = Callable[[int, Callable[..., jax.Array]], Callable[..., jax.Array]]
DEPTH, WIDTH, HEADS, VOCABULARY = 12, 128, 4, 256
by_label = optax.softmax_cross_entropy_with_integer_labels


def each_checkpointed(_: int, block: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return cx.checkpoint(block)


def unwrapped(_: int, block: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return block


class Block(cx.Module):
    def __init__(self, rng: cx.Rng, width: int = WIDTH) -> None:
        self.norms = [cx.nn.LayerNorm(width), cx.nn.LayerNorm(width)]
        self.attention = cx.nn.MultiheadAttention(width, HEADS, rng=rng)
        self.up = cx.nn.Linear(width, 4 * width, rng=rng)
        self.down = cx.nn.Linear(4 * width, width, rng=rng)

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


class SmallGpt(cx.Module):
    """Most of its memory goes into the logits. With `rows`, it cuts those by hand."""

    def __init__(self, rows: int | None = None) -> None:
        rng, self.rows = cx.Rng(0), rows
        self.embed, self.head = cx.nn.Embed(32000, 64, rng=rng), cx.nn.Linear(64, 32000, rng=rng)
        self.blocks = [Block(rng, 64) for _ in range(4)]

    @staticmethod
    def batch() -> jax.Array:
        return jax.random.randint(jax.random.key(0), (8, 257), 0, 32000)

    def loss(self, tokens: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        x, labels = self.embed(tokens[:, :-1]), tokens[:, 1:]
        for i, block in enumerate(self.blocks):
            x = wrap(i, block)(x)
        if not self.rows:
            return by_label(self.head(x), labels).mean()
        options: dict[str, Any] = {"batch_size": self.rows, "reduce": "mean", "remat": True}
        mean = cx.smap(lambda x, label: by_label(self.head(x), label), **options)
        return mean(x.reshape(-1, 64), labels.ravel())


class LongAttention(cx.Module):
    """Most of its memory goes into the scores. With `rows`, it cuts those by hand."""

    def __init__(self, rows: int | None = None) -> None:
        self.attention, self.rows = cx.nn.MultiheadAttention(64, HEADS, rng=cx.Rng(0)), rows

    @staticmethod
    def batch() -> jax.Array:
        return jax.random.normal(jax.random.key(0), (4096, 64))

    def loss(self, x: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        if not self.rows:
            return jnp.mean(wrap(0, lambda x: self.attention(x, causal=True))(x) ** 2)
        times = jnp.arange(len(x))

        def attend(queries: jax.Array, at: jax.Array) -> jax.Array:
            return self.attention(queries, x, mask=times <= at[:, None])

        blocks = x.reshape(-1, self.rows, 64), times.reshape(-1, self.rows)
        return jnp.mean(cx.smap(attend, remat=True)(*blocks) ** 2)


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
