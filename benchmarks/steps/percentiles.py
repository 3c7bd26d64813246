"""`Normalize("perc")`, against two calls of `jnp.percentile`."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import check_same, race


@jax.jit
def by_sorting(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    low, high = jnp.percentile(x, 5), jnp.percentile(x, 95)
    return low, high - low


def percentiles() -> Iterator[Row]:
    for size, calls, goal in [(2**18, 1, 0.33), (1024, 100, 1)]:
        x, norm = jax.random.normal(jax.random.key(0), (size,)), cx.Normalize("perc")
        # The average is debiased, so after one batch it equals that batch's percentiles.
        update = cx.jit(functools.partial(norm, update=True))
        runs = {"cellax": functools.partial(update, x)}
        runs["two `jnp.percentile`"] = functools.partial(by_sorting, x)
        check_same({name: run() for name, run in runs.items()}, 1e-5)
        yield race(runs, calls).row(
            f'`Normalize("perc")` on {size:,} values', "two `jnp.percentile`", goal
        )


BENCHMARKS = [percentiles]
