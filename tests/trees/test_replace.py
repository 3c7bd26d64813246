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
