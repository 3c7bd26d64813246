"""Primitives that hold a ref: those in the table, those outside it, and JAX's coming ones."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import io_callback
from jax.experimental.ode import odeint
from jax.extend.core import Primitive, primitives
from support import Bag, assert_close

import cellax as cx
from cellax.core.protocol import ref_of
from cellax.private_jax import internals

MESH = jax.make_mesh((jax.device_count(),), ("d",), (jax.sharding.AxisType.Auto,))
needs_0_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="A flag of JAX 0.12.")


@contextlib.contextmanager
def flag(name):
    old = getattr(jax.config, name)
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, old)


@needs_0_12
@pytest.mark.parametrize("kind", [cx.State, cx.Cell])
def test_the_coming_checkpoint_writes_once(kind):
    r = kind(2.0)

    def f(x):
        r.addupdate(1)
        return x * x * r[...]

    with flag("jax_remat3"):
        assert (cx.grad(jax.checkpoint(f))(1.0), r[...]) == (6, 3)


@needs_0_12
@pytest.mark.parametrize("rule", ["custom_jvp", "custom_vjp"])
def test_a_write_in_a_coming_custom_rule_is_refused(rule):
    calls = cx.State(0)
    f = getattr(jax, rule)(lambda x: (calls.addupdate(1), x)[1])
    if rule == "custom_jvp":
        f.defjvp(lambda x, t: (x[0], 2 * t[0]))
    else:
        f.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    with flag(f"jax_{rule}3"), pytest.raises(TypeError, match=f"{rule} function uses State"):
        cx.grad(f)(1.0)
    assert calls[...] == 0


@needs_0_12
def test_a_flag_that_cannot_be_served_is_named():
    with flag("jax_scan3"), pytest.raises(RuntimeError, match="JAX_SCAN3"):
        cx.grad(jnp.sin)(1.0)


def test_an_unknown_primitive_may_take_a_bare_ref_but_no_cell():
    opaque = Primitive("opaque")
    opaque.def_abstract_eval(lambda ref: ref.inner_aval)
    model, bare = Bag(w=cx.Param(1.0)), jax.new_ref(1.0)
    with pytest.raises(TypeError, match=r"opaque is handed Bag\.w \(created.*cx\.read\(model\)"):
        cx.inspect(jax.jit(lambda: opaque.bind(ref_of(model.w))))
    with pytest.raises(TypeError, match=r"opaque is handed a cell \(created at .*test_primitives"):
        cx.inspect(lambda x: opaque.bind(ref_of(cx.Cell(x))), jnp.ones(()))
    assert "opaque ref" in str(cx.inspect(lambda: opaque.bind(bare)))


def test_platform_dependent_reads_and_writes():
    w, calls = cx.Param(2.0), cx.State(0)

    def here(x):
        calls.addupdate(1)
        return w[...] * x

    def pick(x):
        return lax.platform_dependent(x, **{jax.default_backend(): here}, default=jnp.sin)

    assert cx.grad(cx.checkpoint(pick), wrt=[w])(3.0)["0"] == 3 and calls[...] == 1
    reads = cx.vmap(lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=lambda x: w[...] * x))
    assert reads(jnp.ones(2)).tolist() == [2, 2]


def test_jax_shard_map_over_a_local_cell():
    def body(x):
        local = cx.Cell(x)
        local[...] *= jnp.sin(x)
        return local[...]

    def total(f):
        return lambda x: jax.shard_map(f, mesh=MESH, in_specs=P("d"), out_specs=P("d"))(x).sum()

    x = jnp.arange(8.0)
    expected = jax.value_and_grad(lambda x: (x * jnp.sin(x)).sum())(x)
    assert_close(cx.jit(cx.value_and_grad(total(body)))(x), expected)


def test_jax_shard_map_over_any_other_cell_names_ours():
    model = Bag(w=cx.Param(2.0))
    scale = jax.shard_map(lambda x: x * model.w[...], mesh=MESH, in_specs=P("d"), out_specs=P("d"))
    with pytest.raises(Exception, match=r"cannot use Bag\.w.*cx\.shard_map"):
        cx.jit(scale)(jnp.ones(8))


def test_a_closed_call_and_a_barrier():
    r = cx.State(2.0)

    def inner(x):
        r.addupdate(1)
        return [x * x * r[...]]

    def f(x):
        traced = jax.make_jaxpr(inner)(x)
        opened = internals.with_inputs(traced, [*traced.jaxpr.constvars, *traced.jaxpr.invars])
        call = primitives.closed_call_p
        (y,) = call.bind(*traced.consts, x, **call.get_bind_params({"call_jaxpr": opened}))
        return lax.optimization_barrier((ref_of(r), y))[1]

    assert (cx.grad(cx.checkpoint(f))(1.0), r[...]) == (6, 3)


SOLVERS = {
    "cg": (lambda w: jax.scipy.sparse.linalg.cg(lambda v: w() * v, jnp.ones(2))[0][0], -1 / 4),
    "odeint": (lambda w: odeint(lambda y, t: w() * y, 1.0, jnp.array([0.0, 1.0]))[1], np.exp(2)),
    "custom_root": (
        lambda w: lax.custom_root(
            lambda x: x - w() ** 2, 0.0, lambda f, x: x - f(x), lambda g, y: y / g(1.0)
        ),
        4,
    ),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_solver_names_the_cell_and_a_remedy_that_works(name):
    (solve, derivative), model = SOLVERS[name], Bag(w=cx.Param(2.0))
    for transform in cx.jit, lambda f: cx.grad(f, wrt=model):
        with pytest.raises(Exception, match=r"(?s)Bag\.w \(created.*cx\.read\(model\)"):
            transform(lambda: solve(model.w.get))()

    def loss():
        snapshot = cx.read(model)
        return solve(lambda: snapshot.w)

    assert cx.grad(loss, wrt=model)()["w"] == pytest.approx(derivative, rel=1e-4)


CALLBACKS = {
    "print": lambda x: jax.debug.print("{}", x),
    "debug": lambda x: jax.debug.callback(print, x=[x]),
    "io": lambda x: io_callback(print, None, x),
    "pure": lambda x: jax.pure_callback(id, jax.ShapeDtypeStruct((), "int32"), x),
    "in a loop": lambda x: lax.fori_loop(0, 2, lambda *_: jax.debug.print("{}", x), None),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_cell_or_module_given_to_a_callback_destroys_nothing(name):
    w, model = cx.Param(1.0), Bag(step=cx.State(0))
    for given, words in (model.step, r"Bag\.step \(created"), (model, "a Bag"):
        with pytest.raises(TypeError, match=rf"is given {words}.*cell\[\.\.\.\]"):
            cx.jit(lambda given: (CALLBACKS[name](given), w.addupdate(1)))(given)
    assert w[...] == 1


@pytest.mark.parametrize("transform", [jax.vmap, jax.jacfwd, jax.hessian])
@pytest.mark.parametrize("write", ["set", "addupdate"])
def test_jaxs_refusal_to_map_a_write_names_the_cell_and_our_twin(transform, write):
    model = Bag(seen=cx.State(0.0))

    def f(x):
        getattr(model.seen, write)(1.0)
        return x.sum()

    with pytest.raises(Exception, match=rf"cannot write to Bag\.seen.*cx\.{transform.__name__}"):
        cx.jit(transform(f))(jnp.ones(2))
