"""`lazy`, against building at once."""

import copy
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.experimental import io_callback
from samples import SAMPLES, X, build
from support import Bag, assert_close, bytes_of, compiles, normal, state_of

import cellax as cx

# Its first state depends on the parameters.
ANCHORED = optax.GradientTransformation(
    lambda params: jax.tree.map(lambda p: 2 * p, params), lambda g, state, _: (g, state)
)


class Learner(cx.Module):
    def __init__(self, rng, rate=0.1, width=40):
        self.net = cx.nn.Linear(width, width, rng=rng)
        self.head = cx.Param(jax.random.normal(rng(), (8,)))
        tx = optax.chain(ANCHORED, optax.inject_hyperparams(optax.adam)(rate))
        self.opt, self.slow = cx.Optimizer(self.net, tx), cx.SlowModel(self.net, rate=0.5)
        self.rng, self.table = rng, jnp.arange(3.0)

    @cx.jit
    def train(self):
        return self.opt.minimize(lambda: self.net(jnp.ones(40)).sum() * self.table[1])


def learner():
    return Learner(cx.Rng(0))


def pieces(tree):
    return {path: c.sharding.devices_indices_map(c.shape) for path, c in cx.cells(tree).items()}


def new_bytes(since):
    return sum(x.nbytes for x in jax.live_arrays() if id(x) not in since)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("sample", SAMPLES)
def test_an_unloaded_model_is_what_the_factory_gives(sample):
    lazy, eager = cx.lazy(lambda: build(sample)), build(sample)
    assert_close(cx.jit(lazy)(X), eager(X), 1e-4)
    assert_close(state_of(lazy), state_of(eager), 1e-4)


USES = {
    "read": lambda m: cx.read(m.head),
    "index": lambda m: m.net.weight[0],
    "add": lambda m: m.net.weight.addupdate(1.0, 0),
    "draw": lambda m: m.rng(),
    "jit": lambda m: m.train(),
    "jax.jit": lambda m: jax.jit(lambda: m.train())(),
    "jax.grad": lambda m: jax.grad(lambda x: m.slow(x).sum())(jnp.ones(40)),
    "inspect first": lambda m: (cx.inspect(m.train).temp_bytes, m.train())[1],
    "copy": lambda m: state_of(copy.deepcopy(m)),
    "stack": lambda m: state_of(cx.Stack.of([m])),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_followers_are_made_from_the_parameters_as_loaded(use, is_loaded, tmp_path):
    lazy, eager = cx.lazy(learner), learner()
    if is_loaded:
        cx.save(tmp_path / "net", cx.nn.Linear(40, 40, rng=cx.Rng(7)))
        cx.load(tmp_path / "net", lazy.net), cx.load(tmp_path / "net", eager.net)
        cx.write(eager.slow, cx.read(eager.net))
        cx.write(eager.opt.state[0], {p: 2 * w for p, w in state_of(eager.net).items()})
    assert_close(USES[use](lazy), USES[use](eager))
    assert_close(state_of(lazy), state_of(eager))


def test_the_members_of_a_stack_keep_their_rates_and_follow_their_own_rows():
    rng, rates = cx.Rng(0), iter([0.1, 0.2])
    stack = cx.lazy(lambda: cx.Stack(lambda: Learner(rng, next(rates)), 2))
    weights = normal(2, 40, 40)
    cx.write([stack.net.weight], [weights])
    state = state_of(stack)
    assert_close((state["slow.weight"], state["opt.state.0.weight"]), (weights, 2 * weights))
    assert_close(state["slow.bias"], state["net.bias"])
    assert_close(state["opt.state.1.hyperparams.learning_rate"], jnp.array([0.1, 0.2]))


def test_a_resumed_run_keeps_the_state_that_it_loads(tmp_path):
    first, lazy = learner(), cx.lazy(learner)
    first.train(), cx.save(tmp_path / "run", first), cx.load(tmp_path / "run", lazy)
    assert first.train() == lazy.train() and bytes_of(first) == bytes_of(lazy)


def test_an_outer_rng_advances_at_once_as_in_the_factory():
    ours, theirs = cx.Rng(0), cx.Rng(0)
    lazy, eager = cx.lazy(lambda: Learner(ours)), Learner(theirs)
    assert ours() == theirs() and lazy.rng is ours
    assert_close(state_of(lazy), state_of(eager))


def test_looking_at_a_model_makes_no_weights():
    gc.collect()
    before = jax.live_arrays()
    model = cx.lazy(lambda: Learner(cx.Rng(0), width=40_000))
    report = cx.inspect(lambda: model.opt.minimize(lambda: model.net(jnp.ones(40_000)).sum()))
    assert "1,600,040,008 parameters" in repr(model) and model.net.weight in report.writes
    assert report.temp_bytes < 10**11 and model.rng().shape == ()
    assert new_bytes(set(map(id, before))) < 10**5


def test_loading_draws_nothing_and_a_dropped_model_is_freed(tmp_path):
    cx.save(tmp_path / "net", learner().net)
    cx.load(tmp_path / "net", cx.lazy(learner).net)
    lazy = cx.lazy(learner)
    with compiles() as seen:
        cx.load(tmp_path / "net", lazy.net)
    weight, head = weakref.ref(lazy.net.weight), lazy.head
    del lazy
    gc.collect()
    assert not seen and weight() is None and (head[...] == learner().head[...]).all()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_values_go_straight_to_the_devices_of_the_rules(kind):
    with jax.set_mesh(jax.make_mesh((8,), ("d",), (getattr(jax.sharding.AxisType, kind),))):
        lazy = cx.lazy(learner, lambda *_: P(), slots=lambda *_: P("d"))
        eager = cx.shard(learner(), lambda *_: P(), slots=lambda *_: P("d"))
        assert pieces(lazy) == pieces(eager)
        cx.write(lazy.net, cx.read(eager.net))
        assert_close(lazy.train(), eager.train())
        assert_close(state_of(lazy), state_of(eager))
        assert pieces(lazy) == pieces(eager)


def test_a_later_change_to_what_the_factory_read_does_not_show():
    source, outer = np.ones(2, "f4"), cx.State(3.0)
    lazy = cx.lazy(lambda: Bag(a=cx.Param(jnp.sin(source)), b=cx.Param(outer[...])))
    source[0], outer[...] = 0, 0
    assert lazy.a[0] == lazy.a[1] and lazy.b[...] == 3


def test_misuse_is_explained():
    for error, words, call in [
        (TypeError, "needs a rule", lambda: cx.lazy(learner, slots=lambda *_: None)),
        (ValueError, "no cells", lambda: cx.lazy(lambda: jnp.ones(2))),
        (RuntimeError, "outside every transform", cx.jit(lambda: cx.lazy(learner))),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("how", ["write", "assign", "load"])
def test_followers_are_made_from_rows_as_loaded(how, tmp_path):
    def factory():
        stack = cx.Stack(lambda: {"w": cx.Param(1.0)}, 3)
        return Bag(stack=stack, slow=cx.SlowModel(stack, rate=0.5))

    lazy = cx.lazy(factory)
    for i in 0, 2:
        member = {"w": cx.Param(5.0 + i)}
        if how == "write":
            cx.write(lazy.stack[i], cx.read(member))
        elif how == "assign":
            lazy.stack[i] = member
        else:
            cx.save(tmp_path / "member", member), cx.load(tmp_path / "member", lazy.stack[i])
    assert lazy.slow.w[...].tolist() == [5, 1, 7]


def averages():
    net = Bag(w=cx.Param(1.0), v=cx.Param(1.0))
    slow = cx.SlowModel(cx.SlowModel(cx.SlowModel(net, rate=0.5), rate=0.5), rate=0.5)
    return Bag(net=net, slow=slow)


@pytest.mark.parametrize("count", [None, 2])
def test_averages_of_averages_start_as_loaded_at_every_level(count):
    def factory():
        model = cx.Stack(averages, count) if count else averages()
        return cx.view(model, stop_gradient=True), model

    _, model = cx.lazy(factory)
    cx.write(model.net.w, 10.0)
    (model[1] if count else model).slow.update()
    state = state_of(model)
    assert (state["slow.w"] == 10).all() and (state["slow.v"] == 1).all()


def test_what_is_kept_follows_what_was_loaded_and_then_dropped():
    lazy = cx.lazy(learner)
    cx.write(lazy.net.bias, 3.0)
    kept = cx.cells(lazy.slow)["bias"], lazy.opt.state[0]["bias"]
    del lazy
    gc.collect()
    assert [cell[0] for cell in kept] == [3, 6]


WRITES = {
    "set": lambda w: w.set(5.0),
    "jit": lambda w: cx.jit(lambda: w.set(5.0))(),
    "atomic": lambda w: cx.atomic(lambda: cx.write(w, 5.0))(),
    "scan": lambda w: cx.scan(lambda *_: (None, w.set(5.0)), None, length=1),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("as_python", [False, True])
def test_a_write_that_is_no_loading_leaves_the_followers_as_built(write, as_python):
    model = cx.lazy(averages)
    with jax.disable_jit(as_python):
        WRITES[write](model.net.w)
    assert (model.net.w[...], model.slow.w[...]) == (5, 1)


@pytest.mark.parametrize("callback", [io_callback, jax.pure_callback])
@pytest.mark.parametrize("build", [cx.lazy, lambda f: cx.create_sharded(f, lambda *_: P())])
def test_a_callback_of_the_factory_runs_once(callback, build):
    calls, printed, rng = [], [], cx.Rng(0)

    def draw(noise):
        calls.append(noise)
        return np.full((40, 40), len(calls), "float32")

    def factory():
        shape = jax.ShapeDtypeStruct((40, 40), "float32")
        w = jax.jit(lambda key: callback(draw, shape, jax.random.bits(key)))(rng())
        jax.debug.callback(printed.append, w[0, 0])
        return cx.Param(w), cx.State(w.mean()), w[0]

    with jax.set_mesh(jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))):
        w, mean, row = build(factory)
        assert (mean[...], w[3, 3], row[0]) == (1, 1, 1)
    jax.effects_barrier()
    assert calls == [jax.random.bits(cx.Rng(0)())] and printed == [1]


def test_the_arrays_that_the_factory_used_may_be_donated():
    w, key = jnp.ones(4), jax.random.key(3)
    lazy = cx.lazy(lambda: Bag(w=cx.Param(w), rng=cx.Rng(key), twice=cx.Param(2 * w)))
    w.delete(), key.delete()
    assert (lazy.w[0], lazy.twice[0]) == (1, 2) and lazy.rng() == cx.Rng(3)()
