"""`atomic` checks and restores only the rows that it wrote of a large cell, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import cellax as cx

SHAPE = (2048, 16)
PLACES = [
    lambda i: i,
    lambda i: -3,
    lambda i: slice(4, 9),
    lambda i: i + np.array([0, 1, 0]),
    lambda i: (i, 2),
    lambda i: (slice(None), i % 16),
    lambda i: (i + np.arange(2), np.array([2, 5])),
]


def first_value():
    value = np.random.default_rng(0).normal(size=SHAPE).astype("f")
    value[5, 2] = -np.inf
    return value


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(9))
def test_random_writes_and_reads(seed):
    random = np.random.default_rng(seed)
    plan = [(random.choice(PLACES), random.random() < 0.4) for _ in range(1 + seed % 3)]
    buffer, count = (cx.State, cx.Cell)[seed % 2](first_value()), cx.State(0)

    def writes(i, values):
        seen = []
        for (place, adds), value in zip(plan, values, strict=True):
            (buffer.addupdate if adds else buffer.set)(value, place(i))
            seen.append(buffer[i + jnp.arange(2)])
        count.addupdate(1)
        return seen

    step, expected, landed = cx.jit(cx.atomic(writes)), first_value(), 0
    for _ in range(12):
        i = random.integers(3, 7)
        values = random.choice(np.float32([1, 2, 3, np.nan]), len(plan))
        seen, verdict = step(i, values)
        new = expected.copy()
        for (place, adds), value, read in zip(plan, values, seen, strict=True):
            np.add.at(new, place(i), value) if adds else new.__setitem__(place(i), value)
            assert_close(read, new[i : i + 2])
        is_ok = not (np.isfinite(expected) & ~np.isfinite(new)).any()
        expected, landed = (new, landed + 1) if is_ok else (expected, landed)
        assert (bool(verdict), len(verdict.culprits()), count[...]) == (is_ok, 1 - is_ok, landed)
        assert_close(buffer[...], expected)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("check", "dtype"), [(None, "f4"), (jnp.isfinite, "f4"), (None, "u1")])
@pytest.mark.parametrize(("count", "samples_first"), [(1, False), (2, False), (1, True)])
def test_a_replay_buffer_is_not_copied(check, dtype, count, samples_first):
    buffer, size, rng = cx.State(jnp.zeros((20_000, 50), dtype)), cx.State(0), cx.Rng(0)
    w = cx.Param(jnp.ones(50))

    def step(rows):
        first = buffer[jax.random.randint(rng(), (16,), 0, 100)].sum() if samples_first else 0
        for row in rows:
            buffer[size[...] % len(buffer)] = row
            size.addupdate(1)
        batch = buffer[jax.random.randint(rng(), (16,), 0, size[...])]
        w.addupdate(batch.mean(0))
        return batch.mean() + first

    rows = jnp.ones((count, 50), dtype)
    needed = cx.inspect(cx.atomic(step, check=check), rows).temp_bytes
    assert needed < buffer.size / 10


def test_a_write_out_of_range_does_nothing_whatever_it_holds():
    buffer = cx.State(first_value())
    assert cx.jit(cx.atomic(lambda i: buffer.set(jnp.nan, i)))(jnp.int32(5000))[1]
    assert_close(buffer[...], first_value())


def test_members_are_checked_alone_and_gradients_pass():
    buffers = cx.Stack(lambda: cx.Cell(jnp.zeros(SHAPE)), 3)

    @cx.atomic
    def add(buffer, x):
        buffer[7] = 2 * x

    def total(xs):
        cx.vmap(add)(buffers, xs)
        return cx.vmap(lambda buffer: buffer[7].sum())(buffers).sum()

    value, grads = cx.value_and_grad(total)(jnp.array([1.0, jnp.nan, 3.0]))
    assert_close((value, grads), (128.0, np.array([32.0, 0.0, 32.0])))


def test_a_refused_row_is_explained():
    buffer = cx.State(first_value())
    step = cx.jit(cx.atomic(lambda i, x: buffer.set(jnp.log(x), i)))
    arguments = jnp.int32(3), -jnp.ones(16)
    assert step(*arguments)[1].explain(step, *arguments).operation == "log"


def test_each_of_many_cells_of_one_shape_is_named_alone():
    cells = [cx.State(jnp.ones(3)) for _ in range(70)]
    step = cx.jit(cx.atomic(lambda x: [c.addupdate(x[i]) for i, c in enumerate(cells)]))
    for bad in ([0], [31, 32], [69, 5]):
        verdict = step(jnp.zeros(70).at[np.array(bad)].set(jnp.inf))[1]
        assert np.flatnonzero(verdict._spoiled).tolist() == sorted(bad)
