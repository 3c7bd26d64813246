"""`Metric`, `metrics`, the optimiser's own, and merging by max and min."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from support import Bag, assert_close, compiles, normal

import cellax as cx

REDUCTIONS = ["mean", "sum", "max", "min"]
X = np.array(normal(8, 3))
X[1, 1], X[4, 0], X[6] = np.nan, np.inf, -np.inf
KINDS = {"auto": jax.sharding.AxisType.Auto, "explicit": jax.sharding.AxisType.Explicit}


def mesh_of(kind, size=8):
    return jax.make_mesh((size,), ("x",), (KINDS[kind],))


def each_reduction():
    return Bag(**{name: cx.Metric(name) for name in REDUCTIONS})


def add_to_all(bag, x, mask=None):
    for name in REDUCTIONS:
        getattr(bag, name).add(x, mask)


def expected(x, prefix=""):
    x = np.float64(x)
    return {prefix + name: getattr(np, name)(x[np.isfinite(x)]) for name in REDUCTIONS}


class Logged(cx.Module):
    def __init__(self, rng):
        self.dense, self.size = cx.nn.Linear(3, 3, rng=rng), cx.Metric()
        self.peak = cx.Metric("max")

    def __call__(self, x):
        self.size.add(x)
        self.peak.add(x)
        return self.dense(x)


def scanned(**options):
    return lambda f: lambda x: cx.scan(lambda c, row: (c + f(row), None), 0.0, x, **options)[0]


def differentiated(transform, **options):
    return lambda f: lambda x: cx.grad(lambda s, x: s * transform(f)(x).sum(), **options)(1.0, x)


def on_devices(f):
    options = {"mesh": mesh_of("auto"), "in_specs": jax.P("x"), "out_specs": jax.P("x")}
    return cx.shard_map(lambda x: f(x)[None], **options)


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": cx.jit,
    "vmap": cx.vmap,
    "replicas": lambda f: cx.vmap(f, axis_name="i"),
    "nested": lambda f: cx.smap(cx.vmap(f), batch_size=3),
    "smap": cx.smap,
    "lmap": cx.lmap,
    "scan": differentiated(scanned(remat=2)),
    "checkpoint": differentiated(cx.checkpoint),
    "microbatch": differentiated(cx.vmap, microbatch=3),
    "hessian": lambda f: lambda x: cx.hessian(lambda s: f(s * x) * s)(1.0),
    "refused": lambda f: cx.vmap(cx.atomic(f, check=lambda _: False)),
    "shard_map": on_devices,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_finite_entry_counts_once(name):
    with jax.set_mesh(mesh_of("auto") if name == "shard_map" else None):
        bag = each_reduction()

    def f(x):
        add_to_all(bag, x)
        return jnp.sum(jnp.nan_to_num(x, posinf=0, neginf=0))

    TRANSFORMS[name](f)(jnp.asarray(X))
    add_to_all(bag, 0.25)
    assert cx.metrics(bag, reset=False) == pytest.approx(expected([*X.flat, 0.25]), rel=1e-5)
    assert all(type(value) is float for value in cx.metrics(bag).values())
    assert cx.metrics(bag) == {}


@pytest.mark.parametrize(
    "x", [3, True, [1, 2.5], np.int64(2**40), np.uint8([200, 250]), jnp.full(3000, 100, "float16")]
)
def test_it_takes_numbers_of_any_type(x):
    bag = each_reduction()
    add_to_all(bag, x)
    assert cx.metrics(bag) == pytest.approx(expected(np.atleast_1d(x)))


def test_a_mask_is_broadcast():
    bag, x = each_reduction(), np.arange(9.0).reshape(3, 3)
    for mask, chosen in ([[1], [0], [1]], x[::2]), ([True, False, True], x[:, ::2]), (True, x):
        add_to_all(bag, x, np.array(mask))
        assert cx.metrics(bag) == expected(chosen)
    add_to_all(bag, x, False)
    add_to_all(bag, np.zeros(0))
    assert cx.metrics(bag) == {}
    with pytest.raises(ValueError, match=r"mask has shape \(2,\), but x has \(3, 3\)"):
        bag.mean.add(x, np.ones(2))


@pytest.mark.parametrize("mapped", [False, True])
def test_a_long_sum_does_not_drift(mapped):
    bag, steps = Bag(sum=cx.Metric("sum"), mean=cx.Metric()), 200_000
    for metric in bag.sum, bag.mean:
        metric.add(jnp.full(2**24, 2.0))

    def add(x):
        bag.sum.add(x)
        bag.mean.add(x)

    cx.scan(
        lambda *_: (None, (cx.vmap(add) if mapped else add)(jnp.full(1, 0.1))), None, None, steps
    )
    total = 2**25 + steps * float(np.float32(0.1))
    right = {"sum": total, "mean": total / (2**24 + steps)}
    assert cx.metrics(bag) == pytest.approx(right, rel=1e-9)


def test_it_never_refuses_a_step_and_lands_in_a_refused_one():
    bag = Bag(w=cx.Param(1.0), returns=cx.Metric(), total=cx.Metric("sum"))

    @cx.jit
    @cx.atomic
    def step(x, episodes):
        bag.returns.add(jnp.float32(0) / episodes)
        bag.total.add(jnp.full(2, 3e38))
        bag.w[...] += x

    assert step(1.0, 0)[1].ok and cx.metrics(bag) == {"total": np.inf}
    assert len(step(np.nan, 1)[1].culprits()) == 1
    assert cx.metrics(bag)["returns"] == 0 and bag.w[...] == 2


def test_a_stack_has_values_for_each_member():
    stack = cx.Stack(lambda: cx.Stack(each_reduction, 2), 3)
    x = np.array(normal(3, 2, 4))
    x[1, 0] = np.nan
    cx.vmap(cx.vmap(add_to_all))(stack, x)
    right = [expected(x[i, j], f"s.{i}.{j}.") for i, j in np.ndindex(3, 2) if (i, j) != (1, 0)]
    assert cx.metrics({"s": stack}) == pytest.approx({k: v for r in right for k, v in r.items()})


@pytest.mark.sampled(1)
@pytest.mark.parametrize("how", ["traced row", "rows", "traced rows"])
def test_rows_that_repeat_get_every_entry(how):
    stack, ids, x = cx.Stack(each_reduction, 6), [4, 1, 4], normal(3, 2)
    add_to_all(stack[4], -0.5)
    if how == "traced row":
        cx.vmap(lambda i, x: add_to_all(stack[i], x))(jnp.array(ids), x)
    else:
        by_rows = lambda ids: cx.vmap(add_to_all)(stack[ids], x)  # noqa: E731
        by_rows(ids) if how == "rows" else cx.jit(by_rows)(jnp.array(ids))
    assert cx.metrics(stack[1]) == pytest.approx(expected(x[1]))
    stack[0] = stack[4]
    assert cx.metrics(stack) == pytest.approx(expected([-0.5, *x[::2].ravel()], "4."))


def test_a_module_that_is_mapped_shares_its_metric():
    bag = Bag(rows=cx.State(jnp.arange(2.0)), seen=cx.Metric("sum"))
    cx.vmap(lambda bag: bag.seen.add(bag.rows[...] + 1))(bag)
    assert cx.metrics(bag) == {"seen": 3}


@pytest.mark.parametrize("stacked", [False, True])
def test_snapshots_and_slow_copies_add_nothing(stacked):
    rng, x = cx.Rng(0), jnp.ones(3)
    net = cx.LayerScan(lambda: Logged(rng), 2) if stacked else Logged(rng)
    both = Bag(net=net, slow=cx.SlowModel(net))
    for quiet in cx.read(net), both.slow, copy.deepcopy(both).slow, cx.view(both.slow):
        assert_close(quiet(x), cx.read(net)(x))
    both.slow.update()
    assert cx.metrics(both) == {}
    cx.view(net, dtype=jnp.bfloat16)(x)
    cx.write(net, cx.read(both.slow))
    cx.write(both.slow, cx.read(net))
    found = cx.metrics(pickle.loads(pickle.dumps(both)))
    assert len(found) == 2 + 2 * stacked and found["net.0.size" if stacked else "net.size"] == 1


def test_files_leave_it_out(tmp_path):
    rng, path = cx.Rng(0), tmp_path / "model.safetensors"
    cx.save(path, old := Logged(rng))
    assert safetensors.numpy.load_file(path).keys() == {"dense.weight", "dense.bias"}
    new = cx.lazy(lambda: Logged(rng))
    assert cx.load(path, new) == ([], [])
    assert_close(new(jnp.ones(3)), old(jnp.ones(3)))
    cx.load(path, new)
    assert cx.metrics(new) == {"size": 1, "peak": 1}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("build", [lambda f, rule: cx.shard(f(), rule), cx.create_sharded])
def test_sharding_rules_never_see_it(kind, build):
    asked, x = [], normal(8, 3)

    def model():
        rng = cx.Rng(0)
        return Bag(members=cx.Stack(lambda: Logged(rng), 8), total=cx.Metric("sum"))

    def step(bag, x):
        bag.total.add(x)
        cx.vmap(Logged.__call__)(bag.members, x)

    with jax.set_mesh(mesh_of(kind)):
        bag = build(model, lambda path, cell: asked.append(path) or jax.P("x"))
        cx.jit(step)(bag, jax.device_put(x, jax.P("x")))
    assert asked == ["members.dense.weight", "members.dense.bias"]
    found = cx.metrics({"a": bag, "elsewhere": cx.Metric()})
    assert_close([found["a.total"], found["a.members.5.peak"]], [x.sum(), x[5].max()])
    assert cx.metrics(bag) == {}


def test_fetching_again_compiles_nothing():
    bag = each_reduction()
    add_to_all(bag, 1.0)
    cx.metrics(bag)
    with compiles() as seen:
        add_to_all(bag, 2.0)
        assert cx.metrics(bag) == expected([2.0])
    assert not seen


@pytest.mark.parametrize("reset", [True, False])
@pytest.mark.parametrize("disabled", [False, True])
def test_a_scan_gives_the_curves_of_the_python_loop(reset, disabled):
    rows = np.array([[np.nan, np.nan], [1, 2], [np.nan, np.nan], [-4, 8]], "float32")

    def log(bag, row):
        add_to_all(bag, row)
        return bag, cx.metrics(bag, reset=reset)

    bag, twin = each_reduction(), each_reduction()
    with jax.disable_jit(disabled):
        curves = cx.jit(lambda: cx.scan(lambda _, row: (None, log(bag, row)[1]), None, rows))()[1]
    fetched = [log(twin, row)[1] for row in rows]
    assert fetched[0] == {} and curves.keys() == fetched[1].keys()
    for name, curve in curves.items():
        np.testing.assert_allclose(curve, [step.get(name, np.nan) for step in fetched], 1e-6)
    assert cx.metrics(bag) == cx.metrics(twin)


def test_a_program_reports_each_member_of_a_stack():
    stack = cx.Stack(lambda: {"loss": cx.Metric()}, 3)
    cx.vmap(lambda member, x: member["loss"].add(x))(stack, jnp.array([1, jnp.nan, 3]))
    found = cx.jit(lambda: cx.metrics({"runs": stack}))()
    assert list(found) == ["runs.0.loss", "runs.1.loss", "runs.2.loss"]
    np.testing.assert_array_equal(list(found.values()), [1, np.nan, 3])
    assert cx.metrics(stack) == {}


@pytest.mark.parametrize(
    "mapped",
    [
        cx.vmap,
        cx.smap,
        lambda f: cx.shard_map(
            f, mesh=jax.make_mesh((1,), ("d",)), in_specs=jax.P(), out_specs=jax.P()
        ),
    ],
)
@pytest.mark.parametrize(("reduce", "reset"), [("mean", True), ("max", True), ("sum", False)])
def test_under_a_map_it_raises_also_from_a_cached_trace(mapped, reduce, reset):
    metric = cx.Metric(reduce)
    report = cx.jit(lambda: cx.metrics([metric], reset=reset)["0"])
    assert np.isnan(report())
    metric.add(2.0)
    with pytest.raises(RuntimeError, match="Call metrics after the map"):
        mapped(lambda _: report())(np.ones(2))
    assert cx.metrics([metric]) == {"0": 2}


def test_a_map_may_report_only_the_metrics_that_its_function_makes():
    def run(x):
        (metric := cx.Metric()).add(x)
        return cx.metrics([metric])["0"]

    np.testing.assert_array_equal(cx.vmap(run)(np.array([[1.0, 3.0], [4.0, 6.0]])), [2, 5])
    with pytest.raises(RuntimeError, match="a member's metric"):
        cx.vmap(cx.metrics)(cx.Stack(lambda: [cx.Metric()], 2))


@pytest.mark.parametrize("loss_scale", [False, True])
def test_the_optimisers_norms(loss_scale):
    w = cx.Param(jnp.zeros(2))
    opt = cx.Optimizer({"w": w}, optax.sgd(0.5), metrics=True, loss_scale=loss_scale)
    step = cx.jit(
        cx.atomic(lambda g: opt.minimize(lambda: w[...] @ g), check=lambda loss: loss < 1)
    )
    for g in [3.0, 4.0], [np.inf, 0.0], [-30.0, -40.0], [6.0, 8.0]:
        step(jnp.array(g))
    # The third is refused, and the second is not finite.
    right = {"opt.grad_norm": (5 + 50 + 10) / 3, "opt.update_norm": (2.5 + 5) / 2}
    assert cx.metrics({"opt": opt}) == pytest.approx(right)
    assert cx.metrics(cx.Optimizer({"w": w}, optax.sgd(0.5))) == {}


@pytest.mark.sampled(8)
@pytest.mark.parametrize("merge", ["max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
@pytest.mark.parametrize("name", ["vmap", "replicas", "smap", "nested", "shard_map"])
def test_merging_by_max_and_min(merge, dtype, name):
    x = np.random.default_rng(0).integers(1, 200, (8, 3, 2)).astype(dtype)
    x = -x if dtype == "int32" else x
    if dtype == "float32":
        x[5, 2, 0] = np.nan
    with jax.set_mesh(mesh_of("auto") if name == "shard_map" else None):
        cell = cx.State(np.zeros(2, dtype), merge=merge)

    def write(x):
        cell[...] = getattr(jnp, merge)(x.reshape(-1, 2), 0)
        return jnp.zeros(())

    TRANSFORMS[name](write)(x)
    np.testing.assert_array_equal(cell[...], getattr(np, merge)(x, (0, 1)))


def test_rows_that_differ_between_members_merge_by_max():
    stack = cx.Stack(lambda: cx.State(0.0, merge="max"), 3)

    def raise_to(i, x):
        stack[i][...] = jnp.maximum(stack[i][...], x)

    cx.vmap(raise_to)(jnp.array([2, 0, 2]), jnp.array([5.0, 1.0, 3.0]))
    assert [float(cell[...]) for cell in stack] == [1, 0, 5]
    with pytest.raises(TypeError, match="complex"):
        cx.State(1j, merge="max")
