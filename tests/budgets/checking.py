"""The promise: a step is within its budget, or the call names a least budget that then holds."""

import re
from unittest import mock

from support import assert_close, state_of

import cellax as cx
from budgets.cases import Step, mesh_of
from cellax.private_jax import internals


def temporaries(step):
    """XLA's figure for the step under `cx.jit`, or for what an eager call of it runs."""
    if not step.case.eager:
        return cx.inspect(step, step.inputs).temp_bytes
    with mock.patch.object(internals, "lower", wraps=internals.lower) as lower:
        step(step.inputs)
    return lower.call_args.args[0].lower().compile().memory_analysis().temp_size_in_bytes


def check_budget(case):
    """Returns the budget that holds: the case's own, or else the least that the error names."""
    with mesh_of(case):
        budget = case.budget
        try:
            used = temporaries(Step(case, budget))
        except ValueError as error:
            if not (match := re.search(r"The least that would is memory=(\d+)", str(error))):
                raise
            budget = int(match[1])
            assert budget > case.budget, case
            used = temporaries(Step(case, budget))
    assert used <= budget, f"{used} bytes miss a budget of {budget} in {case}"
    return budget


def check_results(case, budget):
    """Results and cells are those of the same step with no budget."""
    with mesh_of(case):
        steps = Step(case, budget), Step(case, None)
        results = [
            ((s if case.eager else cx.jit(s))(s.inputs), state_of([s.cells, s.stack]))
            for s in steps
        ]
    assert_close(*results, 2e-3)
