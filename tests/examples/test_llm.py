"""The language-model examples, on tiny random models."""

import dataclasses
import fnmatch
import json
import re
import shutil
import sys

import finetune_llm
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from gpt2 import Gpt2
from llama import Config, Decoder, Llama
from support import assert_close, documented

import cellax as cx

RUNS = {script: documented(script) for script in ("finetune_llm.py", "indirect_object.py")}

CONFIG = Config(16, 16, 24, 2, 4, 2, 1e-5, 100.0, 0)
TEXT = "a b c d\ne f é\n" * 40
RELEASED_ADAPTERS = [
    f"model.layers.self_attn.{layer}_proj.lora_{part}.weight"
    for layer in "qv"
    for part in ("down", "up")
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Files as they are published: one array for each layer, in bfloat16."""
    folder, random = tmp_path_factory.mktemp("model"), np.random.default_rng(1)
    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    layer |= {f"self_attn.{n}_proj": (8 if n in "kv" else 16, 16) for n in "qkvo"}
    layer |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    weights = {"embed_tokens": random.normal(size=(16, 16))}
    for name, shape in (shapes | {"norm": (16,)}).items():
        weights[name] = random.uniform(-0.25, 0.25, shape) + name.endswith("norm")
    arrays = {f"model.{name}.weight": x.astype(jnp.bfloat16) for name, x in weights.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    entries = dataclasses.asdict(CONFIG) | {"model_type": "llama", "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(entries))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate("?abcdeféghijklmn")}, "?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reference_logits(folder, tokens, frequencies=(1, 0.1)):
    """In NumPy and float64, one head at a time, with rotations as complex numbers."""
    w = {
        n.removeprefix("model.").removesuffix(".weight"): x.astype(float)
        for n, x in safetensors.numpy.load_file(folder / "model.safetensors").items()
    }

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name]

    def turned(x):
        return (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(range(len(x)), frequencies))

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


def changed(folder, to, without=(), **changes):
    """A copy of the model's folder with another `config.json`."""
    shutil.copytree(folder, to, dirs_exist_ok=True)
    entries = json.loads((folder / "config.json").read_text()) | changes
    (to / "config.json").write_text(json.dumps({n: entries[n] for n in entries.keys() - without}))
    return to


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
# In a context of 100, the slow wave turns 1.59 times: a fifth of the way from 1 to 4.
BLEND = (10 / (2 * np.pi) - 1) / 3


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("changes", "frequencies"),
    [
        ({"without": ["rope_theta"]}, [1, 0.01]),
        ({"rope_scaling": None, "rope_parameters": None, "head_dim": 4}, [1, 0.1]),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 4}}, [1, 0.5]),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, [0.5, 0.05]),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, [0.25, 0.025]),
        ({"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}, [1, 0.1 / 8]),
        (
            {"rope_parameters": LLAMA3, "max_position_embeddings": 100},
            [1, (1 - BLEND) * 0.1 / 8 + BLEND * 0.1],
        ),
    ],
)
def test_each_form_of_rope_matches_the_reference(folder, tmp_path, changes, frequencies):
    model, tokens = Llama.from_folder(changed(folder, tmp_path, **changes)), np.arange(12)
    assert_close(cx.jit(model)(tokens), reference_logits(folder, tokens, frequencies), 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu".*only "silu"'),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, 'rope_type = "yarn"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, 'rope_type = "dynamic"'),
        ({"rope_parameters": {"full_attention": {"rope_theta": 4}}}, "each kind of layer"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks the entry 'factor'"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"head_dim": 8}, "head_dim = 8"),
        ({"model_type": "gemma"}, "model_type"),
        ({"without": ["tie_word_embeddings"]}, "tie_word_embeddings = false"),
        ({"without": ["vocab_size"]}, "lacks the entry 'vocab_size'"),
    ],
)
def test_a_configuration_that_is_not_implemented_is_refused(folder, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        Config.from_folder(changed(folder, tmp_path, **changes))


def test_entries_that_are_left_out_get_the_defaults_of_transformers(folder, tmp_path):
    left_out = ["num_key_value_heads", "rms_norm_eps", "rope_theta", "eos_token_id"]
    config = Config.from_folder(changed(folder, tmp_path, left_out))
    assert [getattr(config, name) for name in left_out] == [4, 1e-6, 10_000, 2]


def test_weights_in_several_files_are_fetched_and_loaded(folder, tmp_path, monkeypatch):
    hub, arrays = tmp_path / "hub", safetensors.numpy.load_file(folder / "model.safetensors")
    arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]
    files = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(arrays)}
    shutil.copytree(folder, hub, ignore=shutil.ignore_patterns("model.safetensors"))
    for file in set(files.values()):
        safetensors.numpy.save_file({n: arrays[n] for n in files if files[n] == file}, hub / file)
    (hub / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def download(name, allow_patterns):
        def unwanted(_, names):
            return [n for n in names if not any(fnmatch.fnmatch(n, p) for p in allow_patterns)]

        return shutil.copytree(hub, tmp_path / "cache", ignore=unwanted)

    monkeypatch.setattr(finetune_llm, "snapshot_download", download)
    model, tokens = Llama.from_folder(finetune_llm.model_folder("some/model")), np.arange(12)
    assert_close(cx.jit(model)(tokens), reference_logits(folder, tokens), 1e-4)


def cross_entropy(logits, labels):
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[range(len(labels)), labels])


def finetune(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["finetune_llm.py", *map(str, arguments)])
    finetune_llm.main()


@pytest.mark.long
@pytest.mark.parametrize("rank", [0, 8])
def test_fine_tuning_lowers_the_held_out_loss_and_saves_and_exports_that(
    folder, tmp_path, monkeypatch, capsys, rank
):
    monkeypatch.chdir(tmp_path)
    with_adapters, whole = RUNS["finetune_llm.py"]
    shown = with_adapters if rank else [*whole, "--export", "my_model"]
    (tmp_path / shown[0]).write_text(TEXT, "utf-16")
    finetune(monkeypatch, *shown, "--model", folder, "--length", 8, "--rate", 0.05)
    said = capsys.readouterr().out
    before, after = map(float, re.findall(r"loss \w+: ([\d.]+)", said))
    assert after < before / 2 and "Sample: " in said

    fresh = finetune_llm.Trainer(Llama.from_folder(folder), rank, 0.1, 1, 1)
    assert not rank or list(fresh.trained) == RELEASED_ADAPTERS
    cx.load("finetuned.safetensors", fresh.trained)
    (row, *_) = held_out = finetune_llm.split_rows(list(range(1, 8)) * 40, 8)[1]
    export = tmp_path / "my_model"
    assert_close(cx.jit(fresh.model)(row), reference_logits(export, row), 1e-3)
    losses = [cross_entropy(reference_logits(export, row[:-1]), row[1:]) for row in held_out]
    assert np.mean(losses) == pytest.approx(after, abs=1e-3 if rank else 0.02)

    assert {p.name for p in export.iterdir()} == {p.name for p in folder.iterdir()}
    assert (export / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    ours, theirs = (safetensors.numpy.load_file(f / "model.safetensors") for f in (export, folder))
    assert ours.keys() == theirs.keys() and {x.dtype.name for x in ours.values()} == {"float32"}
    ours, theirs = (json.loads((f / "config.json").read_text()) for f in (export, folder))
    assert ours == theirs | {"dtype": "float32", "torch_dtype": "float32"}


@pytest.mark.long
def test_with_padding_the_loss_is_the_mean_over_real_tokens_in_any_microbatches(folder):
    rows, held_out = finetune_llm.split_rows(list(range(1, 8)) * 4 + [3, 5], 8)
    assert len(held_out) == 1 and rows[-1].tolist() == [7, 3, 5, *[finetune_llm.PADDING] * 6]
    real = [row[row >= 0] for row in rows]
    losses = [cross_entropy(reference_logits(folder, row[:-1]), row[1:]) for row in real]
    expected, weights = np.average(losses, weights=[8, 8, 2]), []
    for microbatch in None, 2:
        trainer = finetune_llm.Trainer(Llama.from_folder(folder), 0, 0.1, microbatch, 1)
        assert trainer.evaluate(rows) == pytest.approx(expected, abs=1e-4)
        assert trainer.step(rows)[0] == pytest.approx(expected, abs=1e-4)
        weights.append(cx.read(trainer.opt.state[1][0].mu))
    assert_close(*weights)


def test_in_bfloat16_every_product_is_narrow_and_the_loss_is_not(folder):
    trainer = finetune_llm.Trainer(Llama.from_folder(folder), 2, 0.1, 1, 1, "bfloat16")
    program = jax.make_jaxpr(trainer.loss)(np.zeros((1, 4), "int32"))
    assert set(re.findall(r":(\w+)\[[\d,]*\] = dot_general", str(program))) == {"bf16"}
    assert program.out_avals[0].dtype == jnp.float32


@pytest.mark.parametrize("name", ["", "config.json"])
def test_an_export_overwrites_nothing(folder, tmp_path, monkeypatch, name):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    with pytest.raises(SystemExit, match="new or an empty folder"):
        finetune(monkeypatch, tmp_path / "text", "--model", folder, "--export", folder / name)


def test_gpt2_loads_from_transposed_and_fused_kernels(tmp_path):
    shapes = {"wte.weight": (9, 4), "wpe.weight": (5, 4), "h.0.attn.bias": (1, 1, 5, 5)}
    layers = {"h.0.attn.c_attn": (4, 12), "h.0.attn.c_proj": (4, 4), "h.0.mlp.c_fc": (4, 16)}
    layers |= {"h.0.mlp.c_proj": (16, 4), "h.0.ln_1": (4,), "h.0.ln_2": (4,), "ln_f": (4,)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    w = {name: random.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    safetensors.numpy.save_file(
        {f"transformer.{n}": w[n] for n in w}, tmp_path / "model.safetensors"
    )
    config = {"vocab_size": 9, "n_positions": 5, "n_embd": 4, "n_head": 2, "n_layer": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 0.0}))

    def dense(x, name):
        return x @ w[f"h.0.{name}.weight"] + w[f"h.0.{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    tokens = np.array([3, 1, 8, 0, 3])
    x = w["wte.weight"][tokens].astype(float) + w["wpe.weight"]
    parts = np.hsplit(dense(norm(x, "h.0.ln_1"), "attn.c_attn"), 6)
    scores = [np.tril(np.exp(parts[h] @ parts[2 + h].T / 2**0.5)) for h in range(2)]
    heads = [s / s.sum(1, keepdims=True) @ parts[4 + h] for h, s in enumerate(scores)]
    x = x + dense(np.hstack(heads), "attn.c_proj")
    h = dense(norm(x, "h.0.ln_2"), "mlp.c_fc")
    x = x + dense(h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))), "mlp.c_proj")
    expected = norm(x, "ln_f") @ w["wte.weight"].T
    assert_close(cx.jit(Gpt2.from_folder(tmp_path))(tokens), expected, 1e-4)
    with pytest.raises(ValueError, match="activation_function is 'relu'"):
        Gpt2(config | {"activation_function": "relu"}, cx.Rng(0))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("ends", "sample"), [(3, "a b"), ([4, 3], "a b"), (None, "a b c d e")])
def test_the_sample_stops_at_any_end_token(folder, tmp_path, monkeypatch, capsys, ends, sample):
    monkeypatch.chdir(changed(folder, tmp_path, eos_token_id=ends))
    monkeypatch.setattr(Decoder, "generate", lambda *_: [2, 3, 4, 5])
    (tmp_path / "text").write_text(TEXT, "utf-8")
    finetune(monkeypatch, "text", "--model", ".", "--length", 8, "--steps", 0, "--prompt", "a")
    assert capsys.readouterr().out.endswith(f"Sample: {sample}\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "He said “hello” – it’s £5 at the café… and left.\n" * 5,
        "A ação não é fácil, disse João.\n" * 5,
        "One accent comes after a long plain start.\n" * 10_000 + "naïve\n",
    ],
    ids=["punctuation", "Portuguese", "late accent"],
)
def test_text_is_not_taken_for_another_code_page(tmp_path, capsys, encoding, text):
    (tmp_path / "text").write_text(text, encoding)
    assert finetune_llm.read_text(tmp_path / "text") == text
    assert ("is read as windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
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
        (TEXT.encode("utf-16-le"), "no byte order mark"),
        (None, "No such file"),
    ],
)
def test_an_unfit_text_is_explained(folder, tmp_path, monkeypatch, raw, message):
    if raw is not None:
        (tmp_path / "text").write_bytes(raw)
    with pytest.raises(SystemExit, match=message):
        finetune(monkeypatch, tmp_path / "text", "--model", folder)


def test_a_log_full_of_control_characters_is_text(tmp_path):
    text = "\x1b[31m\u00e9\x1b[0m\n" * 50
    (tmp_path / "log").write_text(text, "utf-8")
    assert finetune_llm.read_text(tmp_path / "log") == text
