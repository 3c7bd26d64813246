import re
import signal
import subprocess
import sys
import time

import pytest
import safetensors.numpy
from support import ROOT, documented
from support import run_example as run

EXAMPLES = ROOT / "examples"
RUNS = {"actor_critic.py": documented("actor_critic.py")}


@pytest.mark.long
def test_the_agent_solves_cartpole(tmp_path):
    (arguments,) = RUNS["actor_critic.py"]
    result = run("actor_critic.py", tmp_path, *arguments)
    last = result.stdout.splitlines()[-1]
    assert result.returncode == 0 and last.startswith("CartPole-v1 solved"), result.stderr
    assert float(last.split("mean return ")[1].split()[0]) >= 475
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_an_unsolved_task_fails_by_its_own_threshold(tmp_path):
    result = run("actor_critic.py", tmp_path, "--env", "MountainCar-v0", "--steps", "1")
    assert result.returncode == 1 and "not solved: mean return -200.0 (goal -110)" in result.stdout


@pytest.mark.parametrize(
    ("env", "message"), [("Pendulum-v1", "discrete actions"), ("Nope-v0", "Cannot make")]
)
@pytest.mark.long
def test_an_unfit_task_is_explained(tmp_path, env, message):
    result = run("actor_critic.py", tmp_path, "--env", env)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.long
def test_an_ensemble_trains_its_seeds_apart(tmp_path):
    result = run("ensemble.py", tmp_path, "--seeds", "2", "--steps", "6000")
    best = [float(score) for score in result.stdout.split("[")[-1].strip("]\n").split()]
    assert len(set(best)) == 2 and min(best) > 50, result.stderr


@pytest.mark.long
def test_the_posterior_fits_its_budget_and_the_held_out_years(tmp_path):
    result = run("posterior.py", tmp_path, "--samples", "200", "--memory", "16MiB")
    used, needed, error = map(float, re.findall(r"([\d.]+) (?:MiB|ppm)", result.stdout))
    assert used <= 16 < needed / 10 and error < 2, result.stderr
    assert (tmp_path / "posterior.png").exists()


@pytest.mark.long
def test_the_agent_saves_on_ctrl_c_and_resumes(tmp_path):
    options = ["--env", "MountainCar-v0", "--checkpoint", "agent.safetensors"]
    command, file = [sys.executable, EXAMPLES / "actor_critic.py", *options], tmp_path / options[-1]
    # If it is ignored here, the child ignores it too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        while not file.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=120)[0]
    steps = int(safetensors.numpy.load_file(file)["steps"])
    assert process.returncode == 130 and steps >= 2048 and f"after {steps:,} steps" in said
    assert (
        f"after {steps:,} steps"
        in run("actor_critic.py", tmp_path, *options, "--steps", "1").stdout
    )
