import re

import jax
import jax.numpy as jnp
import pytest
from support import bytes_of, compiles, normal, temp_bytes

import cellax as cx


class Block(cx.Module):
    def __init__(self):
        self.w, self.idle = cx.Param(jnp.ones(3)), cx.Param(0.0)
        self.mean, self.rows, self.calls = cx.State(0.0), cx.State(jnp.zeros((2, 3))), cx.State(0)

    def __call__(self, x):
        y = x * self.w[...]
        self.mean[...] = y.mean()
        self.rows[1] = y
        self.calls.addupdate(1)
        return y


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda f: f,
        cx.jit,
        cx.checkpoint,
        lambda f: jax.jit(lambda x: f(x)),
        lambda f: cx.grad(lambda x: f(x).sum()),
        lambda f: lambda x: cx.scan(lambda c, _: (f(c), None), x, length=2),
        lambda f: lambda x: jax.lax.while_loop(lambda c: c[0] < 0, lambda c: f(c), x),
    ],
)
def test_accesses_are_told_apart_at_any_depth_and_nothing_runs(wrapper):
    m, x = Block(), jnp.ones(3)
    before = bytes_of(m)
    with compiles() as seen:
        report = cx.inspect(wrapper(m), x)
    assert (report.reads, set(report.writes), report.accumulates) == (
        [m.w],
        {m.mean, m.rows},
        [m.calls],
    )
    assert "<- Block.w[...]" in str(report) and "Block.mean[...] <-" in str(report)
    assert not seen and bytes_of(m) == before


def test_the_program_names_each_access():
    calls, blocks = cx.State(0), [Block(), Block()]

    def f(x, extra, *, train):
        calls.addupdate(extra["step"][...])
        return blocks[1](blocks[0](x)) if train else x

    text = str(cx.inspect(f, jnp.ones(3), {"step": cx.State(1)}, train=True))
    for line in (
        r"\w <- Block.w\[\.\.\.\]",
        r"Block.mean#2\[\.\.\.\] <- \w",
        r"calls\[\.\.\.\] \+= \w",
        r"Block.rows\[\w\] <- \w",
        r"\w <- extra\['step'\]\[\.\.\.\]",
    ):
        assert re.search(rf"^ +{line}$", text, re.MULTILINE), (line, text)


def test_temp_bytes_is_xlas_figure():
    a = normal(256, 256)
    w = cx.Param(a)
    expected = temp_bytes(lambda w, x: jnp.tanh(x @ w) @ w, a, a)
    report = cx.inspect(lambda x: w.swap(jnp.tanh(x @ w[...]) @ w[...]), a)
    assert report.temp_bytes >= a.nbytes and (w[...] == a).all()
    assert cx.inspect(lambda x: jnp.tanh(x @ w[...]) @ w[...], a).temp_bytes == expected > 0
