"""Fine-tunes SmolLM2 on a text file, whole or with low-rank adapters, and saves the result.

python examples/finetune_llm.py my_text.txt --rank 8 --export my_model
"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from bs4 import UnicodeDammit
from huggingface_hub import snapshot_download
from llama import COMPANIONS, Decoder, Llama
from tokenizers import Tokenizer
from tqdm import tqdm

import cellax as cx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTED = ["layers.self_attn.q_proj", "layers.self_attn.v_proj"]
PADDING = -1  # It fills a short row, and is no token of any model.


class Adapted(cx.Module):
    """A linear layer plus a low-rank change that starts at zero."""

    def __init__(self, base: cx.nn.Linear, rank: int, rng: cx.Rng) -> None:
        outputs, inputs = base.weight.shape
        self.base = base
        self.lora_down = cx.nn.Linear(inputs, rank, rng=rng, bias=False)
        self.lora_up = cx.nn.Linear(
            rank, outputs, rng=rng, bias=False, weight_init=jax.nn.initializers.zeros
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.base(x) + self.lora_up(self.lora_down(x))

    def merged(self) -> cx.nn.Linear:
        change = jnp.dot(self.lora_up.weight[...], self.lora_down.weight[...], precision="highest")
        return cx.replace(self.base, "weight", lambda weight: cx.Param(weight[...] + change))


class Trainer(cx.Module):
    def __init__(
        self,
        model: Llama,
        rank: int,
        rate: float,
        microbatch: int | None,
        seed: int,
        dtype: str = "float32",
        memory: int | str | None = None,
    ) -> None:
        rng, self.adapted = cx.Rng(seed), ADAPTED if rank else []
        for path in self.adapted:
            model = cx.replace(model, path, lambda layer: Adapted(layer, rank, rng))
        self.model, self.microbatch, self.dtype = model, microbatch, dtype
        params = cx.cells({"model": model}, cx.Param)
        self.trained = {path: p for path, p in params.items() if not rank or "lora_" in path}
        self.opt = cx.Optimizer(
            self.trained, optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
        )
        if memory is None:  # The gradients count towards a budget, and may be held twice.
            memory = 2**30 + 2 * sum(4 * param.size for param in self.trained.values())
        self.step = cx.jit(cx.atomic(self._step), memory=memory)
        self.evaluate = cx.jit(self._evaluate, memory=memory)

    def loss(self, tokens: jax.Array, per_row: jax.Array | None = None) -> jax.Array:
        """The mean over real tokens. For a piece of a batch, give the whole batch's `per_row`."""
        model, ids = cx.view(self.model, dtype=self.dtype), jnp.maximum(tokens, 0)
        logits = cx.vmap(model)(ids[:, :-1]).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])
        per_row = targets_per_row(tokens) if per_row is None else per_row
        return losses.sum(1, where=tokens[:, 1:] != PADDING).mean() / per_row

    def _step(self, tokens: jax.Array) -> jax.Array:
        per_row = targets_per_row(tokens)
        return self.opt.minimize(self.loss, tokens, per_row, microbatch=self.microbatch)

    def _evaluate(self, tokens: jax.Array) -> jax.Array:
        mean_loss = cx.smap(self.loss, in_axes=(0, None), reduce="mean")
        return mean_loss(tokens[:, None], targets_per_row(tokens))

    def merged(self) -> Llama:
        """The model with its adapters added into the weights. The trainer is not changed."""
        model = self.model
        for path in self.adapted:
            model = cx.replace(model, path, Adapted.merged)
        return model


def targets_per_row(tokens: jax.Array) -> jax.Array:
    return jnp.maximum((tokens[:, 1:] != PADDING).sum(), 1) / len(tokens)


def read_text(path: Path) -> str:
    # A byte order mark decides. Without one, the library takes the first of these that fits.
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup
    if "\0" in text:
        raise ValueError(
            f"{path} has NUL bytes, so it is not a text file, or is UTF-16 with no byte order "
            "mark. Save it as UTF-8 text."
        )
    if text and not decoded.original_encoding.startswith("utf"):
        print(f"{path} is not UTF-8, and is read as {decoded.original_encoding}.", file=sys.stderr)
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file with some text to learn from.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def split_rows(tokens: list[int], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the tokens into rows, and holds out the last tenth of the full ones, but at most 32."""
    count = len(tokens) // (length + 1)
    if count < 2:
        raise ValueError(
            f"The text has {len(tokens)} tokens, but --length {length} needs {2 * length + 2}. "
            "Give a longer text, or a smaller --length."
        )
    rows = np.array(tokens[: count * (length + 1)], np.int32).reshape(count, -1)
    held_out = min(max(count // 10, 1), 32)
    rest = tokens[rows.size :]
    padded = [np.int32(rest + [PADDING] * (length + 1 - len(rest)))] if len(rest) > 1 else []
    return np.vstack([rows[:-held_out], *padded]), rows[-held_out:]


def make_empty_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is in use. Give --export a new or an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)


def model_folder(name: str, more_files: Sequence[str] = ()) -> Path:
    files = ["config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]
    files += more_files
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="the file to learn from")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters; 0 trains all weights")
    parser.add_argument("--rate", type=float, help="Adam's; 1e-3 with adapters, else 5e-5")
    parser.add_argument("--steps", type=int, default=30, help="optimiser steps")
    parser.add_argument("--batch", type=int, default=4, help="rows in a step")
    parser.add_argument(
        "--memory", help="for a step, such as 2GiB; else 1 GiB beside its gradients"
    )
    parser.add_argument("--microbatch", type=int, help="rows at once; else the whole batch")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--prompt", help="what to continue; else the start of the held-out text")
    parser.add_argument("--seed", type=int, default=0, help="for adapters and batches")
    parser.add_argument("--out", type=Path, default="finetuned.safetensors", help="the result")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="for transformers to load")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="to compute in"
    )
    args = parser.parse_args()
    if min(args.batch, args.length) < 1 or min(args.rank, args.steps) < 0:
        parser.error("--batch and --length start at 1, and --rank and --steps at 0")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        text = read_text(args.text)
        if args.export:  # Checked before training, so that a wrong folder wastes no time.
            make_empty_folder(args.export)
        folder = model_folder(args.model, COMPANIONS if args.export else ())
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        rows, held_out = split_rows(tokenizer.encode(text).ids, args.length)
        rate = args.rate or (1e-3 if args.rank else 5e-5)
        options = args.rank, rate, args.microbatch, args.seed, args.dtype, args.memory
        trainer = Trainer(Llama.from_folder(folder), *options)
        # If the step does not fit, this says what would.
        print(cx.inspect(trainer.step, rows[[0] * args.batch]).plan)
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    print(f"Held-out loss before: {trainer.evaluate(held_out):.4f}")
    random = np.random.default_rng(args.seed)
    for _ in (bar := tqdm(range(args.steps), unit="step")):
        batch = random.choice(rows, args.batch, replace=len(rows) < args.batch)
        loss, verdict = trainer.step(batch)
        bar.set_postfix(loss=float(loss))
        if not verdict.ok:
            bar.write(f"Skipped a step. {verdict.explain(trainer.step, batch)}")
    print(f"Held-out loss after: {trainer.evaluate(held_out):.4f}")
    cx.save(args.out, trainer.trained)
    print(f"Saved the {'adapters' if args.rank else 'weights'} to {args.out}")
    if args.export:
        trainer.merged().to_folder(args.export, folder)
        print(f"Exported the model to {args.export}")

    prompt = tokenizer.encode(args.prompt).ids if args.prompt else held_out[0, :8].tolist()
    tokens = Decoder(trainer.model, len(prompt) + 32).generate(prompt, 32)
    sample = itertools.takewhile(lambda token: token not in trainer.model.config.end_tokens, tokens)
    print(f"Sample: {tokenizer.decode([*prompt, *sample])}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # The sample may hold any character.
    main()
