"""Maps, deep stacks and microbatches in a budget, beside NIFTy, folx, Equinox and `lax.map`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import folx
import jax
import jax.numpy as jnp
import nifty.re
import numpy as np
from timing import machine, race

import cellax as cx

BUDGET = 8 * 2**20


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape)), shape)


def megabytes(fn: Callable[..., Any], *args: Any) -> float:
    return cx.inspect(fn, *args).temp_bytes / 1e6


def show_memory(title: str, limit: float, ours: float, **others: float) -> bool:
    beside = "".join(f", {name} {size:.1f} MB" for name, size in others.items())
    print(
        f"{title}: {ours:.1f} MB (goal {limit:.1f} MB, "
        f"{'met' if ours <= limit else 'MISSED'}){beside}"
    )
    return ours <= limit


def maps() -> list[bool]:
    weights, x = (normal(64, 2048) / 8, normal(2048, 64) / 45), normal(8191, 64)

    def mapped(mapper: Callable[..., Any]) -> Callable[..., jax.Array]:
        return lambda w, x: mapper(lambda row: jnp.tanh(row @ w[0]) @ w[1])(x)

    def lax_map(size: int) -> Callable[..., Any]:
        return lambda f: functools.partial(jax.lax.map, f, batch_size=size)

    mappers = {
        "cellax": functools.partial(cx.smap, memory=BUDGET),
        "NIFTy": nifty.re.smap,
        "folx 512": functools.partial(folx.batched_vmap, max_batch_size=512),
        "Equinox vmap": eqx.filter_vmap,
        **{f"lax.map {size}": lax_map(size) for size in (32, 64, 128, 256, 512, 768)},
    }
    sizes = {name: megabytes(mapped(m), weights, x) for name, m in mappers.items()}
    runs = {name: functools.partial(jax.jit(mapped(m)), weights, x) for name, m in mappers.items()}
    for run in runs.values():
        np.testing.assert_allclose(run(), runs["Equinox vmap"](), atol=1e-4)
    times = race(runs, calls=2, rounds=21)
    best = min(
        (n for n in runs if n.startswith("lax") and sizes[n] <= BUDGET / 1e6), key=times.median
    )
    for name in ("folx 512", "Equinox vmap"):
        print(f"  {name}: {times.median(name) * 1e3:.0f} ms, {sizes[name]:.1f} MB")

    def gradient(mapper: Callable[..., Any]) -> float:
        return megabytes(jax.grad(lambda w, x: jnp.sum(mapped(mapper)(w, x) ** 2)), weights, x)

    with_remat, cube = (
        functools.partial(cx.smap, batch_size=128, remat=True),
        jnp.zeros((2048, 512, 16)),
    )
    return [
        show_memory("smap in 8 MiB", BUDGET / 1e6, sizes["cellax"], vmap=sizes["Equinox vmap"]),
        times.report("Its time", "cellax", "NIFTy", 0.3),
        times.report("Its time", "cellax", best, 1.1),
        show_memory(
            "Its gradient",
            12,
            gradient(with_remat),
            lax_map=gradient(lax_map(128)),
            vmap=gradient(jax.vmap),
        ),
        show_memory(
            "smap over an inner axis",
            4,
            megabytes(cx.smap(jnp.sin, 1, 1), cube),
            NIFTy=megabytes(nifty.re.smap(jnp.sin, 1, 1), cube),
        ),
    ]


def python_loop() -> bool:
    f, x = jax.jit(lambda row: jnp.tanh(row) * 2), normal(2000, 16)
    rows = list(x)
    runs = {
        "cellax": lambda: cx.lmap(f)(x),
        "NIFTy": lambda: nifty.re.lmap(f)(x),
        "bare calls": lambda: [f(row) for row in rows][-1],
    }
    np.testing.assert_allclose(runs["cellax"](), runs["NIFTy"]())
    times = race(runs, calls=1, rounds=15)
    print(f"  bare calls: {times.median('bare calls') / times.median('NIFTy'):.2f}x")
    return times.report("lmap", "cellax", "NIFTy", 0.5)


def stack_gradient(width: int, depth: int, microbatch: int | None = None, **options: Any) -> Any:
    rng = cx.Rng(0)
    stack = cx.Stack(lambda: cx.nn.Linear(width, width, rng=rng), depth)

    def loss(x: jax.Array) -> jax.Array:
        return jnp.mean(cx.scan(lambda x, m: (jnp.tanh(m(x)), None), x, stack, **options)[0] ** 2)

    return cx.jit(cx.grad(loss, wrt=stack, microbatch=microbatch))


def deep_stack() -> list[bool]:
    x, levels = normal(4096, 64), {f"remat={n}": stack_gradient(64, 61, remat=n) for n in range(4)}
    sizes = {name: megabytes(gradient, x) for name, gradient in levels.items()}
    np.testing.assert_allclose(
        levels["remat=2"](x)["bias"], levels["remat=0"](x)["bias"], atol=1e-6
    )
    times = race({name: functools.partial(g, x) for name, g in levels.items()}, calls=1, rounds=15)
    print("  " + ", ".join(f"{name} {times.median(name) * 1e3:.0f} ms" for name in levels))
    return [
        show_memory("61 layers, remat=2", 24, sizes.pop("remat=2"), **sizes),
        times.report("Its time", "remat=2", "remat=1", 1.15),
    ]


def microbatches() -> bool:
    return show_memory(
        "8 layers of 1,024, microbatch=16",
        12,
        megabytes(stack_gradient(1024, 8, 16), normal(128, 1024)),
    )


if __name__ == "__main__":
    print(machine())
    sys.exit(not all([*maps(), python_loop(), *deep_stack(), microbatches()]))
