"""Signal handlers wait for a write, and a callback waits for no thread that waits for it."""

import signal

import pytest
from support import in_new_process

from cellax.base import signals


def test_a_handler_that_raises_never_costs_a_cell():
    in_new_process(
        """
        import os, random, signal, threading

        class Stop(BaseException):
            pass

        def stop(*_):
            raise Stop

        cells, delays = [cx.State(jnp.zeros(100)) for _ in range(2)], random.Random(0)
        def add():
            for cell in cells:
                cell.addupdate(1)
        calls_back = cx.jit(lambda: (add(), jax.debug.callback(lambda v: None, cells[0][0])))
        whole = lambda: cx.write(cells, [cells[0][...] + 1] * 2)
        for work in [lambda: cells[0].set(cells[1][3], 3), calls_back, cx.jit(add), whole] * 15:
            number = delays.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM])
            signal.signal(number, stop)
            work()
            timer = threading.Timer(delays.uniform(0.001, 0.004), os.kill, (os.getpid(), number))
            try:
                timer.start()
                for _ in range(500):
                    work()
                timer.join()
            except BaseException:  # JAX may turn it into an error of its own.
                timer.join()
            assert (cells[0][...] == cells[1][...]).all()
        """
    )


def test_each_signal_is_delivered_afterwards_and_its_handler_is_put_back():
    seen, numbers = [], (signal.SIGUSR1, signal.SIGUSR2)

    def handler(number, _):
        seen.append(number)
        raise KeyError(number)

    before = [signal.signal(number, handler) for number in numbers]
    try:
        with pytest.raises(KeyError), signals.deferred():
            with signals.deferred():
                signal.raise_signal(signal.SIGUSR2), signal.raise_signal(signal.SIGUSR1)
            seen.append("end of the block")
        assert seen == ["end of the block", signal.SIGUSR2, signal.SIGUSR1]
        assert [signal.getsignal(number) for number in numbers] == [handler] * 2
    finally:
        list(map(signal.signal, numbers, before))


@pytest.mark.long
def test_a_callback_that_writes_a_cell_beside_threads_that_save_and_read(tmp_path):
    in_new_process(
        """
        import faulthandler, os, threading
        faulthandler.dump_traceback_later(150, exit=True)
        jax.config.update("jax_num_cpu_devices", 8)
        log, done = cx.State(0), threading.Event()
        with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("d",))):
            steps = cx.shard(cx.State(jnp.zeros(8)), lambda *_: jax.P("d"))

        @cx.jit
        def step():
            steps.addupdate(1)
            jax.debug.callback(lambda _: log.addupdate(1), steps[0])

        def save():
            cx.save(os.environ["FILE"], [steps, log])

        def repeat(work):
            while not done.is_set():
                work()

        works = [save, lambda: cx.read([log, steps])]
        threads = [threading.Thread(target=repeat, args=[work]) for work in works]
        for thread in threads:
            thread.start()
        for _ in range(100):
            step(), save()
        done.set()
        assert log[...] == 100 and steps[0] == 100
        """,
        FILE=str(tmp_path / "file"),
    )
