import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import Dense, Noisy, X, build
from support import Bag, assert_close, bytes_of, state_of

import cellax as cx


def repeat(fn, times):
    cx.scan(lambda *_: (None, fn()), None, length=times)


@pytest.mark.parametrize(("rate", "every"), [(1.0, 1), (0.3, 1), (0.9, 3), (1, 2)])
def test_it_follows_the_formula(rate, every):
    source = cx.Param(np.ones(3))
    slow, expected = cx.SlowModel({"w": source}, rate=rate, every=every), np.ones(3)
    for call, value in enumerate(np.random.default_rng(0).normal(size=(7, 3))):
        source[...] = value
        slow.update()
        expected = expected + (call % every == 0) * rate * (value - expected)
        assert_close(slow["w"][...], expected)


def test_it_acts_like_the_source_but_gets_no_gradient():
    m = build(Dense)
    slow, expected = cx.SlowModel(m), m(X)
    assert_close(cx.grad(lambda x: slow(x).sum())(X), cx.grad(lambda x: m(x).sum())(X))
    grads = cx.grad(lambda: (slow.update(), slow(X).sum())[1], wrt=[m, slow])()
    assert len(grads) == 4 and not any(g.any() for g in grads.values())
    m.linear.weight[...] = 0
    assert_close((slow(X), slow.norm(X)), (expected, m.norm(X)))


def test_it_lists_its_own_cells_and_shares_an_rng():
    m = build(Noisy)
    slow = cx.SlowModel(m, every=2)
    assert slow.drop.rng is m.drop.rng
    assert set(cx.cells(slow)) == set(cx.cells(m)) - {"drop.rng"} | {"_phase"}
    assert not set(cx.cells(slow).values()) & set(cx.cells(m).values())
    snapshot = cx.read(slow)
    assert type(snapshot) is Noisy
    for values in (snapshot, state_of(slow)):
        slow.linear.bias[...] = 9
        cx.write(slow, values)
        assert_close(slow.linear.bias[...], m.linear.bias[...])


def test_a_bfloat16_copy_moves_in_small_steps_and_is_used_as_bfloat16():
    m = Bag(w=cx.Param(jnp.ones((), jnp.bfloat16)))
    slow = cx.SlowModel(m, rate=0.001)
    m.w[...] = 2
    repeat(slow.update, 1000)
    assert state_of(slow)["w"] == pytest.approx(2 - 0.999**1000, abs=1e-4)
    assert slow.w.dtype == slow.w[...].dtype == cx.read(slow).w.dtype == jnp.bfloat16
    assert slow.w[...] == pytest.approx(1.632, abs=0.01)
    for twin in (copy.deepcopy(slow), pickle.loads(pickle.dumps(slow))):
        assert bytes_of(twin) == bytes_of(slow)
        twin.w[...] = 5
        assert twin.w[...].dtype == jnp.bfloat16 and state_of(twin)["w"] == 5 != slow.w[...]


def test_a_slow_stack_or_wrapped_model_in_bfloat16():
    rng, x = cx.Rng(0), X.astype(jnp.bfloat16)
    layers = cx.LayerScan(lambda: cx.nn.Linear(3, 3, rng=rng, dtype=jnp.bfloat16), 2)
    slow = cx.SlowModel(layers, rate=0.5)
    for run in (slow, cx.read(slow), lambda x: cx.scan(lambda x, m: (m(x), None), x, slow)[0]):
        assert run(x).dtype == jnp.bfloat16
        assert_close(run(x), layers(x), 2e-2)
    assert len(slow) == len(slow.unstack()) == 2
    model = eqx.nn.Linear(3, 3, dtype=jnp.bfloat16, key=jax.random.key(0))
    assert eqx.tree_equal(cx.read(cx.SlowModel(cx.wrap(model))), model)


def test_integers_and_keys_are_copied_exactly():
    source = [cx.State(0), cx.State(jax.random.key(0)), cx.State(False)]
    slow, values = cx.SlowModel(source, rate=0.1), [16777217, jax.random.key(5), True]
    cx.write(source, values)
    slow.update()
    assert_close(cx.read(slow), values)


@pytest.mark.parametrize(
    ("start", "value", "options", "expected"),
    [
        (np.nan, 2.0, {"rate": 1.0}, 2.0),
        (-np.inf, -np.inf, {"rate": 0.5}, -np.inf),
        (np.inf, 1.0, {"rate": 0.5}, np.inf),
    ],
)
def test_non_finite_values(start, value, options, expected):
    source = cx.Param(start)
    slow = cx.SlowModel(source, **options)
    source[...] = value
    slow.update()
    assert slow[...] == expected


def test_an_inf_on_a_skipped_step_changes_nothing():
    source = cx.Param(1.0)
    slow = cx.SlowModel(source, rate=0.5, every=2)
    slow.update()
    source[...] = np.inf
    slow.update()
    assert slow[...] == 1


@pytest.mark.parametrize(
    "options",
    [{"rate": 0}, {"rate": -1}, {"rate": 1.5}, {"rate": np.nan}, {"every": 0}, {"every": 1.5}],
)
def test_bad_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cx.SlowModel(cx.Param(1.0), **options)


def test_a_source_without_cells_raises():
    with pytest.raises(ValueError, match=r"cx\.wrap"):
        cx.SlowModel({"w": jnp.ones(2)})


def test_its_flat_state_goes_back_when_the_source_has_ties():
    w = cx.Param(1.0)
    slow = cx.SlowModel(Bag(a=w, b=w, rng=cx.Rng(0)), every=2)
    before = state_of(slow)
    slow.update()
    cx.write(slow, before)
    assert_close(state_of(slow), before)


@pytest.mark.parametrize("every", [1, 2])
def test_a_schedule_sees_the_number_of_updates_made(every):
    w = cx.Param(1e30)
    slow = cx.SlowModel({"w": w}, rate=lambda n: 1 / (n + 1), every=every)
    for value in 1.0, 2.0, 6.0:
        w[...] = value
        for _ in range(every):
            slow.update()
    assert slow["w"][...] == 3 and cx.cells(slow)["_count"][...] == 3
    assert "_count" not in cx.cells(cx.SlowModel({"w": w}, rate=0.5))


def test_a_schedule_that_gives_no_number_is_explained():
    with pytest.raises(TypeError, match="must give one number"):
        cx.SlowModel(cx.Param(0.0), rate=lambda n: None).update()


def test_astype_of_a_slow_copy_that_holds_a_view():
    w = cx.Param(1.001)
    tree = {"w": w, "wide": cx.view(w, dtype="float32", stop_gradient=True)}
    slow = cx.astype([tree, cx.SlowModel(tree)], jnp.bfloat16)[1]
    assert (slow["w"][...].dtype, slow["w"][...]) == (jnp.bfloat16, 1)
    assert slow["wide"][...] == jnp.float32(1.001)


def test_a_slow_copy_of_a_slow_copy_reads_as_the_model():
    assert cx.read(cx.SlowModel(cx.SlowModel({"w": cx.Param(1.0)}, every=2))) == {"w": 1}
