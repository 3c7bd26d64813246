"""`jit` under interrupts, threads and failures at run time."""

import concurrent.futures
import gc
import os
import random
import signal
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import state_of

import cellax as cx


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def counters():
    return [cx.State(jnp.zeros(64, int)) for _ in range(16)]


def counts_of(tree):
    return {int(x) for value in state_of(tree).values() for x in np.asarray(value)}


@pytest.mark.parametrize("form", ["plain", "with a callback", "with keys"])
def test_an_interrupt_leaves_all_cells_before_or_after(form, eager_switching):
    tree, rng = counters(), cx.Rng(0)

    def add():
        for cell in tree:
            cell.addupdate(1)
        if form == "with a callback":  # That takes JAX's slow path, in Python.
            jax.debug.callback(lambda: None)
        return rng() if form == "with keys" else None

    step, delays = cx.jit(add), random.Random(0)
    step()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that falls into a callback of the collector.
    try:
        for _ in range(200 if form == "plain" else 40):
            (before,), finished = counts_of(tree), 0
            timer = threading.Timer(
                delays.uniform(0, 0.003),
                os.kill,
                (os.getpid(), signal.SIGINT),
            )
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                for _ in range(10**5):
                    step()
                    finished += 1
            assert counts_of(tree) in ({before + finished}, {before + finished + 1})
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, handler)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(step).result(timeout=60)  # No lock is left held.


def test_threads_take_turns_and_readers_see_whole_steps(eager_switching):
    tree, eager, rng = counters(), cx.State(0), cx.Rng(0)
    # Opposite orders would deadlock naive locks.
    steps = [
        cx.jit(lambda order=order: [c.addupdate(1) for c in order]) for order in (tree, tree[::-1])
    ]

    def work(number):
        keys = []
        for _ in range(250):
            steps[number % 2]()
            eager.addupdate(1)
            keys.append(int(jax.random.bits(rng())))
        return keys

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work, number) for number in range(4)]
        while not all(worker.done() for worker in workers):
            assert len(counts_of(tree)) == 1 and 0 <= tree[3][5] <= 1000
    assert counts_of(tree) == {1000} and eager[...] == 1000
    assert len({key for worker in workers for key in worker.result()}) == 1000


def test_a_callback_may_use_other_cells():
    c, log = cx.State(0.0), cx.State(0.0)
    record = cx.jit(log.addupdate)
    cx.jit(lambda: (c.addupdate(2), jax.debug.callback(record, c[...])))()
    jax.effects_barrier()
    assert log[...] == 2


def test_a_failed_call_names_the_lost_cells_and_they_can_be_brought_back(tmp_path):
    def fail(x):
        raise OSError("disk")

    tree = cx.wrap({"lost": jnp.ones(4), "safe": jnp.ones(4)})
    lost, like = tree["lost"], jax.ShapeDtypeStruct((4,), jnp.float32)
    step = cx.jit(lambda: lost.set(jax.pure_callback(fail, like, lost[...] + tree["safe"][...])))
    cx.save(tmp_path / "file", tree)
    for restore in (lambda: cx.load(tmp_path / "file", tree), lambda: cx.write(lost, 1.0)):
        with pytest.raises(
            Exception, match=r"(?s)disk.*no value: lost \(created at [^,]*\)\. .*cx\.load"
        ):
            step()
        for use in (
            lost.get,
            lambda: lost[0],
            cx.jit(lost.get),
            lambda: cx.save(tmp_path / "file", tree),
        ):
            with pytest.raises(Exception, match=r"(?s)lost \(created at.*cx\.load"):
                use()
        restore()
        cx.jit(lost.addupdate)(1.0)
        assert (lost[0], tree["safe"][0]) == (2, 1)
