"""Published language models, against `transformers` on PyTorch. They need a download.

python -m benchmarks.llm          # times loading and decoding
python -m benchmarks.llm check    # checks that SmolLM2's results agree, before and after an export
"""

import argparse
import importlib
import sys

from benchmarks.common.table import setting

PARTS = ["load", "check", "decode", "gpt2", "explain"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=PARTS, help="(default: load and decode)")
    part = parser.parse_args().part
    print(setting(["jax", "transformers", "torch"]))
    chosen = [part] if part else ["load", "decode"]
    goals_met = [importlib.import_module(f"benchmarks.llm.{name}").run() for name in chosen]
    sys.exit(not all(goals_met))
