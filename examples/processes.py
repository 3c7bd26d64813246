"""Trains one model on several processes, through `jax.distributed`, and saves it with Orbax.

    python examples/processes.py --processes 2 --save checkpoint
    python examples/processes.py --processes 1 --load checkpoint

This starts the processes on one machine, with four virtual CPU devices among them. On a cluster,
run `work` on each host, where `jax.distributed.initialize()` needs no arguments.
"""

import argparse
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import cellax as cx

DEVICES, WIDTH, BATCH = 4, 32, 64


class Learner(cx.Module):
    def __init__(self) -> None:
        rng = cx.Rng(0)
        self.layers = cx.LayerScan(lambda: cx.nn.Linear(WIDTH, WIDTH, rng=rng), 3)
        self.drop, self.steps = cx.nn.Dropout(0.1, rng=rng), cx.State(0)
        self.inputs = cx.Normalize("meanstd", shape=WIDTH)
        self.opt = cx.Optimizer(self.layers, optax.adam(1e-2))

    def loss(self, x: jax.Array) -> jax.Array:
        return jnp.mean((self.layers(self.drop(x, train=True)) - x) ** 2)

    @cx.jit
    @cx.atomic
    def train(self, x: jax.Array) -> jax.Array:
        self.steps.addupdate(1)
        self.inputs.update(x)
        return self.opt.minimize(self.loss, self.inputs.normalize(x))


def rule(path: str, cell: cx.Cell) -> jax.P:
    return jax.P(None, "data") if path.startswith("layers.") else jax.P()


def work(args: argparse.Namespace) -> None:
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    with jax.set_mesh(mesh):
        learner = cx.create_sharded(Learner, rule)
    with ocp.StandardCheckpointer() as checkpointer:
        if args.load:  # The snapshot tells Orbax the shapes and shardings that we want now.
            cx.write(learner, checkpointer.restore(args.load.resolve(), cx.read(cx.cells(learner))))
        first = int(learner.steps[...])
        for step in range(first, first + args.steps):
            batch = np.random.default_rng(step).normal(3, 2, (BATCH, WIDTH)).astype(np.float32)
            own_rows = np.split(batch, jax.process_count())[jax.process_index()]
            x = jax.make_array_from_process_local_data(
                jax.NamedSharding(mesh, jax.P("data")), own_rows
            )
            loss = float(learner.train(x)[0])
            if jax.process_index() == 0:
                print(f"step {step}: loss {loss:.6f}", flush=True)
        if args.save:
            checkpointer.save(args.save.resolve(), cx.read(cx.cells(learner)), force=True)


def launch(count: int) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, *sys.argv, "--port", str(probe.getsockname()[1])]
    workers = [subprocess.Popen([*command, "--rank", str(rank)]) for rank in range(count)]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for worker in workers:  # If one has failed, the others would wait for it.
            worker.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2, choices=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--save", type=Path, help="a folder for the checkpoint")
    parser.add_argument("--load", type=Path, help="a checkpoint to resume from")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank is None:
        return launch(args.processes)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES // args.processes)
    address = f"127.0.0.1:{args.port}"
    jax.distributed.initialize(
        address,
        args.processes,
        args.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    work(args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
