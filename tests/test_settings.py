"""A day's work under each of JAX's checking flags gives what it gives without them."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_close, in_new_process, normal, state_of

import cellax as cx


class Learner(cx.Module):
    def __init__(self):
        rng = cx.Rng(0)
        self.layers = cx.LayerScan(lambda: cx.nn.Linear(2, 2, rng=rng), 4, remat=2)
        self.norm, self.drop = cx.nn.BatchNorm(2), cx.nn.Dropout(0.2, rng=rng)
        self.moments, self.range = cx.Normalize("meanstd", shape=2, rate=None), cx.Normalize("perc")
        tx = cx.apply_if_finite(optax.sgd(0.1, 0.9))
        self.opt = cx.Optimizer(self.layers, tx, loss_scale=True)
        self.slow = cx.SlowModel(self.layers, rate=lambda n: 0.5, every=2)
        self.seen = cx.State(0, merge="sum")

    def loss(self, x):
        y = self.drop(self.norm(self.layers(x), train=True), train=True)
        return jnp.mean(y**2), (y, jnp.int32(1))

    @cx.jit
    @cx.atomic
    def train(self, x):
        self.moments.update(x), self.range.update(x), self.slow.update()
        return self.opt.minimize(self.loss, x, has_aux=True, microbatch=3)

    def evaluate(self, x):
        self.seen.addupdate(1)
        scratch = cx.Cell(self.norm(x, train=True))
        return self.layers[1:](scratch[...])


def day(x, file):
    learner = cx.lazy(Learner)
    (loss, _), verdict = learner.train(x)
    cx.save(file, learner), cx.load(file, learner)
    batches = x.reshape(2, 3, 2)
    mean = cx.smap(learner.evaluate, reduce="mean")(batches)
    return loss, verdict.ok, mean, state_of(learner)


@functools.cache
def plain_day(file):
    return day(normal(6, 2), file)


SETTINGS = {
    "checking_leaks": jax.checking_leaks,
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "disable_jit": jax.disable_jit,
    "a mesh of one": lambda: jax.set_mesh(jax.make_mesh((1,), ("d",))),
}


@pytest.mark.long
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_day_under_a_setting(setting, tmp_path_factory):
    file = tmp_path_factory.getbasetemp() / "day"
    with SETTINGS[setting]():
        results = day(normal(6, 2), file)
    assert_close(results, plain_day(file), 1e-4)


def test_first_use_under_settings_that_the_check_of_jax_must_not_mind():
    code = "assert cx.grad(lambda x: x * x)(jax.device_put(3.0)).item() == 6"
    in_new_process(code, JAX_DISABLE_JIT="1", JAX_CHECK_TRACER_LEAKS="1")


def test_slots_on_a_mesh_of_one_device():
    def make():
        net = cx.nn.Linear(2, 2, rng=cx.Rng(0))
        return net, cx.Optimizer(net, optax.adam(0.1))

    with jax.set_mesh(jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))):
        net, opt = cx.create_sharded(make, lambda path, cell: jax.P("d"))
        opt.minimize(lambda: net(jnp.ones(2)).sum())
    assert opt.state[0].count[...] == 1
