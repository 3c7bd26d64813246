"""Which calls share a trace, when traces go, and lowering ahead of a call."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from support import Bag, compiles

import cellax as cx


def linear(width=2):
    return cx.nn.Linear(width, width, rng=cx.Rng(0))


@pytest.mark.parametrize("clear", [lambda step: step.clear_cache(), lambda _: jax.clear_caches()])
def test_clearing_drops_the_traces_and_resets_their_count(clear):
    answer, model = [1], linear()
    step = cx.jit(lambda model: jnp.int32(answer[0]), max_traces=1)
    step(model)
    answer[0] = 2
    assert step(model) == 1
    clear(step)
    assert not model._cx_derived.traces and step(model) == 2


def test_clearing_jaxs_caches_frees_the_shared_executables():
    cx.jit(lambda x: x * 77)(x := jnp.ones(2))
    jax.clear_caches()
    with compiles() as seen:
        cx.jit(lambda x: x * 77)(x)
    assert len(seen) == 1


def test_like_snapshots_share_a_trace_and_give_their_own_values():
    model, call = (
        Bag(layer=linear(), gain=2),
        cx.jit(lambda m, x: m.gain * m.layer(x), max_traces=1),
    )
    for bias in 1.0, 5.0:
        model.layer.bias[...] = bias
        assert call(cx.read(model), jnp.zeros(2)).tolist() == [2 * bias] * 2
    with pytest.raises(RuntimeError, match="new trace"):
        call(cx.read(Bag(layer=linear(), gain=3)), jnp.zeros(2))


def test_a_function_may_still_look_at_the_values_of_a_snapshot():
    ones = cx.jit(lambda m: jnp.ones(int(m.length)))
    assert [len(ones(cx.read(Bag(length=cx.State(n))))) for n in (2, 3)] == [2, 3]


def test_a_module_that_is_passed_and_returned_is_freed():
    kept, model = linear(), linear()
    step = cx.jit(lambda kept, model: (model.bias.addupdate(1), model)[1])
    assert step(kept, model) is model is step(kept, model)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


class Learner(cx.Module):
    def __init__(self, width):
        self.net = linear(width)
        self.opt = cx.Optimizer(self.net, optax.adam(0.1))

    @cx.jit(static_argnames="calls_back")
    def train(self, x, calls_back=False):
        if calls_back:
            jax.debug.callback(lambda: None)
        return self.opt.minimize(lambda: jnp.sum(jnp.tanh(self.net(x)) @ self.net.weight[...]))


@pytest.mark.parametrize(("width", "calls_back"), [(11, False), (12, True)])
@pytest.mark.parametrize("abstract", [False, True])
def test_after_lowering_and_compiling_the_step_compiles_nothing(width, calls_back, abstract):
    width += 2 * abstract  # So that no other case has compiled it.
    learner, twin, x = Learner(width), Learner(width), jnp.ones((3, width))
    given = jax.ShapeDtypeStruct(x.shape, x.dtype) if abstract else x
    lowered = Learner.train.lower(learner, given, calls_back=calls_back)
    compiled = lowered.compile()
    assert "dot_general" in lowered.as_text() and compiled.cost_analysis()["flops"] > 0
    assert compiled.memory_analysis().alias_size_in_bytes >= 3 * 4 * width**2
    with compiles() as seen:
        first = compiled(learner, x, calls_back=calls_back)
        second = learner.train(np.asarray(x), calls_back=calls_back)
    assert not seen and [first, second] == [twin.train(x), twin.train(x)]
    with pytest.raises(TypeError, match="compiled for other arguments of train"):
        compiled(learner, x[:2], calls_back=calls_back)


def test_lowering_a_lazy_sharded_model_gives_it_no_values():
    with jax.set_mesh(jax.make_mesh((8,), ("d",), (jax.sharding.AxisType.Auto,))):
        learner = cx.lazy(lambda: Learner(2**16), lambda *_: P("d"))
        x = jax.ShapeDtypeStruct((8, 2**16), "f4", sharding=P("d"))
        figures = Learner.train.lower(learner, x).compile().memory_analysis()
    assert figures.argument_size_in_bytes == pytest.approx(3 * 4 * 2**32 / 8, rel=1e-3)


def test_a_shape_is_no_argument_of_a_call():
    total = cx.State(1.0)
    with pytest.raises(TypeError, match="ShapeDtypeStruct"):
        cx.jit(total.addupdate)(jax.ShapeDtypeStruct((), "f4"))
    assert total[...] == 1


def test_compiler_options_reach_xla_and_keep_executables_apart():
    x, options = jnp.ones(3), {"xla_embed_ir_in_executable": True}
    cx.jit(lambda x: x * 78)(x)
    with compiles() as seen:
        y = cx.jit(lambda x: x * 78, compiler_options=options)(x)
    assert len(seen) == 1 and y[0] == 78
    with pytest.raises(Exception, match="no_such_flag"):
        cx.jit(lambda x: x * 78, compiler_options={"no_such_flag": True})(x)
