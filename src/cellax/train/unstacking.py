"""Shows an optimiser the members of a stack apart, under the paths that a list would have."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from cellax.core.kinds import Param
from cellax.core.protocol import stack_depths
from cellax.trees.paths import member_path

Layout = dict[str, tuple[tuple[int, ...], tuple[str, ...]]]


def layout_of(params: Mapping[str, Param]) -> Layout:
    """For each stacked parameter: the lengths of its stack axes, and a path for each member."""
    layout = {}
    for path, param in params.items():
        lengths = param.shape[: len(stack_depths(param, path))]
        if lengths and all(lengths):
            indices = np.ndindex(lengths)
            layout[path] = (lengths, tuple(member_path(param, path, index) for index in indices))
    return layout


def unstacked(values: Mapping[str, jax.Array], layout: Layout) -> dict[str, jax.Array]:
    members: dict[str, jax.Array] = {}
    for path, value in values.items():
        if path in layout:
            lengths, paths = layout[path]
            rows = value.reshape(len(paths), *value.shape[len(lengths) :])
            members.update(zip(paths, jnp.unstack(rows), strict=True))
        else:
            members[path] = value
    return members


def restacked(members: Mapping[str, jax.Array], layout: Layout) -> dict[str, jax.Array]:
    others, stacks = dict(members), {}  # Apart, since a member's path may be another stack's.
    for path, (lengths, paths) in layout.items():
        rows = jnp.stack([others.pop(member) for member in paths])
        stacks[path] = rows.reshape(*lengths, *rows.shape[1:])
    return others | stacks
