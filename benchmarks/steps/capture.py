"""`capture` and `patch` on a scan of 64 layers, beside the same by hand as outputs of a scan."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cellax as cx
from benchmarks.common.table import Row
from benchmarks.common.timing import check_same, race

LAYERS, WIDTH, ROWS, CHOSEN = 64, 256, 256, 40


class Layer(cx.Module):
    def __init__(self, rng: cx.Rng) -> None:
        self.weight = cx.Param(jax.random.normal(rng(), (WIDTH, WIDTH)) / WIDTH)

    def __call__(self, x: jax.Array) -> jax.Array:
        return layer(self.weight[...], x)


def layer(weight: jax.Array, x: jax.Array) -> jax.Array:
    return x + jnp.tanh(x @ weight)


def norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x).sum())


def by_path(rows: jax.Array) -> dict[str, jax.Array]:
    return {str(i): row for i, row in enumerate(jnp.unstack(rows))}


def every_layer(keep: Callable[[jax.Array], jax.Array], weights: jax.Array, x: jax.Array) -> Any:
    out, rows = jax.lax.scan(lambda x, w: ((y := layer(w, x)), keep(y)), x, weights)
    return out, by_path(rows)


@jax.custom_vjp
def probed(x: jax.Array, probe: jax.Array) -> jax.Array:
    """The gradient of `probe` is the norm of that of `x`, so that no more than that is kept."""
    return x


probed.defvjp(lambda x, _: (x, None), lambda _, gradient: (gradient, norm(gradient)))


def gradient_norms(weights: jax.Array, x: jax.Array) -> Any:
    def loss(weights: jax.Array, probes: jax.Array) -> jax.Array:
        step = lambda x, row: (probed(layer(row[0], x), row[1]), None)  # noqa: E731
        return jnp.square(jax.lax.scan(step, x, (weights, probes))[0]).mean()

    gradient, norms = jax.grad(loss, (0, 1))(weights, jnp.zeros(LAYERS))
    return gradient, by_path(norms)


def one_layer(weights: jax.Array, x: jax.Array) -> Any:
    def step(carry: Any, row: Any) -> Any:
        y = layer(row[0], carry[0])
        return (y, jnp.where(row[1] == CHOSEN, y, carry[1])), None

    out, kept = jax.lax.scan(step, (x, jnp.zeros_like(x)), (weights, jnp.arange(LAYERS)))[0]
    return out, {str(CHOSEN): kept}


def one_patched(weights: jax.Array, x: jax.Array) -> Any:
    def step(x: jax.Array, row: Any) -> Any:
        return jax.lax.cond(row[1] == CHOSEN, jnp.sin, lambda y: y, layer(row[0], x)), None

    return jax.lax.scan(step, x, (weights, jnp.arange(LAYERS)))[0], {}


def memory_of(step: Any, *args: Any) -> int:
    figures = step.lower(*args).compile().memory_analysis()
    return figures.temp_size_in_bytes + figures.output_size_in_bytes


def captures() -> Iterator[Row]:
    rng = cx.Rng(0)
    model, x = cx.LayerScan(lambda: Layer(rng), LAYERS), jax.random.normal(rng(), (ROWS, WIDTH))
    weights, gradient = model.weight[...], cx.grad(lambda x: jnp.square(model(x)).mean(), wrt=model)
    patched = cx.patch(model, {str(CHOSEN): jnp.sin})
    works = {
        "`capture` of all 64 layers": (
            cx.capture(model, "*"),
            functools.partial(every_layer, lambda y: y),
        ),
        "`capture` of their norms": (
            cx.capture(model, "*", reduce=norm),
            functools.partial(every_layer, norm),
        ),
        "`capture` of their gradients' norms": (
            cx.capture(gradient, "*", reduce=norm, gradients=True),
            gradient_norms,
        ),
        "`capture` of one layer": (cx.capture(model, str(CHOSEN)), one_layer),
        "`patch` of one layer": (lambda x: (patched(x), {}), one_patched),
    }
    for work, (ours, theirs) in works.items():
        ours, theirs = cx.jit(ours), jax.jit(theirs)
        steps = {
            "cellax": functools.partial(ours, x),
            "JAX by hand": functools.partial(theirs, weights, x),
        }
        results = {name: jax.tree.leaves((run()[0], dict(run()[1]))) for name, run in steps.items()}
        check_same({name: np.hstack([*map(np.ravel, xs)]) for name, xs in results.items()}, 1e-3)
        yield race(steps, 1, 61).row(work, "JAX by hand", 1.05)
        sizes = memory_of(ours, x), memory_of(theirs, weights, x)
        yield Row(work, "JAX by hand", "B", *sizes, most_ratio=1.05)


BENCHMARKS = [captures]
