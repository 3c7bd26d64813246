"""The time and the peak memory to build and load SmolLM2 in float32, each in a fresh process."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

ROUNDS = 3
# Builds and loads the model in a folder, and gives the number of its weights.
Loader = Callable[[Path], int]


# Each process imports only one of the libraries, before the clock starts.
def ready_cellax() -> Loader:
    import jax
    from llama import Llama

    import cellax as cx

    jax.devices()
    return lambda folder: sum(cell.size for cell in cx.cells(Llama.from_folder(folder)).values())


def ready_transformers() -> Loader:
    import torch
    from transformers import LlamaForCausalLM

    def load(folder: Path) -> int:
        return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).num_parameters()

    return load


LIBRARIES = {"cellax": ready_cellax, "transformers": ready_transformers}


def measure(load: Loader, folder: Path) -> dict[str, float]:
    idle, wall, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    count = load(folder)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return {"wall": wall, "cpu": cpu, "peak": peak - idle, "weights": 4 * count}


def in_new_process(library: str, folder: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.llm.load", library, folder]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{library} failed to load {folder}:\n{done.stderr.decode()}")
    return json.loads(done.stdout)


def run() -> bool:
    """Call this before importing anything large: a child inherits its parent's peak memory."""
    from finetune_llm import MODEL, model_folder

    from benchmarks.common.table import HEADER, Row
    from benchmarks.common.timing import Times

    folder = model_folder(MODEL)
    in_new_process("cellax", folder)  # Brings the file into the page cache.
    rounds = [{name: in_new_process(name, folder) for name in LIBRARIES} for _ in range(ROUNDS)]
    wall, cpu, peak, weights = (
        Times({name: [figures[name][key] for figures in rounds] for name in LIBRARIES})
        for key in ("wall", "cpu", "peak", "weights")
    )
    size = weights.median("transformers")
    if weights.median("cellax") != size:
        raise ValueError(f"The two models differ in their bytes of weights: {weights.rounds}")
    work, ours = "Peak memory to build and load SmolLM2", peak.median("cellax")
    rows = [
        Row(work, "its weights", "B", ours, size, most_ratio=1.25),
        Row(work, "transformers", "B", ours, peak.median("transformers")),
        wall.row("Time to build and load it", "transformers", 1),
        cpu.row("The same in CPU time", "transformers"),
    ]
    print(HEADER, *rows, sep="\n")
    return not any(row.missed for row in rows)


if __name__ == "__main__":
    print(json.dumps(measure(LIBRARIES[sys.argv[1]](), Path(sys.argv[2]))))
