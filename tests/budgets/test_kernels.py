"""`jit(memory=)` keeps the results of a costly kernel if it can, and recomputes them if it must."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from kernels import by_blocks, foreign
from support import assert_close, normal

import cellax as cx
from cellax.memory.attempt import Attempt, attempting
from cellax.program.primitives import all_equations

DEPTH, X = 4, normal(256, 32)
WEIGHTS = [
    (normal(32, 64, seed=i) / 8, normal(64, 32) / 8, normal(32, 32) / 8) for i in range(DEPTH)
]


def sine_and_cosine(x, w, outputs):
    return [jnp.sin(x @ w), jnp.cos(x @ w)][:outputs]


def pallas(x, w, outputs, **options):
    fn = functools.partial(sine_and_cosine, outputs=outputs)
    return by_blocks(fn, x, w, outputs, interpret=True, **options)


def estimated(flops):
    estimate = pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=0)
    return functools.partial(pallas, cost_estimate=estimate)


def with_rule(kernel, calls_itself=False):
    """`sin(x @ w)`. As in flash attention, the rule saves a second result of the kernel."""
    f = jax.custom_vjp(lambda x, w: kernel(x, w, 1)[0])

    def forward(x, w):
        y, cosine = (f(x, w), jnp.cos(x @ w)) if calls_itself else kernel(x, w, 2)
        return y, (x, w, cosine)

    f.defvjp(forward, lambda r, g: ((g * r[2]) @ r[1].T, r[0].T @ (g * r[2])))
    return f


def loss(f, weights, scanned=False):
    def layer(x, w):
        return x + jnp.sin(f(jnp.sin(x @ w[0]) @ w[1], w[2])), None

    if scanned:
        x = cx.scan(layer, X, jax.tree.map(lambda *ws: jnp.stack(ws), *weights))[0]
    else:
        x = functools.reduce(lambda x, w: layer(x, w)[0], weights, X)
    return jnp.mean(x**2)


def kernels_in(program):
    names = [eqn.primitive.name for eqn in all_equations(program.jaxpr)]
    return names.count("pallas_call") + names.count("ffi_call")


def planned(f, share, scanned=False):
    """The gradient under the plan for a share of its estimated memory. It compiles nothing."""

    def traced(target):
        with attempting(attempt := Attempt(target, may_nest=False)):
            program = jax.make_jaxpr(cx.grad(lambda w: loss(f, w, scanned)))(WEIGHTS)
        return program, attempt.chosen[0].size

    return traced(share * traced(float("inf"))[1])[0]


RULES = {
    "estimated": with_rule(estimated(10**9)),
    "unknown": with_rule(foreign),
    "a rule that calls its function": with_rule(foreign, calls_itself=True),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("f", RULES.values(), ids=RULES)
def test_a_costly_kernel_runs_once_while_products_are_recomputed(f, scanned):
    program, whole = planned(f, 0.6, scanned), planned(f, 1, scanned)
    assert str(program).count("dot_general") > str(whole).count("dot_general")
    assert kernels_in(program) == kernels_in(whole) == (1 if scanned else DEPTH)


def test_a_kernel_is_recomputed_if_it_is_cheap_or_nothing_else_fits():
    assert kernels_in(planned(with_rule(estimated(1)), 0.6)) > DEPTH
    assert kernels_in(planned(with_rule(foreign), 0)) > DEPTH


def test_a_step_that_keeps_its_kernels_fits_and_has_the_same_gradient():
    gradient = cx.grad(lambda weights: loss(RULES["estimated"], weights))
    budget = int(0.75 * cx.inspect(gradient, WEIGHTS).temp_bytes)
    step = cx.jit(gradient, memory=budget)
    report = cx.inspect(step, WEIGHTS)
    assert report.temp_bytes <= budget and report.flops // 10**9 == DEPTH
    assert re.search(r"keeping \d+ of \d+ products and kernels", report.plan)
    expected = jax.jit(jax.grad(lambda weights: loss(lambda x, w: jnp.sin(x @ w), weights)))
    assert_close(step(WEIGHTS), expected(WEIGHTS), 1e-4)
