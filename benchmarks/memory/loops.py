"""Maps, deep stacks and microbatches in a budget, beside NIFTy, folx, Equinox and `lax.map`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import folx
import jax
import jax.numpy as jnp
import nifty.re

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import check_same, race

BUDGET = 8 * 2**20


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape)), shape)


def temporaries(fn: Callable[..., Any], *args: Any) -> int:
    return cx.inspect(fn, *args).temp_bytes


def maps() -> Iterator[Row]:
    weights, x = (normal(64, 2048) / 8, normal(2048, 64) / 45), normal(8191, 64)

    def mapped(mapper: Callable[..., Any]) -> Callable[..., jax.Array]:
        return lambda w, x: mapper(lambda row: jnp.tanh(row @ w[0]) @ w[1])(x)

    def lax_map(size: int) -> Callable[..., Any]:
        return lambda f: functools.partial(jax.lax.map, f, batch_size=size)

    mappers = {
        "cellax": functools.partial(cx.smap, memory=BUDGET),
        "NIFTy": nifty.re.smap,
        "folx at 512 rows": functools.partial(folx.batched_vmap, max_batch_size=512),
        "Equinox's `vmap`": eqx.filter_vmap,
        **{f"`lax.map` at {size} rows": lax_map(size) for size in (32, 64, 128, 256, 512, 768)},
    }
    sizes = {name: temporaries(mapped(m), weights, x) for name, m in mappers.items()}
    runs = {name: functools.partial(jax.jit(mapped(m)), weights, x) for name, m in mappers.items()}
    check_same({name: run() for name, run in runs.items()}, 1e-3)
    times = race(runs, calls=2, rounds=21)
    best = min((n for n in runs if "lax.map" in n and sizes[n] <= BUDGET), key=times.median)
    work = '`smap(memory="8MiB")`'
    yield from (times.row(work, "NIFTy", 0.3), times.row(work, best, 1.1))
    for peer in ("folx at 512 rows", "Equinox's `vmap`"):
        yield times.row(work, peer)
        yield Row(work, peer, "B", sizes["cellax"], sizes[peer], most=BUDGET)

    def gradient(mapper: Callable[..., Any]) -> int:
        return temporaries(jax.grad(lambda w, x: jnp.sum(mapped(mapper)(w, x) ** 2)), weights, x)

    pair = gradient(functools.partial(cx.smap, batch_size=128, remat=True)), gradient(lax_map(128))
    yield Row("The gradient of `smap(remat=True)`", "`lax.map`", "B", *pair, most=12e6)
    cube = jnp.zeros((2048, 512, 16))
    pair = [temporaries(smap(jnp.sin, 1, 1), cube) for smap in (cx.smap, nifty.re.smap)]
    yield Row("`smap` over an inner axis", "NIFTy", "B", *pair, most=4e6)


def python_loop() -> Iterator[Row]:
    f, x = jax.jit(lambda row: jnp.tanh(row) * 2), normal(2000, 16)
    runs = {"cellax": lambda: cx.lmap(f)(x), "NIFTy": lambda: nifty.re.lmap(f)(x)}
    check_same({name: run() for name, run in runs.items()})
    yield race(runs, calls=1, rounds=15).row("`lmap` over 2,000 rows", "NIFTy", 0.5)


def stack_gradient(width: int, depth: int, microbatch: int | None = None, **options: Any) -> Any:
    rng = cx.Rng(0)
    stack = cx.Stack(lambda: cx.nn.Linear(width, width, rng=rng), depth)

    def loss(x: jax.Array) -> jax.Array:
        return jnp.mean(cx.scan(lambda x, m: (jnp.tanh(m(x)), None), x, stack, **options)[0] ** 2)

    return cx.jit(cx.grad(loss, wrt=stack, microbatch=microbatch))


def deep_stack() -> Iterator[Row]:
    x, levels = (
        normal(4096, 64),
        {f"`remat={n}`": stack_gradient(64, 61, remat=n) for n in range(4)},
    )
    sizes = {name: temporaries(gradient, x) for name, gradient in levels.items()}
    check_same({name: gradient(x)["bias"] for name, gradient in levels.items()})
    times = race({name: functools.partial(g, x) for name, g in levels.items()}, calls=1, rounds=15)
    ours = "`remat=2`"
    work = f"The gradient of 61 layers, {ours}"
    yield times.row(work, "`remat=1`", 1.15, ours)
    for other in ("`remat=0`", "`remat=1`", "`remat=3`"):
        yield Row(work, other, "B", sizes[ours], sizes[other], most=24e6)


def microbatches() -> Iterator[Row]:
    x, gradients = normal(128, 1024), {n: stack_gradient(1024, 8, n) for n in (16, None)}
    check_same({str(n): gradient(x)["bias"] for n, gradient in gradients.items()})
    sizes = [temporaries(gradient, x) for gradient in gradients.values()]
    yield Row("8 layers of 1,024, `microbatch=16`", "the whole batch", "B", *sizes, most=12e6)


BENCHMARKS = [maps, python_loop, deep_stack, microbatches]
