"""The pass that cuts large arrays into pieces, against the same function uncut."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import P, lax
from support import assert_close, normal

from budgets.inflated import ATTENTIONS, CASES, by_label
from cellax.memory.pieces import axes, loop
from cellax.memory.pieces.cutting import Cutter
from cellax.memory.pieces.flatten import flatten
from cellax.memory.wording import largest_in
from cellax.program.flops import count_flops


def check(fn, args, tolerance=1e-4, devices=1, share=4):
    """The cut program gives the same, and no array is left that has 1/`share` of the largest."""
    whole = jax.make_jaxpr(fn)(*args)
    size = largest_in(whole)[0][0].aval.size
    cut = Cutter(smallest=size // 2, piece=size // 3 / devices, devices=devices).cut(whole)
    ((left, site), *_) = largest_in(cut)
    assert left.aval.size <= size / share, site.eqn
    run = jax.jit(jax.extend.core.jaxpr_as_fun(cut))
    assert_close(run(*jax.tree.leaves(args)), jax.tree.leaves(jax.jit(fn)(*args)), tolerance)
    return count_flops(cut) / max(1, count_flops(flatten(whole)[0]))


def with_gradient(fn):
    return lambda *args: jax.value_and_grad(fn, range(len(args)))(*args)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("time", [96, 101])
def test_values_and_gradients_are_those_of_the_whole(case, time):
    fn, args = CASES[case](time)
    flops = check(with_gradient(fn), args)
    passes = {"two indices": 1.4, "accuracy": 1.4, "contrastive": 2}
    assert flops <= 1.05 * passes.get(
        case, 1.17 if case in ATTENTIONS else 1.34 if "vector" in case else 1
    )


NAMES = {
    jnp: [name for name in dir(jnp) if isinstance(getattr(np, name, None), np.ufunc)],
    lax: [
        name[:-2]
        for name in dir(lax)
        if name.endswith("_p")
        and name[:-2]
        in {*dir(scipy.special), *dir(np), "logistic", "rsqrt", "erf_inv", "lgamma"} - {"sort"}
    ],
    jax.nn: [name for name in dir(jax.nn) if name[0] != "_"],
}
WRAPPERS = {
    "checkpoint": jax.checkpoint,
    "jit": jax.jit,
    "vmap": lambda f: lambda *args: jax.vmap(f)(*(jnp.stack([x, 2 * x]) for x in args)).sum(),
    "scan": lambda f: (
        lambda *args: lax.map(
            jax.checkpoint(lambda s: f(s * args[0], *args[1:])), jnp.arange(1.0, 3)
        ).sum()
    ),
    "cond": lambda f: (
        lambda *args: lax.cond(args[0].sum() < 1e9, jax.checkpoint(f), lambda *_: 0.0, *args)
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", ["shifted", "JAX's"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_cuts_within_other_transforms(case, wrapper):
    fn, args = CASES[case](96)
    check(with_gradient(WRAPPERS[wrapper](fn)), args)


def test_random_draws_stay_whole_and_do_not_change():
    def fn(x):
        weights = jax.nn.softmax(x @ x.T)
        return (
            jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, weights.shape), weights, 0) @ x
        ).sum()

    cutter, x = Cutter(smallest=2**13), normal(96, 2)
    cut = cutter.cut(jax.make_jaxpr(jax.grad(fn))(x))
    assert cutter.done
    assert_close(jax.jit(jax.extend.core.jaxpr_as_fun(cut))(x)[0], jax.jit(jax.grad(fn))(x), 1e-4)


def test_a_label_out_of_range_means_what_it_did():
    def fn(x, rows):
        z = jnp.sin(x @ x.T)
        picked = [z.at[rows, rows % 3].get(mode=mode, fill_value=7.0) for mode in ("fill", "clip")]
        return picked, z.at[rows, 0].add(1, mode="drop").sum(1)

    check(fn, (normal(101, 2), jnp.array([0, -1, 100, 101, 500, -200, 3, 3])))


def test_sums_across_pieces_are_float32():
    def fn(x, w):
        z = x @ w
        return z.T @ x, lax.reduce_sum(z, [0])

    x, w = jnp.ones((1024, 1), jnp.bfloat16), jnp.ones((1, 2048), jnp.bfloat16)
    cutter = Cutter(smallest=2**20)
    cut = cutter.cut(jax.make_jaxpr(lambda x, w: fn(jnp.abs(x), w))(x, w))
    assert cutter.done[0].pieces > 256
    assert all((y == 1024).all() for y in jax.jit(jax.extend.core.jaxpr_as_fun(cut))(x, w))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize("how", ["rows", "flattened early", "flattened late", "time"])
def test_each_device_cuts_its_own_share(kind, how):
    def loss(x, w, y):
        x = jnp.sin(x)
        if how == "flattened early":
            x, y = x.reshape(-1, 2), y.ravel()
        z = x @ w
        if how == "flattened late":
            z, y = z.reshape(-1, 160), y.ravel()
        return by_label(z, y).mean()

    spec = P(None, "d") if how == "time" else P("d")
    types = (jax.sharding.AxisType.Auto if kind == "Auto" else jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), types)):
        shape = (1, 384) if how == "time" else (4, 96 + (how == "rows"))
        x, y = jax.device_put((normal(*shape, 2), np.ones(shape, "int32")), spec)
        fn = loss
        if kind == "Manual":
            mean = lambda *args: lax.pmean(loss(*args), "d")  # noqa: E731
            fn = jax.shard_map(jax.checkpoint(mean), in_specs=(spec, P(), spec), out_specs=P())
        check(jax.value_and_grad(fn, (0, 1)), (x, normal(2, 160), y), devices=4)


def test_a_region_may_reach_across_auto_axes():
    fn, args = CASES["contrastive"](101)
    with jax.set_mesh(jax.make_mesh((1,), ("d",))):
        check(
            with_gradient(jax.sharding.auto_axes(fn, out_sharding=P())), jax.device_put(args, P())
        )


@pytest.mark.long
def test_every_elementwise_function_has_a_rule():
    """One unknown primitive would keep a whole region from being cut."""
    functions = [
        getattr(module, name, None) for module in (jnp, lax, jax.nn) for name in NAMES[module]
    ]
    unknown, seen, x = set(), 0, jax.ShapeDtypeStruct((3, 5), "float32")
    for fn, count in itertools.product(functions, (1, 2)):
        try:
            if jax.eval_shape(fn, *[x] * count) != x:
                continue
            program = jax.make_jaxpr(lambda *xs, fn=fn: (fn(*xs), jax.vjp(fn, *xs)[1](xs[0])))(
                *[x] * count
            )
        except (
            TypeError,
            ValueError,
            AssertionError,
            NotImplementedError,
        ):  # It takes other arguments.
            continue
        unknown |= {
            e.primitive.name for e in flatten(program)[0].jaxpr.eqns if not axes.has_rule(e)
        }
        seen += 1
    assert not unknown and seen > 100


def test_a_piece_that_counts_rows_past_the_end_is_found(monkeypatch):
    monkeypatch.setattr(
        loop.Partition,
        "positions",
        lambda self, *args, real=loop.Partition.positions: (
            real(self, *args)[0],
            real(self, *args)[1] | True,
        ),
    )
    fn, args = CASES["kernel"](101)
    with pytest.raises(AssertionError, match="Not equal"):
        check(fn, args)
