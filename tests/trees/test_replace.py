import copy

import jax.numpy as jnp
import pytest
from samples import Dense, X, build
from support import Bag, assert_close, state_of

import cellax as cx


class Adapter(cx.Module):
    def __init__(self, base, rng):
        self.base, self.extra = base, cx.nn.Linear(3, 3, rng=rng)

    def __call__(self, x):
        return self.base(x) + self.extra(x)


def test_it_copies_the_path_and_shares_the_rest():
    m = Bag(parts={"a.b": [build(Dense), build(Dense)]}, other=build(Dense))
    adapted = cx.replace(m, "parts.a.b.1.linear", lambda node: Adapter(node, cx.Rng(0)))
    assert type(m.parts["a.b"][1].linear) is cx.nn.Linear and adapted.other is m.other
    new = {
        path for path, cell in cx.cells(adapted).items() if cell not in set(cx.cells(m).values())
    }
    assert new == {"parts.a.b.1.linear.extra.weight", "parts.a.b.1.linear.extra.bias"}
    assert cx.replace(m, "", lambda node: 3) == 3


@pytest.mark.parametrize("count", [1, 3])
def test_through_a_stack_it_runs_once_for_each_member(count):
    rng, ours, theirs = cx.Rng(0), cx.Rng(1), cx.Rng(1)
    m = Bag(blocks=cx.LayerScan(lambda: Dense(rng), count, remat=1))
    adapted = cx.replace(m, "blocks.linear", lambda node: Adapter(node, ours))
    layers = [
        cx.replace(layer, "linear", lambda node: Adapter(node, theirs))
        for layer in m.blocks.unstack()
    ]
    assert_close(state_of(adapted.blocks.unstack()), state_of(layers))
    assert_close(adapted.blocks(X), cx.LayerScan.of(layers)(X))
    assert adapted.blocks.linear.base.weight is m.blocks.linear.weight
    assert adapted.blocks.norm.bias is m.blocks.norm.bias


def test_through_nested_stacks_and_with_a_write():
    m = cx.Stack(lambda: Bag(inner=cx.Stack(lambda: Bag(w=cx.Param(1.0), v=cx.Param(1.0)), 2)), 3)
    doubled = cx.replace(m, "inner.w", lambda w: (w.set(2.0), w)[1])
    ours, theirs = cx.cells(doubled), cx.cells(m)
    assert ours["inner.w"] is theirs["inner.w"] and (theirs["inner.w"][...] == 2).all()
    assert ours["inner.v"] is theirs["inner.v"]


def test_methods_rebind_and_closures_raise():
    class Model(cx.Module):
        def __init__(self, make):
            self.early, self.gain, self.late = make(self), 1.0, make(self)

        def get(self):
            return self.gain

    for make in (lambda m: m.get, lambda m: cx.jit(m.get)):
        twin = cx.replace(Model(make), "gain", lambda gain: 2.0)
        assert (twin.early(), twin.late()) == (2, 2)
    with pytest.raises(TypeError, match="through 'early"):
        cx.replace(Model(lambda m: lambda: m.gain), "gain", lambda gain: 2.0)


def test_a_wrong_path_lists_its_neighbours():
    with pytest.raises(ValueError, match=r"no node at 'm.liner'.*'m.linear', 'm.norm'"):
        cx.replace({"m": build(Dense)}, "m.liner", lambda node: node)


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_tied_parent_stays_tied(name):
    shared = Bag(gain=1)
    twin = cx.replace(Bag(a=shared, b=shared), f"{name}.gain", lambda gain: 2)
    assert twin.a is twin.b and (twin.a.gain, shared.gain) == (2, 1)


def weight_and_views():
    net = cx.nn.Linear(2, 2, rng=cx.Rng(0))
    frozen = cx.view(net, stop_gradient=True)
    return Bag(net=net, frozen=frozen, narrow=cx.view(frozen, dtype=jnp.bfloat16))


def test_views_of_a_tied_cell_become_views_of_the_new_one():
    ones = jnp.ones((2, 2), jnp.float16)
    new = cx.replace(weight_and_views(), "net.weight", lambda _: cx.Param(ones), tied=True)
    assert list(cx.cells(new)) == ["net.weight", "net.bias"]
    assert (new.frozen.weight.dtype, new.narrow.weight.dtype) == (jnp.float16, jnp.bfloat16)

    def total():
        return sum(m.weight[...].astype(float).sum() for m in vars(new).values())

    assert total() == 12 and (cx.grad(total, wrt=new)()["net.weight"] == 1).all()


def test_a_module_in_place_of_a_viewed_cell_is_viewed_too():
    def wrap(w):
        return Bag(base=w, gain=cx.Param(2.0))

    new = cx.replace(weight_and_views(), "net.weight", wrap, tied=True)
    assert new.narrow.weight.gain.dtype == jnp.bfloat16
    assert cx.grad(lambda: new.narrow.weight.gain[...], wrt=new)()["net.weight.gain"] == 0


def test_views_within_the_members_of_a_stack_follow():
    stack = cx.Stack(weight_and_views, 2)
    new = cx.replace(stack, "net.bias", lambda _: cx.Param(jnp.ones(2)), tied=True)
    assert not cx.grad(lambda: new[1].frozen.bias[0], wrt=new)()["net.bias"].any()
    assert new[1].narrow.bias[...].tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"'1\.net\.bias' still uses\. Build that part anew"):
        views = [stack, cx.view(stack, stop_gradient=True)]
        cx.replace(views, "0.net.bias", lambda _: cx.Param(jnp.ones(2)), tied=True)


def policy():
    drop = cx.nn.Dropout(0.1, rng=cx.Rng(0))
    return Bag(w=cx.Param(1.0), temperature=1.0, sizes=[1, 2], options=Bag(top=5), drop=drop)


KEEPERS = {
    "slow": cx.SlowModel,
    "slow of slow": lambda net: cx.SlowModel(cx.SlowModel(net)),
    "slow of a dict": lambda net: cx.SlowModel({"inner": net}),
    "view": lambda net: cx.view(net, stop_gradient=True),
    "view of slow": lambda net: cx.view(cx.SlowModel(net), dtype=jnp.bfloat16),
}
SETTINGS = {
    "temperature": 0.1,
    "sizes.1": 3,
    "options.top": 9,
    "drop": cx.nn.Dropout(0.5, rng=cx.Rng(0)),
}


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_copy_that_keeps_an_old_setting_is_named(keeper, setting):
    net = policy()
    tree = copy.deepcopy(Bag(net=net, other=KEEPERS[keeper](net)))
    change = f"net.{setting}", lambda _: SETTINGS[setting]
    for tied in None, True:
        with pytest.warns(cx.CellWarning, match=rf"at 'other\.(inner\.)?{setting}'"):
            cx.replace(tree, *change, tied=tied)
    cx.replace(tree, *change, tied=False)
    cx.replace(tree, f"net.{setting}", lambda old: old)
    # As advised.
    net = cx.replace(tree.net, setting, change[1])
    assert cx.SlowModel(net).temperature == net.temperature


def test_kept_rows_keep_a_setting_and_unrelated_copies_do_not():
    stack, net, other = cx.Stack(policy, 2), policy(), policy()
    with pytest.warns(cx.CellWarning, match=r"at 'first\.temperature'"):
        cx.replace({"all": stack, "first": stack[0]}, "all.temperature", lambda _: 0.1)
    tied = Bag(w=net.w, temperature=1.0)
    tree = {"net": net, "tied": tied, "other": other, "target": cx.SlowModel(other), "steps": 3}
    assert cx.replace(tree, "net.temperature", lambda _: 0.1)["target"].temperature == 1
    assert cx.replace(tree, "steps", lambda _: 4)["steps"] == 4


def test_a_setting_is_missed_after_an_adapter_too():
    net = policy()
    tree = cx.replace({"net": net, "slow": cx.SlowModel(net)}, "net.w", lambda w: {"base": w})
    with pytest.warns(cx.CellWarning, match=r"at 'slow\.temperature'"):
        cx.replace(tree, "net.temperature", lambda _: 0.1)


def test_an_adapter_in_a_tied_module_stays_behind_its_view():
    net = cx.nn.RMSNorm(2)
    tree = [(net, net), cx.view((net, net), dtype=jnp.bfloat16)]
    new = cx.replace(tree, "0.0.weight", lambda w: {"base": w}, tied=True)
    assert [each.weight["base"].dtype for each in new[1]] == [jnp.bfloat16] * 2


class Wrapped(cx.Module):
    def __init__(self, base):
        self.base, self.scale = base, cx.Param(2.0)

    def __call__(self, x):
        return self.scale[...] * self.base(x)


class Two(cx.Module):
    def __init__(self, rng):
        self.q, self.v = cx.nn.Linear(2, 2, rng=rng), cx.nn.Linear(2, 2, rng=rng)

    def __call__(self, x):
        return self.q(x) + self.v(x)


def scanned_and_listed():
    rng = cx.Rng(0)
    return {"blocks": cx.LayerScan(lambda: Two(rng), 3, remat=1), "listed": [Two(rng), Two(rng)]}


@pytest.mark.parametrize(
    ("pattern", "places"),
    [
        ("blocks.*.q", ["blocks.q"]),
        ("*.*.q", ["blocks.q", "listed.0.q", "listed.1.q"]),
        ("**.v", ["blocks.v", "listed.0.v", "listed.1.v"]),
        ("listed.**", ["listed"]),
        ("listed.*", ["listed.0", "listed.1"]),
        ("blocks.*.*", ["blocks.q", "blocks.v"]),
    ],
)
def test_a_pattern_is_the_same_as_a_replace_of_each_outermost_match(pattern, places):
    tree = expected = scanned_and_listed()
    for place in places:
        expected = cx.replace(expected, place, Wrapped)
    cells = cx.cells(cx.replace(tree, pattern, Wrapped))
    assert list(cells) == list(cx.cells(expected))
    assert all(cells[p] is cell for p, cell in cx.cells(expected).items() if "scale" not in p)


def test_to_replace_every_member_keeps_the_stack_its_options_and_its_cells():
    tree, x = scanned_and_listed(), jnp.ones(2)
    blocks = cx.replace(tree, "blocks.*", Wrapped)["blocks"]
    assert (type(blocks), blocks._options["remat"]) == (cx.LayerScan, 1)
    assert blocks.base.q.weight is tree["blocks"].q.weight
    expected = x
    for block in tree["blocks"]:
        expected = 2 * block(expected)
    assert_close(blocks(x), expected)


def test_a_tie_that_a_pattern_matches_everywhere_stays_one():
    layer = cx.nn.Linear(2, 2, rng=cx.Rng(0))
    first, second = cx.replace([{"q": layer}, {"q": layer}], "*.q", Wrapped)
    assert first["q"] is second["q"]
    assert first["q"].base is layer


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("blocks.1", "picks a member"),
        ("**.1.q", "picks a member"),
        ("blocks.*.k", r"matches nothing.*'blocks\.\*\.[qv]'"),
        ("*.q", "matches nothing"),
    ],
)
def test_a_pattern_that_cannot_be_replaced_raises(pattern, words):
    with pytest.raises(ValueError, match=words):
        cx.replace(scanned_and_listed(), pattern, Wrapped)
