"""Under `jax.disable_jit()`, functions see numbers, and results and state stay the same."""

import contextlib
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close

import cellax as cx

X = np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3)


def number(x):
    """Raises for a tracer without a value."""
    return float(jax.lax.stop_gradient(jnp.sum(x)))


class Layer(cx.Module):
    def __init__(self, rng):
        self.linear = cx.nn.Linear(3, 3, rng=rng)
        self.norm = cx.nn.BatchNorm(3, momentum=0.5)
        self.rng, self.trace = rng, cx.Cell(0.0)

    def __call__(self, x, look):
        look(x)
        self.trace.addupdate(x.sum())
        noise = jax.random.normal(self.rng(), x.shape)
        y = self.norm(jnp.tanh(self.linear(x)) + noise, train=True)
        return x + y * (1 + 0.1 * self.trace[...])


class Net(cx.Module):
    def __init__(self, tx=None, **options):
        rng = cx.Rng(0)
        self.layers = cx.LayerScan(lambda: Layer(rng), 3, remat=2)
        self.opt = cx.Optimizer(self.layers, tx or optax.sgd(0.1, momentum=0.9), **options)

    def loss(self, x, look):
        return jnp.mean(self.layers(x, look) ** 2)


def one_by_one(net, look):
    def step(x, layer):
        return layer(x, look), x

    return cx.scan(step, X, net.layers, reverse=True)


CALLS = {
    "LayerScan": lambda net, look: net.layers(X, look),
    "scan": one_by_one,
    "grad": lambda net, look: cx.grad(net.loss)(X, look),
    "second grad": lambda net, look: cx.grad(lambda x: (cx.grad(net.loss)(x, look) ** 2).mean())(X),
    "wrt": lambda net, look: cx.value_and_grad(net.loss, wrt=net)(X, look),
    "minimize": lambda net, look: net.opt.minimize(net.loss, X, look),
    "microbatch": lambda net, look: net.opt.minimize(net.loss, X, look, microbatch=3),
    "checkpoint": lambda net, look: cx.grad(cx.checkpoint(net.loss))(X, look),
    "atomic": lambda net, look: cx.atomic(net.opt.minimize)(net.loss, X, look)[0],
    "jit": lambda net, look: cx.jit(lambda x: net.opt.minimize(net.loss, x, look))(X),
}


def state(net):
    values = cx.read(cx.cells(net))
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return {path: jax.random.key_data(x) if is_key(x) else x for path, x in values.items()}


def same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", CALLS)
def test_a_layer_sees_numbers_and_all_else_is_the_same(name):
    traced, net, seen = Net(), Net(), []
    expected = CALLS[name](traced, lambda x: None)
    with jax.disable_jit():
        actual = CALLS[name](net, lambda x: seen.append(number(x)))
    assert len(seen) == (6 if name == "microbatch" else 3)
    same((actual, state(net)), (expected, state(traced)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_changes_no_cell(name, kind):
    net, seen = Net(), []
    before = state(net)

    def fails_late(x):
        seen.append(x)
        if len(seen) == (5 if name == "microbatch" else 3):
            raise kind

    with jax.disable_jit(), pytest.raises(kind):
        CALLS[name](net, fails_late)
    jax.tree.map(np.testing.assert_array_equal, state(net), before)


def test_an_exception_that_is_caught_undoes_only_the_inner_call():
    count = cx.State(0)

    @cx.jit
    def fails():
        count.addupdate(10)
        raise KeyError

    @cx.atomic
    def step():
        count.addupdate(1)
        with contextlib.suppress(KeyError):
            fails()

    with jax.disable_jit():
        step()
    assert count[...] == 1


@pytest.mark.long
def test_a_refused_step_keeps_its_keys_and_names_the_same_culprits():
    results = []
    for is_python in (False, True):
        net = Net()
        with jax.disable_jit(is_python):
            _, verdict = cx.atomic(net.opt.minimize)(net.loss, X * np.nan, lambda x: None)
        results.append((state(net), bool(verdict), sorted(verdict.culprits())))
    same(results[1][0], results[0][0])
    assert results[1][1:] == results[0][1:] and not results[1][1]


def test_the_faulty_line_is_a_live_frame_under_debug_nans():
    net = Net()

    def faulty(x):
        shifted = x - 100
        return jnp.log(shifted)

    with jax.disable_jit(), jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        cx.jit(cx.atomic(lambda x: net.opt.minimize(net.loss, x, faulty)))(X)
    (frame,) = (f for f, _ in traceback.walk_tb(caught.tb) if f.f_code is faulty.__code__)
    np.testing.assert_allclose(frame.f_locals["shifted"], X - 100)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "around",
    [jax.checkpoint, jax.grad, lambda f: lambda x: cx.vmap(f)(x[None])[0], cx.jacrev],
    ids=["jax.checkpoint", "jax.grad", "vmap", "jacrev"],
)
@pytest.mark.parametrize("outer", [cx.jit, cx.grad, cx.checkpoint, cx.atomic])
def test_a_write_lands_once_beside_a_transform_that_traces(around, outer):
    w, calls = cx.Param(2.0), cx.State(0, merge="sum")

    def inner(x):
        calls.addupdate(1)
        return w[...] * x**3

    wrapped = around(inner)

    def f(x):
        w[...] *= 2
        return wrapped(x)

    expected = jax.tree.leaves(outer(f)(jnp.float32(3)))[0]
    for _ in range(2):  # JAX may keep a trace from the first.
        cx.write((w, calls), (2.0, 0))
        with jax.disable_jit():
            assert jax.tree.leaves(outer(f)(jnp.float32(3)))[0] == expected
        assert (w[...], calls[...]) == (4, 1)


def test_a_model_under_jaxs_vmap_leaves_the_rest_of_the_loss_as_python():
    layer, seen = cx.nn.Linear(3, 1, rng=cx.Rng(0)), []

    def loss(x):
        y = jax.vmap(layer)(x)
        seen.append(number(y))
        return y.sum()

    with jax.disable_jit():
        grads = cx.grad(loss, wrt=layer)(X)
    assert len(seen) == 1
    assert_close(grads["weight"], X.sum(0, keepdims=True))


def test_a_cell_that_is_made_inside_passes_gradients_and_ends():
    made = []

    def f(x):
        made.append(total := cx.Cell(x))
        total.addupdate(x * x)
        return total[...]

    with jax.disable_jit():
        assert cx.grad(f)(3.0) == 7
    with pytest.raises(RuntimeError, match="made inside a transform"):
        made[0][...]


def test_a_member_of_a_stack_trains_alone():
    def member():
        w = cx.Param(1.0)
        return {"w": w, "opt": cx.Optimizer({"w": w}, optax.sgd(0.25))}

    stack = cx.Stack(member, 3)
    with jax.disable_jit():
        row = stack[1]
        row["opt"].minimize(lambda: row["w"][...] ** 2)
    assert [float(m["w"][...]) for m in stack.unstack()] == [1, 0.5, 1]


def test_aux_for_each_row_comes_back_whole():
    w = cx.Param(2.0)
    f = cx.grad(lambda x: ((w[...] * x).mean(), x[:, 0]), wrt=w, has_aux=True, microbatch=2)
    with jax.disable_jit():
        assert_close(f(X)[1], X[:, 0])


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.long), {"loss_scale": True}]
)
def test_a_line_search_and_a_loss_scale_take_the_same_step(options):
    ends = []
    for is_python in (False, True):
        w, calls = cx.Param(jnp.ones(3)), cx.State(0.0)
        opt = cx.Optimizer({"w": w}, optax.sgd(0.1) if options else optax.lbfgs(), **options)

        def loss(w=w, calls=calls):
            calls.addupdate(1)
            return jnp.sum((X @ w[...] - calls[...]) ** 2)

        with jax.disable_jit(is_python):
            opt.minimize(loss)
        ends.append((w[...], calls[...]))
    same(*ends)


def test_a_scan_keeps_its_errors_and_its_length_of_zero():
    stack = cx.Stack.of([cx.State(1.0), cx.State(2.0)])

    def both_ways(carry, member):
        member.addupdate(stack[0][...])
        return carry, None

    with jax.disable_jit():
        with pytest.raises(TypeError, match="carry must keep its type"):
            cx.scan(lambda c, x: (x, None), 0.0, X)
        with pytest.raises(ValueError, match="both one member at a time and whole"):
            cx.scan(both_ways, 0, stack)
        assert cx.scan(lambda c, x: (c, x), 0, X[:0])[1].shape == (0, 3)
        total, steps = cx.scan(lambda c, x: (c + x.sum(), c), 0, X)
    assert total.dtype == steps.dtype == jnp.float32


def test_a_compiled_part_sees_the_writes_before_it():
    count = cx.State(0)
    double = cx.jit(lambda: count.set(2 * count[...]))
    double()

    @cx.atomic
    def step():
        count.addupdate(1)
        with jax.disable_jit(False):
            double()

    with jax.disable_jit():
        step(), step()
    assert count[...] == 6
