"""Fine-tunes a pretrained ResNet on a folder of pictures, in mixed precision, and saves the result.

python examples/finetune_resnet.py my_pictures    # one subfolder for each class
python examples/finetune_resnet.py                # scikit-learn's handwritten digits
"""

import argparse
import dataclasses
import math
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import snapshot_download
from pictures import hold_out, read_digits, read_folder
from resnet import Config, ResNet
from tqdm import tqdm

import cellax as cx

MODEL = "timm/resnet18.a1_in1k"
DIGITS_SIZE = 32


class Trainer(cx.Module):
    def __init__(
        self, model: ResNet, rate: optax.ScalarOrSchedule, frozen: bool, dtype: str
    ) -> None:
        self.model, self.frozen, self.dtype = model, frozen, dtype
        self.opt = cx.Optimizer(model.fc if frozen else model, optax.adam(rate))
        # The rate starts high, so that the initial weights do not dominate a short run's average.
        self.average = cx.SlowModel(model, rate=lambda count: jnp.maximum(9 / (10 + count), 0.01))

    def logits(self, model: ResNet | cx.SlowModel, pictures: jax.Array, train: bool) -> jax.Array:
        narrow = cx.view(model, dtype=self.dtype)  # The weights themselves stay float32.
        x = model.normalize(pictures).astype(self.dtype)
        return narrow(x, train=train).astype(jnp.float32)

    def loss(self, pictures: jax.Array, labels: jax.Array) -> jax.Array:
        logits = self.logits(self.model, pictures, train=not self.frozen)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @cx.jit
    def step(self, pictures: jax.Array, labels: jax.Array) -> jax.Array:
        loss = self.opt.minimize(self.loss, pictures, labels)
        self.average.update()
        return loss

    @cx.jit
    def predict(self, pictures: jax.Array) -> jax.Array:
        return self.logits(self.average, pictures, train=False).argmax(-1)


def model_folder(name: str) -> Path:
    files = ["config.json", "model.safetensors"]
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))


def with_new_head(folder: Path, config: Config, seed: int) -> ResNet:
    """Only the head is drawn at random: the other cells get their first values from the file."""
    model = cx.lazy(lambda: ResNet(config, cx.Rng(seed)))
    backbone = {path: cell for path, cell in cx.cells(model).items() if not path.startswith("fc.")}
    cx.load(
        folder / "model.safetensors",
        backbone,
        rename=lambda name: None if name.startswith("fc.") else name,
    )
    return model


def save_result(path: Path, average: cx.SlowModel, classes: list[str]) -> None:
    metadata = {"classes": classes, "config": dataclasses.asdict(average.config)}
    # `_count` is the average's number of updates, which the model does not have.
    cx.save(path, average, metadata=metadata, rename=lambda at: None if at == "_count" else at)


def load_result(path: str | Path) -> tuple[ResNet, list[str]]:
    """The model that this example saved, and the class name for each of its logits."""
    metadata = cx.load_metadata(path)
    model = cx.lazy(lambda: ResNet(Config(**metadata["config"]), cx.Rng(0)))
    cx.load(path, model)
    return model, metadata["classes"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, help="with a subfolder for each class")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--freeze", action="store_true", help="train only the last layer")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="to compute in"
    )
    parser.add_argument(
        "--rate", type=float, help="Adam's peak; 1e-2 with --freeze, 4e-3 for the digits, else 1e-3"
    )
    parser.add_argument("--steps", type=int, default=200, help="optimiser steps")
    parser.add_argument("--batch", type=int, default=32, help="pictures in a step")
    parser.add_argument(
        "--size", type=int, help=f"in pixels; the model's own, or {DIGITS_SIZE} for the digits"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the head, the split and batches")
    parser.add_argument("--out", type=Path, default="classifier.safetensors", help="the result")
    args = parser.parse_args()
    if (
        args.batch < 2
        or args.steps < 1
        or args.seed < 0
        or (args.size is not None and args.size < 1)
    ):
        parser.error("--batch starts at 2, --steps and --size at 1, and --seed at 0")
    if args.rate is not None and not 0 < args.rate < math.inf:
        parser.error("--rate must be a number above 0")
    if args.out.is_dir() or not (args.out.parent.is_dir() and os.access(args.out.parent, os.W_OK)):
        parser.error(f"--out must name a file in a folder that you can write to, not {args.out}")
    return args


def main() -> None:
    args = parse_arguments()
    random = np.random.default_rng(args.seed)
    try:
        folder = model_folder(args.model)
        config = Config.from_folder(folder)
        size = args.size or (config.size if args.folder else DIGITS_SIZE)
        classes = read_folder(args.folder, size) if args.folder else read_digits(size)
        labels = np.repeat(range(len(classes)), [len(found) for found in classes.values()])
        training, held_out = hold_out(labels, random)
        config = dataclasses.replace(config, classes=len(classes), size=size)
        model = with_new_head(folder, config, args.seed)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print("Classes:", ", ".join(f"{name} ({len(found)})" for name, found in classes.items()))
    pictures = [picture for found in classes.values() for picture in found]

    def batch_of(rows: np.ndarray) -> np.ndarray:
        return np.stack([pictures[row] for row in rows])

    # The digits are unlike photographs, so they need a higher learning rate.
    peak = args.rate or (1e-2 if args.freeze else 1e-3 if args.folder else 4e-3)
    rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, args.steps // 10, args.steps)
    trainer = Trainer(model, rate, args.freeze, args.dtype)
    for _ in (bar := tqdm(range(args.steps), "Training", unit="step")):
        rows = random.choice(training, min(args.batch, len(training)), replace=False)
        loss = float(trainer.step(batch_of(rows), labels[rows]))
        if not math.isfinite(loss):
            sys.exit(f"The loss became {loss}, so nothing is saved. Give a smaller --rate.")
        bar.set_postfix(loss=loss)
    save_result(args.out, trainer.average, list(classes))
    print(f"Saved the averaged weights to {args.out}")

    # The last batch is padded to the same size, so that it does not compile again.
    batch = min(args.batch, len(held_out))
    batches = np.resize(held_out, (math.ceil(len(held_out) / batch), batch))
    guesses = np.concatenate([trainer.predict(batch_of(rows)) for rows in tqdm(batches, "Testing")])
    right = guesses[: len(held_out)] == labels[held_out]
    print(f"Held-out accuracy: {right.mean():.1%} ({right.sum()} of {len(right)})")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # A class's name may hold any character.
    main()
