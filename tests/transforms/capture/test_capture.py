"""`capture` and `patch` on a model, against the same model as a function in plain JAX.

The oracle puts both under every transform. These are the cases that it does not draw.
"""

import copy
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from support import Bag, assert_close, compiles, normal, state_of

import cellax as cx

DEPTH = 3
X = normal(2, 4)
BLOCKS = [f"blocks.{i}" for i in range(DEPTH)]


class Block(cx.Module):
    def __init__(self, rng, width=4):
        self.mlp = cx.nn.Linear(width, width, rng=rng, bias=False)
        self.calls = cx.State(0, merge="sum")

    def __call__(self, x):
        self.calls.addupdate(1)
        return x + jnp.tanh(self.mlp(x))


class Model(cx.Module):
    def __init__(self, depth=DEPTH, width=4, **options):
        rng = cx.Rng(0)
        self.blocks = cx.LayerScan(lambda: Block(rng, width), depth, **options)
        self.out = cx.nn.Identity()

    def __call__(self, x):
        return self.out(self.blocks(x))

    def loss(self, x):
        return jnp.sin(self(x)).sum()


class Listed(Model):
    def __init__(self):
        self.blocks, self.out = list(Model().blocks), cx.nn.Identity()

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return self.out(x)


def by_hand(model, x, change=lambda path, y: y):
    """The output, and the value at each path in the order of the returns."""
    seen = {}
    for path, weight in zip(BLOCKS, model.blocks.mlp.weight[...], strict=True):
        inner = seen[f"{path}.mlp"] = change(f"{path}.mlp", x @ weight.T)
        x = seen[path] = change(path, x + jnp.tanh(inner))
    return x, seen


def gradients_by_hand(model, x):
    def loss(nudges):
        return jnp.sin(by_hand(model, x, lambda path, y: y + nudges.get(path, 0))[0]).sum()

    return jax.grad(loss)(dict.fromkeys(BLOCKS, jnp.zeros_like(x)))


def assert_same(seen, expected, tolerance=1e-5):
    assert list(seen) == list(expected)
    assert_close(dict(seen), dict(expected), tolerance)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "make",
    [Model, Listed, lambda: Model(remat=1), lambda: Model(remat=2), lambda: Model(unroll=2)],
    ids=["scan", "list", "remat=1", "remat=2", "unroll=2"],
)
def test_a_scan_and_a_list_give_the_same_dict(make):
    model = make()
    out, seen = cx.jit(cx.capture(model, "blocks.*", "**.mlp"))(X)
    expected, values = by_hand(Model(), X)
    assert_close(out, expected)
    assert_same(seen, values)
    assert [int(block.calls[...]) for block in model.blocks] == [1] * DEPTH


def test_a_map_adds_an_axis_and_a_second_call_makes_a_list():
    model = Model()
    twice = cx.capture(lambda x: (cx.smap(model)(x), model(2 * x[0])), "blocks.1")
    first, second = twice(X)[1]["blocks.1"]
    assert_close(first, by_hand(model, X)[1]["blocks.1"])
    assert_close(second, by_hand(model, 2 * X[0])[1]["blocks.1"])
    rows = cx.capture(cx.lmap(model, batch_size=2), "blocks.1")(X)[1]["blocks.1"]
    assert_close(rows, list(first))


def test_a_constant_gets_the_axis_of_its_scan_under_a_gradient():
    class Constant(cx.Module):
        def __init__(self):
            self.mark = cx.nn.Identity()

        def __call__(self, x):
            return cx.scan(lambda x, _: (x * self.mark(jnp.float32(2)), None), x, length=3)[0]

    gradient, seen = cx.capture(cx.grad(Constant()), "mark")(1.0)
    assert (gradient, seen["mark"].tolist()) == (8, [2, 2, 2])


def test_a_recomputed_call_is_captured_once():
    model = Model(remat=1)
    seen = cx.capture(cx.grad(model.loss), "blocks.*")(X)[1]
    assert_close(list(seen.values()), [by_hand(model, X)[1][path] for path in BLOCKS])


def test_a_tree_of_values_keeps_its_form():
    value = {"floats": X, "count": jnp.arange(2), "name": "a", "none": None}

    class Holder(cx.Module):
        def __init__(self):
            self.mark = cx.nn.Identity()

        def __call__(self, x):
            return (self.mark(value | {"floats": x})["floats"] ** 2).sum()

    seen = cx.capture(Holder(), "mark")(X)[1]["mark"]
    assert (seen["name"], seen["none"], seen["count"].tolist()) == ("a", None, [0, 1])
    gradients = cx.capture(cx.grad(Holder()), "mark", gradients=True)(X)[1]["mark"]
    assert_close(gradients, dict.fromkeys(value) | {"floats": 2 * X})


@pytest.mark.parametrize("loss_scale", [False, True])
def test_gradients_are_those_of_the_loss_as_written(loss_scale):
    model = Model(remat=1)
    opt = cx.Optimizer(model, optax.sgd(0.1), loss_scale=loss_scale)
    expected = jax.tree.map(lambda g: jnp.square(g).sum(), gradients_by_hand(model, X))
    twin = copy.deepcopy(model)
    cx.Optimizer(twin, optax.sgd(0.1)).minimize(twin.loss, X)
    norms = cx.capture(opt.minimize, "blocks.*", reduce=lambda g: (g**2).sum(), gradients=True)
    assert_same(cx.jit(cx.atomic(lambda x: norms(model.loss, x)[1]))(X)[0], expected)
    assert_close(state_of(model), state_of(twin))


def test_a_patch_learns_and_a_capture_around_it_sees_its_result():
    model, shift = Model(), cx.Param(normal(2, 4, seed=1))

    def loss(scale):
        patched = cx.patch(model, {"blocks.1": lambda y: scale * y + shift[...]})
        return cx.capture(patched, "blocks.1", "blocks.2")(X)[1]

    def plain(scale, shift):
        change = lambda path, y: scale * y + shift if path == "blocks.1" else y  # noqa: E731
        return {path: by_hand(model, X, change)[1][path] for path in BLOCKS[1:]}

    def total(f):
        return lambda *args: sum(jnp.sin(y).sum() for y in f(*args).values())

    assert_same(loss(2.0), plain(2.0, shift[...]))
    assert_close(cx.grad(total(loss))(2.0), jax.grad(total(plain))(2.0, shift[...]))
    gradient = cx.grad(total(loss), wrt={"shift": shift})(2.0)["shift"]
    assert_close(gradient, jax.grad(total(plain), 1)(2.0, shift[...]))


def test_a_patch_of_one_member_writes_once():
    count = cx.State(0)
    cx.patch(Model(remat=1), {"blocks.1.mlp": lambda y: (count.addupdate(1), y)[1]})(X)
    assert count[...] == 1


def test_a_cached_trace_hides_no_call_and_keeps_no_patch():
    model = Model()
    run = cx.jit(model, max_traces=1)
    plain = run(X)
    for factor in 0.0, 2.0:
        expected = by_hand(model, X, lambda p, y, f=factor: f * y if p == "blocks.0" else y)[0]
        assert_close(cx.patch(run, {"blocks.0": lambda y, f=factor: f * y})(X), expected)
    assert list(cx.capture(run, "blocks.*")(X)[1]) == BLOCKS
    with compiles() as compiled:
        assert_close(run(X), plain)
    assert not compiled


def test_views_slow_copies_and_snapshots_have_the_paths_of_their_model():
    model = Model()
    expected = {"blocks.2": by_hand(model, X)[1]["blocks.2"]}
    assert_same(cx.capture(cx.SlowModel(model), "blocks.2")(X)[1], expected)
    assert_same(cx.capture(cx.view(model, stop_gradient=True), "blocks.2")(X)[1], expected)
    assert_same(cx.capture(cx.pure(model, model), "blocks.2")(state_of(model), X)[1], expected)
    with jax.disable_jit():
        assert_same(cx.capture(model, "blocks.2")(X)[1], expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_value_stays_sharded(kind):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType[kind],), devices=jax.devices()[:2])
    model, expected = Model(), by_hand(Model(), X)[1]
    cx.shard(model, lambda *_: jax.NamedSharding(mesh, jax.P()))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("d"))
        patched = cx.patch(model, {"blocks.1": lambda y: y})
        seen = cx.jit(cx.capture(patched, "blocks.*.mlp", "blocks.1"))(x)[1]
    for path, value in seen.items():
        assert value.addressable_shards[0].data.shape == (1, 4), path
        assert_close(value, expected[path])


def test_both_go_through_a_pickle():
    fn = cx.capture(cx.patch(Model(), {"blocks.0": abs}), "blocks.0")
    assert_same(pickle.loads(pickle.dumps(fn))(X)[1], fn(X)[1])


def test_one_layer_of_many_takes_the_memory_of_one():
    model, x = Model(64, 32), normal(512, 32)

    def size(fn):
        figures = cx.jit(fn).lower(x).compile().memory_analysis()
        return figures.temp_size_in_bytes + figures.output_size_in_bytes

    plain = size(model)
    assert size(cx.capture(model, "blocks.40")) < plain + 2.1 * x.nbytes
    assert size(cx.capture(model, "blocks.*", reduce=jnp.sum)) < plain + 2.1 * x.nbytes
    assert size(cx.patch(model, {"blocks.40": jnp.sin})) < plain + 2.1 * x.nbytes
    backward = size(cx.grad(model.loss))
    assert size(cx.grad(cx.patch(model.loss, {"blocks.40": jnp.sin}))) < backward + 66 * x.nbytes
    one_gradient = cx.capture(cx.grad(model.loss), "blocks.40", gradients=True)
    assert size(one_gradient) < backward + 3.1 * x.nbytes


def test_an_identity_leaves_no_sign_in_a_program():
    model = Model()
    texts = [cx.jit(lambda x, f=f: f(x)).lower(X).as_text() for f in (model, model.blocks)]
    assert texts[0] == texts[1]


def test_explain_names_a_patched_layer():
    patched = cx.patch(Model(), {"blocks.1": lambda y: jnp.log(y - 100)})
    assert "log" in str(cx.explain(patched, X))


def ruled(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (f(*primals), tangents[0]))
    return g


def on_devices(f):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    return cx.shard_map(f, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))


class Marked(cx.Module):
    def __init__(self):
        self.mark = cx.nn.Identity()

    def __call__(self, x):
        return 3 * self.mark(x)


UNDER = {
    "a cond": lambda f: lambda x: jax.lax.cond(x.sum() < 1e3, f, jnp.sin, x),
    "a cond ": lambda f: jax.vmap(lambda x: jax.lax.cond(x.sum() < 1e3, f, jnp.sin, x)),
    "a while_loop": lambda f: (
        lambda x: jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]
    ),
    "microbatch=": lambda f: lambda x: cx.grad(lambda w, x: w * f(x).mean(), microbatch=1)(1.0, x),
    "shard_map": on_devices,
}


@pytest.mark.parametrize("words", UNDER)
def test_where_no_value_can_come_out_a_patch_still_works(words):
    run = UNDER[words](Marked())
    with pytest.raises(TypeError, match=f"capture cannot follow 'mark' under {words.strip()}"):
        cx.capture(run, "mark")(X)
    assert_close(cx.patch(run, {"mark": jnp.sin})(X), UNDER[words](lambda x: 3 * jnp.sin(x))(X))


def watchers(fn, pattern):
    return cx.capture(fn, pattern), cx.patch(fn, {pattern: jnp.sin})


class Picking(Model):
    def __call__(self, x):
        return self.blocks[x.argmax() % DEPTH](x)


class Jitted(cx.Module):
    __call__ = jax.jit(lambda self, x: x)


class Parent(cx.Module):
    def __init__(self, child):
        self.child = child

    def __call__(self, x):
        return self.child(x)


REFUSED = {
    "a custom rule": (lambda: ruled(Marked()), "mark", "'mark' under a custom rule"),
    "its derivative": (
        *(lambda: jax.grad(lambda x: ruled(Marked())(x).sum()), "mark"),
        "'mark' under a custom rule",
    ),
    "a traced index": (Picking, "blocks.1.mlp", r"which member of a stack 'blocks\.\*\.mlp'"),
    "no such member": (Model, "blocks.7", r"'blocks.7' matches nothing.*'blocks\.\d'"),
    "a misspelt path": (Model, "blocks.*.mpl", r"matches nothing.*'blocks\.\d\.mlp'"),
    "the root": (cx.nn.Identity, "**", "matches nothing"),
    "a cell": (Model, "blocks.*.calls", "matches nothing"),
    "never called": (Picking, "out", "'out' is never called"),
    "no module": (lambda: jnp.sin, "*", "no module is called"),
    "two roots": (lambda: lambda x: Marked()(Marked()(x)), "mark", "Hold both in one module"),
    "under jax.jit": (lambda: Parent(Jitted()), "child", "cannot see the calls of 'child'"),
}


@pytest.mark.parametrize("case", REFUSED.values(), ids=REFUSED)
def test_what_neither_can_follow_raises_and_writes_nothing(case):
    make, pattern, words = case
    for watching in watchers(fn := make(), pattern):
        with pytest.raises((TypeError, ValueError), match=words):
            watching(X)
    assert not isinstance(fn, Model) or not fn.blocks.calls[...].any()


def test_a_patch_of_every_member_needs_no_index():
    model = Picking()
    assert_close(cx.patch(model, {"blocks.*.mlp": jnp.zeros_like})(X), X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda model: model,
        lambda model: cx.grad(lambda x: jax.lax.stop_gradient(model(x)).sum() + x.sum()),
    ],
    ids=["no grad", "stopped"],
)
def test_a_value_that_no_gradient_reaches_raises(fn):
    with pytest.raises(ValueError, match="No gradient reaches 'mark'"):
        cx.capture(fn(Marked()), "mark", gradients=True)(X)


@pytest.mark.parametrize("change", [jnp.sum, lambda y: y.astype("bfloat16"), lambda y: None])
def test_a_patch_must_keep_the_type(change):
    with pytest.raises(TypeError, match=r"patch of 'blocks.1' takes float32\[2,4\], but returns"):
        cx.patch(Model(), {"blocks.1": change})(X)


def test_modules_gives_the_paths_that_a_capture_takes():
    model = Model()
    found = cx.modules(model)
    assert sorted(found) == sorted(cx.capture(model, "**")(X)[1])
    assert_close(found["blocks.1.mlp"].weight[...], model.blocks.mlp.weight[1])
    assert list(cx.modules(Bag(a=model.out, b=model.out))) == ["a"]


class Expert(cx.Module):
    def __init__(self, rng):
        self.router, self.balance = cx.nn.Linear(4, 3, rng=rng, bias=False), cx.nn.Identity()
        self.experts = cx.Stack(lambda: cx.nn.Linear(4, 4, rng=rng, bias=False), 3)

    def __call__(self, x):
        shares = jax.nn.softmax(self.router(x))
        self.balance(jnp.square(shares.mean(0)).sum())
        return jnp.einsum("te,etd->td", shares, cx.vmap(lambda expert: expert(x))(self.experts))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("remat", [0, 1, 2])
@pytest.mark.parametrize("mapped", [cx.vmap, jax.vmap, cx.smap], ids=["vmap", "jax", "smap"])
def test_an_auxiliary_loss_reaches_the_router(remat, mapped):
    rng, batch = cx.Rng(0), normal(2, 5, 4)
    model = cx.LayerScan(lambda: Expert(rng), 4, remat=remat)

    def loss():
        out, seen = cx.capture(mapped(model), "**.balance")(batch)
        return out.mean() + sum(value.mean() for value in seen.values())

    def plain(routers, x):
        total = 0
        for router, experts in zip(routers, model.experts.weight[...], strict=True):
            shares = jax.nn.softmax(x @ router.T)
            total += jnp.square(shares.mean(1)).sum(-1).mean()
            x = jnp.einsum("bte,edk,btk->btd", shares, experts, x)
        return x.mean() + total

    gradient = cx.jit(cx.grad(loss, wrt=model))()["router.weight"]
    assert_close(gradient, jax.jit(jax.grad(plain))(model.router.weight[...], batch))
