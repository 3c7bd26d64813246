"""The module paths on traced and compiled operations."""

import gc
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.extend.core import jaxprs_in_params
from support import Bag

import cellax as cx
from cellax.private_jax.internals import params_of
from cellax.program.trace import trace_call
from cellax.trees.calls import CallStack


class Wave(cx.Module):
    def __init__(self):
        self.gain = cx.Param(jnp.ones(2))

    def __call__(self, x):
        return jnp.sin(x * self.gain[...])


class Block(cx.Module):
    def __init__(self):
        self.mlp = Wave()

    def __call__(self, x):
        return x + self.mlp(x)


class Jitted(Wave):
    @cx.jit
    def __call__(self, x):
        return super().__call__(x)


class Runner(Bag):
    def run(self, fn):
        return fn(self, jnp.ones(2))


def places_of_sines(jaxpr, outer):
    for eqn in jaxpr.eqns:
        place = outer.at(eqn)
        if eqn.primitive.name == "sin":
            yield place
        for inner in jaxprs_in_params(params_of(eqn)):
            yield from places_of_sines(inner, place)


def paths_of_sines(fn, *args):
    jaxpr = trace_call(fn, args, {})[0].jaxpr.jaxpr
    return {place.path({}) for place in places_of_sines(jaxpr, CallStack())}


@pytest.mark.parametrize(
    ("use", "path"),
    [
        (lambda m, x: m.net["b"][1](x), "net.b.1.mlp"),
        (lambda m, x: m.tied(x), "net.b.0.mlp"),
        (lambda m, x: m.blocks(x), "blocks.mlp"),
        (lambda m, x: m.blocks[1:][2](x), "blocks.3.mlp"),
        (lambda m, x: m.blocks.unstack()[1](x), "blocks.1.mlp"),
        (lambda m, x: m.blocks[x[0].astype(int)](x), "blocks.mlp"),
        (lambda m, x: cx.vmap(lambda block: block(x))(m.blocks), "blocks.mlp"),
        (lambda m, x: cx.view(m.net, dtype=jnp.bfloat16)["b"][1](x), "net.b.1.mlp"),
        (lambda m, x: jax.grad(lambda b: b(x).sum())(cx.read(m.net["b"][1])), "net.b.1.mlp"),
        (lambda m, x: cx.atomic(lambda: jax.jit(cx.read(m.tied))(x))(), "net.b.0.mlp"),
        (lambda m, x: m.opt.minimize(lambda: m.blocks(x).sum()), "blocks.mlp"),
        (lambda m, x: m.stranger()(x), "Block.mlp"),
        (lambda m, x: jnp.sin(x), ""),
    ],
)
def test_a_path_starts_at_the_outermost_module(use, path):
    net, stranger = {"b": [Block(), Block()]}, Block()
    blocks = cx.LayerScan(Block, 5, remat=2)
    opt = cx.Optimizer(blocks, optax.sgd(0.1))
    runner = Runner(
        net=net, tied=net["b"][0].mlp, blocks=blocks, opt=opt, stranger=lambda: stranger
    )
    assert paths_of_sines(runner.run, use) == {path}


def test_a_cached_trace_has_the_path_of_each_caller():
    inner = Jitted()
    assert paths_of_sines(inner, jnp.ones(2)) == {""}
    assert paths_of_sines(Runner(a=inner).run, lambda m, x: m.a(x)) == {"a"}
    assert paths_of_sines(Runner(b=[inner]).run, lambda m, x: cx.atomic(m.b[0])(x)) == {"b.0"}


def test_compiled_operations_show_their_paths():
    class Net(cx.Module):
        def __init__(self):
            self.blocks = [Block(), Block()]

        @cx.jit
        def __call__(self, x):
            return self.blocks[1](x)

    assert "Net/blocks.1/mlp/sin" in Net.__call__.lower(Net(), jnp.ones(2)).compile().as_text()


def test_a_label_keeps_no_module_alive():
    block = Block()
    program, dropped = trace_call(block, (jnp.ones(2),), {})[0], weakref.ref(block.mlp)
    del block
    gc.collect()
    assert dropped() is None
    assert [place.cls for place in places_of_sines(program.jaxpr.jaxpr, CallStack())] == [Wave]


def test_methods_keep_their_signatures_and_stay_apart():
    class Two(cx.Module):
        def __call__(self, x):
            return x

        def other(self, x):
            return -x

    two = Two()
    for wrong in two, two.other:
        with pytest.raises(TypeError, match=r"takes \(x\)"):
            cx.scan(wrong, 0.0, length=2)
    assert cx.util.HashableFunction(two.other, ()) != cx.util.HashableFunction(two.__call__, ())
