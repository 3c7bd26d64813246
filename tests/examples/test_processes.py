"""Real processes on loopback."""

import re
import socket
import subprocess
import sys

import pytest
from support import documented
from support import run_example as run

RUNS = {"processes.py": documented("processes.py")}


def losses(folder, *arguments):
    result = run("processes.py", folder, *arguments)
    assert result.returncode == 0, result.stderr[-3000:]
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", result.stdout)]


@pytest.mark.long
def test_two_processes_train_as_one_and_one_resumes_their_checkpoint(tmp_path):
    alone = losses(tmp_path, "--processes", "1", "--steps", "6")
    saving, loading = RUNS["processes.py"]
    together = losses(tmp_path, *saving, "--steps", "3")
    resumed = losses(tmp_path, *loading, "--steps", "3")
    assert together + resumed == pytest.approx(alone, rel=1e-4) and alone[5] < alone[0]


WORKER = """
import sys, jax, numpy as np, cellax as cx
jax.config.update("jax_platforms", "cpu")  # Two processes cannot join over one GPU.
address, rank = sys.argv[1], int(sys.argv[2])
options = dict(cluster_detection_method="deactivate", coordinator_bind_address=address)
jax.distributed.initialize(address, 2, rank, **options)
tree = {"w": cx.Param(np.arange(4.0)), "rng": cx.Rng(0)}
cx.save(f"whole{rank}", tree)
with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), ("x",))):
    cx.shard(tree, lambda path, _: jax.P("x") if path == "w" else jax.P())
cx.write(tree["w"], 0.0), cx.load(f"whole{rank}", tree)
print("sum", cx.jit(lambda: tree["w"][...].sum())())
with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), ("x",))):
    cx.shard(tree, lambda path, _: jax.P())
    if rank == 0:
        from jax._src import compiler
        compile, sizes = compiler.compile_or_get_cached, []
        def counting(backend, module, devices, *rest, **options):
            sizes.append(devices.size)
            return compile(backend, module, devices, *rest, **options)
        compiler.compile_or_get_cached = counting
        cx.save("alone", tree), cx.read(tree)
        assert np.asarray(tree["w"]).tolist() == [0, 1, 2, 3] and float(tree["w"][2]) == 2
        assert sizes and set(sizes) == {1}, sizes
        assert open("alone", "rb").read() == open("whole0", "rb").read()
    print("still in step", cx.jit(lambda w: tree["w"][...] @ w)(tree["w"][...]))
    cx.shard(tree["w"], lambda *_: jax.P("x"))
try:
    cx.save("spread", tree)
except ValueError as error:
    print(error)
"""


@pytest.mark.long
def test_across_processes_shard_load_and_reading_alone_work_and_save_points_to_orbax(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, "-c", WORKER, f"127.0.0.1:{probe.getsockname()[1]}"]
    workers = [
        subprocess.Popen([*command, rank], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        for worker in workers:
            assert re.search(
                r"(?s)sum 6.0.*in step 14.0.*several processes.*Orbax",
                worker.communicate(timeout=120)[0],
            )
    finally:
        for worker in workers:
            worker.kill()
