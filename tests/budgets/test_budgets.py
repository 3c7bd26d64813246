"""A quick share of the random search. CELLAX_SOAK=1 adds a long one, and 2 twice as much."""

import dataclasses
import os

import jax
import pytest

from budgets.cases import draw, sibling
from budgets.checking import check_budget, check_results
from cellax.memory import loop_search, trial
from cellax.runtime.cache import ProgramCache

SOAK_SEEDS = range(1000, 1000 + int(24 * float(os.environ.get("CELLAX_SOAK") or 0)))
# Gradients on a mesh are slow to compile, so the quick share has few of them.
QUICK = [
    {"kind": "smap", "backward": False, "axes": None, "eager": True},
    {
        "kind": "smap",
        "backward": False,
        "axes": "auto",
        "split": "loop",
        "shared": "sum",
        "unroll": 1,
    },
    {"kind": "smap", "backward": False, "axes": "explicit", "shared": None},
    {"kind": "smap", "backward": False, "axes": "manual", "shared": "sum"},
    {"kind": "smap", "backward": True, "axes": None, "unroll": 1},
    {"kind": "scan", "axes": None, "unroll": 1},
    {"kind": "layers", "axes": "auto", "unroll": 1},
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(len(QUICK)))
def test_random_budgets(seed):
    case = draw(seed, **QUICK[seed])
    memory = check_budget(case)
    if not case.backward and case.axes in (None, "auto"):
        check_results(case, memory)


@pytest.mark.parametrize("seed", SOAK_SEEDS)
def test_many_random_budgets(seed):
    case = draw(seed)
    memory = check_budget(case)
    if seed % 2:
        check_results(case, memory)
    else:
        check_budget(sibling(dataclasses.replace(case, budget=memory), seed))


@pytest.fixture
def no_earlier_choices(monkeypatch):
    monkeypatch.setattr(loop_search, "_choices", ProgramCache(16))


def search(**fixed):
    for seed in range(20):
        check_budget(draw(seed, kind="smap", backward=False, eager=False, **fixed))


@pytest.mark.usefixtures("no_earlier_choices")
@pytest.mark.long
def test_the_search_catches_a_plan_without_donation(monkeypatch):
    jit = jax.jit

    def without_donation(fn, **options):
        is_trial = isinstance(options.get("out_shardings"), tuple)
        return jit(fn, **options | ({"donate_argnums": ()} if is_trial else {}))

    monkeypatch.setattr(jax, "jit", without_donation)
    with pytest.raises(AssertionError, match="miss a budget"):
        search(axes=None, stacked="state", budget=0)


@pytest.mark.usefixtures("no_earlier_choices")
@pytest.mark.long
def test_the_search_catches_a_plan_without_shardings(monkeypatch):
    monkeypatch.setattr(trial.Trial, "_sharding", lambda *_: None)
    with pytest.raises(AssertionError, match="miss a budget"):
        search(axes="auto", split="loop", shared=None, stacked="state", unroll=1, budget=0)
