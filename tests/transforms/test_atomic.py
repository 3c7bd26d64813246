import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from samples import SAMPLES, Noisy, X, build
from support import Bag, assert_close, bytes_of, normal, state_of

import cellax as cx

BAD = X.at[1, 1].set(jnp.nan)


class Learner(cx.Module):
    def __init__(self, seed=0):
        self.net = Noisy(cx.Rng(seed))
        self.slow, self.norm = cx.SlowModel(self.net, rate=0.5, every=2), cx.Normalize("meanstd")
        self.opt = cx.Optimizer(self.net, optax.sgd(0.1, 0.9))
        self.attempts = cx.State(0, rollback=False)

    def train(self, x):
        self.attempts.addupdate(1)
        self.norm.update(x)
        loss = self.opt.minimize(lambda: jnp.mean(self.net(x) ** 2))
        self.slow.update()
        return loss


@pytest.mark.sampled(2)
@pytest.mark.parametrize("check", [None, jnp.isfinite])
@pytest.mark.parametrize("outer", [lambda f: f, cx.jit, jax.jit, cx.checkpoint])
def test_a_nan_batch_changes_only_what_is_never_rolled_back(outer, check):
    m, twin = Learner(), Learner()
    step, before = outer(cx.atomic(m.train, check=check)), bytes_of(m)
    loss, verdict = step(BAD)
    assert jnp.isnan(loss) and not verdict and verdict.ok.dtype == bool
    assert {path for path, raw in bytes_of(m).items() if raw != before[path]} == {
        "attempts",
        "net.drop.rng",
    }
    assert any(
        name.startswith("BatchNorm.running_mean (created at") for name in verdict.culprits()
    ) == (check is None)
    twin.net.drop.rng(), twin.attempts.addupdate(1)
    loss, verdict = step(X)
    assert verdict.ok and verdict.culprits() == []
    assert_close((loss, state_of(m)), (cx.jit(twin.train)(X), state_of(twin)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("check", [None, lambda _: True])
@pytest.mark.parametrize("sample", SAMPLES)
def test_an_accepted_step_equals_the_plain_one_with_its_gradient(sample, check):
    m, twin = build(sample), build(sample)
    ours = cx.jit(cx.value_and_grad(lambda x: cx.atomic(m, check=check)(x)[0].sum()))(X)
    assert_close(
        (ours, state_of(m)),
        (cx.jit(cx.value_and_grad(lambda x: twin(x).sum()))(X), state_of(twin)),
        1e-4,
    )


def test_only_a_finite_entry_that_turns_non_finite_counts():
    mask, z = cx.State(jnp.array([-jnp.inf, 0, jnp.nan])), cx.Cell(1j)
    assert cx.atomic(mask.addupdate)(1.0)[1].ok and mask[1] == 1
    assert not cx.atomic(mask.set)(jnp.inf, 1)[1].ok and mask[1] == 1
    assert not cx.atomic(z.set)(complex(0, np.inf))[1].ok
    assert cx.atomic(lambda: jnp.nan)()[1].ok


def test_check_alone_decides():
    c = cx.Cell(0.0)
    step = cx.atomic(lambda x, accept: (c.set(x), accept)[1], check=lambda accept: accept)
    assert not step(1.0, False)[1].ok and c[...] == 0
    assert step(jnp.nan, True)[1].ok and jnp.isnan(c[...])
    for answer in (1.0, jnp.ones(2, bool), None):
        with pytest.raises(TypeError, match="one bool"):
            step(2.0, answer)


def test_nested_verdicts():
    inner, outer = cx.Cell(0.0), cx.Cell(0.0)

    @cx.jit
    @cx.atomic
    def step(a, b):
        outer.addupdate(a)
        return cx.atomic(inner.addupdate)(b)[1].ok

    results = [step(a, b) for a, b in ((1.0, np.nan), (np.nan, 10.0), (100.0, 1000.0))]
    assert [(bool(a), bool(b)) for a, b in results] == [(False, True), (True, False), (True, True)]
    assert (outer[...], inner[...]) == (101, 1000)


@pytest.mark.parametrize("scan", [cx.scan, jax.lax.scan])
def test_under_scan(scan):
    m = Bag(total=cx.State(0.0), other=cx.State(0.0))
    step = cx.atomic(lambda x: (m.other.addupdate(1), m.total.addupdate(x)))
    verdicts = scan(lambda _, x: (None, step(x)[1]), None, jnp.array([1, np.nan, 2]))[1]
    assert verdicts.ok.tolist() == [True, False, True] and (m.total[...], m.other[...]) == (3, 2)
    assert [name.split()[0] for name in verdicts.culprits()] == ["Bag.total"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mapper", [cx.vmap, functools.partial(cx.smap, batch_size=2), cx.lmap])
def test_each_member_of_a_map_has_its_own_verdict(mapper):
    members, xs = [Learner(seed) for seed in range(3)], jnp.stack([X, BAD, 2 * X])
    stack, step = cx.Stack.of(members), cx.jit(cx.atomic(Learner.train))
    verdict = mapper(step)(stack, xs)[1]
    assert (
        verdict.ok.tolist()
        == [bool(step(m, x)[1]) for m, x in zip(members, xs, strict=True)]
        == [True, False, True]
    )
    assert_close(state_of(stack.unstack()), state_of(members))


def test_side_effects_happen_once_whatever_the_verdict():
    seen, c = [], cx.Cell(0.0)
    step = cx.jit(cx.atomic(lambda x: (jax.debug.callback(seen.append, x), c.set(x))))
    step(1.0), step(np.nan)
    jax.effects_barrier()
    assert len(seen) == 2


def test_the_state_is_not_copied():
    params = {str(i): cx.Param(jnp.ones((512, 512))) for i in range(8)}
    opt, grads = cx.Optimizer(params, optax.adam(0.1)), dict.fromkeys(params, normal(512, 512))
    guarded = cx.Optimizer(params, optax.apply_if_finite(optax.adam(0.1), 9))
    checked = cx.atomic(cx.jit(lambda g: (opt.update(g), g["0"][0, 0])[1]), check=jnp.isfinite)
    assert cx.inspect(checked, grads).temp_bytes < 512 * 512 * 4
    assert (
        cx.inspect(cx.atomic(opt.update), grads).temp_bytes
        <= cx.inspect(guarded.update, grads).temp_bytes
    )


def half_loss(w, factor):
    return (w[...].astype(jnp.float16) * jnp.float16(1e-4)).astype(jnp.float32) * factor


def test_loss_scaling_keeps_small_float16_gradients():
    moved = []
    for loss_scale in (False, True):
        w = cx.Param(1.0)
        loss = cx.Optimizer(w, optax.sgd(1e8), loss_scale=loss_scale).minimize(half_loss, w, 1e-4)
        moved.append(1 - w[...])
    assert moved == [0, pytest.approx(1, rel=1e-2)] and loss == pytest.approx(1e-8, rel=1e-2)


@pytest.mark.parametrize("microbatch", [None, 1])
def test_an_overflow_skips_the_update_and_halves_the_scale(microbatch):
    w = cx.Param(1.0)
    opt = cx.Optimizer(w, optax.adam(0.1), loss_scale=True)
    step = cx.jit(
        lambda x: opt.minimize(lambda x: half_loss(w, x.mean()), x, microbatch=microbatch)
    )
    before = bytes_of([w, opt.state])
    step(jnp.full(2, 5.0))
    assert bytes_of([w, opt.state]) == before and opt.loss_scale.scale[...] == 2**14
    step(jnp.ones(2))
    assert w[...] == pytest.approx(0.9, abs=1e-3)
    cx.scan(lambda *_: (None, step(jnp.full(2, 1e-3))), None, length=2000)
    assert opt.loss_scale.scale[...] == 2**15
    cx.scan(lambda *_: (None, step(jnp.full(2, np.nan))), None, length=200)
    assert opt.loss_scale.scale[...] == 1


def test_a_refused_step_still_lowers_the_scale():
    w, last = cx.Param(1.0), cx.State(0.0)
    opt = cx.Optimizer(w, optax.sgd(0.1), loss_scale=True)
    assert not cx.atomic(lambda: last.set(opt.minimize(half_loss, w, np.inf)))()[1].ok
    assert (w[...], last[...], opt.loss_scale.scale[...]) == (1, 0, 2**14)


@pytest.mark.parametrize("idle", [0.0, 1e-20])
def test_the_scale_stays_finite(idle):
    w = cx.Param(1.0)
    opt = cx.Optimizer(w, optax.sgd(0.1), loss_scale=True)
    dtype = jnp.float32 if idle else jnp.float16
    cx.scan(
        lambda *_: (None, opt.minimize(lambda: idle * w[...].astype(dtype))), None, length=10**6
    )
    opt.minimize(lambda: w[...].astype(dtype))
    assert opt.loss_scale.scale[...] <= 2**24 and w[...] == pytest.approx(0.9)
