"""Random programs through cellax, against the NumPy interpreter. `make soak` runs 10,000."""

import collections
import os

import hypothesis
import pytest

from cellax.core import refs
from cellax.program import trace
from oracle import programs, running

COUNT = int(os.environ.get("CELLAX_PROGRAMS", "200"))
SEEDS = range(max(2, COUNT // 500))
# Shrinking takes minutes, so only a soak does it.
PHASES = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * (COUNT > 1000)]


def search(seed, count, careless=False, compiled=False, phases=PHASES):
    outcomes = collections.Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=phases,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(programs.cases(careless))
    def check(case):
        outcomes["agreed" if running.agrees(*case, compiled) else "refused"] += 1

    check()
    return outcomes


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed, record_property):
    count = COUNT // len(SEEDS)
    # Some programs may write anything in a map, which the contract refuses.
    careless, compiled = count // 10, max(count // 10, 40)
    outcomes = search(3 * seed, count - careless - compiled)
    outcomes += search(3 * seed + 1, careless, careless=True)
    outcomes += search(3 * seed + 2, compiled, compiled=True)
    record_property("programs", dict(outcomes))
    assert outcomes["refused"] < outcomes.total() / 10


# Shrunk from programs that once failed.
READS_A_STACK = [("lmap of a stack", 0, [("get", "own", "all")])]
FOUND = {
    "lmap leaves alone a stack that a map shares": ("eager", [("vmap", 0, READS_A_STACK)]),
    "lmap leaves alone a stack under jax.grad": ("jit", [("jax.grad", 0, READS_A_STACK)]),
}


@pytest.mark.parametrize("case", FOUND.values(), ids=FOUND)
def test_programs_that_the_search_has_found(case):
    assert running.agrees(*case)


@pytest.mark.parametrize("fault", ["doubled write", "dropped write", "reused key"])
def test_the_oracle_catches_a_fault_in_the_boundary(fault, monkeypatch):
    right = trace.Program.__call__

    def wrong(program, state, arrays):
        outputs, new = right(program, state, arrays)
        changes = dict(zip(program.written, new, strict=True))
        if fault == "doubled write":
            after = [changes.get(i, x) for i, x in enumerate(state)]
            return outputs, right(program, after, arrays)[1]
        spared = refs.Use.DRAW if fault == "reused key" else refs.Use.WRITE | refs.Use.ADD
        return outputs, [state[i] if program.uses[i] & spared else x for i, x in changes.items()]

    monkeypatch.setattr(trace.Program, "__call__", wrong)
    with pytest.raises(AssertionError):
        search(0, 300, phases=[hypothesis.Phase.generate])
