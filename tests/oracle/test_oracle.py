"""Random programs through cellax, against the NumPy interpreter. `make soak` runs 10,000."""

import functools
import itertools
import os

import jax
import jax.numpy as jnp
import pytest
from pairs import missing_pairs
from support import JAX_DIFFERENTIATES_ITS_CHECKPOINT

import cellax as cx
from cellax.core import refs
from cellax.program import trace
from cellax.train.metric import Tally
from cellax.transforms.autodiff import member_gradient
from cellax.transforms.capture import nesting, taps
from cellax.trees import views
from oracle import features, programs, reference, running, shrinking
from oracle.programs import Case

SOAK = os.environ.get("CELLAX_SOAK")
COUNT = round(10_000 * float(SOAK)) if SOAK else 200
SEED = f"{'soak' if SOAK else 'quick'} on JAX {jax.__version__}"
SHARE = 200 if SOAK else 50  # The programs of one test.


def first_cases(seed, count, wanted=()):
    cases = programs.cases(seed, wanted)
    if jax.device_count() < reference.MEMBERS:
        cases = (case for case in cases if not running.needs_a_mesh(case.program))
    return list(itertools.islice(cases, count))


@functools.cache
def all_cases():
    """Each worker draws the same list, so that no two tests share a program."""
    return first_cases(SEED, COUNT, missing_pairs(features.FEATURES, [], features.CANNOT_MEET))


def error_of(case):
    try:
        running.check(*case)
    except Exception as error:
        return error
    return None


def shrunk(case, error):
    return shrinking.shrink(case, lambda simpler: type(error_of(simpler)) is type(error))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("start", range(0, COUNT, SHARE))
def test_random_programs(start, record_property):
    outcomes = {"agreed": [], "refused": []}
    for case in all_cases()[start : start + SHARE]:
        if error := error_of(case):
            error.add_note(f"The program: {case}\nShrunk: {shrunk(case, error)}")
            raise error
        outcome = "refused" if reference.is_refused(case.program) else "agreed"
        outcomes[outcome].append(case.digest())
    record_property("programs", outcomes)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("part", range(max(COUNT // 500, 3)))
@pytest.mark.usefixtures("as_on_a_gpu")
def test_random_programs_with_the_guard_of_a_gpu(part):
    cases = (case for case in first_cases(f"{SEED}, part {part}", 200) if "atomic" in repr(case))
    for case in itertools.islice(cases, 8):
        if error := error_of(case):
            error.add_note(f"The program: {case}\nShrunk: {shrunk(case, error)}")
            raise error


@pytest.mark.cpu_only("With too few devices, no program holds a shard_map.")
def test_the_programs_differ_and_hold_every_statement():
    cases, others = first_cases("one", 2000), first_cases("another", 2000)
    texts = {repr((case.outer, case.program)) for case in cases}
    assert len(texts) == 2000
    assert sum(repr((case.outer, case.program)) in texts for case in others) < 20
    kinds = {kind for case in cases for kind, *_ in reference.statements_of(case.program)}
    assert kinds == set(reference.STATEMENTS)
    assert all(case.is_allowed() for case in cases)


@pytest.mark.cpu_only("With too few devices, no program holds a shard_map.")
@pytest.mark.skipif(COUNT < 200, reason="So small a soak cannot hold every pair.")
def test_every_pair_of_features_meets():
    nests = {nest for case in all_cases() for nest in features.nests_in(case)}
    assert missing_pairs(features.FEATURES, nests, features.CANNOT_MEET) == []
    assert not [pair for pair in features.CANNOT_MEET if any(map(set(pair).issubset, nests))]


# Shrunk from programs that once failed.
TWO_ALIKE = [("atomic", 0, [("swap", "mean", "member"), ("add", "total", "repeated members")])]
CHECKS_ON_DEVICES = [("shard_map of rows of a stack", 0, TWO_ALIKE)]
READS_A_STACK = [("lmap of a stack", 0, [("get", "own", "all")])]
READS_IN_A_CHECKPOINT = [("jax.grad", 0, [("jax.checkpoint", 0, [("get", "cell", "all")])])]
WRITES_A_STACK = [("pure", 0, [("scan of a stack", 0, [("set", "own", "all")])])]
LOGS_ON_DEVICES = [("shard_map", 0, [("pure", 0, [("log", "max", "own")])])]
MARKS_IN_BATCHES = [
    ("smap", 2, [("smap of rows of a stack", 1, [("mark", "own")])]),
    ("mark", "all"),
]
FOUND = {
    "a backward checkpoint has its scopes twice": Case(
        "eager", [("grad captured", 0, MARKS_IN_BATCHES)], compiled=False, target=0
    ),
    "pure writes a member on each device": Case("eager", [("scan of a stack", 0, LOGS_ON_DEVICES)]),
    "pure writes a stack on each device": Case("eager", [("shard_map", 0, WRITES_A_STACK)]),
    "a barrier writes nothing": Case("eager", [("vmap", 0, READS_IN_A_CHECKPOINT)]),
    "lmap leaves alone a stack that a map shares": Case("eager", [("vmap", 0, READS_A_STACK)]),
    "lmap leaves alone a stack under jax.grad": Case("jit", [("jax.grad", 0, READS_A_STACK)]),
    "a verdict in shard_map under vmap": Case("jax.jit", [("vmap", 0, CHECKS_ON_DEVICES)]),
}


@pytest.mark.parametrize("case", FOUND.values(), ids=FOUND)
def test_programs_that_the_search_has_found(case):
    if "jax.checkpoint" in repr(case) and not JAX_DIFFERENTIATES_ITS_CHECKPOINT:
        pytest.skip("This JAX refuses the program.")
    running.check(*case)


def test_the_programs_with_a_budget_do_recompute():
    cases = [case for case in first_cases("budgets", 100) if case.target == 0 and not case.compiled]
    cases = [case for case in cases if any("budget" in nest for nest in features.nests_in(case))]
    notes = (note for case in cases[:10] for note in running.check(*case).attempt.notes)
    assert len(list(itertools.islice((note for note in notes if "checkpoint" in note), 2))) == 2


def test_the_programs_with_a_budget_are_cut_into_pieces():
    cases = (case for case in first_cases("budgets", 300) if not case.compiled and case.cost() < 15)
    cases = (case for case in cases if any("pieces" in nest for nest in features.nests_in(case)))
    assert any(running.check(*case).cutter.done for case in itertools.islice(cases, 3))


def first_failure():
    """The statements that are left of the first program that gives a wrong number."""
    for case in first_cases("faults", 300):
        if not case.compiled and (error := error_of(case)):
            assert isinstance(error, AssertionError), error
            return list(reference.statements_of(shrunk(case, error).program))
    pytest.fail("The search did not find the fault.")


@pytest.mark.parametrize("fault", ["doubled write", "dropped write", "reused key"])
@pytest.mark.long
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
    ((kind, *_),) = first_failure()
    writes = [*reference.WRITES, *reference.MINIMIZED, "log"]
    assert kind in {"reused key": ["draw"], "dropped write": writes}.get(fault, ["draw", *writes])


def rolled_back(tally, value, reduce, rollback, right=Tally.__init__):
    right(tally, value, reduce, rollback=True)


def on_present_values(fn, tree, right=cx.pure):
    def wrong(values, *args):  # With no arguments, it is the call that steps through a program.
        return right(fn, tree)(cx.read(cx.cells(tree)) if args else values, *args)

    return wrong


def from_the_last_row(level, rounds, right=nesting.Level.start):
    return level.count - 1 - right(level, rounds) if level.runs_backward else right(level, rounds)


# What to replace, and the features among which the fault shows.
FAULTS = {
    "a refusal undoes a metric": (Tally, "__init__", rolled_back, {"log", "refusal"}),
    "a view keeps the gradient": (
        *(views.Viewed, "_from_source", views.Narrowed._from_source),
        {"view", "minimize"},
    ),
    "every member gets the first one's gradient": (
        *(member_gradient, "_position", lambda param, shape: (0,) * (len(shape) - param.ndim)),
        {"rows", "minimize"},
    ),
    "a capture keeps the rows of a reverse scan in the order of its steps": (
        *(nesting.Level, "start", from_the_last_row),
        {"capture", "scan", "stack", "mark"},
    ),
    "a patch of one member reaches all": (
        *(taps.CallSite, "is_every_row", lambda site, rows: site.skeleton is None),
        {"patch", "stack", "mark"},
    ),
    "pure ignores its values": (cx, "pure", on_present_values, {"pure"}),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.long
def test_the_oracle_catches_a_fault_in_a_feature(fault, monkeypatch):
    *patch, meeting = FAULTS[fault]
    drawn = itertools.islice(programs.cases("faults"), 20_000)
    cheap = (case for case in drawn if not case.compiled and case.cost() < 15)
    cases = (case for case in cheap if any(map(meeting.issubset, features.nests_in(case))))
    with monkeypatch.context() as planted:
        planted.setattr(*patch)
        running.first_stack.cache_clear()  # Their metrics must not outlast the fault.
        case = next((c for c in cases if isinstance(error_of(c), AssertionError)), None)
        running.first_stack.cache_clear()
    assert case, "The search did not find the fault."
    running.check(*case)


@pytest.mark.parametrize("rule", reference.RULES)
def test_a_dropped_rule_shows(rule, monkeypatch):
    case = Case("grad", [("scan", 1, [(rule, "param", "all")])], compiled=False)
    running.check(*case)
    monkeypatch.setitem(running.SINES, rule, jnp.sin)
    with pytest.raises(AssertionError, match="the gradient"):
        running.check(*case)
