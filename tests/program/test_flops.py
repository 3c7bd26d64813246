"""The count of FLOPs, against XLA's own and against sums on paper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from kernels import ROWS, by_blocks, foreign, product, without_cudnn

import cellax as cx
from cellax.program.flops import count_flops, counted_equations

X, W = jnp.ones((8, 16)), jnp.ones((16, 16))
ONE = 2 * 8 * 16 * 16


def flops(fn, *args):
    return count_flops(jax.make_jaxpr(fn)(*args))


def convolution(x, kernel, stride=1, **options):
    return lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", **options)


@pytest.mark.parametrize(
    ("fn", "left", "right"),
    [
        (jnp.matmul, (3, 5, 7), (3, 7, 2)),
        (lambda a, b: jnp.einsum("abc,cbd->da", a, b), (3, 5, 7), (7, 5, 2)),
        (convolution, (2, 3, 9, 8), (5, 3, 3, 2)),
        (lambda x, k: convolution(x, k, 2, feature_group_count=2), (2, 4, 9, 8), (6, 2, 3, 2)),
        (lambda x, k: convolution(x, k, rhs_dilation=(2, 1)), (2, 3, 9, 8), (5, 3, 3, 2)),
    ],
)
def test_a_product_counts_as_in_xla(fn, left, right):
    args = jnp.ones(left), jnp.ones(right)
    assert flops(fn, *args) == jax.jit(fn).lower(*args).cost_analysis()["flops"]


def test_the_gradient_of_a_strided_convolution_counts_no_zeros():
    def loss(x, kernel):
        return convolution(x, kernel, 2).sum()

    args = jnp.ones((2, 3, 8, 8)), jnp.ones((5, 3, 2, 2))
    assert flops(jax.value_and_grad(loss, (0, 1)), *args) == 3 * flops(loss, *args)


@jax.custom_vjp
def with_vjp(x):
    return x @ W


@jax.custom_jvp
def with_jvp(x):
    return x @ W


with_vjp.defvjp(lambda x: (x @ W, None), lambda _, g: (g @ W.T,))
with_jvp.defjvp(lambda xs, ts: (xs[0] @ W, ts[0] @ W))


def layer(x, _=None):
    return jnp.tanh(x @ W)


def steps(f, length):
    return lambda x: lax.scan(lambda x, _: (f(x), None), x, length=length)[0]


def on_four_devices(x):
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("d",))
    return jax.shard_map(layer, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(x)


PROGRAMS = {
    "no product": (jnp.sin, 0),
    "jit": (jax.jit(layer), 1),
    "checkpoint": (cx.checkpoint(layer), 1),
    "its gradient": (jax.value_and_grad(lambda x: cx.checkpoint(layer)(x).sum()), 3),
    "nested scans": (steps(steps(layer, 3), 5), 15),
    "cond": (lambda x: lax.cond(x[0, 0] > 0, layer, steps(layer, 2), x), 2),
    "while": (lambda x: lax.while_loop(lambda x: x[0, 0] > 0, layer, x), 1),
    "custom_vjp": (with_vjp, 1),
    "custom_jvp": (with_jvp, 1),
    "linear solve": (lambda x: lax.custom_linear_solve(lambda v: v @ W, x, lambda _, b: b @ W), 1),
    "shard_map": (on_four_devices, 1),
    "ragged": (lambda x: lax.ragged_dot(x, jnp.stack([W, W]), jnp.array([3, 5])), 1),
}


@pytest.mark.parametrize(("fn", "products"), PROGRAMS.values(), ids=PROGRAMS)
def test_inner_programs_count_as_often_as_they_run(fn, products):
    assert flops(fn, X) == products * ONE


def test_each_product_comes_with_the_equations_around_it():
    program = jax.make_jaxpr(lambda x: layer(steps(jax.jit(layer), 3)(x)))(X)
    found = [([e.primitive.name for e in c.around], c.flops) for c in counted_equations(program)]
    assert found == [(["scan", "jit"], 3 * ONE), ([], ONE)]


TALL = jnp.ones((4 * ROWS, 16))


@pytest.mark.parametrize(
    "transform", [lambda f: f, lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x, x]))]
)
def test_a_pallas_kernel_counts_its_whole_grid(transform):
    kernel, plain = transform(lambda x: by_blocks(product, x, W)), transform(lambda x: x @ W)
    assert flops(kernel, TALL) == flops(plain, TALL) > 0


def test_a_pallas_kernel_counts_its_own_estimate():
    estimate = pl.CostEstimate(flops=123, transcendentals=0, bytes_accessed=0)
    step = steps(lambda x: by_blocks(product, x, W, cost_estimate=estimate)[0], 2)
    assert flops(step, TALL) == 2 * 123


def while_positive(x, w):
    return [lax.while_loop(lambda x: x.sum() > 0, lambda x: x @ w, x)]


BLOCK = 2 * ROWS * 16 * 16
UNKNOWN = {
    "FFI": (lambda x: foreign(x, W), 0),
    "no product": (lambda x: by_blocks(lambda x, w: [x], x, W), 0),
    "while": (lambda x: by_blocks(while_positive, x, W), 4 * BLOCK),
    "traced grid": (lambda x: by_blocks(product, x, W, blocks=x.argmax()), BLOCK),
}


@pytest.mark.parametrize(("fn", "seen"), UNKNOWN.values(), ids=UNKNOWN)
def test_a_kernel_of_unknown_cost_counts_what_it_shows_or_else_a_guess(fn, seen):
    program = jax.make_jaxpr(steps(lambda x: fn(x)[0], 3))(TALL)
    assert count_flops(program) == 3 * seen
    assert [each.flops for each in counted_equations(program, lambda _: 10**9)] == [3 * 10**9]


MASKS = {
    "none": ({}, np.ones((32, 32))),
    "causal": ({"is_causal": True}, np.tri(32)),
    "window": ({"is_causal": True, "local_window_size": (4, 0)}, np.tri(32) - np.tri(32, k=-5)),
}


@pytest.mark.parametrize(("options", "seen"), MASKS.values(), ids=MASKS)
def test_cudnn_attention_counts_as_xlas_on_the_pairs_that_it_sees(options, seen):
    def total(implementation):
        return lambda q, kv: jax.nn.dot_product_attention(
            q, kv, kv, implementation=implementation, **options
        ).sum()

    args = jnp.ones((3, 32, 4, 8), "bfloat16"), jnp.ones((3, 32, 2, 8), "bfloat16")
    with without_cudnn():
        forward = flops(total("cudnn"), *args)
        both = flops(jax.value_and_grad(total("cudnn"), (0, 1)), *args)
    assert forward == flops(total("xla"), *args) * seen.mean()
    # Unlike XLA's, its backward pass computes the scores again, which is half a forward pass.
    assert (
        both == flops(jax.value_and_grad(total("xla"), (0, 1)), *args) * seen.mean() + forward / 2
    )
