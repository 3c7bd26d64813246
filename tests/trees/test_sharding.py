"""On 8 virtual devices, against the same program on one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from support import Bag, assert_close, bytes_of, compiles, normal, state_of

import cellax as cx

X = normal(32, 16)
RULES = {
    "data": lambda path, cell: P(),
    "fully sharded": lambda path, cell: P(None, "data") if path.startswith("net.") else P(),
    "tensor": lambda path, cell: P(None, "model") if path.startswith("net.") else P(),
}


def make_mesh(kind="Auto", shape=(4, 2)):
    return jax.make_mesh(shape, ("data", "model"), (getattr(jax.sharding.AxisType, kind),) * 2)


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    return make_mesh(request.param)


def by_rows(x):
    return jax.device_put(x, P("data"))


def shardings(tree):
    return {path: cell.sharding for path, cell in cx.cells(tree).items()}


class Block(cx.Module):
    def __init__(self, rng, width):
        self.linear, self.table = cx.nn.Linear(width, width, rng=rng), jnp.linspace(1, 2, width)

    def __call__(self, x):
        weight, bias = self.linear.weight[...], self.linear.bias[...]
        if jax.sharding.get_abstract_mesh().explicit_axes:  # Then a model says what is gathered.
            weight, bias = jax.sharding.reshard((weight, bias), P())
        return jnp.tanh(x @ weight.T + (bias * self.table)[None])


class Learner(cx.Module):
    def __init__(self, width=16, rng=None, axis_name=None, tx=None):
        rng = cx.Rng(0) if rng is None else rng
        self.net = cx.LayerScan(lambda: Block(rng, width), 2, remat=1)
        self.slow = cx.SlowModel(self.net, rate=0.5, every=2)
        self.range = cx.Normalize("perc", axis_name=axis_name)
        self.moments = cx.Normalize("meanstd", shape=width, axis_name=axis_name)
        self.opt = cx.Optimizer(self.net, tx or optax.adam(0.01, eps=1e-3))

    def loss(self, x):
        return jnp.mean((self.net(self.moments.normalize(x)) - 0.5 * self.slow(x)) ** 2)

    @cx.jit(static_argnames="microbatch")
    @cx.atomic
    def train(self, x, microbatch=None):
        self.range.update(x), self.moments.update(x)
        loss = self.opt.minimize(self.loss, x, microbatch=microbatch)
        self.slow.update()
        return loss


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("rule", "microbatch"), [("data", None), ("fully sharded", 16), ("tensor", None)]
)
def test_a_sharded_step_equals_one_devices_compiles_once_and_stays_in_place(mesh, rule, microbatch):
    one, m = Learner(), Learner()
    expected = [one.train(X, microbatch)[0] for _ in range(3)]
    with jax.set_mesh(mesh):
        assert cx.shard(m, RULES[rule]) is m
        before, x = shardings(m), by_rows(X)
        losses = [m.train(x, microbatch)[0]]
        with compiles() as seen:
            losses += [m.train(x, microbatch)[0] for _ in range(2)]
        held = m.net.linear.weight._ref._refs._buf
        assert_close((losses, state_of(m)), (expected, state_of(one)), 1e-4)
        good = bytes_of([m.net, m.slow, m.opt.state])
        assert not m.train(by_rows(X.at[31, 0].set(jnp.nan)), microbatch)[1].ok
    assert not seen and held.is_deleted() and shardings(m) == before
    assert bytes_of([m.net, m.slow, m.opt.state]) == good
    assert (
        before["opt.state.0.mu.linear.weight"]
        == before["slow.linear.weight"]
        == before["net.linear.weight"]
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "tx", [optax.adam(0.1), optax.lbfgs(), optax.adafactor(0.1, min_dim_size_to_factor=2)]
)
@pytest.mark.parametrize("unstack", [False, True])
def test_followers_made_before_or_after_get_the_same_shardings(tx, unstack):
    def with_followers(net):
        return Bag(
            net=net,
            opt=cx.Optimizer(net, tx, unstack=unstack, loss_scale=True),
            slow=cx.SlowModel(net, every=2),
        )

    def rule(path, cell):
        asked.append(path)
        return jax.NamedSharding(make_mesh(), P(None, "data"))

    asked, nets = [], [cx.Stack(lambda: cx.Param(normal(8, 4)), 2) for _ in range(2)]
    before, after = cx.shard(with_followers(nets[0]), rule), with_followers(cx.shard(nets[1], rule))
    assert asked == ["net", ""]
    for a, b in zip(cx.cells(before).values(), cx.cells(after).values(), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim) and a.sharding.num_devices == 8
        assert a.sharding.shard_shape(a.shape)[-2:] == (2, 4) or a.shape[-2:] != (8, 4)


@pytest.mark.long
def test_create_sharded_holds_an_eighth_and_never_a_whole(mesh, monkeypatch):
    def rule(path, cell):
        return P(None, ("data", "model")) if path.startswith("net.") else P()

    outer, twin, figures, jit = cx.Rng(0), cx.Rng(0), [], jax.jit
    expected = Learner(512, twin)

    def measuring(fn, **options):
        jitted = jit(fn, **options)
        if getattr(fn, "__name__", "") != "first_values":
            return jitted
        return lambda *args: (
            figures.append(jitted.lower(*args).compile().memory_analysis()),
            jitted(*args),
        )[1]

    monkeypatch.setattr(jax, "jit", measuring)
    with jax.set_mesh(mesh):
        m = cx.create_sharded(lambda: Learner(512, outer), rule)
        assert m.train(by_rows(normal(8, 512)))[1].ok
    expected.train(normal(8, 512))
    assert_close((state_of(m), outer[...]), (state_of(expected), twin[...]), 1e-3)
    big = cx.cells([m.net, m.opt]).values()
    held = sum(np.prod(c.sharding.shard_shape(c.shape)) for c in big)
    assert held <= 1.1 * sum(c.size for c in big) / 8
    assert max(figure.temp_size_in_bytes for figure in figures) < m.net.linear.weight.size * 4


def test_no_cached_trace_writes_to_a_cells_old_place():
    c = cx.State(jnp.zeros(8))
    steps = [
        cx.jit(lambda: c.addupdate(1)),
        jax.jit(lambda: c.addupdate(1)),
        cx.jit(jax.jit(lambda: c.addupdate(1))),
    ]
    for spec in (P("data"), P("model")):
        for step in steps:
            step()
        cx.shard(c, lambda *_, spec=spec: jax.NamedSharding(make_mesh(), spec))
    assert c[...].tolist() == [6] * 8 and c.sharding.spec == P("model")


def test_every_kind_of_write_keeps_the_sharding(mesh, tmp_path):
    with jax.set_mesh(mesh):
        c = cx.shard(cx.State(jnp.zeros((8, 2))), lambda *_: P("data"))
        before = c.sharding
        for run in (lambda f: f, cx.jit, cx.checkpoint, cx.atomic):
            run(
                lambda: (
                    c.set(1.0),
                    c.addupdate(np.ones((8, 2))),
                    c.set(5.0, jnp.array([3])),
                    c.set(5.0, 3),
                    c.addupdate(1.0, (slice(2, 4), 0)),
                )
            )()
            cx.save(tmp_path / "c", c), cx.load(tmp_path / "c", c)
            assert c.sharding == before and np.asarray(c)[2:4].tolist() == [[3, 2], [6, 5]]
        (
            cx.vmap(lambda row: row.addupdate(1))(c),
            cx.smap(lambda row: row.addupdate(1), batch_size=3)(c),
        )
    assert c.sharding == before and np.asarray(c)[0, 0] == 4


def test_errors_name_the_cell_and_move_nothing():
    tree = Bag(a=cx.Param(jnp.ones(8)), b=cx.Param(jnp.ones(6)))
    with pytest.raises(ValueError, match=r"Bag.a.*no mesh is set"):
        cx.shard(tree, lambda *_: P())
    with jax.set_mesh(make_mesh("Explicit")):
        for answer, name in [
            (P("data"), "b"),
            (P("nope"), "a"),
            (P(None, "data"), "a"),
            (None, "a"),
        ]:
            with pytest.raises((ValueError, TypeError), match=rf"Bag.{name} \(created at"):
                cx.shard(tree, lambda *_, answer=answer: answer)
        assert tree.a.sharding.num_devices == 1
        cx.shard(tree, lambda *_: P())
        for run in (lambda f: f, cx.jit):
            with pytest.raises(ValueError, match=r"would change the sharding of Bag.a"):
                run(tree.a.set)(by_rows(jnp.zeros(8)))
    other = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    cx.shard(tree.b, lambda *_: jax.NamedSharding(other, P()))
    with pytest.raises(Exception, match=r"Bag\.[ab] \(created at"):
        cx.jit(lambda: tree.a[...].sum() + tree.b[...].sum())()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("rule", ["data", "fully sharded"])
def test_data_parallel_training_in_shard_map(mesh, rule):
    one, m = Learner(), Learner(axis_name="data")

    @cx.atomic
    def step(x):
        m.range.update(x), m.moments.update(x)
        loss = m.opt.minimize(lambda: lax.pmean(m.loss(x), "data"))
        m.slow.update()
        return loss

    expected = [one.train(X)[0] for _ in range(2)]
    with jax.set_mesh(mesh):
        before = shardings(cx.shard(m, RULES[rule]))
        mapped = cx.shard_map(step, in_specs=P("data"), out_specs=P())
        losses = [mapped(by_rows(X))[0], cx.jit(mapped)(by_rows(X))[0]]
    assert_close((losses, state_of(m)), (expected, state_of(one)), 1e-4)
    assert shardings(m) == before


@pytest.mark.parametrize("check", [None, jnp.isfinite])
def test_a_nan_on_one_device_stops_them_all(mesh, check):
    with jax.set_mesh(mesh):
        rows = cx.shard(cx.State(jnp.zeros(4)), lambda *_: P("data"))
        step = cx.atomic(lambda rows, x: (rows.set(x), x[0])[1], check=check)
        mapped = cx.shard_map(lambda *args: step(*args)[1].ok, in_specs=P("data"), out_specs=P())
        assert (
            not mapped(rows, by_rows(jnp.array([1, 1, np.nan, 1]))) and not np.asarray(rows).any()
        )
        assert mapped(rows, by_rows(jnp.ones(4))) and np.asarray(rows).all()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("check_vma", [True, False])
def test_merges_keys_and_cached_helpers(mesh, check_vma):
    with jax.set_mesh(mesh):
        total, norm, rng, steps = (
            cx.State(1.0, merge="sum"),
            cx.nn.BatchNorm(16),
            cx.Rng(0),
            cx.State(0),
        )
        count = jax.jit(lambda: steps.addupdate(1))

        def body(x):
            count(), total.addupdate(x.sum()), norm(x, train=True)
            return jax.random.bits(rng(), (1,))

        both = P(("data", "model"))
        mapped = cx.shard_map(body, in_specs=both, out_specs=both, check_vma=check_vma)
        keys = [key for _ in range(2) for key in mapped(jax.device_put(X, both)).tolist()]
        count()
        assert len(set(keys)) == 16 and steps[...] == 3
        assert_close(
            (total[...], norm.running_mean[...]), (1 + 2 * X.sum(), 0.19 * X.mean(0)), 1e-4
        )
        assert cx.shard_map(total.get, in_specs=(), out_specs=P())() == total[...]


def test_a_write_that_differs_by_device_needs_a_merge(mesh):
    with jax.set_mesh(mesh):
        m = Bag(last=cx.State(0.0))
        with pytest.raises(ValueError, match=r"Bag.last.*different values.*merge="):
            cx.shard_map(lambda x: m.last.set(x.sum()), in_specs=P("data"), out_specs=None)(
                by_rows(X)
            )
        with pytest.raises(ValueError, match=r"cannot split Bag.last"):
            cx.shard_map(lambda m: None, in_specs=P("data"), out_specs=None)(m)


def test_tensor_parallel_cells_and_the_gradient_from_outside(mesh):
    weights = normal(16, 8), normal(8, 16, seed=1)
    expected = jax.grad(lambda w: jnp.sum(jnp.tanh(X @ w[0]) @ w[1]))(weights)
    with jax.set_mesh(mesh):
        specs = (P(None, "model"), P("model"))
        layers = cx.shard(cx.wrap(weights), lambda path, _: specs[int(path)])
        mlp = cx.shard_map(
            lambda w, x: lax.psum(jnp.tanh(x @ w[0][...]) @ w[1][...], "model"),
            in_specs=(specs, P("data")),
            out_specs=P("data"),
        )
        grads = cx.jit(cx.grad(lambda x: mlp(layers, x).sum(), wrt=layers))(by_rows(X))
    assert_close(tuple(grads.values()), expected, 1e-4)


def test_a_stack_hands_each_device_a_member_on_some_axes(mesh):
    with jax.set_mesh(mesh):
        stack = cx.Stack.of([Bag(w=cx.State(jnp.full(2, float(i)))) for i in range(4)])
        options = {"in_specs": P("data"), "out_specs": P("data"), "axis_names": {"data"}}
        assert cx.shard_map(lambda m: m.w.swap(m.w[...] + 1), **options)(stack).tolist() == [
            0,
            0,
            1,
            1,
            2,
            2,
            3,
            3,
        ]
        assert np.asarray(stack.w)[:, 0].tolist() == [1, 2, 3, 4]
        with pytest.raises(ValueError, match="one member"):
            cx.shard_map(lambda m: None, **options)(cx.Stack(lambda: cx.State(0), 8))


def test_shard_map_on_plain_arrays_with_a_given_mesh():
    options = {"mesh": make_mesh(), "in_specs": (P("data"), None), "out_specs": P()}
    assert_close(
        cx.shard_map(lambda x, n: lax.psum(x**n, "data"), **options)(X, 2),
        (X**2).reshape(4, 8, 16).sum(0),
    )


def test_a_helper_first_traced_in_create_sharded_still_works(mesh):
    with jax.set_mesh(mesh):
        calls = cx.State(0)
        count = cx.jit(lambda: calls.addupdate(1))
        cx.create_sharded(lambda: (count(), cx.Param(jnp.ones(8)))[1], lambda *_: P("data"))
        count()
    assert calls[...] == 2
