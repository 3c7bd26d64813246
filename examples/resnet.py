"""ResNet-18 and ResNet-34, with the cell names of the files that `timm` publishes."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp

import cellax as cx

DEPTHS = {"resnet18": [2, 2, 2, 2], "resnet34": [3, 4, 6, 3]}


@dataclasses.dataclass(frozen=True)
class Config:
    classes: int
    depths: list[int]
    width: int
    size: int
    mean: list[float]
    std: list[float]

    @staticmethod
    def from_folder(folder: Path) -> "Config":
        path = folder / "config.json"
        entries = json.loads(path.read_text("utf-8"))
        architecture, options = entries.get("architecture"), entries.get("model_args", {})
        if architecture not in DEPTHS or options.keys() - {"layers"}:
            raise ValueError(
                f"{path} has architecture = {architecture} and model_args = {options}. Give a "
                f"plain {' or '.join(DEPTHS)} from timm."
            )
        try:
            inputs = entries["pretrained_cfg"]
            return Config(
                classes=entries["num_classes"],
                depths=options.get("layers", DEPTHS[architecture]),
                width=entries["num_features"] // 8,
                size=inputs["input_size"][-1],
                mean=inputs["mean"],
                std=inputs["std"],
            )
        except KeyError as error:
            raise ValueError(f"{path} lacks the entry {error}.") from None


def conv(inputs: int, outputs: int, size: int, stride: int, rng: cx.Rng) -> cx.nn.Conv:
    return cx.nn.Conv(
        inputs, outputs, (size, size), stride=stride, padding=size // 2, bias=False, rng=rng
    )


class Block(cx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rng: cx.Rng) -> None:
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride, rng), cx.nn.BatchNorm(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, rng), cx.nn.BatchNorm(outputs)
        self.downsample = None
        if stride > 1:
            self.downsample = [conv(inputs, outputs, 1, stride, rng), cx.nn.BatchNorm(outputs)]

    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        y = jax.nn.relu(self.bn1(self.conv1(x), train=train))
        y = self.bn2(self.conv2(y), train=train)
        if self.downsample:
            project, norm = self.downsample
            x = norm(project(x), train=train)
        return jax.nn.relu(x + y)


def stage(inputs: int, outputs: int, stride: int, depth: int, rng: cx.Rng) -> list[Block]:
    first = Block(inputs, outputs, stride, rng)
    return [first, *(Block(outputs, outputs, 1, rng) for _ in range(depth - 1))]


class ResNet(cx.Module):
    def __init__(self, config: Config, rng: cx.Rng) -> None:
        self.config = config
        width, depths = config.width, config.depths
        self.conv1, self.bn1 = conv(3, width, 7, 2, rng), cx.nn.BatchNorm(width)
        self.layer1 = stage(width, width, 1, depths[0], rng)
        self.layer2 = stage(width, 2 * width, 2, depths[1], rng)
        self.layer3 = stage(2 * width, 4 * width, 2, depths[2], rng)
        self.layer4 = stage(4 * width, 8 * width, 2, depths[3], rng)
        self.fc = cx.nn.Linear(8 * width, config.classes, rng=rng)

    @staticmethod
    def from_folder(folder: Path) -> "ResNet":
        config = Config.from_folder(folder)
        model = cx.lazy(lambda: ResNet(config, cx.Rng(0)))
        cx.load(folder / "model.safetensors", model)
        return model

    def normalize(self, pictures: jax.Array) -> jax.Array:
        """The model's input for RGB pictures of bytes, of shape `(batch, height, width, 3)`."""
        mean, std = (jnp.array(x, ndmin=4) for x in (self.config.mean, self.config.std))
        return (pictures / 255 - mean) / std

    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        x = jax.nn.relu(self.bn1(self.conv1(x), train=train))
        x = cx.nn.max_pool(x, (3, 3), stride=2, padding=1)
        for block in [*self.layer1, *self.layer2, *self.layer3, *self.layer4]:
            x = block(x, train=train)
        return self.fc(x.mean((-3, -2)))
