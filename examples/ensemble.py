"""Trains several seeds of the actor-critic agent as one ensemble, in one compiled step.

    python examples/ensemble.py --seeds 4

A `Stack` holds whole agents: weights, optimisers, normalisers, target critics and keys.
"""

import argparse
import sys
from typing import Any

import jax
import numpy as np
from actor_critic import ENVS, HORIZON, Agent, make_task, returns_of, rollouts
from tqdm import tqdm

import cellax as cx


class Ensemble(cx.Module):
    """Has the methods of one agent, and gives each member its own share of the environments."""

    def __init__(self, features: int, actions: int, count: int) -> None:
        seeds = iter(range(count))
        self.agents = cx.Stack(lambda: Agent(features, actions, next(seeds)), count)

    def by_member(self, x: jax.Array, axis: int) -> jax.Array:
        return x.reshape(*x.shape[:axis], len(self.agents), -1, *x.shape[axis + 1 :])

    @cx.jit(static_argnames="explore")
    def act(self, obs: jax.Array, explore: bool) -> jax.Array:
        return cx.vmap(Agent.act)(self.agents, self.by_member(obs, 0), explore).reshape(-1)

    @cx.jit
    def learn(self, *rollout: Any) -> Any:
        rollout = jax.tree.map(lambda x: self.by_member(x, 1), rollout)
        return cx.vmap(Agent.learn, (0, 1, 1, 1))(self.agents, *rollout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1", help="a Gymnasium task")
    parser.add_argument("--seeds", type=int, default=4, help="the number of members")
    parser.add_argument("--steps", type=int, default=500_000, help="give up after this many each")
    args = parser.parse_args()

    train, test, goal = make_task(args.env, args.seeds)
    ensemble = Ensemble(
        *train.single_observation_space.shape, train.single_action_space.n, args.seeds
    )
    best = np.full(args.seeds, -np.inf)
    for steps, rollout in zip(
        tqdm(range(0, args.steps, ENVS * HORIZON), unit="rollout"),
        rollouts(ensemble, train, 0),
        strict=False,
    ):
        ensemble.learn(*rollout)
        scores = returns_of(ensemble, test, train.num_envs + steps).reshape(args.seeds, -1).mean(1)
        best = np.maximum(best, scores)
        if best.min() >= goal:
            break
    print(
        f"{args.env}: {np.sum(best >= goal)} of {args.seeds} seeds reached {goal:g}. Best "
        f"returns: {best.round(1)}"
    )
    return int(best.min() < goal)


if __name__ == "__main__":
    sys.exit(main())
