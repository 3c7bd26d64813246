"""A copy is what its original was: a snapshot, a stack, or a cell of 64 bits."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Bag, assert_close

import cellax as cx


def linear():
    return cx.nn.Linear(2, 2, rng=cx.Rng(0))


def pickled(tree):
    return pickle.loads(pickle.dumps(tree))


def slots(params):
    return sorted(cx.Optimizer(params, optax.trace(0.9), unstack=True).state.trace)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize("move", [lambda tree: tree, jax.device_get])
def test_a_copy_of_a_snapshot_is_a_pytree_of_its_arrays(clone, move):
    model = Bag(layers=cx.LayerScan(linear, 2), table=np.ones(3))
    twin = clone(move(cx.read(model)))
    assert_close(jax.tree.leaves(twin), jax.tree.leaves(cx.read(model)), 0)
    assert len(jax.tree.leaves(twin)) == 2 and "layers.weight: float32[2,2,2]" in repr(twin)
    assert not jax.tree.map(jnp.zeros_like, twin).layers(jnp.ones(2)).any()


def test_a_wrapped_stack_and_a_stack_of_stacks_know_their_members():
    grid = Bag(rows=cx.Stack(lambda: {"layers": cx.LayerScan(linear, 3)}, 2))
    lists = Bag(rows=[{"layers": [linear() for _ in range(3)]} for _ in range(2)])
    assert slots(cx.wrap(cx.read(grid))) == slots(grid) == slots(lists)
    assert cx.Stack(lambda: cx.Stack(linear, 3), 2).weight.shape == (2, 3, 2, 2)


def test_a_cell_that_two_stacks_share_has_the_right_members_in_each(tmp_path):
    old = {"blocks": cx.Stack(lambda: {"w": cx.Param(1.0)}, 2)}
    new = cx.replace(old, "blocks.w", lambda w: {"base": w})
    assert slots(new) == slots(cx.cells(new)) == ["blocks.0.w.base", "blocks.1.w.base"]
    assert slots(old) == slots(cx.cells(old)) == ["blocks.0.w", "blocks.1.w"]

    # Version 0.1.0 saved those slots with the number in another place.
    as_released = {f"blocks.w.{i}.base": cx.Cell(i + 5.0) for i in range(2)}
    cx.save(tmp_path / "opt", {"state": {"trace": as_released}})
    opt = cx.Optimizer(new, optax.trace(0.9), unstack=True)
    assert cx.load(tmp_path / "opt", opt) == ([], [])
    assert opt.state.trace["blocks.1.w.base"][...] == 6


@pytest.mark.parametrize("wrapper", [lambda f: f, cx.jit, jax.jit])
def test_a_write_by_replace_through_a_stack_lands_as_in_a_list(wrapper):
    stack = cx.Stack(lambda: {"w": cx.Param(1.0), "v": cx.Param(1.0)}, 2)

    def merge():
        merged = cx.replace(stack, "w", lambda w: (w.addupdate(2), w)[1])
        assert merged.w is stack.w and merged.v is stack.v

    wrapper(merge)()
    assert (stack.w[...].tolist(), stack.v[...].tolist()) == ([3, 3], [1, 1])
    assert cx.inspect(merge).writes == [stack.w]


def test_replace_reaches_a_module_that_also_stands_in_a_sibling():
    shared = Bag(w=cx.Param(1.0))
    twin = cx.replace({"a": shared, "b": Bag(inner=shared)}, "a.w", lambda _: cx.Param(2.0))
    assert twin["b"].inner is twin["a"] and twin["a"].w[...] == 2 and shared.w[...] == 1


@pytest.mark.parametrize("value", [np.int64(3_000_000_000), [2**40 + 5, 1], np.uint64(2**32)])
def test_an_integer_that_would_wrap_raises(value):
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        cx.State(value)
    count = cx.State(jnp.zeros(2, int))
    for write in count.set, count.addupdate, lambda x: cx.write([count], [x]):
        with pytest.raises(OverflowError, match=r"State \(created.*too narrow"):
            write(value)
    assert not count[...].any()


def test_a_wide_cell_keeps_its_digits_outside_x64():
    with jax.enable_x64(True):
        count = cx.State(jnp.full(2, 2**40))
    twins = [copy.deepcopy(count), pickled(count)]
    count.addupdate(1), count.addupdate(2**35, 0)
    assert np.asarray(count).tolist() == [2**40 + 2**35 + 1, 2**40 + 1] and int(count[1]) > 2**40
    cx.write([count], [np.int64(2**41)])
    assert [np.asarray(c).tolist() for c in (count, *twins)] == [[2**41] * 2, *[[2**40] * 2] * 2]
    with pytest.raises(TypeError, match=r"State \(created.*int64.*enable_x64"):
        cx.jit(lambda: count.addupdate(1))()
    assert np.asarray(count).tolist() == [2**41] * 2
