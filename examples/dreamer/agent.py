"""The agent: an actor and a critic that learn from what the world model imagines."""

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient
from layers import Mlp, TwoHot
from replay import Replay, Step
from world import FEATURES, Belief, World, log_probabilities

import cellax as cx

LENGTH, BATCH, HORIZON = 16, 16, 10
RATE, DISCOUNT, TRACE_DECAY, ENTROPY = 2e-3, 0.99, 0.95, 3e-3


class Actor(cx.Module):
    def __init__(self, actions: int, rng: cx.Rng) -> None:
        self.net, self.rng = Mlp(FEATURES, actions, rng, silent=True), rng
        self.returns = cx.Normalize("perc", limit=1.0)
        self.entropy = cx.Metric()

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.random.categorical(self.rng(), log_probabilities(self.net(x)))

    def loss(
        self, x: jax.Array, actions: jax.Array, returns: jax.Array, values: jax.Array
    ) -> jax.Array:
        _, scale = self.returns(returns, update=True)
        logp = log_probabilities(self.net(x))
        chosen = jnp.take_along_axis(logp, actions[..., None], -1)[..., 0]
        entropy = -(jnp.exp(logp) * logp).sum(-1)
        self.entropy.add(entropy)
        return -chosen * (returns - values) / scale - ENTROPY * entropy


def lambda_returns(rewards: jax.Array, discounts: jax.Array, values: jax.Array) -> jax.Array:
    """Row t of each argument is for the state that action t leads to."""

    def back(later: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        reward, discount, value = row
        now = reward + discount * ((1 - TRACE_DECAY) * value + TRACE_DECAY * later)
        return now, now

    return cx.scan(back, values[-1], (rewards, discounts, values), reverse=True)[1]


class Agent(cx.Module):
    """`example` is one step of each game, and the replay buffer has `rows` of those."""

    def __init__(self, example: Step, actions: int, rows: int, seed: int, dtype: str) -> None:
        rng, self.dtype = cx.Rng(seed), dtype
        self.world = World(example.observation.shape[1:], actions, rng)
        self.actor, self.critic = Actor(actions, rng), TwoHot(FEATURES, rng)
        self.slow_critic = cx.SlowModel(self.critic, rate=0.02)
        adam = optax.chain(optax.clip_by_global_norm(100), optax.adam(RATE))
        self.opt = cx.Optimizer([self.world, self.actor, self.critic], adam, metrics=True)
        self.replay = Replay(example, rows, rng)
        self.belief = cx.wrap(Belief.blank(len(example.reward)), trainable=lambda path: False)
        self.value = cx.Metric()

    @cx.jit
    def act(self, step: Step) -> jax.Array:
        """Remembers one step of each game, and chooses the next actions."""
        self.replay.add(step)
        net = cx.view(self, dtype=self.dtype)
        seen = net.world.senses.encode(step.observation)
        belief, _ = net.world.dynamics.observe(cx.read(self.belief), step, seen)
        cx.write(self.belief, belief)
        return net.actor(belief.features())

    @cx.atomic  # A batch that would put a NaN anywhere changes nothing.
    def learn(self) -> None:
        self.opt.minimize(cx.view(self, dtype=self.dtype).loss, self.replay.sample(LENGTH, BATCH))
        self.slow_critic.update()

    def loss(self, steps: Step) -> jax.Array:
        world_loss, beliefs = self.world.loss(steps)
        frozen = cx.view(self, stop_gradient=True)
        x, actions = frozen.imagine(
            Belief(*(stop_gradient(jax.lax.collapse(b, 0, 2)) for b in beliefs))
        )

        values = frozen.critic(x)
        discounts = DISCOUNT * jax.nn.sigmoid(frozen.world.goes_on(x[1:])[..., 0])
        returns = lambda_returns(frozen.world.reward(x[1:]), discounts, values[1:])
        self.value.add(values[0])
        # An imagined step is weighted by the chance that its episode has not ended yet.
        weights = jnp.vstack([~steps.is_terminal.ravel(), discounts[:-1]]).cumprod(0)
        actor_loss = self.actor.loss(x[:-1], actions, returns, values[:-1])
        critic_loss = self.critic.loss(x[:-1], returns, self.slow_critic(x[:-1]))
        return world_loss + jnp.mean(weights * (actor_loss + critic_loss))

    def imagine(self, start: Belief) -> tuple[jax.Array, jax.Array]:
        """The features of `start` and of `HORIZON` more states, and the actions between them."""

        def one(belief: Belief, _: None) -> tuple[Belief, tuple[jax.Array, jax.Array]]:
            action = self.actor(belief.features())
            belief = self.world.dynamics.imagine(belief, action)
            return belief, (belief.features(), action)

        _, (later, actions) = cx.scan(one, start, length=HORIZON)
        return jnp.concatenate([start.features()[None], later]), actions
