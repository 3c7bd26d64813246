"""`jit(memory=)` on steps that fit only in pieces. `test_cutting.py` has the kinds of array."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_close, compiles, normal, state_of

import cellax as cx

WORDS, MIB = 4096, 2**20
TOKENS = jax.random.randint(jax.random.key(0), (2, 129), 0, WORDS)  # The logits take 4 MiB.


class Model(cx.Module):
    def __init__(self):
        rng = cx.Rng(0)
        self.embed, self.head = cx.nn.Embed(WORDS, 4, rng=rng), cx.nn.Linear(4, WORDS, rng=rng)
        self.opt = cx.Optimizer([self.embed, self.head], optax.sgd(0.1))

    def logits(self, tokens):
        return self.head(self.embed(tokens))

    def loss(self, tokens):
        logits = self.logits(tokens)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def train(self, tokens):
        return self.opt.minimize(self.loss, tokens)


def refusal(fn, *args):
    with pytest.raises(ValueError, match="does not fit") as caught:
        cx.inspect(cx.jit(fn, memory=1000), *args)
    return str(caught.value)


def test_a_step_fits_in_half_its_logits_and_says_how():
    ours, theirs = Model(), Model()
    step = cx.jit(ours.train, memory=2 * MIB, max_traces=1)
    with compiles() as seen:
        loss = step(TOKENS)
    assert len(seen) <= 5
    assert_close((loss, state_of(ours)), (cx.jit(theirs.train)(TOKENS), state_of(theirs)))
    report = cx.inspect(step, TOKENS)
    assert step.lower(TOKENS).compile().memory_analysis().temp_size_in_bytes == report.temp_bytes
    assert report.temp_bytes <= 2 * MIB and "head" in report.summary()
    assert report.flops <= 1.1 * cx.inspect(theirs.train, TOKENS).flops
    cut = r"pieces along axis 1: float32\[2,129,4096\] at test_pieces\.py:\d+ in 'head'"
    assert re.search(cut, report.plan)


def test_it_needs_no_gradient_and_a_result_stays_whole():
    model = Model()
    likeliest = lambda tokens: model.logits(tokens).argmax(-1)  # noqa: E731
    assert (cx.jit(likeliest, memory=MIB)(TOKENS) == cx.jit(likeliest)(TOKENS)).all()
    assert "pieces" not in cx.inspect(cx.jit(model.logits, memory="1GB"), TOKENS).plan


@pytest.mark.long
@pytest.mark.parametrize("check", [None, jnp.isfinite])
def test_atomic_refuses_and_explain_finds_the_layer(check):
    model = Model()
    step = cx.jit(cx.atomic(model.train, check=check), memory=2 * MIB)
    assert step(TOKENS)[1].ok
    model.head.weight[7] = 3e38
    model.embed.weight[...] = 2.0
    before, (_, verdict) = state_of(model), step(TOKENS)
    assert not verdict.ok and verdict.explain(step, TOKENS).path == "head"
    assert_close(state_of(model), before, 0)
    with pytest.raises(ValueError, match="only if the outermost jit has the budget"):
        jax.jit(step)(TOKENS)


@pytest.mark.long
def test_the_least_budget_holds():
    model = Model()
    least = int(re.search(r"would is memory=(\d+)", refusal(model.train, TOKENS))[1])
    assert cx.inspect(cx.jit(model.train, memory=least), TOKENS).temp_bytes <= least < MIB


@pytest.mark.long
def test_what_cannot_be_cut_is_named_with_remedies_that_help():
    def loss(w, x):
        scores = jnp.einsum("btd,bsd->bts", x @ w, x)
        return jnp.linalg.slogdet(scores)[1].sum()

    w = normal(4, 4)
    one, several = (refusal(cx.grad(loss), w, normal(rows, 256, 4)) for rows in (1, 3))
    assert re.search(r"remain are float32\[1,256,256\] at test_pieces\.py:\d+ \(256 KiB\); ", one)
    assert "microbatch" not in one and "microbatch=" in several


def test_a_gradient_from_outside_keeps_custom_rules():
    @jax.custom_vjp
    def doubling(x):
        return x

    doubling.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    energy = lambda x: (jnp.tanh(doubling(x @ x.T)) @ x).mean()  # noqa: E731
    x = normal(512, 4)
    assert_close(cx.jit(jax.grad(energy), memory=MIB // 2)(x), jax.jit(jax.grad(energy))(x))
    with pytest.raises(ValueError, match="outermost"):
        jax.grad(cx.jit(energy, memory=1000))(x)
