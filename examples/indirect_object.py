"""Which heads of GPT-2 finish "When Mary and John went to the store, John gave a drink to"?

    python examples/indirect_object.py

After Wang, Variengien, Conmy, Shlegeris and Steinhardt, "Interpretability in the Wild" (2022).
Each head in turn is given its output from a corrupted prompt, which has three other names.
"""

import argparse
import functools
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gpt2 import Gpt2
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from tokenizers import Tokenizer
from tqdm import tqdm

import cellax as cx

NAMES = ["Mary", "John", "Tom", "Anna", "Paul", "Kate", "James", "Alice", "David", "Sarah"]
SENTENCE = "When {} and {} went to the store, {} gave a drink to"
PAPER = "The paper's name movers are 9.9, 9.6 and 10.0, and its negative ones 10.7 and 11.10."
EFFECTS = ["direct", "total"]


class Prompt(NamedTuple):
    clean: jax.Array
    corrupted: jax.Array
    answers: jax.Array  # The right name, and the one that is repeated.


def make_prompts(tokenizer: Tokenizer, count: int) -> Prompt:
    random, rows = np.random.default_rng(0), []
    for i in range(count):
        receiver, giver, *others = random.permutation(NAMES) if i else NAMES
        first_two = (giver, receiver) if i % 2 else (receiver, giver)
        texts = SENTENCE.format(*first_two, giver), SENTENCE.format(*others)
        rows.append([tokenizer.encode(text).ids for text in (*texts, f" {receiver} {giver}")])
    if any(len(clean) != len(corrupted) or len(pair) != 2 for clean, corrupted, pair in rows):
        raise ValueError(f"Each of {NAMES} must be one token, as it is for GPT-2.")
    return Prompt(*map(jnp.array, zip(*rows, strict=True)))


def logit_difference(logits: jax.Array, answers: jax.Array) -> jax.Array:
    return logits[-1, answers[0]] - logits[-1, answers[1]]


def sweep(model: Gpt2, prompts: Prompt) -> tuple[float, np.ndarray]:
    """The mean logit difference, and how a patch changes it, by effect, layer and head.

    For the direct effect, the paper's "path patching", all other heads keep their clean outputs.
    """
    heads_of = cx.jit(cx.vmap(cx.capture(model, "h.*.attn.per_head")))
    (logits, clean), (_, corrupted) = heads_of(prompts.clean), heads_of(prompts.corrupted)
    baseline = float(jax.vmap(logit_difference)(logits, prompts.answers).mean())
    shape = len(clean), next(iter(clean.values())).shape[2]

    @cx.jit(max_traces=1)  # Which head is patched is an argument, so this compiles once.
    @functools.partial(cx.vmap, in_axes=(0, 0, 0, None, None))
    def patched(
        prompt: Prompt, clean: dict, corrupted: dict, chosen: jax.Array, direct: jax.Array
    ) -> jax.Array:
        def mix(path: str, heads: jax.Array, y: jax.Array) -> jax.Array:
            others = jnp.where(direct, clean[path], y)
            return jnp.where(heads[None, :, None], corrupted[path], others)

        patches = {path: functools.partial(mix, path, chosen[i]) for i, path in enumerate(clean)}
        return logit_difference(cx.patch(model, patches)(prompt.clean), prompt.answers)

    masks = np.eye(np.prod(shape), dtype=bool).reshape(-1, *shape)
    runs = tqdm(list(itertools.product([np.True_, np.False_], masks)), unit="patch")
    results = [float(patched(prompts, clean, corrupted, mask, d).mean()) for d, mask in runs]
    return baseline, np.reshape(results, (2, *shape)) - baseline


@cx.jit
def look_inside(model: Gpt2, prompt: Prompt) -> tuple[jax.Array, jax.Array]:
    """The logit lens: the two names' probabilities after each layer. And the attention patterns."""
    layers = cx.capture(model, "h.*", reduce=lambda x: x[-1])(prompt.clean)[1]
    lens = jax.nn.softmax(model.logits(jnp.stack(list(layers.values()))))[:, prompt.answers]
    return lens, jnp.stack(list(cx.capture(model, "**.pattern")(prompt.clean)[1].values()))


def draw(path: Path, model: Gpt2, tokenizer: Tokenizer, first: Prompt, effects: np.ndarray) -> None:
    figure = Figure(figsize=(10, 8), layout="constrained")
    maps, (left, right) = figure.subplots(2, 2)
    for axes, name, effect in zip(maps, EFFECTS, effects, strict=True):
        most = np.abs(effect).max()
        figure.colorbar(axes.imshow(effect, cmap="RdBu", vmin=-most, vmax=most))
        axes.set(title=f"The {name} effect on the logit difference", xlabel="head", ylabel="layer")
    lens, patterns = look_inside(model, first)
    words, _, names = (tokenizer.decode_batch(ids[:, None].tolist()) for ids in first)
    left.semilogy(lens, marker="o", label=names)
    left.set(title="The logit lens", xlabel="after layer", ylabel="probability as the next word")
    left.legend()
    layer, head = np.unravel_index(effects[0].argmin(), effects[0].shape)
    right.imshow(patterns[layer, head], cmap="Blues")
    right.set(title=f"The attention of head {layer}.{head}", xlabel="to", ylabel="from")
    right.set_xticks(range(len(words)), words, rotation=90)
    right.set_yticks(range(len(words)), words)
    figure.savefig(path, dpi=80)


def strongest(effect: np.ndarray, sign: int) -> str:
    heads = sorted(np.ndindex(effect.shape), key=lambda at: -sign * effect[at])[:5]
    return ", ".join(f"{layer}.{head} ({effect[layer, head]:+.2f})" for layer, head in heads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a name, or a folder")
    parser.add_argument("--prompts", type=int, default=12, help="how many to average over")
    parser.add_argument("--plot", type=Path, default="indirect_object.png", help="the picture")
    args = parser.parse_args()
    if args.prompts < 1 or not args.plot.parent.is_dir():
        parser.error("--prompts starts at 1, and the folder of --plot must exist")
    try:
        folder, files = Path(args.model), ["config.json", "tokenizer.json", "model.safetensors"]
        if not folder.is_dir():
            folder = Path(snapshot_download(args.model, allow_patterns=files))
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        model, prompts = Gpt2.from_folder(folder), make_prompts(tokenizer, args.prompts)
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    baseline, effects = sweep(model, prompts)
    print(f"The right name leads by {baseline:.2f} in the logits.")
    for name, effect in zip(EFFECTS, effects, strict=True):
        print(f"By {name} effect, a patch lowers that most at {strongest(effect, -1)},")
        print(f"  and raises it most at {strongest(effect, 1)}.")
    print(PAPER)
    draw(args.plot, model, tokenizer, jax.tree.map(lambda x: x[0], prompts), effects)
    print(f"Saved the picture to {args.plot}")


if __name__ == "__main__":
    main()
