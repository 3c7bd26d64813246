"""The agent's networks. Each computes in its weights' dtype, and gives float32."""

import itertools
import math

import jax
import jax.numpy as jnp
import optax

import cellax as cx

WIDTH, CHANNELS = 128, 16


def symlog(x: jax.Array) -> jax.Array:
    """Squashes large numbers, so that one set of settings serves tasks of any scale."""
    return jnp.sign(x) * jnp.log1p(abs(x))


def symexp(x: jax.Array) -> jax.Array:
    return jnp.sign(x) * jnp.expm1(abs(x))


class Activated(cx.Module):
    """A layer, a norm and an activation."""

    def __init__(self, layer: cx.nn.Linear | cx.nn.Conv | cx.nn.ConvTranspose) -> None:
        self.layer, self.norm = layer, cx.nn.RMSNorm(len(layer.bias), eps=1e-4)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.silu(self.norm(self.layer(x.astype(self.layer.weight.dtype))))


class Mlp(cx.Module):
    """One hidden layer. With `silent`, the output layer starts at zero."""

    def __init__(self, inputs: int, outputs: int, rng: cx.Rng, silent: bool = False) -> None:
        zeros = dict.fromkeys(["weight_init", "bias_init"], jax.nn.initializers.zeros)
        self.hidden = Activated(cx.nn.Linear(inputs, WIDTH, rng=rng))
        self.out = cx.nn.Linear(WIDTH, outputs, rng=rng, **(zeros if silent else {}))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(self.hidden(x)).astype(jnp.float32)


class TwoHot(cx.Module):
    """Predicts a number as a distribution over bins, so gradients do not grow with its scale."""

    BINS, LARGEST = 41, 10.0

    def __init__(self, inputs: int, rng: cx.Rng) -> None:
        self.net = Mlp(inputs, self.BINS, rng, silent=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        bins = jnp.linspace(-self.LARGEST, self.LARGEST, self.BINS)
        return symexp(jax.nn.softmax(self.net(x)) @ bins)

    def loss(self, x: jax.Array, *targets: jax.Array) -> jax.Array:
        """The sum of the cross-entropies. Each target is shared by the two bins around it."""
        position = (symlog(jnp.stack(targets)) / self.LARGEST).clip(-1, 1)
        distance = abs(((position + 1) / 2 * (self.BINS - 1))[..., None] - jnp.arange(self.BINS))
        return -(jax.nn.relu(1 - distance).sum(0) * jax.nn.log_softmax(self.net(x))).sum(-1)


class Vectors(cx.Module):
    """The encoder and the decoder for observations that are vectors."""

    def __init__(self, shape: tuple[int, ...], features: int, rng: cx.Rng) -> None:
        self.encoder, self.decoder = Mlp(*shape, WIDTH, rng), Mlp(features, *shape, rng)

    def target(self, observation: jax.Array) -> jax.Array:
        return symlog(observation)

    def encode(self, observation: jax.Array) -> jax.Array:
        return self.encoder(self.target(observation))

    def decode(self, features: jax.Array) -> jax.Array:
        return self.decoder(features)

    def loss(self, features: jax.Array, observation: jax.Array) -> jax.Array:
        return ((self.decode(features) - self.target(observation)) ** 2).sum(-1)


class Pictures(cx.Module):
    """The encoder and decoder for pictures. Convolutions halve them until no side exceeds 6."""

    def __init__(self, shape: tuple[int, ...], features: int, rng: cx.Rng) -> None:
        *self.sides, colours = shape
        halvings = max(1, math.ceil(math.log2(max(self.sides) / 6)))
        depths = [colours, *(CHANNELS * 2**i for i in range(halvings))]
        self.smallest = (*(math.ceil(side / 2**halvings) for side in self.sides), depths[-1])
        pairs, size = list(itertools.pairwise(depths)), math.prod(self.smallest)
        window = {"kernel_size": (3, 3), "stride": 2, "padding": 1, "rng": rng}
        self.down = [Activated(cx.nn.Conv(a, b, **window)) for a, b in pairs]
        self.embed = Activated(cx.nn.Linear(size, WIDTH, rng=rng))
        self.expand = Activated(cx.nn.Linear(features, size, rng=rng))
        *up, last = [cx.nn.ConvTranspose(b, a, output_padding=1, **window) for a, b in pairs[::-1]]
        self.up = [*map(Activated, up), last]

    def target(self, observation: jax.Array) -> jax.Array:
        return observation / 255

    def encode(self, observation: jax.Array) -> jax.Array:
        x = self.target(observation)
        for layer in self.down:
            x = layer(x)
        return self.embed(x.reshape(*x.shape[:-3], -1)).astype(jnp.float32)

    def decode(self, features: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(self.logits(features))

    def loss(self, features: jax.Array, observation: jax.Array) -> jax.Array:
        """Cross-entropy notices a small bright object much sooner than a squared error does."""
        each = optax.sigmoid_binary_cross_entropy(self.logits(features), self.target(observation))
        return each.sum((-3, -2, -1))

    def logits(self, features: jax.Array) -> jax.Array:
        x = self.expand(features).reshape(*features.shape[:-1], *self.smallest)
        for layer in self.up:
            x = layer(x)
        return x[..., : self.sides[0], : self.sides[1], :].astype(jnp.float32)
