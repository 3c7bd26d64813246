import json
import os
import random
import runpy
import signal
import subprocess
import sys
import time

import games
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent import TRACE_DECAY, Agent, lambda_returns
from layers import Pictures, TwoHot
from replay import Replay, Step
from safetensors.numpy import load_file
from support import ROOT, documented, normal, run_example

import cellax as cx

RUNS = {"dreamer": documented("dreamer")}


def lines_in(folder):
    file = folder / "metrics.jsonl"
    return file.read_text().splitlines() if file.exists() else []


@pytest.mark.long
def test_a_run_that_is_ended_at_random_moments_is_the_whole_run_bit_for_bit(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}

    def run(folder, number=None):
        options = ["--folder", folder, "--steps", "1200", "--replay", "400", "--save-every", "0.3"]
        command, before = [sys.executable, ROOT / "examples/dreamer", *options], lines_in(folder)
        with subprocess.Popen(command, env=os.environ | cache, stdout=subprocess.PIPE) as process:
            while number and len(lines_in(folder)) < len(before) + 3 and process.poll() is None:
                time.sleep(0.02)
            if number:
                time.sleep(delay := random.uniform(0, 0.4))
                print(f"{number!r} after {delay} s")
                process.send_signal(number)
            return process.communicate(timeout=300)[0].decode(), process.returncode

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = run(whole)
    said, code = run(broken, signal.SIGTERM)
    assert code == 143 and f"saved after {80 * len(lines_in(broken)):,} steps" in said
    assert run(broken, signal.SIGKILL)[1] == -9
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 12')  # As a kill in the middle of a line leaves it.
    assert run(broken) == expected and "ended after 1,200 steps" in expected[0]

    assert lines_in(broken) == lines_in(whole)
    files = [folder / "checkpoint.safetensors" for folder in (whole, broken)]
    first, second = ({k: v.tobytes() for k, v in load_file(file).items()} for file in files)
    assert first == second and cx.load_metadata(files[0]) == cx.load_metadata(files[1])
    for name in "curve.png", "dream.png":
        assert (broken / name).read_bytes() == (whole / name).read_bytes()
    losses = [json.loads(line)["world.losses.observation"] for line in lines_in(whole)[2:]]
    assert losses[-1] < losses[0] / 1.5

    other = run_example("dreamer", tmp_path, "--folder", whole, "--seed", "1")
    assert other.returncode == 1 and "Pass those, or another --folder" in other.stderr


@pytest.mark.long
def test_vectors_in_bfloat16_within_a_budget(tmp_path):
    (arguments,) = RUNS["dreamer"]
    result = run_example("dreamer", tmp_path, *arguments, "--steps", "320")
    assert "CartPole-v1 ended after 320 steps" in result.stdout, result.stderr
    last = json.loads(lines_in(tmp_path / "cartpole")[-1])
    assert last["refused"] == 0 and last["opt.update_norm"] > 0
    saved = load_file(tmp_path / "cartpole/checkpoint.safetensors")
    assert saved["actor.net.out.weight"].dtype == np.float32


def test_an_unfit_task_is_explained():
    with pytest.raises(ValueError, match="discrete actions"):
        games.make("Pendulum-v1")


@pytest.mark.parametrize("name", ["Catch-v0", "CartPole-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_games_go_on_from_what_is_saved(name):
    first = games.Games(name, 0, None)
    actions = np.random.default_rng(0).integers(first.actions, size=(40, first.COUNT)).tolist()
    for row in actions:
        second = games.Games(name, 1, json.loads(json.dumps(first.to_save())))
        for each in first, second:
            each.play(row)
        np.testing.assert_equal(tuple(second.step()), tuple(first.step()))
        assert second.returns == first.returns
    assert first.returns


@pytest.mark.parametrize(
    ("shape", "dtype", "high", "expected"),
    [
        ((210, 160, 3), np.uint8, 255, (64, 64, 3)),
        ((10, 7, 4), bool, 1, (10, 7, 4)),
        ((9, 80), float, 2, (9, 64, 1)),
    ],
)
def test_any_picture_becomes_small_bytes_that_the_decoder_fits(
    shape, dtype, high, expected, monkeypatch
):
    class Bright(games.Catch):
        observation_space = gym.spaces.Box(0, high, shape, dtype)

        def picture(self):
            return np.full(shape, high, dtype)

    spec = gym.envs.registration.EnvSpec("Bright-v0", Bright, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    picture = games.make(spec.id).reset()[0]
    assert (picture.shape, picture.dtype, picture.min()) == (expected, np.uint8, 255)

    def there_and_back():
        senses = Pictures(expected, 128, cx.Rng(0))
        return senses.decode(senses.encode(picture))

    assert jax.eval_shape(there_and_back).shape == expected


def test_replay_gives_unbroken_sequences_of_what_it_still_holds():
    def step(time):
        return Step(*[np.array([time, 100 + time], np.int32)] * 5)

    replay = Replay(step(0), 6, cx.Rng(0))
    for time_step in range(10):
        cx.jit(replay.add)(step(time_step))
    found = {tuple(row) for row in replay.sample(4, 200).reward.T.tolist()}
    assert found == {tuple(range(start, start + 4)) for start in [4, 5, 6, 104, 105, 106]}


def test_lambda_returns_are_the_weighted_mean_of_the_n_step_returns():
    rewards, discounts, values = (np.float64(normal(5, seed=seed)) for seed in range(3))
    kept = np.cumprod([1, *discounts])
    n_step = np.cumsum(kept[:-1] * rewards) + kept[1:] * values
    weights = [*(1 - TRACE_DECAY) * TRACE_DECAY ** np.arange(4), TRACE_DECAY**4]
    found = lambda_returns(*map(jnp.asarray, (rewards, discounts, values)))
    assert found[0] == pytest.approx(n_step @ weights, abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("target", [-300.0, 0.7])
@jax.numpy_rank_promotion("allow")
def test_two_hot_bins_hold_their_target(target):
    head, x = TwoHot(2, cx.Rng(0)), jnp.ones(2)
    # At zero logits, the gradient is the uniform distribution less the target's.
    gradient = cx.grad(lambda: head.loss(x, jnp.float32(target)), wrt=head)()["net.out.bias"]
    head.net.out.bias[...] = jnp.log((1 / TwoHot.BINS - gradient).clip(1e-30))
    assert head(x) == pytest.approx(target, rel=1e-3)


@pytest.mark.long
@jax.numpy_rank_promotion("allow")
def test_a_streak_of_refused_updates_is_counted_and_explained_once(tmp_path, monkeypatch, capsys):
    program = runpy.run_path(str(ROOT / "examples/dreamer/__main__.py"))
    monkeypatch.setattr(sys, "argv", ["dreamer", "--folder", str(tmp_path), "--replay", "400"])
    # The real update takes minutes to explain, so a small one stands in for it.
    weight = cx.Param(-1.0)
    monkeypatch.setattr(Agent, "learn", cx.atomic(lambda _: weight.set(jnp.log(weight[...]))))
    run = program["Run"](program["parse"]())
    assert [run.play_round()["refused"] for _ in range(4)] == [0, 0, 10, 10]
    assert capsys.readouterr().out.count("NaN from log at test_dreamer.py") == 1
