"""A step has no more collectives than the same step in plain JAX, and the host does not wait."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from budgets.steps import HIDDEN, WIDTH
from jax import P

from gpu.compiling import array_on, compiled
from gpu.drawing import draw_step, learner_of, mesh_of, seeds

# The twin in plain JAX has none of these features.
PLAIN = {"dropout": False, "norm": False, "view": False, "microbatch": None, "atomic": False}
PLAIN |= {"gradients": 1, "depth": 3, "weight": None}
SHAPES = {"up": (HIDDEN, WIDTH), "up_bias": (HIDDEN,), "down": (WIDTH, HIDDEN), "bias": (WIDTH,)}
TWINS = [
    ("unrolled", "auto", False),
    ("unrolled", "auto", True),
    ("layers", "auto", True),
    ("layers", "explicit", False),
    ("recurrent", "manual", False),
]


def spec_of(shape, is_sharded):
    return (
        P(*[None] * (len(shape) - 1), "d") if is_sharded and {WIDTH, HIDDEN} & set(shape) else P()
    )


def plain_step(case):
    """`budgets.steps.Learner`, written by hand."""

    def layer(x, p):
        hidden = jnp.sin(jnp.tanh(x @ p["up"].T + p["up_bias"][None]))
        return x + (jax.nn.softplus(hidden) @ p["down"].T + p["bias"][None]) / 4

    def net(params, x):
        if case.model == "layers":
            return jax.lax.scan(lambda x, p: (layer(x, p), None), x, params[0])[0]
        if case.model == "recurrent":
            x, means = jax.lax.scan(lambda x, _: (layer(x, params[0]), x.mean()), x, length=3)
            return x + means.mean()
        return functools.reduce(layer, params, x)

    def loss(params, x):
        mapped = jax.shard_map(net, in_specs=(P(), P("d")), out_specs=P("d"))
        return jnp.mean((mapped if case.axes == "manual" else net)(params, x) ** 2)

    def step(params, momentum, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        momentum = optax.tree.add_scale(grads, 0.9, momentum)
        return optax.tree.add_scale(params, -0.1, momentum), momentum, value

    return step


@pytest.mark.parametrize(("model", "axes", "is_sharded"), TWINS)
def test_collectives_are_those_of_plain_jax(model, axes, is_sharded):
    def rule(_, cell):
        return spec_of(cell.shape, is_sharded)

    def array(shape):
        shape = (case.depth, *shape) if model == "layers" else shape
        return array_on(spec_of(shape, is_sharded), *shape)

    case = draw_step(0, model=model, axes=axes, **PLAIN)
    with mesh_of(case):
        learner, x = learner_of(case, rule)
        ours = compiled(learner._train, x)
        params = [{name: array(shape) for name, shape in SHAPES.items()}]
        params *= case.depth if model == "unrolled" else 1
        specs = jax.tree.map(lambda p: p.sharding, params)
        options = {"jit": jax.jit, "donate_argnums": (0, 1), "out_shardings": (specs, specs, None)}
        theirs = compiled(plain_step(case), params, params, x, **options)
    assert ours.collectives and ours.collectives <= theirs.collectives
    assert ours.host_waits == theirs.host_waits == 0


EVERYTHING = {"dropout": True, "norm": True, "view": True, "microbatch": 128, "gradients": 1}
EVERYTHING |= {"weight": "SpectralNorm", "mode": "view"}
STEPS = [
    EVERYTHING | {"model": "layers", "axes": None},
    EVERYTHING | {"model": "recurrent", "axes": "manual"},
]


@pytest.mark.parametrize(("seed", "fixed"), seeds(STEPS, 24))
def test_the_host_does_not_wait(seed, fixed):
    case = draw_step(seed, atomic=False, **fixed)
    with mesh_of(case):
        learner, x = learner_of(case)
        made = compiled(learner._train, x)
    assert made.host_waits == 0, case
    assert bool(made.collectives) == bool(case.axes), case
