"""What the boundary refuses, and what it fixes in JAX's own treatment of refs."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import JAX_DIFFERENTIATES_ITS_CHECKPOINT, Bag, assert_close, normal

import cellax as cx

TRANSFORMS = pytest.mark.parametrize(
    "transform",
    [
        cx.jit,
        cx.grad,
        cx.checkpoint,
        lambda f: lambda x: cx.scan(lambda c, _: (f(c), None), x, length=2),
    ],
    ids=["jit", "grad", "checkpoint", "scan"],
)


@TRANSFORMS
def test_a_cell_made_inside_and_kept_raises(transform):
    lazy, outer = {}, cx.State(0)

    def f(x):
        outer.addupdate(1)
        lazy.setdefault("count", cx.State(0)).addupdate(1)
        return x

    with pytest.raises(RuntimeError, match=r"State \(created at.*keeps or returns"):
        transform(f)(1.0)
    assert outer[...] == 0
    with pytest.raises(RuntimeError, match="made inside a transform"):
        lazy["count"][...]


def test_returning_a_cell_or_module_made_inside_raises():
    for make in (lambda: cx.Cell(0.0), lambda: cx.nn.LayerNorm(2)):
        with pytest.raises(RuntimeError, match="keeps or returns"):
            cx.jit(make)()


def test_returning_arrays_that_jax_cannot_see_raises():
    with pytest.raises(TypeError, match="Bag with an array at 'x'"):
        cx.jit(lambda x: Bag(x=x))(1.0)


def test_a_cell_made_inside_may_pass_through_cached_helpers_and_cycles():
    theirs, ours = jax.jit(lambda c: c.addupdate(1)), cx.jit(lambda c: c.addupdate(10))

    def f(x):
        scratch = cx.Cell(x)
        cycle = [scratch]
        cycle.append(cycle)
        theirs(scratch), ours(scratch), theirs(scratch)
        return scratch[...] * cx.LayerScan(lambda: cx.nn.RMSNorm(1), 2)(jnp.ones(1))[0]

    assert_close([cx.jit(f)(1.0), cx.jit(f)(2.0), cx.grad(f)(1.0)], [13.0, 14.0, 1.0])


def doubled_gradient(kind, body, rule=lambda: None):
    f = kind(body)
    if kind is jax.custom_vjp:
        f.defvjp(lambda x: (body(x), None), lambda _, g: (rule(), (2 * g,))[1])
    else:
        f.defjvp(lambda xs, ts: (rule(), (body(*xs), 2 * ts[0]))[1])
    return f


@TRANSFORMS
@pytest.mark.parametrize("kind", [jax.custom_vjp, jax.custom_jvp])
def test_a_custom_rule_function_that_touches_a_cell_is_refused(kind, transform):
    w = cx.Param(3.0)
    with pytest.raises(TypeError, match=r"custom_(vjp|jvp) function uses Param.*outside"):
        transform(jax.jit(doubled_gradient(kind, lambda x: x * w[...])))(1.0)


@pytest.mark.parametrize("kind", [jax.custom_vjp, jax.custom_jvp])
def test_a_rule_that_touches_a_cell_is_refused(kind):
    calls = cx.State(0)
    f = doubled_gradient(kind, lambda x: x, lambda: calls.addupdate(1))
    with pytest.raises(TypeError, match=r"custom derivative rule .* uses State"):
        cx.grad(lambda x: (calls.addupdate(1), f(x))[1])(1.0)
    assert calls[...] == 0


@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        cx.jit,
        cx.checkpoint,
        lambda f: functools.partial(lax.fori_loop, 0, 1, lambda _, x: f(x)),
        lambda f: lambda x: lax.cond(x > 0, f, jnp.sin, x),
    ],
)
@pytest.mark.parametrize("kind", [jax.custom_vjp, jax.custom_jvp])
def test_custom_rules_survive_beside_reads_and_writes(kind, around):
    w, calls, f = cx.Param(3.0), cx.State(0), doubled_gradient(kind, lambda x: x)
    gradient = cx.grad(around(lambda x: (calls.addupdate(1), x * f(w[...]))[1]), wrt=w)
    assert (gradient(1.0)[""], calls[...]) == (2, 1)


def test_a_while_condition_sees_writes_and_may_write():
    count, tests = cx.State(0), cx.State(0)

    def goes_on(i):
        tests.addupdate(1)
        return (count[...] < 3) & (i < 9)

    run = cx.jit(lambda: lax.while_loop(goes_on, lambda i: (count.addupdate(1), i + 1)[1], 0))
    assert (run(), count[...], tests[...]) == (3, 3, 4)
    assert (run(), count[...], tests[...]) == (0, 3, 5)


def test_a_mapped_while_loop_that_reads():
    limit = cx.State(10)
    run = jax.vmap(lambda x: lax.while_loop(lambda x: x < limit[...], lambda x: 2 * x, x))
    assert cx.jit(run)(jnp.array([1, 3, 20])).tolist() == [16, 12, 20]


def test_bare_refs_with_indices_and_as_scanned_rows():
    table = jax.new_ref(jnp.zeros((3, 2)))

    def fill(x):
        scratch = jax.new_ref(jnp.zeros(2))
        scratch[1] = x
        lax.scan(lambda c, row: (c + 1, jax.ref.addupdate(row, ..., c * scratch[...])), 1.0, table)
        return jax.freeze(scratch)

    assert cx.jit(fill)(2.0).tolist() == [0, 2]
    assert table[...].tolist() == [[0, 2], [0, 4], [0, 6]]


@pytest.mark.skipif(not JAX_DIFFERENTIATES_ITS_CHECKPOINT, reason="This JAX refuses it.")
def test_a_backward_checkpoint_of_jax_still_saves_memory():
    w = cx.Param(normal(64, 64))

    def memory(wrap, weight):
        def loss(x):
            for _ in range(6):
                x = wrap(lambda x: jnp.sin(jnp.sin(jnp.sin(x @ weight()) @ weight()) @ weight()))(x)
            return x.sum()

        return cx.inspect(jax.grad(loss), normal(2048, 64)).temp_bytes

    value = w[...]
    assert memory(jax.checkpoint, w.get) <= 1.05 * memory(jax.checkpoint, lambda: value)


def test_jax_scan_does_not_save_the_weights_for_each_step():
    w, calls = cx.Param(normal(256, 256)), cx.State(0)

    @jax.jit
    def step(x, _):
        calls.addupdate(1)
        return jnp.tanh(x @ w[...]), None

    gradient = cx.grad(lambda x: lax.scan(step, x, length=100)[0].sum(), wrt=w)
    assert cx.inspect(gradient, normal(256)).temp_bytes < 5 * 4 * w.size


def test_jax_vmap_over_a_write_raises():
    rng = cx.Rng(0)
    for draw in (lambda _: rng(), cx.jit(lambda _: rng())):
        with pytest.raises(Exception, match="unbatched array reference"):
            jax.vmap(draw)(jnp.ones(2))
    assert rng() == cx.Rng(0)()
