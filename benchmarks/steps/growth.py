"""How cost grows with the size of the work, and that memory does not grow with time."""

import ctypes
import functools
import gc
import platform
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import psutil

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import Run, race, race_fresh
from benchmarks.steps.learners import by_hand, in_cellax, problem

Work = tuple[Callable[[jax.Array], jax.Array], jax.Array]


def _cells(count: int) -> Work:
    counters = [cx.State(jnp.zeros(32)) for _ in range(count)]

    def add(x: jax.Array) -> jax.Array:
        for counter in counters:
            counter.addupdate(x)
        return counters[-1][...]

    return add, jnp.ones(32)


def _layers(count: int) -> Work:
    rng = cx.Rng(0)
    layers = cx.LayerScan(lambda: cx.nn.Linear(32, 32, rng=rng), count)
    return lambda x: cx.grad(lambda: layers(x).sum(), wrt=layers)()["weight"], jnp.ones((16, 32))


def _members(count: int) -> Work:
    layer, total = cx.nn.Linear(32, 32, rng=cx.Rng(0)), cx.State(0.0, merge="sum")

    def member(x: jax.Array) -> jax.Array:
        total.addupdate(x.sum())
        return layer(x)

    return cx.smap(member, batch_size=10), jnp.ones((count, 32))


def _tracer(fn: Callable[[jax.Array], Any], x: jax.Array) -> Run:
    return lambda: len(jax.make_jaxpr(cx.jit(fn))(x).eqns)


def tenfold() -> Iterator[Row]:
    sizes = [
        (_cells, "cells", 100),
        (_layers, "scanned layers", 64),
        (_members, "mapped rows", 1000),
    ]
    for make, what, count in sizes:
        other = f"{count:,} {what}"
        works = {"cellax": make(10 * count), other: make(count)}
        traces = race({name: _tracer(*work) for name, work in works.items()}, calls=1, rounds=9)
        yield traces.row(f"Tracing {10 * count:,} {what}", other, 12)
        runs = {name: functools.partial(cx.jit(fn), x) for name, (fn, x) in works.items()}
        yield race(runs, calls=10).row(f"Running {10 * count:,} {what}", other, 12)


def deep_compile() -> Iterator[Row]:
    def first_call(fn: Callable[[jax.Array], Any], x: jax.Array) -> Run:
        jax.clear_caches()
        return lambda: jax.jit(fn).lower(x).compile() and None

    depths = {"cellax": 640, "64 layers": 64}
    makers = {name: functools.partial(first_call, *_layers(n)) for name, n in depths.items()}
    yield race_fresh(makers, calls=1, rounds=11).row(
        "Compiling 640 scanned layers", "64 layers", 1.5
    )


def row_write() -> Iterator[Row]:
    def writer(megabytes: int) -> Run:
        cell = cx.State(jnp.zeros((megabytes * 1024, 256)))

        @cx.jit
        def write(index: jax.Array, row: jax.Array) -> jax.Array:
            cell[index] = row
            return index

        return functools.partial(write, jnp.int32(7), jnp.ones(256))

    times = race({"cellax": writer(256), "one of 1 MB": writer(1)}, calls=500)
    yield times.row("Writing a row of a 256 MB cell", "one of 1 MB", 3)


def _growth(run: Run, count: int) -> int:
    """The memory that the process gains over `count` calls, after as many to warm up."""
    sizes = []
    for _ in range(2):  # The first half fills the allocator's pools and JAX's bounded caches.
        for _ in range(count):
            jax.block_until_ready(run())
        gc.collect()
        if platform.libc_ver()[0] == "glibc":  # It holds on to freed memory unless asked.
            ctypes.CDLL(None).malloc_trim(0)
        sizes.append(psutil.Process().memory_info().rss)
    return max(sizes[1] - sizes[0], 0)


def leaks() -> Iterator[Row]:
    given = *problem(32, 8), 0.02
    sizes = [_growth(make(*given), 10_000) for make in (in_cellax, by_hand)]
    yield Row("Memory gained over 10,000 steps", "JAX by hand", "B", *sizes, most=1e6)
    # Each model holds 4 MB, so the goal is less than one of them.
    given = *problem(512, 1), 0.02
    sizes = [_growth(lambda make=make: make(*given)(), 100) for make in (in_cellax, by_hand)]
    yield Row("Memory gained over 100 dropped models", "JAX by hand", "B", *sizes, most=4e6)


BENCHMARKS = [tenfold, deep_compile, row_write, leaks]
