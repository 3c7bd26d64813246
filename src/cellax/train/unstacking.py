"""Shows an optimiser the members of a stack apart, under the paths that a list would have."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from cellax.core.kinds import Param

Layout = dict[str, tuple[tuple[int, ...], tuple[str, ...]]]


def layout_of(params: Mapping[str, Param]) -> Layout:
    """For each stacked parameter: the lengths of its stack axes, and a path for each member."""
    layout = {}
    for path, param in params.items():
        lengths = param.shape[: len(param._member_depths)]
        if lengths and all(lengths):
            indices = itertools.product(*map(range, lengths))
            layout[path] = (lengths, tuple(param._member_path(path, index) for index in indices))
    return layout


def apart(values: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for path, value in values.items():
        if path in layout:
            lengths, paths = layout[path]
            rows = value.reshape(len(paths), *value.shape[len(lengths) :])
            members.update(zip(paths, jnp.unstack(rows), strict=True))
        else:
            members[path] = value
    return members


def together(members: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    values = dict(members)
    for path, (lengths, paths) in layout.items():
        rows = jnp.stack([values.pop(member) for member in paths])
        values[path] = rows.reshape(*lengths, *rows.shape[1:])
    return values
