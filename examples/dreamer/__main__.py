"""Trains a world-model agent, after DreamerV3 (Hafner, Pasukonis, Ba and Lillicrap, 2023).

    python examples/dreamer --env Catch-v0 --folder dream

Stop it in any way, and the same command goes on from the last checkpoint. Read layers.py,
world.py, replay.py and agent.py, in that order. All that changes lives in the agent's cells.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from agent import LENGTH, Agent
from games import Games
from reports import FRAMES, Log, draw_dream
from tqdm import tqdm

import cellax as cx

TURNS = 10  # Turns of play and learning in a round. A run reports, saves or stops between rounds.
ROUND = TURNS * Games.COUNT
SETTINGS = ["env", "seed", "replay"]  # A run cannot change these when it resumes.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "dreamer",
        description=__doc__.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    option = parser.add_argument
    option("--env", default="Catch-v0", help="a Gymnasium task with discrete actions")
    option("--folder", type=Path, default=Path("dream"), help="for the checkpoint and the reports")
    option("--seed", type=int, default=0, help="of the agent and the games")
    option("--steps", type=int, default=100_000, help="stop after this many, if not solved sooner")
    option("--updates", type=int, default=1, help="after each step of all games; 0 plays at random")
    option("--replay", type=int, default=100_000, help="how many steps to remember")
    option("--save-every", type=float, default=30, metavar="SECONDS", help="between checkpoints")
    option("--bfloat16", action="store_true", help="compute in it, on float32 weights")
    option("--memory", metavar="SIZE", help="a budget for a training step, such as 24MiB")
    args = parser.parse_args()
    for name, least in {"seed": 0, "updates": 0, "replay": LENGTH * Games.COUNT}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}")
    return args


class Run:
    """The agent and its games: new, or as the folder's checkpoint has them."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.file = args, args.folder / "checkpoint.safetensors"
        self.settings = {name: getattr(args, name) for name in SETTINGS}
        saved = (cx.load_metadata(self.file) or {}) if self.file.exists() else None
        if saved is not None and saved.get("settings") != self.settings:
            raise ValueError(
                f"{self.file} is from a run with {saved.get('settings')}, not {self.settings}. "
                "Pass those, or another --folder"
            )
        self.games = games = Games(args.env, args.seed, saved and saved["games"])
        rows, dtype = args.replay // Games.COUNT, "bfloat16" if args.bfloat16 else "float32"
        self.agent = cx.lazy(lambda: Agent(games.step(), games.actions, rows, args.seed, dtype))
        if saved:
            cx.load(self.file, self.agent)
        self.learn = cx.jit(self.agent.learn, memory=args.memory)
        if args.memory:
            self.learn.lower()  # A budget that is too small fails now, before any play.
        self.has_explained = False
        args.folder.mkdir(parents=True, exist_ok=True)
        self.log = Log(args.folder / "metrics.jsonl", self.steps // ROUND)

    @property
    def steps(self) -> int:
        return int(self.agent.replay.count[...]) * Games.COUNT

    def save(self) -> None:
        metadata = {"settings": self.settings, "games": self.games.to_save()}
        cx.save(self.file, self.agent, metadata=metadata)

    def play_round(self) -> dict[str, float]:
        updates, refused = self.args.updates * (self.steps >= LENGTH * Games.COUNT), 0
        for _ in range(TURNS):
            self.games.play(self.agent.act(self.games.step()).tolist())
            for _ in range(updates):
                _, verdict = self.learn()
                refused += not verdict.ok
                if not (verdict.ok or self.has_explained):
                    tqdm.write("Skipped an update. To find the cause takes a minute or two.")
                    tqdm.write(str(verdict.explain(self.learn)))
                    self.has_explained = True
        self.has_explained &= refused > 0  # Explain again only after a round with no refusal.
        line = {"steps": self.steps, "refused": refused} | cx.metrics(self.agent)
        return line | ({"return": np.mean(self.games.returns)} if self.games.returns else {})

    def train(self, signals: list[int]) -> None:
        saved_at = time.monotonic()
        with tqdm(total=self.args.steps, initial=self.steps, unit="step") as bar:
            while not (signals or self.games.is_solved() or self.steps >= self.args.steps):
                self.log.add(line := self.play_round())
                shown = ["return", "world.losses.observation", "actor.entropy"]
                bar.set_postfix({k.split(".")[-1]: line[k] for k in shown if k in line}, False)
                bar.update(ROUND)
                if time.monotonic() - saved_at >= self.args.save_every:
                    self.save()
                    saved_at = time.monotonic()
        self.save()


def main() -> int:
    args, signals = parse(), []

    def stop_after_this_round(number: int, _: object) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)  # A second signal stops the run at once.

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop_after_this_round)
    try:
        run = Run(args)
    except (ValueError, OSError, ImportError, gym.error.Error) as error:
        sys.exit(f"Cannot run {args.env}: {error}")
    run.train(signals)

    games = run.games
    run.log.draw(args.folder / "curve.png", args.env)
    if not signals and run.steps >= FRAMES * Games.COUNT:
        draw_dream(args.folder / "dream.png", run.agent)
    state = "solved" if games.is_solved() else "saved" if signals else "ended"
    score = f"{np.mean(games.returns):.2f}" if games.returns else "unknown"
    print(f"{args.env} {state} after {run.steps:,} steps, with a mean return of {score}")
    return 128 + signals[0] if signals else int(games.goal is not None and not games.is_solved())


if __name__ == "__main__":
    sys.exit(main())
