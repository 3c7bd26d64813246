"""`explain` on a refused step of the fine-tuning example: its time and its memory."""

import resource
import time

import jax
import numpy as np
from finetune_llm import MODEL, Trainer, model_folder
from llama import Llama

MOST_SECONDS, MOST_MEMORY = 60, 3


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def run() -> bool:
    trainer = Trainer(Llama.from_folder(model_folder(MODEL)), 8, 1e-3, 2, 0)
    tokens = np.random.default_rng(0).integers(0, 40_000, (4, 129), np.int32)
    # The weights stay finite, but the products of layer 17 overflow.
    trainer.model.layers[17].post_attention_layernorm.weight[...] *= 1e25
    _, verdict = jax.block_until_ready(trainer.step(tokens))
    of_step = peak_megabytes()
    start, cpu_start = time.perf_counter(), time.process_time()
    found = verdict.explain(trainer.step, tokens)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    ratio = peak_megabytes() / of_step
    print(found)
    print(f"explain took {seconds:.0f} s, and {cpu_seconds:.0f} s of CPU (goal: {MOST_SECONDS} s).")
    print(
        f"The process's peak was {of_step:.0f} MB after the step, and {peak_megabytes():.0f} MB "
        f"after explain: {ratio:.2f}× (goal: {MOST_MEMORY}×)."
    )
    is_right = found is not None and found.path == "model.layers.17.mlp"
    return is_right and seconds < MOST_SECONDS and ratio <= MOST_MEMORY
