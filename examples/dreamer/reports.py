"""What a run leaves behind: its metrics as JSON lines, a learning curve, and a dream."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from agent import Agent
from matplotlib import colormaps
from matplotlib.figure import Figure
from world import Belief

import cellax as cx

FRAMES, SEEN, DREAMS = 10, 2, 2


class Log:
    """The log file, cut back to `lines`, since a killed run may have logged past its checkpoint."""

    def __init__(self, path: Path, lines: int) -> None:
        self.path = path
        with path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(map(len, file.readlines()[:lines])))

    def add(self, line: dict[str, float]) -> None:
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)

    def draw(self, path: Path, title: str) -> None:
        lines = [x for x in map(json.loads, self.path.read_text().splitlines()) if "return" in x]
        axes = Figure().add_subplot(xlabel="steps", ylabel="mean return of the last 100 episodes")
        axes.set_title(title, parse_math=False)
        axes.plot([x["steps"] for x in lines], [x["return"] for x in lines])
        axes.figure.savefig(path)


@cx.jit
def dream(agent: Agent) -> tuple[jax.Array, jax.Array]:
    """Real frames, and those that the model imagines from the first two and the actions."""
    world, steps = agent.world, agent.replay.sample(FRAMES, 256)
    unbroken = jnp.argsort(steps.is_first[1:].sum(0))[:DREAMS]
    steps = jax.tree.map(lambda x: x[:, unbroken], steps)
    seen, _ = world.observe(jax.tree.map(lambda x: x[:SEEN], steps))

    def one(belief: Belief, action: jax.Array) -> tuple[Belief, jax.Array]:
        belief = world.dynamics.imagine(belief, action)
        return belief, belief.features()

    _, imagined = cx.scan(one, Belief(*(x[-1] for x in seen)), steps.action[SEEN:])
    features = jnp.concatenate([seen.features(), imagined])
    return world.senses.target(steps.observation), world.senses.decode(features)


def in_colour(frame: np.ndarray) -> np.ndarray:
    if frame.ndim == 1:
        return colormaps["coolwarm"](np.tanh(frame[:, None]) / 2 + 0.5)
    if frame.shape[2] in (1, 3):
        return np.broadcast_to(frame, (*frame.shape[:2], 3)).clip(0, 1)
    return (frame @ colormaps["tab10"](np.arange(frame.shape[2]) % 10)[:, :3]).clip(0, 1)


def draw_dream(path: Path, agent: Agent) -> None:
    real, imagined = map(np.asarray, dream(agent))
    figure = Figure(figsize=(FRAMES, 2.6 * DREAMS), layout="constrained")
    for (row, time), axes in np.ndenumerate(figure.subplots(2 * DREAMS, FRAMES)):
        axes.imshow(in_colour((real, imagined)[row % 2][time, row // 2]), aspect="auto")
        axes.set(xticks=[], yticks=[], ylabel="" if time else ("real", "imagined")[row % 2])
    figure.suptitle(f"The model sees {SEEN} frames, and then only the actions")
    figure.savefig(path, dpi=80)
