"""Gymnasium tasks, played so that a checkpoint can resume them in the middle of an episode."""

import importlib
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image
from replay import Step

LARGEST_SIDE, MOST_COLOURS = 64, 16


class Catch(gym.Env):
    """A ball falls down a board. The paddle earns 1 if it is under the ball, and else -1."""

    ROWS, COLUMNS = 10, 5
    observation_space = gym.spaces.Box(0, 255, (ROWS, COLUMNS, 1), np.uint8)

    def __init__(self) -> None:
        self.action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row, self.column = 0, self.np_random.integers(self.COLUMNS)
        self.paddle = self.COLUMNS // 2
        return self.picture(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action, 0), self.COLUMNS - 1)
        landed = self.row == self.ROWS - 1
        return self.picture(), landed * (1 if self.paddle == self.column else -1), landed, False, {}

    def picture(self) -> np.ndarray:
        pixels = np.zeros(self.observation_space.shape, np.uint8)
        pixels[self.row, self.column] = pixels[-1, self.paddle] = 255
        return pixels


gym.register("Catch-v0", Catch, reward_threshold=0.9)


def make(name: str) -> gym.Env:
    """The task, with observations that are float vectors or small pictures of bytes."""
    if name.startswith("MinAtar/") and name not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    env = gym.make(name)
    space = env.observation_space
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise ValueError(f"it needs discrete actions, not {env.action_space}")
    if not (
        isinstance(space, gym.spaces.Box) and len(space.shape) in (2, 3) and space.is_bounded()
    ):
        flat = gym.wrappers.FlattenObservation(env)
        return gym.wrappers.TransformObservation(flat, lambda x: x.astype(np.float32), None)
    if len(space.shape) == 3 and space.shape[2] > MOST_COLOURS:
        raise ValueError(f"its pictures need their channels last, but have the shape {space.shape}")
    low, high = float(space.low.min()), float(space.high.max())
    size = [min(side, LARGEST_SIDE) for side in space.shape[1::-1]]

    def as_bytes(x: np.ndarray) -> np.ndarray:
        pixels = np.atleast_3d((x - low) * (255 / (high - low))).clip(0, 255).round()
        planes = map(Image.fromarray, np.moveaxis(pixels.astype(np.uint8), 2, 0))
        return np.dstack([plane.resize(size, Image.Resampling.BOX) for plane in planes])

    return gym.wrappers.TransformObservation(env, as_bytes, None)


class Game:
    """One copy of a task. Its seed and actions determine the episode, so only those are saved."""

    def __init__(self, name: str, seed: int, actions: list[int]) -> None:
        self.env = make(name)
        self.begin(seed)
        for action in actions:
            if not self.is_over:  # A task that ignores its seed may end sooner this time.
                self.play(action)

    def begin(self, seed: int) -> None:
        self.seed, self.actions, self.score, self.is_over = seed, [], 0.0, False
        self.step = Step(self.env.reset(seed=seed)[0], np.int32(0), np.float32(0), True, False)

    def play(self, action: int) -> None:
        observation, reward, ended, cut, _ = self.env.step(action + self.env.action_space.start)
        self.actions.append(action)
        self.score, self.is_over = self.score + float(reward), ended or cut
        self.step = Step(observation, np.int32(action), np.float32(reward), False, bool(ended))


class Games:
    """Several copies of a task, and the returns of their last hundred episodes."""

    COUNT, RECENT = 8, 100

    def __init__(self, name: str, seed: int, saved: dict[str, Any] | None) -> None:
        seeds = np.random.default_rng(seed).integers(2**31, size=self.COUNT).tolist()
        saved = saved or {"episodes": [[seed, []] for seed in seeds], "returns": []}
        self.all = [Game(name, *episode) for episode in saved["episodes"]]
        self.returns, env = saved["returns"], self.all[0].env
        self.actions, self.goal = int(env.action_space.n), env.spec.reward_threshold

    def to_save(self) -> dict[str, Any]:
        return {"episodes": [[g.seed, g.actions] for g in self.all], "returns": self.returns}

    def step(self) -> Step:
        return Step(*map(np.stack, zip(*(game.step for game in self.all), strict=True)))

    def play(self, actions: list[int]) -> None:
        for game, action in zip(self.all, actions, strict=True):
            if game.is_over:
                game.begin(game.seed + 1)
                continue
            game.play(action)
            if game.is_over:
                self.returns = [*self.returns, game.score][-self.RECENT :]

    def is_solved(self) -> bool:
        has_enough = self.goal is not None and len(self.returns) == self.RECENT
        return has_enough and np.mean(self.returns) >= self.goal
