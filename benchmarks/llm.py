"""Published language models, against `transformers` on PyTorch. They need a download.

python benchmarks/llm.py          # load and decode
python benchmarks/llm.py check    # only that SmolLM2's results agree, before and after an export
"""

import argparse
import importlib
import sys
from pathlib import Path

from table import setting

PARTS = ["load", "check", "decode", "gpt2", "explain"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=PARTS, help="else load and decode")
    part = parser.parse_args().part
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    print(setting(["jax", "transformers", "torch"]))
    chosen = [part] if part else ["load", "decode"]
    goals_met = [importlib.import_module(f"llm_{name}").run() for name in chosen]
    sys.exit(not all(goals_met))
