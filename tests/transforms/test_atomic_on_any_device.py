"""`atomic` in the form for a CPU and in that for a GPU: it checks the bits that it stores."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Bag, assert_close, bytes_of, normal, state_of

import cellax as cx


@pytest.fixture(params=["native", "as on a GPU"], autouse=True)
def form(request):
    if request.param != "native":
        request.getfixturevalue("as_on_a_gpu")


def through_float16(w, x):
    h = x.astype("float16")
    w[...] += h.astype("float32")
    return h


def by_a_product_in_float16(w, x):
    h = (x / 300).astype("float16") * 300
    w[...] += h.astype("float32")
    return h


@pytest.mark.parametrize("step", [through_float16, by_a_product_in_float16])
def test_a_value_that_passes_through_float16(step):
    """XLA may skip the rounding and store 1e5. If it does not, the step must be refused."""
    w = cx.Param(jnp.zeros(4))
    _, verdict = cx.jit(cx.atomic(step))(w, jnp.full(4, 1e5))
    assert_close(w[...], jnp.full(4, 1e5 if verdict.ok else 0.0), 1e-3)


NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_cell_takes_its_largest_value_and_nothing_beyond(dtype):
    cell, largest = cx.State(np.zeros(2, dtype)), float(jnp.finfo(dtype).max)
    step = cx.jit(cx.atomic(lambda x: cell.set(x * 1.0)))
    for value in 0, -largest, largest, min(2 * largest, 3.4e38), -np.inf, np.nan:
        before, given = np.asarray(cell), np.array([1, value], "float32")
        with np.errstate(all="ignore"):
            fits = np.isfinite(given.astype(dtype).astype("float32")).all()
        assert bool(step(given)[1]) == fits
        assert np.asarray(cell).tobytes() == (given.astype(dtype) if fits else before).tobytes()


def test_each_cell_that_turns_non_finite_is_named():
    shapes = [(), (3,), (3,), (300, 300), (300, 300), (2, 40000), (70000,), (0,)]
    cells = {f"c{i}": cx.State(jnp.ones(shape)) for i, shape in enumerate(shapes)}
    tree = Bag(**cells, key=cx.State(jax.random.key(0)), count=cx.State(0))

    @cx.jit
    @cx.atomic
    def step(tree, factors):
        tree.count.addupdate(1), tree.key.set(jax.random.fold_in(tree.key[...], 1))
        for cell, factor in zip(cells.values(), factors, strict=True):
            last = jnp.arange(cell.size).reshape(cell.shape) == cell.size - 1
            cell[...] *= jnp.where(last, factor, 2)

    before = bytes_of(tree)
    for bad in [0], [2, 4], [3, 5, 6]:
        _, verdict = step(tree, np.where(np.isin(range(len(shapes)), bad), np.inf, 2))
        assert [name.split(" at ")[-1] for name in verdict.culprits()] == [f"c{i}" for i in bad]
        assert bytes_of(tree) == before
    assert step(tree, np.full(len(shapes), 2.0))[1].ok and tree.count[...] == 1
    assert all((cell[...] == 2).all() for cell in cells.values())


@pytest.mark.sampled(2)
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="It has no refs in host memory.")
@pytest.mark.parametrize("check", [None, jnp.isfinite])
def test_a_lazy_model_with_slots_in_host_memory(check):
    def build():
        net = [cx.nn.Linear(4, 4, rng=cx.Rng(seed)) for seed in range(2)]
        opt = cx.Optimizer(net, optax.adam(0.1))
        return Bag(net=net, opt=opt, slow=cx.SlowModel(net, rate=0.5))

    def train(model, x):
        loss = model.opt.minimize(lambda: jnp.mean(model.net[1](model.net[0](x)) ** 2))
        model.slow.update()
        return loss

    whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("d",)), jax.P())
    model = cx.lazy(build, lambda *_: whole, slots=lambda *_: whole.with_memory_kind("pinned_host"))
    plain, step, x = build(), cx.jit(cx.atomic(train, check=check)), np.asarray(normal(3, 4))
    assert [bool(step(model, batch)[1]) for batch in (x, x * np.nan, x)] == [True, False, True]
    for _ in range(2):
        cx.jit(train)(plain, x)
    assert_close(state_of(model), state_of(plain))
    assert model.opt.state[0].mu["0.weight"].sharding.memory_kind == "pinned_host"
