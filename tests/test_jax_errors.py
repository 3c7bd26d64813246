"""Where one of JAX's own transforms refuses a cell, the error names the cell and a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from support import JAX_DIFFERENTIATES_ITS_CHECKPOINT, Bag

import cellax as cx

X, XS = np.float32(2), np.float32([1, 2])


@pytest.fixture
def model():
    w, rng = cx.Param(3.0), cx.Rng(0)
    cells = Bag(w=w, c=cx.Cell(0.0), s=cx.State(0.0), rng=rng, other=cx.State(1.0))
    layers = {"norm": cx.nn.BatchNorm(1), "dropout": cx.nn.Dropout(0.5, rng=rng)}
    return Bag(**vars(cells), **layers, loss=cx.Metric(), opt=cx.Optimizer(w, optax.sgd(1)))


# Each write, and the name of its cell.
WITH_GRADIENT = {
    "set": (lambda m, x: m.w.set(x), "Bag.w"),
    "addupdate": (lambda m, x: m.c.addupdate(x), "Bag.c"),
    "write": (lambda m, x: cx.write([m.s, m.w], [x, x]), "Bag.[sw]"),
    "minimize": (lambda m, x: m.opt.minimize(lambda: m.w[...] * x), "Bag.w"),
}
WRITES = WITH_GRADIENT | {
    "swap": (lambda m, x: m.s.swap(x), "Bag.s"),
    "Dropout": (lambda m, x: m.dropout(x, train=True), "Bag.rng"),
    "Metric": (lambda m, x: m.loss.add(x), "Metric"),
    "BatchNorm": (lambda m, x: m.norm(jnp.full((2, 1), x), train=True), "BatchNorm.running_mean"),
}
INNER = {
    "directly": lambda f: f,
    "cx.jit": cx.jit,
    "jax.jit": jax.jit,
    "cx.scan": lambda f: lambda x: cx.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "lax.scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "jax.checkpoint": jax.checkpoint,
}


def in_cond(f):
    return lambda x: lax.cond(x > 0, f, lambda x: x, x)


def writing(model, write):
    return lambda x: (model.other[...], write(model, x), x)[2]


def mesh():
    return jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])


def manual(f, module=jax):
    return module.shard_map(lambda x: f(x[0])[None], mesh=mesh(), in_specs=P("d"), out_specs=P("d"))


@pytest.mark.sampled(8)
@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_under_a_map(name, inner, model):
    write, cell = WRITES[name]
    f = INNER[inner](writing(model, write))
    with pytest.raises(Exception, match=rf"jax\.vmap cannot write to {cell}.*Use cx\.vmap"):
        jax.vmap(f)(XS)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("inner", [*INNER, "cond"])
@pytest.mark.parametrize("name", WITH_GRADIENT)
def test_a_write_under_a_derivative(name, inner, model):
    if inner == "jax.checkpoint" and jax.config.jax_remat3:
        pytest.skip("JAX's new checkpoint does not always refuse this.")
    write, cell = WITH_GRADIENT[name]
    f = INNER.get(inner, in_cond)(writing(model, write))
    derivatives = jax.grad(f), lambda x: jax.jvp(f, (x,), (x,)), lambda x: jax.vjp(f, x)[0]
    for derivative in derivatives:
        with pytest.raises(Exception, match=rf"gradient to {cell}(?<!\.s) .*cx\.grad.*cx\.pure"):
            jax.eval_shape(derivative, X)


@pytest.mark.parametrize("name", ["jacfwd", "hessian"])
def test_a_write_under_a_jacobian(name, model):
    with pytest.raises(Exception, match=rf"cannot write to Bag\.s.*cx\.{name}"):
        jax.eval_shape(getattr(jax, name)(writing(model, WRITES["swap"][0])), X)


@pytest.mark.parametrize("outer", [lambda f: f, cx.jit], ids=["eager", "cx.jit"])
def test_a_branch_under_a_map(outer, model):
    f = in_cond(lambda x: x * model.w[...])
    with pytest.raises(NotImplementedError, match=r"cannot map a cond.*Bag\.w.*Use cx\.vmap"):
        outer(jax.vmap(f))(XS)
    assert cx.jit(cx.vmap(f))(XS).tolist() == [3, 6]


def test_a_while_loop_under_a_map(model):
    def f(x):
        return lax.while_loop(lambda c: c < 5, lambda c: c + model.w[...], x)

    with pytest.raises(Exception, match=r"while_loop that uses Bag\.w.*Use cx\.vmap"):
        jax.vmap(f)(XS)
    assert cx.vmap(f)(XS).tolist() == [7, 5]


def test_a_branch_in_a_checkpoint_under_a_derivative(model):
    f = jax.checkpoint(in_cond(lambda x: x * model.other[...] * model.w[...]))
    if not jax.config.jax_remat3:
        with pytest.raises(NotImplementedError, match=r"which uses Bag\.w.*Use cx\.grad"):
            jax.grad(f)(X)
    assert cx.grad(f)(X) == 3


@pytest.mark.skipif(JAX_DIFFERENTIATES_ITS_CHECKPOINT, reason="This JAX has no such error.")
def test_a_read_in_a_checkpoint_under_a_derivative(model):
    with pytest.raises(NotImplementedError, match=r"which uses Bag\.w.*Use cx\.grad"):
        jax.grad(jax.checkpoint(lambda x: x * model.other[...] * model.w[...]))(X)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("outer", [jax.pmap, manual, lambda f: cx.jit(manual(f))], ids=range(3))
def test_any_use_on_manual_axes(outer, inner, model):
    uses = {"w": lambda x: x * model.w[...], "s": lambda x: (model.s.set(x), x)[1]}
    for name, f in uses.items():
        with pytest.raises((TypeError, ValueError), match=rf"Bag\.{name} .*Use cx\.shard_map"):
            outer(INNER[inner](f))(XS)


@pytest.mark.long
def test_the_remedies_for_manual_axes():
    model = Bag(w=cx.Param(3.0))
    snapshot, values = cx.read(model), cx.read(cx.cells(model))
    scale = cx.pure(lambda x: x * model.w[...], model)
    assert jax.pmap(lambda m, x: x * m.w, in_axes=(None, 0))(snapshot, XS).tolist() == [3, 6]
    assert jax.jit(manual(lambda x: scale(values, x)[0]))(XS).tolist() == [3, 6]
    cx.shard(model, lambda *_: jax.NamedSharding(mesh(), P()))
    assert manual(lambda x: x * model.w[...], cx)(XS).tolist() == [3, 6]


def test_the_remedies_for_writes():
    model = Bag(w=cx.Param(3.0), rng=cx.Rng(0))
    assert len(set(cx.vmap(lambda _: jax.random.bits(model.rng()))(XS).tolist())) == 2
    density = cx.pure(lambda: model.w[...] ** 2, {"w": model.w})
    assert jax.grad(lambda values: density(values)[0])({"w": X}) == {"w": 4} and model.w[...] == 3
    assert cx.grad(lambda x: (model.w.set(x), model.w[...] ** 2)[1])(X) == 4 and model.w[...] == 2


def test_an_error_about_a_bare_ref_is_left_alone():
    ref = jax.new_ref(0.0)
    with pytest.raises(Exception, match="unbatched") as error:
        jax.vmap(lambda x: jax.ref.set(ref, ..., x))(XS)
    assert "cx." not in str(getattr(error.value, "__notes__", ""))
