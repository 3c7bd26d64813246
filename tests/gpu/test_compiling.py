"""The counts of `compiling.py`, on programs in plain JAX whose answers are known."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from gpu.compiling import array_on, compiled, on_gpus

WAITS = {
    "no branch": (jnp.sin, 0),
    "a scan": (lambda x: lax.scan(lambda x, _: (jnp.sin(x), None), x, length=9)[0], 0),
    "a while": (lambda x: lax.while_loop(lambda x: x[0] < 9, jnp.exp, x), 1),
    "a branch": (lambda x: lax.cond(x[0] > 0, WAITS["a scan"][0], jnp.cos, x), 1),
}


@pytest.mark.parametrize(("fn", "waits"), WAITS.values(), ids=WAITS)
def test_host_waits(fn, waits):
    assert compiled(fn, array_on(on_gpus(), 512), jit=jax.jit).host_waits == waits


def test_kernels():
    def twice(x):
        return jnp.cos(lax.optimization_barrier(jnp.sin(x)))

    assert compiled(twice, array_on(on_gpus(), 512), jit=jax.jit).kernels == 2


@pytest.mark.parametrize("donated", [(), (0,)])
def test_copies_and_donation(donated):
    args = array_on(on_gpus(), 100, 64), array_on(on_gpus(), dtype="int32")
    made = compiled(lambda x, i: x.at[i].set(1), *args, jit=jax.jit, donate_argnums=donated)
    assert (made.copies, made.donated) == (([], 4 * 6400) if donated else ([6400], 0))


def test_collectives():
    made = compiled(jnp.sum, array_on(on_gpus(2, "d"), 512), jit=jax.jit)
    assert made.collectives == {"all-reduce": 1}
