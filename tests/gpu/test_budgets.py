"""A loop or step is within its budget, or the call names a least budget that then holds."""

import re

import jax
import jax.numpy as jnp
import pytest
from budgets.cases import draw
from support import Bag

import cellax as cx
from gpu.compiling import CUBLAS, Made, array_on, gpus, on_gpus
from gpu.drawing import Loop, draw_step, learner_of, mesh_of, seeds

LOOPS = [
    {"kind": "smap", "backward": False, "axes": None, "unroll": 1, "shared": "sum"},
    {"kind": "smap", "backward": False, "axes": "explicit", "split": "loop", "shared": None},
    {"kind": "smap", "backward": False, "axes": "manual", "unroll": 1, "shared": "sum"},
    {"kind": "scan", "axes": None, "unroll": 1, "shared": None, "stacked": None},
    {"kind": "layers", "axes": "auto", "unroll": 1, "shared": None, "stacked": "weights"},
]
SMALL = {"gradients": 1, "dropout": False, "norm": False, "view": False, "microbatch": None}
SMALL |= {"weight": None}
STEPS = [
    SMALL | {"model": "unrolled", "depth": 4, "axes": None, "atomic": False, "share": 0.8},
    SMALL | {"model": "layers", "depth": 9, "axes": "auto", "atomic": True, "share": 0.5},
]


class Attention(cx.Module):
    def __init__(self, rng):
        self.attention = cx.nn.MultiheadAttention(64, 1, rng=rng)

    def __call__(self, x):
        return x + self.attention(x, causal=True)


def temporaries(step, *args):
    return step.lower(*args).compile().memory_analysis().temp_size_in_bytes


def check_budget(needed_under, budget, case):
    try:
        used = needed_under(budget)
    except ValueError as error:
        if not (match := re.search(r"The least that would is memory=(\d+)", str(error))):
            raise
        assert int(match[1]) > budget, case
        budget = int(match[1])
        used = needed_under(budget)
    assert used <= budget, f"{used} bytes miss a budget of {budget} in {case}"
    return used


def check_loop(case):
    def needed_under(budget):
        loop = Loop(case, budget)
        return temporaries(cx.jit(loop), loop.inputs)

    with mesh_of(case):
        return check_budget(needed_under, case.budget, case)


@pytest.mark.parametrize(("seed", "fixed"), seeds(LOOPS, 12))
def test_a_loop_is_within_its_budget(seed, fixed):
    check_loop(draw(seed, eager=False, **fixed))


@pytest.mark.parametrize(("seed", "fixed"), seeds(STEPS, 12))
def test_a_step_is_within_its_budget(seed, fixed):
    case = draw_step(seed, **fixed)
    with mesh_of(case):
        learner, x = learner_of(case)
        plain = temporaries(learner.step(None), x)
        budget = int(case.share * plain)
        used = check_budget(lambda budget: temporaries(learner.step(budget), x), budget, case)
    assert used <= (budget if fixed else plain), case


@pytest.mark.parametrize("large", ["logits", "scores"])
def test_a_step_fits_only_in_pieces(large):
    """The budget is half of one such array, of a size at which XLA's workspaces do not matter."""
    tokens, words = (4096, 65536) if large == "logits" else (16384, 64)

    def build():
        rng = cx.Rng(0)
        layers = cx.LayerScan(lambda: Attention(rng), 2) if large == "scores" else jnp.sin
        return Bag(layers=layers, head=cx.nn.Linear(64, words, rng=rng))

    def loss(x):
        narrow = cx.view(model, dtype="bfloat16")
        return jax.nn.logsumexp(narrow.head(narrow.layers(x)).astype("float32"), -1).mean()

    with jax.set_mesh(gpus(2)):
        model, x = cx.lazy(build), array_on(on_gpus(2, "d"), 2, tokens, 64, dtype="bfloat16")
        step = cx.jit(cx.grad(loss, wrt=model), memory=2**29, compiler_options=CUBLAS)
        made = Made(step.lower(x).compile(), [])
        assert "pieces along" in cx.inspect(step, x).plan
    assert made.temporaries <= 2**29
    assert set(made.collectives) == {"all-reduce"}
    assert all("known_trip_count" in line for line in made.lines_of("while"))
