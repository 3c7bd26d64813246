import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, bytes_of, normal, state_of

import cellax as cx

X = np.asarray(normal(4, 3, 2)) + np.float32([0, 10, 20, 30])[:, None, None]
MASK = np.array([[1, 1, 0], [0, 0, 0], [1, 1, 1], [0, 1, 0]], bool)


def trained(layer, call, x, mask):
    """The output, its gradients, and the cells afterwards."""

    def loss(x):
        y = call(x, mask)
        return jnp.sin(y).sum(), y

    def step(x):
        x = cx.Param(x)
        return cx.grad(lambda: loss(x[...]), wrt={"x": x, "layer": layer}, has_aux=True)()

    return cx.jit(step)(x), state_of(layer)


def test_masked_rows_do_not_count():
    layer = cx.nn.BatchNorm(1, momentum=1)
    y = layer(jnp.array([[1.0], [3.0], [0.0]]), train=True, mask=[1, 1, 0])
    assert_close((y[:, 0], layer.running_mean[0]), (np.array([-1.0, 1, 0]), 2.0))


@pytest.mark.parametrize("rows", [0, 1])
def test_under_two_rows_leave_the_statistics(rows):
    layer = cx.nn.BatchNorm(2)
    before = bytes_of(layer)
    results, _ = trained(
        layer, lambda x, m: layer(x, train=True, mask=m), X[1], np.arange(3) < rows
    )
    assert bytes_of(layer) == before
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mask", [None, MASK], ids=["all", "masked"])
@pytest.mark.parametrize("transform", ["vmap", "shard_map"])
def test_members_together_hold_the_batch_and_masked_nans_have_no_effect(transform, mask):
    whole, split = cx.nn.BatchNorm(2, momentum=1), cx.nn.BatchNorm(2, momentum=1, axis_name="i")
    expected = trained(whole, lambda x, mask: whole(x, train=True, mask=mask), X, mask)

    def member(x, mask):
        return split(x, train=True, mask=mask)

    if transform == "vmap":
        call = cx.vmap(member, axis_name="i")
    else:
        mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
        cx.shard(split, lambda path, cell: NamedSharding(mesh, P()))
        call = cx.shard_map(member, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    with_nans = X if mask is None else np.where(mask[..., None], X, np.nan)
    assert_close(trained(split, call, with_nans, mask), expected)
    rows = X.reshape(-1, 2) if mask is None else X[mask]
    assert_close(split.running_var[...], rows.var(0, ddof=1))


def test_one_row_for_each_member_is_enough():
    layer = cx.nn.BatchNorm(2, momentum=1, axis_name="i")
    cx.vmap(lambda x: layer(x, train=True), axis_name="i")(X[:, 0])
    assert_close(layer.running_mean[...], X[:, 0].mean(0))
