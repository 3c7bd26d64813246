"""What comes before the first compiled step: the import, building a model, and an eager call."""

import compileall
import functools
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import Times, check_same, race
from benchmarks.steps.learners import NnxNetwork, forward, problem

DEPTH = 8


def in_cellax(width: int) -> list[Any]:
    rng = cx.Rng(0)
    return [cx.nn.Linear(width, width, rng=rng) for _ in range(DEPTH)]


def in_nnx(width: int) -> list[Any]:
    rngs = nnx.Rngs(0)
    return [nnx.Linear(width, width, rngs=rngs) for _ in range(DEPTH)]


def in_equinox(width: int) -> list[Any]:
    keys = jax.random.split(jax.random.key(0), DEPTH)
    return [eqx.nn.Linear(width, width, key=key) for key in keys]


BUILDERS = {"cellax": in_cellax, "Flax NNX": in_nnx, "Equinox": in_equinox}


def building() -> Iterator[Row]:
    for width in (32, 512):
        runs = {name: lambda b=b, w=width: b(w)[-1].bias[...] for name, b in BUILDERS.items()}
        check_same({name: run().shape for name, run in runs.items()})  # The values are random.
        times, work = race(runs, calls=2, rounds=21), f"Building 8 `Linear` layers of {width}"
        yield from (times.row(work, "Flax NNX", 1), times.row(work, "Equinox"))


def eager_call() -> Iterator[Row]:
    def call(layers: Sequence[Any], x: jax.Array) -> jax.Array:
        for layer in layers:
            x = jnp.tanh(layer(x))
        return x

    for width in (32, 512):
        ours, theirs, x = in_cellax(width), in_nnx(width), jnp.ones((16, width))
        for layer, twin in zip(ours, theirs, strict=True):
            twin.kernel[...], twin.bias[...] = layer.weight[...].T, layer.bias[...]
        models = {"cellax": ours, "Flax NNX": theirs}
        runs = {name: functools.partial(call, layers, x) for name, layers in models.items()}
        check_same({name: run() for name, run in runs.items()})
        yield race(runs, calls=10).row(
            f"An eager call of 8 `Linear` layers of {width}", "Flax NNX", 1
        )

    weights, (x, _) = problem(32, DEPTH)
    models = {"cellax": cx.wrap(weights), "Flax NNX": NnxNetwork(weights).layers}
    runs = {name: functools.partial(forward, layers, x) for name, layers in models.items()}
    check_same({name: run() for name, run in runs.items()})
    yield race(runs, calls=10).row("An eager call that reads each `Param` itself", "Flax NNX")


_IMPORTS = """
from time import perf_counter as now
start = now()
import jax, optax
theirs = now() - start
import cellax
print(now() - start, theirs)
"""


def importing() -> Iterator[Row]:
    """cellax imports JAX and Optax, so one fresh process gives both times."""
    compileall.compile_dir(Path(cx.__file__).parent, quiet=1)  # pip compiled the others.
    outputs = [subprocess.check_output([sys.executable, "-c", _IMPORTS]) for _ in range(11)]
    ours, theirs = ([float(output.split()[i]) for output in outputs] for i in (0, 1))
    other = "`import jax, optax`"
    yield Times({"cellax": ours, other: theirs}).row("`import cellax`", other, 1.1)


BENCHMARKS = [building, eager_call, importing]
