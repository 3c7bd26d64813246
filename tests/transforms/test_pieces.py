"""Work that is done in pieces, or by members, gives what the whole would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import Bag, assert_close, bytes_of, normal

import cellax as cx


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    with jax.set_mesh(
        jax.make_mesh((8,), ("d",), (getattr(jax.sharding.AxisType, request.param),))
    ):
        yield


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("rows", "size"), [(8, 4), (7, 4), (7, 2), (3, 1), (6, 3)])
def test_aux_with_an_entry_for_each_row_comes_back_in_order(rows, size):
    w = cx.Param(normal(3))

    def loss(x):  # The mean has as many entries as some pieces have rows.
        aux = {"rows": x, "columns": x.T, "ids": x[:, 0] > 0, "mean": x.mean(0)}
        return jnp.mean(x @ w[...]), aux

    x = normal(rows, 3)
    whole = cx.grad(loss, wrt=w, has_aux=True)(x)
    assert_close(cx.grad(loss, wrt=w, has_aux=True, microbatch=size)(x), whole)


def test_aux_for_each_row_of_a_sharded_batch(mesh):
    w, x = cx.Param(2.0), jax.device_put(jnp.arange(32.0), P("d"))
    grad = cx.grad(lambda x: ((w[...] * x).mean(), x), wrt=w, has_aux=True, microbatch=16)
    assert cx.jit(grad)(x)[1].tolist() == list(range(32))


def test_a_long_sum_does_not_drift():
    x, total, mean = jnp.full(500_000, 0.1), cx.State(0.0, merge="sum"), cx.State(0.0, merge="mean")

    def f(x):
        total.addupdate(x), mean.set(x)
        return x

    results = [cx.smap(f, reduce="mean")(x), total[...] / len(x), mean[...]]
    np.testing.assert_allclose(results, 0.1, 1e-6)
    assert cx.smap(jnp.sqrt, reduce="sum")(jnp.array([1.0, jnp.inf, 4.0])) == jnp.inf
    assert_close(jax.grad(cx.smap(jnp.sin, reduce="sum"))(x[:3]), jnp.cos(x[:3]))


def over_devices(f):
    mesh = jax.make_mesh((7,), ("d",), (jax.sharding.AxisType.Auto,))
    return cx.shard_map(lambda x: f(x)[1].ok, mesh=mesh, in_specs=P("d"), out_specs=P())


@pytest.mark.parametrize("mapper", [cx.vmap, cx.smap, over_devices])
def test_a_step_that_every_member_refuses_changes_no_bit(mapper):
    with jax.set_mesh(jax.make_mesh((7,), ("d",), (jax.sharding.AxisType.Auto,))):
        norm = cx.nn.BatchNorm(64)
        norm(normal(9, 64), train=True)
        before = bytes_of(norm)
        mapper(cx.atomic(lambda x: norm(x, train=True)))(jnp.full((7, 4, 64), jnp.nan))
        assert bytes_of(norm) == before


@pytest.mark.parametrize(("old", "x"), [(np.float16(60000), 10000), (np.float32(3e38), 1e38)])
def test_a_verdict_sees_that_a_sum_would_overflow(old, x):
    total = cx.State(old, merge="sum")
    _, verdict = cx.vmap(cx.atomic(total.addupdate))(jnp.full(1, x, old.dtype))
    assert total[...] == old and not verdict.ok[0]


def test_small_additions_under_atomic_keep_their_digits():
    total = cx.State(1e8, merge="sum")
    cx.vmap(cx.atomic(total.addupdate))(jnp.ones(1000))
    assert total[...] == 1e8 + 1000


@pytest.mark.sampled(2)
@pytest.mark.parametrize("axes", [(0, 0), (-1, 0), (0, -1), (-1, -1), (-1, 1)])
def test_culprits_wherever_the_maps_put_their_axes(axes):
    def step(pair, x):
        pair.first[...], pair.second[...] = 1 / x, x

    grid = cx.Stack(lambda: cx.Stack(lambda: Bag(first=cx.State(1.0), second=cx.State(1.0)), 2), 2)
    mapped = cx.vmap(cx.vmap(cx.atomic(step), out_axes=axes[0]), out_axes=axes[1])
    (culprit,) = mapped(grid, jnp.array([[1.0, 1.0], [1.0, 0.0]]))[1].culprits()
    assert culprit.startswith("Bag.first")


def test_lmap_refuses_a_write_to_a_row_that_would_undo_one_to_the_whole():
    whole = cx.State(jnp.zeros(3))
    with pytest.raises(ValueError, match=r"State \(created.*both one member at a time and whole"):
        cx.lmap(lambda row: (row.addupdate(1), whole.addupdate(10)))(whole)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_lmap_keeps_integers_that_jax_would_wrap(batch_size):
    stamps = 1_700_000_000_000 + 1000 * np.arange(4)
    for f in int, lambda t: t // 1000:
        assert cx.lmap(f, batch_size=batch_size)(stamps).tolist() == list(map(f, stamps))


def test_pure_takes_and_gives_values_that_differ_between_devices(mesh):
    w, last = cx.Param(1.0), cx.State(0.0)
    helper = cx.jit(lambda x: (last.set(x), 2 * w[...])[1])

    def f(x):
        pure = cx.pure(helper, {"w": w, "last": last})
        doubled, _ = pure({"w": x[0], "last": 0.0}, 1.0)
        _, new = pure({"w": 1.0, "last": 0.0}, x[0])
        return (doubled + new["last"])[None]

    x = jax.device_put(jnp.arange(8.0), P("d"))
    assert cx.shard_map(f, in_specs=P("d"), out_specs=P("d"))(x).tolist() == list(range(0, 24, 3))
    assert (w[...], last[...]) == (1, 0)


def test_a_slow_copy_of_merged_cells_updates_once_in_shard_map(mesh):
    source = {"n": cx.State(0, merge="sum"), "total": cx.State(0.0, merge="sum")}
    slow = cx.SlowModel(source, rate=0.5)
    cx.write(source, {"n": 5, "total": 8.0})
    cx.shard_map(slow.update, in_specs=(), out_specs=None)()
    assert cx.read(slow) == {"n": 5, "total": 4}


def test_a_merged_cell_that_is_only_read_is_the_same_on_all_devices(mesh):
    mean, seen, copy = cx.State(3.0, merge="mean"), cx.State(0, merge="sum"), cx.State(0.0)

    def f():
        seen.addupdate(lax.axis_index("d"))
        copy[...] = lax.scan(lambda c, _: (c + mean[...], None), 0.0, length=2)[0]

    cx.shard_map(f, in_specs=(), out_specs=None)()
    assert (copy[...], seen[...]) == (6, 28)
