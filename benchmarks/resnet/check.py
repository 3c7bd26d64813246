"""The published ResNet-18 against `transformers` on PyTorch, in float32. It needs a download."""

import argparse
import re
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from huggingface_hub import snapshot_download
from sklearn.datasets import load_sample_images

import cellax as cx
from benchmarks.common.table import setting
from examples.resnet import ResNet

MODEL = "timm/resnet18.a1_in1k"
THEIR_NAMES = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"^fc": "classifier.1",
}


def their_name(name: str) -> str:
    for pattern, replacement in THEIR_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def their_model(folder: Path) -> torch.nn.Module:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    model.load_state_dict({their_name(name): value for name, value in weights.items()})
    return model


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(setting(["jax", "transformers", "torch"]))
    folder = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"]))
    ours, theirs = ResNet.from_folder(folder), their_model(folder)
    photos = np.stack(load_sample_images().images)
    cases = [
        ("In inference", photos[:, 100:324, 200:424], False),
        ("In training, at an odd size", photos[:, ::3, ::5][:, :97, :123], True),
        ("In inference, with the updated statistics", photos[:, 100:324, 200:424], False),
    ]
    forward = cx.jit(lambda x, train: ours(x, train=train), static_argnums=1)
    for name, pictures, train in cases:
        x = ours.normalize(pictures)
        with torch.no_grad():
            expected = theirs.train(train)(torch.tensor(np.moveaxis(np.array(x), -1, 1))).logits
        logits = np.asarray(forward(x, train))
        np.testing.assert_allclose(logits, expected.numpy(), rtol=0, atol=1e-3)
        print(f"{name}, logits agree to {np.abs(logits - expected.numpy()).max():.1e}")


if __name__ == "__main__":
    main()
