"""A share of `benchmarks/explain/faults.py`."""

import pytest
from planted import KINDS, Design, Learner, answer, planted


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.long), 6])
def test_each_planted_fault_is_found_and_no_other(seed):
    learner = Learner(Design.drawn(seed))
    for number, kind in enumerate([*KINDS, None]):
        case = planted(learner, kind, 10 * seed + number)
        assert bool(case.verdict) == (kind is None)
        assert answer(learner, case) == case.expected
