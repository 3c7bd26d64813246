import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from support import Bag, assert_close, bytes_of, normal, state_of

import cellax as cx

BF16 = jnp.bfloat16


class Net(cx.Module):
    def __init__(self, rng):
        self.linear, self.norm = cx.nn.Linear(8, 8, rng=rng), cx.nn.BatchNorm(8)
        self.drop, self.calls = cx.nn.Dropout(0.1, rng=rng), cx.State(0)
        self.tied = self.linear.weight

    def __call__(self, x):
        self.calls.addupdate(1)
        return self.drop(self.norm(self.linear(x), train=True), train=True)


def test_mixed_precision_moves_every_weight_and_keeps_statistics_wide():
    net, x = Net(cx.Rng(0)), normal(16, 8).astype(BF16)
    opt, before = cx.Optimizer(net, optax.adam(4e-5)), net.linear.weight[...]

    def loss():
        y = cx.view(net, dtype=BF16)(x)
        return jnp.mean((y.astype("f4") - normal(16, 8, seed=1)) ** 2)

    step = cx.jit(lambda: opt.minimize(loss))
    for _ in range(200):
        step()
    assert "bf16[16,8] = dot_general" in str(jax.make_jaxpr(loss)())
    assert (net.linear.weight[...] != before).all() and net.calls[...] == 200
    assert {cell.dtype for cell in cx.cells(net.norm).values()} == {np.dtype(t) for t in "fi"}


def test_the_gradient_is_that_of_a_cast_by_hand():
    layers = cx.LayerScan(lambda: cx.nn.Linear(3, 3, rng=cx.Rng(0)), 3)
    x, narrow = normal(3).astype(BF16), cx.view(layers, dtype=BF16)
    grads = cx.grad(lambda: narrow(x).sum(), wrt=narrow)()

    def by_hand(snapshot):
        return jax.tree.map(lambda w: w.astype(BF16), snapshot)(x).sum()

    expected = jax.grad(by_hand)(cx.read(layers))
    assert grads["weight"].dtype == jnp.float32
    assert_close(grads, {"weight": expected.weight, "bias": expected.bias}, 1e-2)


def test_a_stopped_critic_passes_the_gradient_to_its_input_and_its_state_advances():
    critic, twin, x = Net(cx.Rng(0)), Net(cx.Rng(0)), cx.Param(normal(4, 8))
    frozen = cx.view(critic, stop_gradient=True)
    grads = cx.grad(lambda: jnp.sin(frozen(x[...])).sum(), wrt={"x": x, "net": critic})()
    assert_close(grads.pop("x"), cx.grad(lambda x: jnp.sin(twin(x)).sum())(x[...]))
    assert not any(g.any() for g in grads.values()) and bytes_of(critic) == bytes_of(twin)


def test_a_view_lists_its_source_and_is_of_its_kind():
    net = Net(cx.Rng(0))
    narrow = cx.view(net, dtype=BF16)
    assert cx.cells(narrow) == cx.cells(net) == cx.cells(Bag(**vars(net), narrow=narrow))
    assert type(narrow) is Net and isinstance(narrow.tied, cx.Param) and len(narrow.tied) == 8
    assert narrow.calls is net.calls and cx.read(narrow).tied.dtype == BF16
    both = cx.view(cx.view(narrow, stop_gradient=True), dtype=jnp.float16)
    assert_close(both.tied[0], net.tied[0].astype(jnp.float16), 0)


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize("rows", [lambda stack: stack, lambda stack: stack[1]])
def test_of_nested_views_the_outermost_casts_from_the_source(rows, stop):
    stack = cx.Stack(lambda: Bag(w=cx.Param(1.001)), 2)
    inner = rows(cx.view(stack, dtype=BF16, stop_gradient=stop))
    wide = cx.view(inner, dtype=jnp.float32)
    for value in wide.w[...], cx.read(wide).w, pickle.loads(pickle.dumps(wide)).w[...]:
        assert (value == np.float32(1.001)).all()
    assert cx.view(inner, stop_gradient=True).w[...].dtype == BF16
    grads = cx.grad(lambda: 1.001 * wide.w[...].sum(), wrt=stack)()
    assert grads["w"][1] == np.float32(0 if stop else 1.001)


def test_a_float32_view_of_a_slow_copy_has_all_its_digits():
    net = {"w": cx.Param(BF16(1))}
    slow = cx.SlowModel(net, rate=0.001)
    net["w"][...] = 2
    slow.update()
    assert slow["w"][...] == 1
    assert cx.view(slow, dtype=jnp.float32)["w"][...] == pytest.approx(1.001)


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: cx.Stack.of([x])[0]],
)
def test_a_copy_keeps_its_views_on_the_copied_cells(clone):
    net = Net(cx.Rng(0))
    twin = clone(Bag(net=net, narrow=cx.view(net, dtype=BF16)))
    twin.net.tied[...] = 3.0
    assert twin.narrow.tied.dtype == BF16 and (twin.narrow.tied[...] == 3).all()
    assert (net.tied[...] != 3).all()


def test_equal_views_share_a_trace():
    net, x = Net(cx.Rng(0)), normal(4, 8)
    call, read = cx.jit(lambda m: m(x), max_traces=1), cx.jit(lambda w: w[...], max_traces=1)
    for _ in range(2):
        call(cx.view(net, dtype="bfloat16"))
        assert read(cx.view(net.tied, dtype=BF16)).dtype == BF16
    assert net.calls[...] == 2


def test_a_write_to_a_viewed_weight_raises():
    narrow = cx.view(Net(cx.Rng(0)), dtype=BF16)
    for write in narrow.tied.set, narrow.tied.addupdate, cx.jit(narrow.tied.swap):
        with pytest.raises(TypeError, match=r"Linear\.weight.*through cx\.view"):
            write(1.0)


@pytest.mark.parametrize("wrapper", [lambda f: f, cx.jit])
def test_write_loses_no_digits_through_a_view(wrapper):
    w = cx.Param(1.001)
    narrow = cx.view({"w": w}, dtype=BF16)
    wrapper(lambda: cx.write(narrow, cx.read(narrow)))()
    assert w[...] == np.float32(1.001)
    both = {"narrow": narrow, "w": w}
    wrapper(lambda: cx.write(both, {"narrow.w": BF16(5), "w": 2.001}))()
    assert w[...] == np.float32(2.001)
    wrapper(lambda: cx.write(narrow, {"w": jnp.asarray(7, BF16)}))()
    assert w[...] == 7


def test_load_loses_no_digits_through_a_view(tmp_path):
    w, file = cx.Param(1.001), tmp_path / "file"
    narrow = cx.view({"w": w}, dtype=BF16)
    cx.save(file, cx.wrap(cx.read(narrow))), cx.load(file, narrow)
    assert w[...] == np.float32(1.001)
    cx.save(file, {"w": cx.Param(BF16(7))}), cx.load(file, narrow)
    assert w[...] == 7
    cx.save(file, {"narrow": {"w": cx.Param(BF16(5))}, "w": cx.Param(2.001)})
    assert cx.load(file, {"narrow": narrow, "w": w}) == ([], []) and w[...] == np.float32(2.001)


def test_an_optimiser_and_a_slow_copy_inside_a_view_keep_their_sources():
    def learner():
        net = {"w": cx.Param(1.001), "mean": cx.State(0.0)}
        return Bag(net=net, opt=cx.Optimizer(net, optax.sgd(1e-4)), slow=cx.SlowModel(net))

    whole = learner()
    narrow = cx.view(whole, dtype=BF16)
    narrow.opt.minimize(lambda: narrow.net["w"][...].astype("f4"))
    narrow.slow.update()
    assert whole.net["w"][...] == whole.slow["w"][...] == pytest.approx(1.0009, abs=1e-6)
    assert (narrow.slow["w"].dtype, narrow.slow["mean"].dtype) == (BF16, jnp.float32)
    assert cx.view(whole.slow["w"], dtype=BF16)[...].dtype == BF16


def test_an_optimiser_warns_of_a_weight_that_it_reaches_only_without_gradient():
    body, head = Net(cx.Rng(0)), cx.Param(0.0)
    tree = {"body": cx.view(body, stop_gradient=True), "head": head}
    with pytest.warns(cx.CellWarning, match=r"'body\.linear\.weight'.*Weight decay"):
        cx.Optimizer(tree, optax.adamw(0.1))
    cx.Optimizer(tree | {"also": body}, optax.adamw(0.1))


def test_what_cannot_be_viewed_is_explained():
    w = cx.Param(1.0)
    for call, words in [
        (lambda: cx.view(Bag(w=w, f=lambda: w[...]), dtype=BF16), "through 'f"),
        (lambda: cx.view(cx.read(Bag(w=w)), dtype=BF16), "snapshot"),
        (lambda: cx.view(w, dtype=int), "float dtype"),
        (lambda: cx.astype(w, None), "float dtype"),
    ]:
        with pytest.raises(TypeError, match=words):
            call()


def test_astype_keeps_kinds_ties_stacks_and_shardings():
    with jax.set_mesh(jax.make_mesh((8,), ("d",), (jax.sharding.AxisType.Auto,))):
        stack = cx.Stack(lambda: Net(cx.Rng(0)), 8)
        cx.shard(stack, lambda *_: P("d"))
    narrow = cx.astype(stack, BF16)
    assert narrow.tied is narrow.linear.weight and len(narrow) == 8
    for path, old in cx.cells(stack).items():
        new = cx.cells(narrow)[path]
        assert new is not old and type(new) is type(old) and new.sharding == old.sharding
        assert new.dtype == (BF16 if isinstance(old, cx.Param) else old.dtype)
    assert_close(state_of(narrow), state_of(stack), 1e-2)


def test_after_astype_a_slow_copy_is_used_in_the_new_dtype():
    net = {"w": cx.Param(1.001)}
    narrow = cx.astype(Bag(net=net, slow=cx.SlowModel(net, rate=0.5)), BF16)
    assert narrow.slow["w"].dtype == BF16 and cx.cells(narrow.slow)["w"].dtype == jnp.float32
    wide = cx.astype(narrow, jnp.float32)
    wide.net["w"][...] = 3.0
    wide.slow.update()
    assert wide.slow["w"][...] == pytest.approx(2.0005) and net["w"][...] < 2


def test_astype_of_a_member_retypes_its_slow_copy():
    def member():
        net = {"w": cx.Param(jnp.ones(2, BF16))}
        return Bag(net=net, slow=cx.SlowModel(net, rate=0.5))

    wide = cx.astype(cx.Stack(member, 2)[1], jnp.float32)
    assert wide.net["w"].dtype == wide.slow["w"].dtype == jnp.float32


def test_a_view_that_is_made_during_init_does_not_serve_later():
    class Model(cx.Module):
        def __init__(self):
            self.w = cx.Param(1.0)
            self.narrow = cx.view(self, dtype=BF16)
            self.later = cx.Param(2.0)

    assert cx.view(Model(), dtype=BF16).later.dtype == BF16


@pytest.mark.parametrize(("old", "new"), [(jnp.float32, BF16), (BF16, jnp.float32)])
def test_views_and_slow_copies_with_no_dtype_of_their_own_follow_astype(old, new):
    net = {"w": cx.Param(jnp.ones((), old))}
    slow = cx.SlowModel(net)
    followers = [net, slow, cx.SlowModel(slow)]
    followers += [cx.view(each, stop_gradient=True) for each in followers]
    half = cx.view(cx.view(net, dtype=jnp.float16), stop_gradient=True)
    followers, half = cx.astype((followers, half), new)
    assert [each["w"][...].dtype for each in followers] == [new] * 6
    assert half["w"][...].dtype == jnp.float16


@pytest.mark.parametrize(("dtype", "large"), [(jnp.float16, 1e5), (jnp.float8_e4m3fn, -1e3)])
def test_astype_warns_of_a_finite_value_that_does_not_fit(dtype, large):
    with pytest.warns(cx.CellWarning, match=r"Bag\.w .* overflow"):
        cx.astype(Bag(w=cx.Param([1, large])), dtype)
    harmless = Bag(mask=cx.Param([1, -np.inf]), total=cx.State(large))
    assert cx.astype(harmless, dtype).total[...] == large
