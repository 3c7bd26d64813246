"""Calls that work, but leave something out, warn. Correct programs see no warning."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Bag

import cellax as cx


def linear():
    return cx.nn.Linear(2, 2, rng=cx.Rng(0))


@dataclasses.dataclass
class Plain:
    held: object


def save_and_load(tree):
    cx.save("file", cx.cells(tree))
    cx.load("file", tree)


CALLS = {
    "Optimizer": lambda tree: cx.Optimizer(tree, optax.sgd(0.1)),
    "grad": lambda tree: cx.grad(lambda: 0.0, wrt=tree),
    "SlowModel": cx.SlowModel,
    "save": lambda tree: cx.save("file", tree),
    "load": save_and_load,
    "shard": lambda tree: cx.shard(tree, lambda _, cell: cell.sharding),
    "view": lambda tree: cx.view(tree, dtype=jnp.bfloat16),
}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "holder", [Plain, lambda x: Plain({"a": [x]}), lambda x: collections.deque([x])]
)
def test_a_cell_in_a_plain_object_is_named_at_the_users_line(call, holder):
    with pytest.warns(
        cx.CellWarning, match=rf"{call} leaves out Linear.*'head\..*cx.Module"
    ) as seen:
        CALLS[call](Bag(body=linear(), head=holder(linear())))
    assert [warning.filename for warning in seen] == [__file__]


@pytest.mark.parametrize("call", sorted(CALLS.keys() - {"SlowModel", "view"}))
def test_what_is_listed_elsewhere_or_only_called_is_no_omission(call):
    body, teacher = linear(), linear()
    model = Bag(body=body, alias=Plain(body), teach=lambda x: teacher(x), table=np.ones(2), eps=0.1)
    CALLS[call](model)
    assert list(cx.cells(model)) == ["body.weight", "body.bias"]


def test_an_optimiser_minds_only_params():
    model = Bag(body=linear(), log=Plain(cx.State(0)))
    assert list(cx.Optimizer(model, optax.trace(0.9)).state.trace) == ["body.bias", "body.weight"]


def test_the_search_does_not_walk_a_data_set():
    looks = []

    class Record:
        def __getattribute__(self, name):
            looks.append(name)
            return object.__getattribute__(self, name)

    model = Bag(body=linear(), data=Plain([Record() for _ in range(100_000)]), head=Plain(linear()))
    with pytest.warns(cx.CellWarning, match="'head"):
        cx.save("file", model)
    assert len(looks) < 10_000


@pytest.mark.parametrize("call", ["save", "load"])
@pytest.mark.parametrize(
    "value", [7000, 0.5, np.int64(7), jax.random.key(0), {"deep": np.ones(2)}, cx.read(linear())]
)
def test_a_value_beside_the_model_is_named(call, value):
    with pytest.warns(cx.CellWarning, match=rf"{call} leaves out 'step.*cx\.State"):
        CALLS[call]({"model": linear(), "step": value})


def test_names_and_nested_settings_beside_the_model_are_no_omission():
    tree = {"model": linear(), "name": "run", "settings": {"rate": 0.1}, "none": None}
    cx.save("file", tree)
    assert cx.load("file", tree) == ([], [])


@pytest.mark.parametrize("stale", [cx.read, lambda model: cx.astype(model, "float32")])
def test_a_loss_that_reads_none_of_the_params_warns(stale):
    model = linear()
    opt, other = cx.Optimizer(model, optax.sgd(0.1)), stale(model)
    with pytest.warns(cx.CellWarning, match="reads no Param.*'weight'") as seen:
        cx.jit(lambda: opt.minimize(lambda: other(jnp.ones(2)).sum()))()
    assert seen[0].filename == __file__
    opt.minimize(lambda: model.bias[0])


def fresh(_):
    return linear()


@pytest.mark.parametrize("follower", [lambda m: cx.Optimizer(m, optax.sgd(0.1)), cx.SlowModel])
def test_replace_under_a_follower(follower):
    head = linear()
    learner = Bag(head=head, follower=follower(head))
    for tied in None, False:
        with pytest.warns(cx.CellWarning, match=r"new 'head' lacks Linear.*'follower' still uses"):
            assert cx.replace(learner, "head", fresh, tied=tied).head is not head
    with pytest.raises(ValueError, match="'follower' still uses"):
        cx.replace(learner, "head", fresh, tied=True)
    assert cx.replace(learner, "head", lambda old: [old, linear()], tied=True).head[0] is head


@pytest.mark.parametrize("around", [lambda make: make(), lambda make: cx.Stack(make, 2)])
def test_replace_of_a_tied_cell(around):
    def tied():
        w = cx.Param(jnp.ones(10))
        return Bag(embed=w, out=Bag(head=w), rng=cx.Rng(0))

    def grow(_):
        return cx.Param(jnp.ones(12))

    def widths(tree):
        return {path: cell.shape[-1] for path, cell in cx.cells(tree, cx.Param).items()}

    model = around(tied)
    with pytest.warns(cx.CellWarning, match=r"'out\.head' still uses.*tied=True"):
        parted = cx.replace(model, "embed", grow)
    assert widths(parted) == widths(cx.replace(model, "embed", grow, tied=False))
    assert widths(parted) == {"embed": 12, "out.head": 10} and widths(model) == {"embed": 10}
    assert widths(cx.replace(model, "embed", grow, tied=True)) == {"embed": 12}
    with pytest.raises(ValueError, match="'embed' still uses"):
        cx.replace(model, "out", lambda _: None, tied=True)


def test_a_wrapped_snapshot_is_live():
    assert cx.metrics(cx.wrap(cx.read(linear()))) == {}
