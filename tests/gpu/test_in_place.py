"""A step donates each cell that it writes, and copies no buffer or stack to write a part of it."""

import jax
import jax.numpy as jnp
import optax
import pytest
from life import program
from support import Bag

import cellax as cx
from cellax.private_jax import internals
from gpu.compiling import array_on, compiled, lazy_on, on_gpus
from gpu.drawing import seeds, tree_of

MEMBERS, WIDTH = 64, 128


def check_donation(seed):
    everywhere = on_gpus(1 + seed % 2)
    tree, words = tree_of(seed, everywhere)
    made = compiled(program.step, tree, array_on(everywhere))
    # The one result that is no cell is the loss.
    assert made.results_in_place == made.results - 1, f"A cell is not donated in {words}"
    assert made.host_waits == 0, words


@pytest.mark.parametrize("seed", [seed for seed, _ in seeds([{}] * 5, 24)])
def test_every_written_cell_is_donated(seed):
    check_donation(seed)


def test_the_search_catches_a_step_that_does_not_donate(monkeypatch):
    monkeypatch.setattr(internals, "checks_values", lambda: True)
    with pytest.raises(AssertionError, match="is not donated"):
        check_donation(0)


def by_columns(count, factory):
    """Every cell that has columns is split along them."""

    def rule(_, cell):
        has_columns = cell.ndim > 1 and cell.shape[-1] == WIDTH
        return on_gpus(count, *[None] * (cell.ndim - 1), "d") if has_columns else on_gpus(count)

    return cx.lazy(factory, rule)


def assert_in_place(made, cell, count):
    entries = cell.size // count
    assert max(made.copies, default=0) < entries / 4
    assert made.temporaries < entries * cell.dtype.itemsize / 4
    assert made.donated >= entries * cell.dtype.itemsize


@pytest.mark.parametrize(
    ("count", "check", "dtype", "samples_first"),
    [(1, None, "f4", False), (1, jnp.isfinite, "u1", True), (2, None, "f4", True)],
)
def test_a_replay_buffer_under_atomic_is_not_copied(count, check, dtype, samples_first):
    def build():
        buffer = cx.State(jnp.zeros((20_000, WIDTH), dtype))
        return Bag(buffer=buffer, size=cx.State(0), rng=cx.Rng(0), w=cx.Param(jnp.ones(WIDTH)))

    def sample():
        return agent.buffer[jax.random.randint(agent.rng(), (16,), 0, agent.size[...])]

    def step(row):
        batch = sample() if samples_first else None
        agent.buffer[agent.size[...] % len(agent.buffer)] = row
        agent.size.addupdate(1)
        batch = batch if samples_first else sample()
        agent.w.addupdate(batch.mean(0))
        return batch.mean()

    agent = by_columns(count, build)
    made = compiled(cx.atomic(step, check=check), array_on(on_gpus(count), WIDTH, dtype=dtype))
    assert_in_place(made, agent.buffer, count)
    assert made.host_waits == 0


@pytest.mark.parametrize("count", [1, 2])
def test_the_step_of_one_member_copies_no_stack(count):
    def learner():
        w = cx.Param(jnp.ones((WIDTH, WIDTH)))
        return Bag(w=w, opt=cx.Optimizer(w, optax.adam(0.1)))

    def step(i):
        member = population[i]
        return member.opt.minimize(lambda: jnp.sum(jnp.tanh(member.w[...]) ** 2))

    population = by_columns(count, lambda: cx.Stack(learner, MEMBERS))
    made = compiled(step, array_on(on_gpus(count), dtype="int32"))
    assert_in_place(made, cx.cells(population)["w"], count)
    assert made.host_waits == 0


class Attending(cx.Module):
    def __init__(self):
        self.gain, self.cache = cx.Param(jnp.ones(WIDTH)), cx.State(jnp.zeros((1024, WIDTH)))

    def __call__(self, x, position):
        self.cache[position] = x * self.gain[...]
        return x + jax.nn.softmax(self.cache[...] @ x) @ self.cache[...]


@pytest.mark.parametrize("count", [1, 2])
def test_decoding_copies_no_stack_of_caches(count):
    layers = by_columns(count, lambda: cx.LayerScan(Attending, MEMBERS))
    args = array_on(on_gpus(count), WIDTH), array_on(on_gpus(count), dtype="int32")
    made = compiled(layers, *args)
    assert_in_place(made, cx.cells(layers)["cache"], count)
    assert made.host_waits == 0


def test_without_donation_a_buffer_is_copied():
    buffer = lazy_on(on_gpus(), lambda: cx.State(jnp.zeros((1024, WIDTH))))
    made = compiled(lambda i: buffer.set(1, i), array_on(on_gpus(), dtype="int32"), donate=False)
    assert (made.copies, made.donated) == ([buffer.size], 0)
