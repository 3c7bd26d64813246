"""Random sequences of calls through `cx.jit` and `jax.jit`. CELLAX_SOAK multiplies a long share."""

import collections
import os

import pytest

from calls.running import run

SOAK = float(os.environ.get("CELLAX_SOAK", "0"))
SEEDS_PER_TEST = 10
TESTS = 2 + round(25 * SOAK)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("first", range(0, TESTS * SEEDS_PER_TEST, SEEDS_PER_TEST))
def test_random_calls(first):
    outcomes = sum(map(run, range(first, first + SEEDS_PER_TEST)), collections.Counter())
    assert outcomes["agree"] > outcomes["refused"]
