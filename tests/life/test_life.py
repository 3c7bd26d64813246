"""Random lives of a model against the reference. CELLAX_SOAK multiplies the long share."""

import ast
import functools
import os
from pathlib import Path

import pytest
from pairs import missing_pairs

import cellax as cx
from cellax.core.opaque import attributes
from life import features, living, plans

QUICK = 8
LONG = round(64 * float(os.environ.get("CELLAX_SOAK") or 0))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(QUICK + LONG))
def test_a_random_life(seed, record_property):
    done = living.run(seed)
    record_property("operations", dict(done))
    assert len(done) >= plans.LENGTH // 3, "Most operations declined to run."


# These lives are quick, and their seeds are chosen to bring together what the others do not.
CROSSING = 3
NOT_CROSSED = {*living.MESHES, *living.OPERATIONS} - {"no mesh", *plans.FEATURES}
NOT_CROSSED |= {"stack of stacks", "step through views"}


@functools.cache
def crossing_seeds():
    return plans.best_seeds(CROSSING, NOT_CROSSED, known=map(plans.draw, range(QUICK)))


@pytest.mark.long
@pytest.mark.parametrize("number", range(CROSSING + LONG // 2))
def test_a_life_in_which_features_cross(number):
    living.run(crossing_seeds()[number] if number < CROSSING else 1000 + number, NOT_CROSSED)


def test_each_pair_of_features_meets_in_a_life():
    """A life fails if it departs from its plan. If a pair is missing here, raise CROSSING."""
    lives = [
        *map(plans.draw, range(QUICK)),
        *(plans.draw(s, NOT_CROSSED) for s in crossing_seeds()),
    ]
    cases = [case for plan in lives for case in plan.cases()]
    assert missing_pairs(plans.FEATURES, cases, plans.CANNOT_MEET) == []


@pytest.mark.long
def test_every_operation_can_happen():
    """An operation that always declines to run would go untested, and no life would fail."""
    unseen, prerequisites = living.OPERATIONS.keys() - plans.CROSSED, {"save", "read"}
    costly = {*living.MESHES, *plans.CONDITIONS, "stack of stacks", "views"} - {"mesh of 1"}
    for seed in range(20):
        seen = living.OPERATIONS.keys() - unseen - prerequisites
        unseen -= living.run(seed, without=seen | costly).keys()
        if not unseen:
            break
    assert not unseen


def test_a_failure_tells_the_history(monkeypatch):
    monkeypatch.setattr(cx, "write", lambda tree, values, **_: None)
    others = {*living.OPERATIONS, *plans.FEATURES, "part", "stack", "stack of stacks"} - {"write"}
    with pytest.raises(AssertionError, match=r"(?s)run\(0, .*\nwrite\n.*the value of model\."):
        living.run(0, without=others)


# What to patch, with what, the operation that should show it, the features that it needs, and what
# the failure says.
UNDONE = {
    "a write in replace is lost": (
        "cellax.trees.stack.stack._was_written",
        lambda *_: False,
        "replace by a write",
        set(),
        "the value of model",
    ),
    "a pickle forgets that it is a snapshot": (
        "cellax.core.opaque.Composite.__getstate__",
        attributes,
        "read",
        set(),
        "missing and surplus leaves",
    ),
    "replace strips a view": (
        "cellax.trees.replace.viewed_like",
        lambda _, node: node,
        "replace a cell",
        {"views", "tied=True"},
        "what views.* shows|the gradient through views",
    ),
    "a lazy slow copy sees only what was loaded into its own source": (
        "cellax.transforms.lazy.first_values.FirstValues._has_changed",
        lambda self, cell: cell in self._overwritten,
        "write",
        {"lazy", "slower", "slow copy of a slow copy"},
        "the value of slower",
    ),
}
SLOW = {*living.MESHES, *features.FOLLOWERS, *plans.FEATURES, "part", "stack of stacks"}


@pytest.mark.parametrize("fault", UNDONE.values(), ids=UNDONE)
@pytest.mark.long
def test_the_search_finds_a_fix_that_is_undone(fault, monkeypatch):
    target, wrong, operation, needed, text = fault
    without = (SLOW | living.OPERATIONS.keys()) - {"no mesh", operation, *needed}
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match=text):
        patch.setattr(target, wrong)
        for seed in range(30):
            living.run(seed, without)
    living.run(seed, without)


def test_only_known_names_can_be_left_out():
    with pytest.raises(ValueError, match="stakc"):
        living.run(0, without=["stakc"])


@pytest.mark.parametrize("name", ["reference.py", "training.py"])
def test_the_reference_is_independent(name):
    nodes = list(ast.walk(ast.parse(Path(__file__).with_name(name).read_text())))
    imported = {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    ours = {module for module in imported if module.startswith(("cellax", "life", "support"))}
    assert ours <= {"life.reference"}
