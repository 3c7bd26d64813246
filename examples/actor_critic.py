"""Trains an actor-critic agent on a Gymnasium task until it reaches the task's own threshold.

    python examples/actor_critic.py --env CartPole-v1 --seed 0

Weights, optimiser moments, a target critic, two running normalisers and the random key all change
as the agent learns. They live in cells, so no function here passes any of them in or out.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import cellax as cx

ENVS, HORIZON, EPOCHS, MINIBATCHES, WIDTH = 16, 128, 4, 8, 64
DISCOUNT, TRACE_DECAY, CLIP, ENTROPY = 0.99, 0.95, 0.2, 1e-3


class Block(cx.Module):
    def __init__(self, rng: cx.Rng) -> None:
        self.norm = cx.nn.LayerNorm(WIDTH)
        self.dense = cx.nn.Linear(WIDTH, WIDTH, rng=rng)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + jnp.tanh(self.dense(self.norm(x)))


class Network(cx.Module):
    def __init__(self, inputs: int, outputs: int, rng: cx.Rng) -> None:
        self.embed = cx.nn.Linear(inputs, WIDTH, rng=rng)
        self.blocks = cx.LayerScan(lambda: Block(rng), 2)  # Traces one block for all.
        self.head = cx.nn.Linear(WIDTH, outputs, rng=rng, weight_init=jax.nn.initializers.zeros)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.blocks(jnp.tanh(self.embed(x))))


class Agent(cx.Module):
    def __init__(self, features: int, actions: int, seed: Any) -> None:
        self.rng = cx.Rng(seed)
        self.actor = Network(features, actions, self.rng)
        self.critic = Network(features, 1, self.rng)
        self.target = cx.SlowModel(self.critic, rate=0.1)
        self.observations = cx.Normalize("meanstd", shape=(features,), rate=None, limit=1e-3)
        self.returns = cx.Normalize("perc", rate=0.1, limit=1.0)
        adam = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(5e-4))
        self.opt = cx.Optimizer([self.actor, self.critic], adam)
        self.steps = cx.State(0, rollback=False)

    @cx.jit(static_argnames="explore")
    def act(self, obs: jax.Array, explore: bool) -> jax.Array:
        logits = self.actor(self.observations.normalize(obs))
        return jax.random.categorical(self.rng(), logits) if explore else logits.argmax(-1)

    @cx.jit
    @cx.atomic  # A rollout that would put a NaN anywhere changes nothing.
    def learn(self, obs: jax.Array, actions: jax.Array, steps: dict[str, jax.Array]) -> jax.Array:
        """Learns from one rollout, in which `obs` has one more row than the rest."""
        x = self.observations.normalize(obs)
        values = self.returns.denormalize(self.target(x)[..., 0])
        advantages = estimate_advantages(values, steps)
        returns = values[:-1] + advantages
        self.returns.update(returns, mask=steps["live"])
        targets, advantages = self.returns.normalize(returns), advantages / self.returns.stats()[1]
        old_logp, _ = self.policy(x[:-1], actions)
        rows = (x[:-1], actions, old_logp, advantages, targets, steps["live"])
        rows = [part.reshape(-1, *part.shape[2:]) for part in rows]

        def minibatch(_: None, chosen: jax.Array) -> tuple[None, jax.Array]:
            loss = self.opt.minimize(self.loss, *(part[chosen] for part in rows))
            self.target.update()
            return None, loss

        orders = [jax.random.permutation(self.rng(), actions.size) for _ in range(EPOCHS)]
        _, losses = cx.scan(minibatch, None, jnp.stack(orders).reshape(EPOCHS * MINIBATCHES, -1))
        self.observations.update(obs)
        self.steps.addupdate(actions.size)
        return losses.mean()

    def policy(self, x: jax.Array, actions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log-probability of each action, and the entropy of each choice."""
        logp = jax.nn.log_softmax(self.actor(x))
        chosen = jnp.take_along_axis(logp, actions[..., None], -1)[..., 0]
        return chosen, -(jnp.exp(logp) * logp).sum(-1)

    def loss(self, *batch: jax.Array) -> jax.Array:
        x, actions, old_logp, advantages, targets, live = batch
        logp, entropy = self.policy(x, actions)
        ratio = jnp.exp(logp - old_logp)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        value_error = (self.critic(x)[..., 0] - targets) ** 2
        return jnp.mean(0.5 * value_error - gain - ENTROPY * entropy, where=live)


def estimate_advantages(values: jax.Array, steps: dict[str, jax.Array]) -> jax.Array:
    errors = steps["reward"] + DISCOUNT * ~steps["terminal"] * values[1:] - values[:-1]

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error, done = step
        advantage = error + DISCOUNT * TRACE_DECAY * ~done * later
        return advantage, advantage

    return cx.scan(back, jnp.zeros_like(values[0]), (errors, steps["done"]), reverse=True)[1]


def rollouts(agent: Any, envs: Any, seed: int) -> Any:
    """Yields the arguments of `Agent.learn` for ever."""
    obs, done = envs.reset(seed=seed)[0], np.zeros(envs.num_envs, bool)
    while True:
        seen, actions, steps = [obs], [], []
        for _ in range(HORIZON):
            live = ~done  # Gymnasium spends the step after an episode on the reset.
            actions.append(np.asarray(agent.act(obs, explore=True)))
            obs, reward, terminal, cut, _ = envs.step(actions[-1] + envs.single_action_space.start)
            done = terminal | cut
            seen.append(obs)
            steps.append({"reward": reward, "terminal": terminal, "done": done, "live": live})
        yield np.stack(seen), np.stack(actions), jax.tree.map(lambda *x: np.stack(x), *steps)


def returns_of(agent: Any, envs: Any, seed: int) -> Any:
    """The return of one episode in each of `envs`, taking the best actions."""
    obs, total, playing = envs.reset(seed=seed)[0], 0.0, np.ones(envs.num_envs, bool)
    while playing.any():
        actions = np.asarray(agent.act(obs, explore=False)) + envs.single_action_space.start
        obs, reward, terminal, cut, _ = envs.step(actions)
        total, playing = total + reward * playing, playing & ~(terminal | cut)
    return total


def make_task(name: str, agents: int = 1) -> tuple[Any, Any, float]:
    """Environments to train in, 20 to evaluate in, and the return that counts as solved."""
    try:
        spec = gym.spec(name) if ":" not in name else gym.make(name).spec
        limit, sizes = spec.max_episode_steps or 10_000, (agents * ENVS, agents * 20)
        train, test = (gym.make_vec(spec, n, "sync", max_episode_steps=limit) for n in sizes)
    except (gym.error.Error, ImportError) as error:
        sys.exit(f"Cannot make {name}: {error}")
    obs, actions = train.single_observation_space, train.single_action_space
    if len(obs.shape or ()) != 1 or not isinstance(actions, gym.spaces.Discrete):
        sys.exit(f"{name} needs vector observations and discrete actions, not {obs} and {actions}.")
    if spec.reward_threshold is None:
        sys.exit(f"{name} has no reward_threshold to judge by. Register it with one.")
    return train, test, spec.reward_threshold


def train(agent: Agent, envs: Any, test: Any, goal: float, args: Any) -> list[tuple[int, float]]:
    """Returns the learning curve."""
    curve, steps = [], int(agent.steps[...])
    experience = rollouts(agent, envs, args.seed + steps)
    with tqdm(total=args.steps, initial=steps, unit="step", unit_scale=True) as bar:
        while True:
            curve.append((steps, returns_of(agent, test, args.seed + ENVS + steps).mean()))
            bar.set_postfix(mean_return=curve[-1][1], refresh=False)
            if curve[-1][1] >= goal or steps >= args.steps:
                return curve
            rollout = next(experience)
            _, verdict = agent.learn(*rollout)
            if not verdict.ok:
                bar.write(f"Skipped a rollout. {verdict.explain(agent.learn, *rollout)}")
            steps += ENVS * HORIZON
            bar.update(ENVS * HORIZON)
            if args.checkpoint:
                cx.save(args.checkpoint, agent)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1", help="a Gymnasium task")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=500_000, help="give up after this many")
    parser.add_argument("--plot", default="learning_curve.png", help="where to save the curve")
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from and save to")
    args = parser.parse_args()

    envs, test, goal = make_task(args.env)
    agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.n, args.seed)
    if args.checkpoint and args.checkpoint.exists():
        try:
            cx.load(args.checkpoint, agent)
        except (ValueError, OSError) as error:
            sys.exit(f"Cannot resume: {error}")
    try:
        curve = train(agent, envs, test, goal, args)
    except KeyboardInterrupt:
        print(f"Interrupted after {agent.steps[...]:,} steps")
        return 130
    finally:
        if args.checkpoint:
            cx.save(args.checkpoint, agent)

    axes = Figure().add_subplot(title=args.env, xlabel="steps", ylabel="mean return of 20 episodes")
    axes.plot(*zip(*curve, strict=True), marker=".")
    axes.axhline(goal, color="grey", linestyle="--")
    axes.figure.savefig(args.plot)
    steps, score = curve[-1]
    verdict = "solved" if score >= goal else "not solved"
    print(f"{args.env} {verdict}: mean return {score:.1f} (goal {goal:g}) after {steps:,} steps")
    return 0 if score >= goal else 1


if __name__ == "__main__":
    sys.exit(main())
