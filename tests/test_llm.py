"""The language-model example, on a tiny random model."""

import dataclasses
import json
import re
import sys

import finetune_llm
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from llama import Config, Decoder, Llama
from support import arguments_in, assert_close

import cellax as cx

CONFIG = Config(16, 16, 24, 2, 4, 2, 1e-5, 100.0, 0)
TEXT = "a b c d\ne f é\n" * 40


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Files as they are published: one array for each layer, in bfloat16."""
    folder, model = tmp_path_factory.mktemp("model"), Llama(CONFIG, cx.Rng(1))
    parts = {
        "embed_tokens": model.embed_tokens,
        "norm": model.norm,
        "layers": model.layers.unstack(),
    }
    arrays = {
        path: np.asarray(c).astype(jnp.bfloat16) for path, c in cx.cells({"model": parts}).items()
    }
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    entries = dataclasses.asdict(CONFIG) | {"model_type": "llama", "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(entries))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate("?abcdeféghijklmn")}, "?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reference_logits(folder, tokens):
    """In NumPy and float64, one head at a time, with rotations as complex numbers."""
    w = {
        n.removeprefix("model.").removesuffix(".weight"): x.astype(float)
        for n, x in safetensors.numpy.load_file(folder / "model.safetensors").items()
    }

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name]

    def turned(x):
        return (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(range(len(x)), [1, 0.1]))

    x = w["embed_tokens"][tokens]
    for at in ("layers.0.", "layers.1."):
        q, k, v = (
            np.hsplit(norm(x, at + "input_layernorm") @ w[f"{at}self_attn.{n}_proj"].T, h)
            for n, h in zip("qkv", (4, 2, 2), strict=True)
        )
        scores = [
            np.tril(np.exp((turned(q[h]) @ turned(k[h // 2]).conj().T).real / 2)) for h in range(4)
        ]
        heads = [s / s.sum(1, keepdims=True) @ v[h // 2] for h, s in enumerate(scores)]
        x = x + np.hstack(heads) @ w[at + "self_attn.o_proj"].T
        gate, up = (
            norm(x, at + "post_attention_layernorm") @ w[f"{at}mlp.{n}_proj"].T
            for n in ("gate", "up")
        )
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[at + "mlp.down_proj"].T
    return norm(x, "norm") @ w["embed_tokens"].T


def test_logits_and_the_cached_decoder_match_the_reference(folder):
    model, tokens = Llama.from_folder(folder), np.random.default_rng(0).integers(0, 16, 12)
    expected = reference_logits(folder, tokens)
    assert_close(cx.jit(model)(tokens), expected, 1e-4)
    decoder = Decoder(model, 4096)
    fed = [decoder.feed(tokens[:4])[0], *(decoder.feed(tokens[i : i + 1])[0] for i in range(4, 12))]
    assert fed == expected[3:].argmax(1).tolist()
    assert decoder.generate(tokens[:6].tolist(), 2)[0] == expected[5].argmax()


def finetune(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["finetune_llm.py", *map(str, arguments)])
    finetune_llm.main()


@pytest.mark.parametrize("rank", [0, 8])
def test_fine_tuning_lowers_the_held_out_loss_and_saves_that(
    folder, tmp_path, monkeypatch, capsys, rank
):
    monkeypatch.chdir(tmp_path)
    shown, out = (
        arguments_in("docs/interop.md", "finetune_llm.py")[rank == 0],
        "finetuned.safetensors",
    )
    (tmp_path / shown[0]).write_text(TEXT, "utf-16")
    finetune(monkeypatch, *shown, "--model", folder, "--length", 8, "--rate", 0.05)
    said = capsys.readouterr().out
    before, after = map(float, re.findall(r"loss \w+: ([\d.]+)", said))
    assert after < before / 2 and "Sample: " in said
    fresh = finetune_llm.Trainer(Llama.from_folder(folder), rank, 0.1, 1, 1)
    cx.load(out, fresh.trained)
    held_out = finetune_llm.split_rows(list(range(1, 8)) * 40, 8)[1]
    assert fresh.evaluate(held_out) == pytest.approx(after, abs=1e-3)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_loads_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert finetune_llm.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"a b c", "has 3 tokens"),
        (b"PK\0\0\0\0", "not a text file"),
        (b"one stray \0 in a longer text!", "NUL"),
        (None, "No such file"),
    ],
)
def test_an_unfit_text_is_explained(folder, tmp_path, monkeypatch, raw, message):
    if raw is not None:
        (tmp_path / "text").write_bytes(raw)
    with pytest.raises(SystemExit, match=message):
        finetune(monkeypatch, tmp_path / "text", "--model", folder)
