import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from samples import SAMPLES, Dense, Noisy, build
from support import Bag, assert_close, bytes_of, normal, state_of

import cellax as cx

TRACED = {
    "vmap": cx.vmap,
    "smap": cx.smap,
    "smap 2": functools.partial(cx.smap, batch_size=2, remat=True),
    "smap 99": functools.partial(cx.smap, batch_size=99),
}
ALL = {**TRACED, "lmap": cx.lmap, "lmap 2": functools.partial(cx.lmap, batch_size=2)}
traced_maps = pytest.mark.parametrize("mapper", TRACED.values(), ids=TRACED)
all_maps = pytest.mark.parametrize("mapper", ALL.values(), ids=ALL)


def random_problem(random):
    """Arguments, their axes, and a function that mixes them into a tree of results."""
    count = int(random.choice([0, 1, 2, 5, 6, 7]))

    def leaf(axis):
        shape = [
            int(n) for n in random.integers(1, 4, random.integers(1 if axis in (1, -2) else 0, 3))
        ]
        if axis is not None:
            shape.insert(axis % (len(shape) + 1), count)
        return random.choice([np.asarray, jnp.asarray])(
            random.normal(size=shape).astype(np.float32)
        )

    def tree(depth, axis="any"):
        fixed = axis != "any"
        if not fixed and (depth == 0 or random.random() < 0.4):
            axis = [0, 1, -1, -2, None][random.integers(5)]
            return tree(depth, axis)[0], axis
        if depth == 0 or random.random() < 0.3:
            return (leaf(axis), axis) if fixed else tree(0)
        values, axes = zip(*(tree(depth - 1, axis) for _ in range(2)), strict=True)
        pack = [list, tuple, lambda pair: dict(zip("ba", pair, strict=True))][random.integers(3)]
        return pack(values), pack(axes)

    (first, axis), (rest, axes) = tree(0, int(random.choice([0, 1, -1]))), tree(2)

    def fun(first, rest):
        total = sum(jnp.sin(x).sum() for x in jax.tree.leaves(rest))
        return {"mixed": first * total, "rest": rest, "grid": jnp.ones((2, 3)) * first.sum()}, 7

    out_axes = (
        {"mixed": -1, "rest": int(random.choice([0, -1])), "grid": int(random.integers(-3, 3))},
        [0, None][random.integers(2)],
    )
    return fun, (first, rest), (axis, axes), out_axes


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(24))
def test_random_trees_axes_lengths_and_batch_sizes_match_jax_vmap(seed):
    random = np.random.default_rng(seed)
    fun, args, *axes = random_problem(random)
    expected, size = jax.vmap(fun, *axes)(*args), int(random.integers(1, 9))
    for mapped in (
        cx.vmap(fun, *axes),
        cx.smap(fun, *axes, batch_size=size, unroll=1 + seed % 2),
        cx.lmap(fun, *axes, batch_size=size if seed % 2 else None),
    ):
        assert_close(mapped(*args), expected)


@all_maps
def test_an_unmapped_output_is_computed(mapper):
    f = mapper(lambda a, b: (a + b, 2 * b), (0, None), (0, None))
    assert_close(f(jnp.arange(3), jnp.int32(5)), (np.arange(5, 8), 10))
    with pytest.raises(ValueError, match="out_axes is None"):
        mapper(lambda a, b: (b, a + b), (0, None), (0, None))(jnp.arange(3), 5)


@all_maps
def test_lists_dicts_none_keywords_and_strings(mapper):
    def f(tree, nothing, mode, *, shift, train):
        assert nothing is None and mode == "sum" and train is True
        return tree["a"] + tree["b"][0] + tree["b"][1] + shift, "label"

    x = normal(5, 2)
    out = mapper(f, [{"a": 0, "b": (1, None)}, 0, None])(
        {"a": x, "b": (x.T, x[0])}, None, "sum", shift=x, train=True
    )
    assert_close(out[0], 3 * x + x[:1])
    assert out[1] == "label"


@all_maps
def test_bad_axes_are_explained(mapper):
    x = jnp.ones(4)
    for call, message in [
        (lambda: mapper(jnp.add)(x, x[:2]), r"args\[0\] has 4, but args\[1\] has 2"),
        (lambda: mapper(jnp.add, (0,))(x, x), "1 entries.*2 positional"),
        (lambda: mapper(jnp.sin, ({"a": 0},))(x), "prefix"),
        (lambda: mapper(jnp.sin, 1)(x), "no axis 1"),
        (lambda: mapper(jnp.sin, 0, 1)(x), "axis 1 of a result"),
        (lambda: mapper(jnp.sin, None)(x), "No argument has an axis"),
        (lambda: mapper(jnp.sin, "0"), "in_axes"),
        (lambda: mapper(lambda m: 0, 1)(cx.Stack.of([cx.Cell(x)])), "along axis 0"),
        (lambda: mapper(lambda a, b: 0, (0, 1))(*[cx.Cell(jnp.eye(2))] * 2), "two axes"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@all_maps
def test_a_closure_is_read_again_on_each_eager_call(mapper):
    factor = [2]
    f = mapper(lambda x: x * factor[0])
    f(jnp.ones(3))
    factor[0] = 3
    assert f(jnp.ones(3)).tolist() == [3] * 3


@pytest.mark.parametrize("batch_size", [1, 3, 8])
@pytest.mark.parametrize(("shape", "spec"), [((3, 2), (None, "x")), ((4, 2), ("x", None))])
def test_explicitly_sharded_inputs(batch_size, shape, spec):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.ones(shape), jax.P(*spec))
        y = cx.smap(lambda x: 2 * x, batch_size=batch_size)(x)
        assert jax.typeof(y) == jax.typeof(cx.vmap(lambda x: 2 * x)(x)) == jax.typeof(x)
    assert_close(y, np.full(shape, 2.0))


@all_maps
def test_a_write_inside_cond_is_per_member(mapper):
    c = cx.State(jnp.zeros(3, int))
    mapper(lambda c, p: jax.lax.cond(p, lambda: c.set(1), lambda: None))(
        c, jnp.array([True, False, True])
    )
    assert c[...].tolist() == [1, 0, 1]


@all_maps
def test_a_module_is_mapped_along_any_axis(mapper):
    m, scale = Bag(w=cx.Cell(normal(2, 5)), name="m"), cx.Param(2.0)
    out = mapper(lambda m, x: m.w.swap(x * scale[...]), (-1, 0), 1)(m, normal(5, 2, seed=1))
    assert_close((out, m.w[...]), (normal(2, 5), 2 * normal(5, 2, seed=1).T))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "mapper", [cx.vmap, TRACED["smap 2"], cx.lmap], ids=["vmap", "smap", "lmap"]
)
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_mapped_stack_of_each_sample_equals_its_members(sample, mapper):
    members, xs = [sample(cx.Rng(i)) for i in range(3)], normal(3, 4, 3)
    stack = cx.Stack.of(members)

    def step(m, x):
        return cx.value_and_grad(lambda: jnp.sum(m(x) ** 2), wrt=m)()

    expected = [cx.jit(step)(m, x) for m, x in zip(members, xs, strict=True)]
    assert_close(
        mapper(cx.jit(step))(stack, xs), jax.tree.map(lambda *x: jnp.stack(x), *expected), 1e-4
    )
    assert_close(state_of(stack.unstack()), state_of(members), 1e-4)


@pytest.mark.long
@traced_maps
def test_an_ensemble_of_whole_agents(mapper):
    class Agent(cx.Module):
        def __init__(self, seed):
            rng = cx.Rng(seed)
            self.net = cx.LayerScan(lambda: Noisy(rng), 2)
            self.slow, self.norm = cx.SlowModel(self.net, rate=0.5, every=2), cx.Normalize("perc")
            self.opt = cx.Optimizer(
                self.net, optax.inject_hyperparams(optax.sgd)(0.01 * (1 + seed), 0.9)
            )

        @cx.jit
        def train(self, x):
            self.norm.update(x)
            loss = self.opt.minimize(
                lambda: jnp.mean((self.net(self.norm.normalize(x)) - self.slow(x)) ** 2)
            )
            self.slow.update()
            return loss

    seeds = iter(range(3))
    stack, agents, train = (
        cx.Stack(lambda: Agent(next(seeds)), 3),
        list(map(Agent, range(3))),
        cx.jit(mapper(Agent.train)),
    )
    for xs in normal(2, 3, 4, 3):
        assert_close(
            train(stack, xs), jnp.stack([a.train(x) for a, x in zip(agents, xs, strict=True)]), 1e-4
        )
    assert_close(state_of(stack.unstack()), state_of(agents), 1e-4)


@traced_maps
def test_a_shared_write_needs_a_merge(mapper):
    tree = [Bag(mean=cx.State(0.0)), cx.State(0.0, merge="sum"), cx.Rng(0)]
    before = bytes_of(tree)
    for f, message in [
        (tree[0].mean.set, r"Bag.mean \(created at.*all 5 members of this .map.*merge="),
        (lambda x: tree[0].mean.set(1.0), "each writes it"),
        (cx.jit(tree[1].set), "may only add"),
        (lambda x: tree[2].set(jax.random.key(1)), "each writes it"),
    ]:
        with pytest.raises(ValueError, match=message):
            mapper(f)(jnp.ones(5))
    assert bytes_of(tree) == before


@pytest.mark.sampled(4)
@traced_maps
@pytest.mark.parametrize("count", [0, 5])
def test_merges(mapper, count):
    total, read, bins = (
        cx.State(2.0**24, merge="sum"),
        cx.State(10.0, merge="sum"),
        cx.State(jnp.zeros(2, int), merge="sum"),
    )
    mean, steps = cx.State(1.0, merge="mean"), cx.State(jnp.uint8(200), merge="mean")

    def member(x):
        seen = read[...] + mean[...]
        cx.jit(total.addupdate)(1), read.addupdate(x), bins.addupdate(1, (x > 2).astype(int))
        mean[...] += x
        steps[...] -= 1
        return seen

    x = jnp.arange(count, dtype=float)
    assert mapper(member)(x).tolist() == [11] * count
    expected = (
        [2.0**24 + 4, 20, np.array([3, 2]), 3, 199] if count else [2.0**24, 10, np.zeros(2), 1, 200]
    )
    assert_close(cx.read([total, read, bins, mean, steps]), expected, 1e-7)


def test_bad_merges_raise():
    for value, merge in ((0.0, "median"), (True, "sum")):
        with pytest.raises((ValueError, TypeError), match="merge"):
            cx.State(value, merge=merge)


@pytest.mark.long
def test_keys_differ_by_member_and_call_but_not_by_batch_size():
    def draws(mapper):
        rng = cx.Rng(0)
        inner = mapper(lambda _: jax.random.bits(rng()) + 0 * jax.random.bits(rng()))
        f = mapper(lambda _: inner(jnp.ones(3)))
        return [
            *f(jnp.ones(5)).ravel().tolist(),
            *f(jnp.ones(5)).ravel().tolist(),
            int(jax.random.bits(rng())),
        ]

    first, *others = map(draws, TRACED.values())
    assert len(set(first)) == 31 and others == [first] * 3


@traced_maps
def test_shared_batch_statistics_merge_by_their_mean(mapper):
    norm, xs = cx.nn.BatchNorm(3), normal(5, 4, 3)
    mapper(norm)(xs, train=True)
    assert_close(
        (norm.running_mean[...], norm.num_batches_tracked[...]), (0.1 * xs.mean((0, 1)), 1)
    )


def test_replicas_update_once_after_a_pmean():
    m, twin, xs = build(Dense), build(Dense), normal(4, 2, 3)
    opt, steps = cx.Optimizer(m, optax.sgd(0.1, 0.9)), cx.State(0)

    def step(x, combine):
        opt.update(combine(cx.grad(lambda: m(x).mean(), wrt=m)()))
        steps.addupdate(1)
        return jax.lax.axis_index("i")

    with pytest.raises(ValueError, match="different values"):
        cx.vmap(step, axis_name="i")(xs, lambda g: g)
    pmean = cx.jit(lambda g: jax.lax.pmean(g, "i"))
    assert cx.vmap(step, axis_name="i")(xs, pmean).tolist() == [0, 1, 2, 3]
    cx.Optimizer(twin, optax.sgd(0.1, 0.9)).minimize(lambda: twin(xs).mean())
    assert_close((state_of(m), steps[...]), (state_of(twin), 1))


@pytest.mark.parametrize("impl", ["meanstd", "perc"])
def test_normalize_over_a_named_axis_sees_the_whole_batch(impl):
    xs = normal(4, 5, 2).at[1].set(jnp.nan)
    spread, whole = cx.Normalize(impl, shape=2, axis_name="i"), cx.Normalize(impl, shape=2)
    cx.vmap(spread.update, axis_name="i")(xs)
    assert_close(spread.stats(), whole(xs, True))


def test_axis_size_alone():
    rng = cx.Rng(0)
    assert len(set(cx.vmap(lambda: jax.random.bits(rng()), axis_size=3)().tolist())) == 3


@pytest.mark.sampled(1)
@traced_maps
def test_derivatives_in_both_modes_and_nesting(mapper):
    w, xs = cx.Param(normal(3)), normal(5, 4, 3) ** 2 + 0.1

    def loss(mapper, weight, xs):
        # The logarithm of a padded zero would put NaN into the gradient.
        return jnp.sum(mapper(mapper(lambda x: jnp.log(x) * weight()), 1, 1)(xs) ** 2)

    ours, plain = (
        functools.partial(loss, mapper, w.get),
        functools.partial(loss, jax.vmap, lambda: normal(3)),
    )
    assert_close(cx.grad(ours)(xs), jax.grad(plain)(xs), 1e-4)
    assert_close(jax.jvp(ours, (xs,), (xs,)), jax.jvp(plain, (xs,), (xs,)), 1e-4)
    assert_close(
        cx.grad(ours, wrt=w)(xs)[""],
        jax.grad(lambda v: loss(jax.vmap, lambda: v, xs))(normal(3)),
        1e-4,
    )
    assert_close(jax.vmap(ours)(xs[None]), cx.vmap(plain)(xs[None]), 1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("batch_size", [1, 2, 9])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_reduce(reduce, batch_size):
    def f(x):
        return x**2, x[0] > 0, x[0].astype(jnp.bfloat16), 3.0

    x, fold = normal(5, 2), getattr(jnp, reduce)
    out = cx.smap(f, out_axes=(1, 0, 0, None), reduce=reduce, batch_size=batch_size)(x)
    expected = (*(fold(y, 0) for y in jax.vmap(f)(x)[:3]), 3.0)
    assert_close(out, expected, 1e-2)
    assert [y.dtype for y in out[:3]] == [y.dtype for y in expected[:3]]
    gradient = jax.grad(cx.smap(jnp.square, reduce=reduce, batch_size=batch_size))(x[:, 0])
    assert_close(gradient, jax.grad(lambda x: fold(x**2))(x[:, 0]))


def test_a_long_bfloat16_sum_keeps_its_digits():
    assert cx.smap(lambda x: x, reduce="sum")(jnp.ones(1024, jnp.bfloat16)) == 1024


def test_each_member_runs_exactly_once():
    seen = []
    cx.smap(lambda x: jax.debug.callback(lambda x: seen.append(int(x)), x), batch_size=2)(
        jnp.arange(5)
    )
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_lmap_runs_anything_and_writes_in_order(batch_size):
    digits = cx.State(0)

    def append(x):
        digits[...] = 10 * digits[...] + x
        return digits[...]

    assert cx.lmap(append, batch_size=batch_size)(jnp.array([1, 2, 3])).tolist() == [1, 12, 123]
    out = cx.lmap(lambda x: np.float64(1) / int(x), batch_size=batch_size)(jnp.array([1, 3]))
    assert out.dtype == np.float64 and out.tolist() == [1, 1 / 3]


def test_lmap_under_a_trace_and_with_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    assert_close(
        cx.lmap(jax.random.split, out_axes=1)(keys), jax.vmap(jax.random.split, out_axes=1)(keys)
    )
    assert_close(cx.grad(lambda x: cx.lmap(jnp.sin)(x).sum())(normal(3)), jnp.cos(normal(3)))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_lmap_reads_only_its_rows_of_a_file_larger_than_memory(tmp_path, batch_size, capsys):
    rows = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(4, 2**34))
    rows[:, 5] = [1, 2, 3, 4]
    inputs = rows if batch_size is None else rows[:, :8]
    assert cx.lmap(lambda row: row[5] * 2, batch_size=batch_size, progress=True)(
        inputs
    ).tolist() == [2, 4, 6, 8]
    assert "100%" in capsys.readouterr().err


def test_an_error_in_lmap_names_the_element():
    counts = cx.State(jnp.zeros(4, int))
    with pytest.raises(ZeroDivisionError, match="element 2 of 4"):
        cx.lmap(lambda c, x: (c.addupdate(1), 1 / int(x))[1])(counts, np.array([1, 1, 0, 1]))
    assert counts[...].tolist() == [1, 1, 1, 0]
    for f in (np.zeros, lambda n: [1] * n, lambda n: 1 if n == 1 else 0.5, str):
        with pytest.raises(ValueError, match="element 1 of 2"):
            cx.lmap(f)(np.array([1, 2]))


@pytest.mark.sampled(2)
@all_maps
def test_keys_go_in_and_out(mapper):
    keys = jax.random.split(jax.random.key(0), 5)
    assert_close(mapper(jax.random.split)(keys), jax.vmap(jax.random.split)(keys))


@pytest.mark.parametrize("mapper", [cx.vmap, cx.smap])
def test_members_share_a_stack_whose_layers_each_have_an_rng(mapper):
    def draws(rng):
        return mapper(lambda x: x + jax.random.uniform(rng()))(jnp.zeros(4))

    stack, apart = cx.Stack.of(map(cx.Rng, range(3))), list(map(cx.Rng, range(3)))
    through = mapper(
        lambda x: cx.scan(lambda x, rng: (x + jax.random.uniform(rng()), None), x, stack)
    )
    assert_close(through(jnp.zeros(4))[0], sum(map(draws, apart)))
    assert_close(cx.read(stack.unstack()), cx.read(apart))


def test_lmap_under_a_trace_refuses_to_write_a_cell_both_by_row_and_whole():
    rows = cx.State(jnp.zeros(3))
    with pytest.raises(ValueError, match="both one member at a time and whole"):
        cx.jit(cx.lmap(lambda row: (row.addupdate(1), rows.addupdate(1))))(rows)
    assert not rows[...].any()


def test_in_pure_each_device_may_write_its_own_values_to_a_stack():
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        stack = cx.Stack(lambda: cx.Cell(0.0), 3)
        fill = cx.pure(lambda x: cx.vmap(lambda cell: cell.set(x[0]))(stack[1:]), {"s": stack})
        mapped = cx.shard_map(
            lambda x: fill({"s": jnp.zeros(3)}, x)[1]["s"],
            in_specs=jax.P("d"),
            out_specs=jax.P("d"),
        )
        assert mapped(jax.device_put(jnp.arange(1.0, 3), jax.P("d"))).tolist() == [0, 1, 1, 0, 2, 2]
