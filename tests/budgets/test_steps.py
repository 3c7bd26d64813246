"""Random steps under `jit(memory=)`. CELLAX_SOAK=1 adds a long search, and 2 twice as much."""

import os
import re

import jax
import jax.experimental
import numpy as np
import pytest
from support import assert_close, compiles, state_of

from budgets.cases import mesh_of
from budgets.steps import Learner, draw_step
from cellax.memory import rewrite

SOAK_SEEDS = range(1000, 1000 + int(24 * float(os.environ.get("CELLAX_SOAK") or 0)))
SMALL = {"depth": 4, "gradients": 1, "dropout": False, "norm": False, "view": False}
SMALL |= {"axes": None, "callback": None, "microbatch": None, "atomic": False, "share": 0.7}
SMALL |= {"large": None, "weight": None, "mode": "call"}
QUICK = [
    {"model": "jitted", "callback": "debug", "norm": True, "atomic": True, "share": 0.8},
    {"model": "layers", "depth": 9, "dropout": True, "view": True, "microbatch": 128},
    {"model": "recurrent", "depth": 11, "gradients": 2, "axes": "auto", "share": 0.01},
    {"model": "branching", "axes": "manual"},
    {"model": "checkpointed", "axes": "explicit"},
    {"model": "layers", "depth": 9, "weight": "SpectralNorm", "mode": "view", "dropout": True},
    {"model": "unrolled", "weight": "WeightNorm", "mode": "view", "norm": True, "view": True},
    {"model": "recurrent", "depth": 9, "weight": "SpectralNorm", "mode": "view", "axes": "manual"},
]
IN_PIECES = [
    {"model": "jitted", "large": "logits", "atomic": True, "view": True, "dropout": True},
    {"model": "layers", "large": "scores", "callback": "debug", "microbatch": 128, "depth": 2},
    {"model": "unrolled", "large": "logits", "axes": "manual"},
    {"model": "unrolled", "large": "scores", "weight": "Parametrized", "mode": "view"},
    {"model": "layers", "large": "logits", "axes": "auto"},
]


def trained(case, memory):
    """XLA's figure for the step, the compiles that it took, and all that one call does."""
    heard = []
    learner = Learner(case, lambda value: heard.append(1) or np.zeros_like(value))
    step, x = learner.step(memory), learner.batch()
    with compiles() as seen:
        used = step.lower(x).compile().memory_analysis().temp_size_in_bytes
        out = step(x)
    jax.effects_barrier()
    return used, len(seen), (out, state_of(learner), len(heard))


def check_step(case):
    """It fits, or names a least budget that holds, and does just what it does without one."""
    with mesh_of(case):
        plain, _, expected = trained(case, None)
        budget = int(case.share * plain)
        try:
            used, count, actual = trained(case, budget)
        except ValueError as error:
            if not (match := re.search(r"The least that would is memory=(\d+)", str(error))):
                raise
            assert budget < int(match[1]) <= plain, case
            budget = int(match[1])
            used, count, actual = trained(case, budget)
    assert used <= budget, f"{used} bytes miss a budget of {budget} in {case}"
    assert count <= 5, case
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected), 2e-3 if case.view else 1e-4)
    return used / plain


@pytest.mark.sampled(1)
@pytest.mark.parametrize("fields", QUICK, ids=lambda fields: fields["model"])
def test_random_steps(fields):
    assert check_step(draw_step(0, **SMALL | fields)) <= 0.8


@pytest.mark.long
@pytest.mark.parametrize("fields", IN_PIECES, ids=lambda fields: fields["model"])
def test_random_steps_in_pieces(fields):
    assert check_step(draw_step(0, **SMALL | {"depth": 1, "share": 0.6} | fields)) <= 0.6


@pytest.mark.parametrize("seed", SOAK_SEEDS)
def test_many_random_steps(seed):
    check_step(draw_step(seed))


@pytest.mark.long
def test_the_search_catches_a_callback_that_is_repeated(monkeypatch):
    monkeypatch.setattr(rewrite, "must_run_once", lambda _: False)
    case = draw_step(0, **SMALL | {"model": "recurrent", "callback": "pure", "share": 0.5})
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check_step(case)
