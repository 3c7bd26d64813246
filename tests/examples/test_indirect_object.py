"""The study of GPT-2, on a tiny random model."""

import json
import sys

import indirect_object
import jax
import numpy as np
import pytest
import tokenizers
from gpt2 import Gpt2
from PIL import Image
from support import assert_close
from test_llm import RUNS

import cellax as cx

WORDS = ["?", *indirect_object.NAMES, *indirect_object.SENTENCE.replace(",", " ,").split()]
CONFIG = {"vocab_size": len(WORDS), "n_positions": 16, "n_embd": 6, "n_head": 3, "n_layer": 2}
CONFIG["layer_norm_epsilon"] = 1e-5


def tokenizer_of(words):
    vocabulary = {word: i for i, word in enumerate(dict.fromkeys(words))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def by_hand(model, tokens, change=lambda layer, heads: heads):
    """The last logits and all heads' outputs, from a loop in NumPy."""
    w = {path: np.asarray(cell, float) for path, cell in cx.cells(model).items()}

    def norm(x):  # Its weights are still 1 and 0.
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

    def dense(x, name):
        return x @ w[f"h.{name}.weight"][layer].T + w[f"h.{name}.bias"][layer][None]

    x, outputs = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)], []
    for layer in range(2):
        q, k, v = (np.hsplit(dense(norm(x), f"attn.{name}"), 3) for name in "qkv")
        scores = [np.tril(np.exp(q[h] @ k[h].T / 2**0.5)) for h in range(3)]
        heads = [s / s.sum(1, keepdims=True) @ v[h] for h, s in enumerate(scores)]
        outputs.append(change(layer, heads))
        x = x + dense(np.hstack(outputs[-1]), "attn.c_proj")
        h = dense(norm(x), "mlp.c_fc")
        h = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
        x = x + dense(h, "mlp.c_proj")
    return (norm(x) @ w["wte.weight"].T)[-1], outputs


def test_the_sweep_equals_a_loop_over_heads():
    model = Gpt2(CONFIG, cx.Rng(0))
    prompts = indirect_object.make_prompts(tokenizer_of(WORDS), 2)
    baseline, effects = indirect_object.sweep(model, prompts)
    leads = np.zeros((2, 2, 3))
    for tokens, other, (right, wrong) in zip(*map(np.asarray, prompts), strict=True):
        (logits, clean), (_, corrupted) = by_hand(model, tokens), by_hand(model, other)
        baseline -= (lead := logits[right] - logits[wrong]) / 2
        for at in np.ndindex(leads.shape):

            def change(layer, heads, at=at, clean=clean, corrupted=corrupted):
                others = heads if at[0] else clean[layer]
                return [
                    corrupted[layer][h] if (layer, h) == at[1:] else others[h] for h in range(3)
                ]

            logits = by_hand(model, tokens, change)[0]
            leads[at] += (logits[right] - logits[wrong] - lead) / 2
    assert abs(baseline) < 1e-4 and np.abs(leads[0] - leads[1]).max() > 1e-3
    assert_close(effects, leads, 1e-4)

    first = jax.tree.map(lambda x: x[0], prompts)
    lens, patterns = indirect_object.look_inside(model, first)
    assert_close(lens[-1], jax.nn.softmax(by_hand(model, first.clean)[0])[first.answers])
    assert_close(np.tril(patterns).sum(-1), np.ones((2, 3, 14)))


@pytest.mark.long
def test_the_documented_command_reports_and_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tokenizer_of(WORDS).save("tokenizer.json")
    transposed = ("c_fc.weight", "c_proj.weight")
    convert = lambda name, array: array.T if name.endswith(transposed) else array  # noqa: E731
    cx.save("model.safetensors", Gpt2(CONFIG, cx.Rng(0)), unstack=True, convert=convert)
    (arguments,) = RUNS["indirect_object.py"]
    monkeypatch.setattr(sys, "argv", ["indirect_object.py", *arguments, "--model", "."])
    indirect_object.main()
    said = capsys.readouterr()
    assert "By direct effect, a patch lowers that most at" in said.out and "12/12" in said.err
    with Image.open("heads.png") as picture:
        assert picture.size == (800, 640)
