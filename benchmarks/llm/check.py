"""Whether SmolLM2 gives the results of `transformers`, as published and as we export it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import torch
import transformers
from finetune_llm import MODEL, Trainer, model_folder
from llama import Decoder, Llama
from tokenizers import Tokenizer
from transformers import PreTrainedModel

import cellax as cx
from benchmarks import ROOT

PROMPT, COUNT = "The three laws of motion were first stated by", 32


def published() -> tuple[Llama, PreTrainedModel, list[int]]:
    """Our model, theirs, and the tokens of the prompt."""
    folder = model_folder(MODEL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT).ids
    return Llama.from_folder(folder), theirs, prompt


def their_tokens(theirs: PreTrainedModel, prompt: list[int]) -> list[int]:
    """Greedy decoding as a plain loop, which is quicker than their `generate`."""
    tokens, cache, last = [], None, torch.tensor([prompt])
    with torch.inference_mode():
        for _ in range(COUNT):
            result = theirs(last, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, last = result.past_key_values, result.logits.argmax(-1)
            tokens.append(int(last))
    return tokens


def their_logits(theirs: PreTrainedModel, tokens: list[int]) -> np.ndarray:
    with torch.inference_mode():
        return theirs(torch.tensor([tokens])).logits[0].numpy()


def check_logits(ours: cx.Module, theirs: PreTrainedModel, tokens: list[int]) -> float:
    """Raises unless they agree to 1e-3, and gives the largest difference."""
    logits, expected = cx.jit(ours)(jnp.array(tokens)), their_logits(theirs, tokens)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    return float(np.abs(logits - expected).max())


def check_published(ours: Llama, theirs: PreTrainedModel, prompt: list[int]) -> None:
    tokens = Decoder(ours, 64).generate(prompt, COUNT)
    np.testing.assert_array_equal(tokens, their_tokens(theirs, prompt))
    error = check_logits(ours, theirs, prompt + tokens)
    print(f"{COUNT} greedy tokens agree, and logits to {error:.1e}")


def check_export(ours: Llama, theirs: PreTrainedModel, prompt: list[int], scratch: Path) -> None:
    """Compares the example's export, loaded by `transformers`, with our unmerged adapters."""
    adapters, folder = scratch / "adapters.safetensors", scratch / "export"
    command = [sys.executable, ROOT / "examples/finetune_llm.py", ROOT / "README.md"]
    command += ["--steps=3", "--length=8", "--batch=2", "--dtype=bfloat16"]
    subprocess.run([*command, "--out", adapters, "--export", folder], check=True)

    exported, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"transformers does not take the export as it is: {report}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    np.testing.assert_array_equal(tokenizer.encode(PROMPT), prompt)
    if not tokenizer.chat_template:
        raise ValueError("The export has lost the chat template.")
    trainer = Trainer(ours, rank=8, rate=0.0, microbatch=1, seed=0)
    cx.load(adapters, trainer.trained)
    error = check_logits(trainer.model, exported, prompt)
    change = np.abs(their_logits(exported, prompt) - their_logits(theirs, prompt)).max()
    if change < 0.1:
        raise ValueError(f"Training moved the logits by {change:.1e}, too little to test a merge.")
    print(f"The export's logits agree to {error:.1e}, and training moved them by {change:.2f}")


def run() -> bool:
    case = published()
    check_published(*case)
    with tempfile.TemporaryDirectory() as scratch:
        check_export(*case, Path(scratch))
    return True
