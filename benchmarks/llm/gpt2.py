"""Whether DistilGPT2 gives the logits of `transformers` in our layers."""

from pathlib import Path

import transformers
from gpt2 import Gpt2
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.llm.check import PROMPT, check_logits


def run() -> bool:
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download("distilbert/distilgpt2", allow_patterns=files))
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT).ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    print(
        f"DistilGPT2's logits agree to {check_logits(Gpt2.from_folder(folder), theirs, tokens):.1e}"
    )
    return True
