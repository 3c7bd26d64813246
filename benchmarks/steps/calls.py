"""The calls that people really make: fed from NumPy, guarded, outside `jit`, on several devices."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
from flax import nnx

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import Run, check_same, race
from benchmarks.steps.learners import (
    LEARNERS,
    PEERS,
    Batch,
    NnxNetwork,
    by_hand,
    forward,
    guarded,
    problem,
)
from benchmarks.steps.training import RATE

BY_HAND = "JAX by hand"


def _rows(work: str, steps: dict[str, Run], goal: float | None, calls: int) -> Iterator[Row]:
    check_same({name: [step() for _ in range(3)] for name, step in steps.items()}, 1e-3)
    times = race(steps, calls, rounds=101)
    yield times.row(work, BY_HAND, goal)
    yield from (times.row(work, peer) for peer in PEERS if peer in steps)


def _from_numpy(batch: Batch) -> Batch:
    return (dict(zip("xy", map(np.array, batch), strict=True)),)


def numpy_step() -> Iterator[Row]:
    weights, batch = problem(32, 8)
    steps = {name: make(weights, _from_numpy(batch), RATE) for name, make in LEARNERS.items()}
    return _rows("The small step, with a dict of NumPy arrays", steps, 1, 50)


def guarded_steps() -> Iterator[Row]:
    for work, (weights, batch), goal, calls in [
        ("The small step under `atomic`", problem(32, 8), 1.5, 50),
        ("The small step under `atomic`, from NumPy", problem(32, 8), None, 50),
        ("Under `atomic` at width 256", problem(256, 8), 1.4, 5),
        ("Under `atomic` at width 256, batch 256", problem(256, 8, rows=256), 1.15, 2),
    ]:
        given = weights, _from_numpy(batch) if "NumPy" in work else batch, RATE
        yield from _rows(work, {"cellax": guarded(*given), BY_HAND: by_hand(*given)}, goal, calls)


def choose(layers: Any, observation: jax.Array, key: jax.Array, explore: bool) -> jax.Array:
    logits = forward(layers, observation)
    return jax.random.categorical(key, logits) if explore else logits.argmax(-1)


class Actor(cx.Module):
    def __init__(self, weights: Any) -> None:
        self.net, self.rng = cx.wrap(weights), cx.Rng(0)

    @cx.jit(static_argnames="explore")
    def act(self, observation: jax.Array, explore: bool) -> jax.Array:
        return choose(self.net, observation, self.rng(), explore)


def acting() -> Iterator[Row]:
    weights, (observation, _) = problem(64, 3, rows=8)
    observation, actor, key = np.array(observation), Actor(weights), jax.random.key(0)

    @functools.partial(jax.jit, static_argnames="explore", donate_argnums=1)
    def act(weights: Any, key: jax.Array, observation: jax.Array, explore: bool) -> Any:
        key, fresh = jax.random.split(key)
        return key, choose(weights, observation, fresh, explore)

    def with_a_threaded_key() -> np.ndarray:
        nonlocal key
        key, action = act(weights, key, observation, explore=True)
        return np.asarray(action)

    @nnx.jit(static_argnames="explore", graph=False)
    def act_in_nnx(net: Any, stream: Any, observation: jax.Array, explore: bool) -> jax.Array:
        stream[...], fresh = jax.random.split(stream[...])
        return choose(net.layers, observation, fresh, explore)

    net, stream = NnxNetwork(weights), nnx.Variable(jax.random.key(0))
    steps = {
        "cellax": lambda: np.asarray(actor.act(observation, explore=True)),
        BY_HAND: with_a_threaded_key,
        "Flax NNX": lambda: np.asarray(act_in_nnx(net, stream, observation, explore=True)),
    }
    yield from _rows("Acting, from NumPy to NumPy", steps, 1, 100)

    net, given = cx.wrap(weights), (observation, jax.random.key(1))
    ours, theirs = (jit(choose, static_argnames="explore") for jit in (cx.jit, jax.jit))
    steps = {
        "cellax": lambda: np.asarray(ours(net, *given, explore=True)),
        BY_HAND: lambda: np.asarray(theirs(weights, *given, explore=True)),
    }
    yield from _rows("Acting, with the key as an argument", steps, 1, 100)


class Replay(cx.Module):
    def __init__(self, rows: int) -> None:
        self.rows, self.count = cx.State(jnp.zeros((rows, 250))), cx.State(0)
        self.rng = cx.Rng(0)

    @cx.jit
    @cx.atomic
    def step(self, row: jax.Array) -> jax.Array:
        self.rows[self.count[...] % len(self.rows)] = row
        self.count.addupdate(1)
        filled = jnp.minimum(self.count[...], len(self.rows))
        return self.rows[jax.random.randint(self.rng(), (16,), 0, filled)].mean()


def replay() -> Iterator[Row]:
    row, large, small, other = jnp.ones(250), Replay(100_000), Replay(100), "The same with 0.1 MB"
    steps = {"cellax": lambda: large.step(row)[0], other: lambda: small.step(row)[0]}
    check_same({name: step() for name, step in steps.items()})
    work = "An `atomic` step on a replay buffer of 100 MB"
    yield race(steps, 50, 101).row(work, other, 1.5)
    sizes = (cx.inspect(buffer.step, row).temp_bytes for buffer in (large, small))
    yield Row(work, other, "B", *sizes, most=1e6)


def loops_outside_jit() -> Iterator[Row]:
    rng, x = cx.Rng(0), jnp.ones((16, 32))
    layers = cx.LayerScan(lambda: cx.nn.Linear(32, 32, rng=rng), 8)
    stacked = layers.weight[...], layers.bias[...]

    def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        return x @ weights[0].T + weights[1], None

    steps = {"cellax": lambda: layers(x), "`lax.scan`": lambda: jax.lax.scan(layer, x, stacked)[0]}
    check_same({name: step() for name, step in steps.items()})
    yield race(steps, 10, 61).row("A `LayerScan` outside `jit`, again", "`lax.scan`", 10)

    net = cx.wrap(problem(32, 3)[0])
    member, other = functools.partial(forward, net), "A trace of its function"
    mapped = cx.smap(member)
    check_same({"cellax": mapped(x), other: member(x)})
    steps = {"cellax": lambda: mapped(x), other: lambda: jax.make_jaxpr(lambda x: member(x))(x[0])}
    yield race(steps, 10, 61).row("An `smap` outside `jit`, again", other, 3)


def eight_devices() -> Iterator[Row]:
    jax.extend.backend.clear_backends()
    jax.config.update("jax_num_cpu_devices", 8)
    with jax.set_mesh(jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))):
        weights, batch = problem(32, 8)
        given = jax.device_put(weights, jax.P()), jax.device_put(batch, jax.P("data")), RATE
        steps = {name: make(*given) for name, make in LEARNERS.items()}
        # Few calls at a time: with more in flight, the devices' threads wait for each other.
        yield from _rows("The small step on 8 virtual devices", steps, 1, 3)


def metrics() -> Iterator[Row]:
    x, gathered = jnp.linspace(-1, 1, 20 * 64).reshape(20, 64), [cx.Metric() for _ in range(20)]

    @cx.jit
    def ours(x: jax.Array) -> jax.Array:
        for metric, row in zip(gathered, x, strict=True):
            metric.add(row)
        return x.sum()

    @functools.partial(jax.jit, donate_argnums=0)
    def add(sums: Any, x: jax.Array) -> Any:
        pairs = zip(sums, x, strict=True)
        return [(total + row.sum(), count + row.size) for (total, count), row in pairs], x.sum()

    sums = [(jnp.zeros(()), jnp.zeros(())) for _ in range(20)]

    def theirs() -> jax.Array:
        nonlocal sums
        sums, out = add(sums, x)
        return out

    yield from _rows("20 metrics", {"cellax": lambda: ours(x), BY_HAND: theirs}, 1.1, 100)
    means = [total / count for total, count in sums]
    check_same({"cellax": list(cx.metrics(gathered).values()), BY_HAND: means}, 1e-2)


BENCHMARKS = [numpy_step, guarded_steps, acting, replay, loops_outside_jit, eight_devices, metrics]
