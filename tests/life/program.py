"""What a user would write for any tree: a loss that visits every cell, and a training step."""

import jax
import jax.numpy as jnp

import cellax as cx
from life.training import CURVATURE


def children(node):
    if isinstance(node, dict):
        return node
    if isinstance(node, cx.Module):
        return {n: child for n, child in vars(node).items() if n[0] != "_" and n != "training"}
    if isinstance(node, tuple):
        return node._asdict()
    return {str(i): child for i, child in enumerate(node)}


def at(node, *names):
    for name in names:
        node = getattr(node, name) if isinstance(node, cx.Module) else children(node)[name]
    return node


def is_key(value):
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def loss(node, x, by_rows=False):
    if isinstance(node, float):
        return node
    if isinstance(node, cx.Metric):
        node.add(x)
        return 0.0
    if isinstance(node, cx.Param):
        return CURVATURE / 2 * jnp.sum((node[...].astype(jnp.float32) - x) ** 2)
    if isinstance(node, cx.Cell):
        _advance(node)
        return 0.0
    if isinstance(node, cx.Stack) and by_rows:  # The first by a traced index, the rest by a slice.
        first = loss(node[jnp.argmax(x[None])], x, by_rows)
        return first + (loss(node[1:], x) if len(node) > 1 else 0)
    if isinstance(node, cx.Stack):
        return cx.scan(lambda total, member: (total + loss(member, x), None), 0 * x, node)[0]
    return sum(loss(child, x, by_rows) for child in children(node).values())


def _advance(cell):
    if isinstance(cell, cx.Rng):
        cell()
    elif cell.dtype == bool:
        cell[...] = ~cell[...]
    elif not is_key(cell):
        cell.addupdate(1)


def loss_through_views(model, x):
    return loss(cx.view(model, dtype=jnp.float32), x, by_rows=True)


def step(tree, x, loss=loss):
    parts = children(tree)
    if "optimizer" in parts:
        value = parts["optimizer"].minimize(loss, parts["model"], x)
    else:
        value = loss(parts["model"], x)
    for name in "slow", "slower":
        if name in parts:
            parts[name].update()
    return value


# All trees share these, so a trace that serves the wrong copy shows.
atomic_step = cx.jit(cx.atomic(step))
STEPS = {
    "eager step": step,
    "jitted step": cx.jit(step),
    "step through views": cx.jit(lambda tree, x: step(tree, x, loss_through_views)),
    "atomic step": lambda tree, x: atomic_step(tree, x)[0],
}
