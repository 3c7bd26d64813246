"""A training step of ResNet-18, against the same model in Flax NNX's layers."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import Run, check_same, race
from examples.resnet import DEPTHS, Block, Config, ResNet

BATCH, SIZE, CLASSES = 8, 64, 10
CONFIG = Config(CLASSES, DEPTHS["resnet18"], width=64, size=SIZE, mean=[0] * 3, std=[1] * 3)
TX = optax.sgd(1e-3, momentum=0.9)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def in_cellax(model: ResNet, x: jax.Array, labels: jax.Array) -> Run:
    opt = cx.Optimizer(model, TX)

    @cx.jit
    def step(x: jax.Array, labels: jax.Array) -> jax.Array:
        return opt.minimize(lambda: cross_entropy(model(x, train=True), labels))

    return functools.partial(step, x, labels)


class NnxConvNorm(nnx.Module):
    """A convolution and a batch norm. The kernel is that of `source`, in Flax's own layout."""

    def __init__(self, source: cx.nn.Conv, stride: int) -> None:
        outputs, inputs, size, _ = source.weight.shape
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            kernel_init=lambda *_: source.weight[...].transpose(2, 3, 1, 0),
            rngs=nnx.Rngs(0),
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=nnx.Rngs(0))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x), use_running_average=False)


class NnxBlock(nnx.Module):
    def __init__(self, source: Block) -> None:
        self.first = NnxConvNorm(source.conv1, 2 if source.downsample else 1)
        self.second = NnxConvNorm(source.conv2, 1)
        self.shortcut = NnxConvNorm(source.downsample[0], 2) if source.downsample else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


class NnxResNet(nnx.Module):
    def __init__(self, source: ResNet) -> None:
        blocks = [*source.layer1, *source.layer2, *source.layer3, *source.layer4]
        self.stem = NnxConvNorm(source.conv1, 2)
        self.blocks = nnx.Sequential(*map(NnxBlock, blocks))
        self.head = nnx.Linear(
            *source.fc.weight.shape[::-1],
            kernel_init=lambda *_: source.fc.weight[...].T,
            bias_init=lambda *_: source.fc.bias[...],
            rngs=nnx.Rngs(0),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.head(self.blocks(x).mean((1, 2)))


def in_nnx(net: NnxResNet, x: jax.Array, labels: jax.Array) -> Run:
    """`jit_partial` with donation."""

    def step(net: NnxResNet, opt: nnx.Optimizer, x: jax.Array, labels: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(lambda net: cross_entropy(net(x), labels), graph=False)(
            net
        )
        opt.update(net, grads)
        return loss

    opt = nnx.Optimizer(net, TX, wrt=nnx.Param)
    return functools.partial(
        nnx.jit_partial(step, net, opt, donate_argnums=0, graph=False), x, labels
    )


def resnet_step() -> Iterator[Row]:
    random = np.random.default_rng(0)
    x = jnp.asarray(random.normal(size=(BATCH, SIZE, SIZE, 3)), jnp.float32)
    labels = jnp.asarray(random.integers(CLASSES, size=BATCH))
    model = ResNet(CONFIG, cx.Rng(0))
    net = NnxResNet(model)
    steps = {"cellax": in_cellax(model, x, labels), "Flax NNX": in_nnx(net, x, labels)}
    check_same({name: [step() for _ in range(3)] for name, step in steps.items()}, 1e-3)
    means = model.bn1.running_mean[...], net.stem.norm.mean[...]
    check_same(dict(zip(steps, means, strict=True)), 1e-2)
    yield race(steps, calls=1, rounds=31).row("A training step of ResNet-18", "Flax NNX", 1)


BENCHMARKS = [resnet_step]
