"""`in_axes` and `out_axes`: from a prefix of a tree to one axis for each leaf."""

import numbers
from typing import Any

import jax

from cellax.core import numerics
from cellax.core.opaque import Opaque, hides_arrays, is_opaque
from cellax.core.skeleton import flatten
from cellax.transforms.members import Members


def check_axes(axes: Any, name: str) -> None:
    for axis in jax.tree.leaves(axes):
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(
                f"{name} must be an integer, None, or a tree of those, but it holds {axis!r}."
            )


def leaf_axes(prefix: Any, tree: Any, name: str, is_leaf: Any = hides_arrays) -> list[int | None]:
    structure: Any
    axes, structure = jax.tree.flatten(prefix, is_leaf=lambda axis: axis is None)
    try:
        parts = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            f"{name}={prefix!r} must be a prefix of the tree {flatten(tree)[1]}."
        ) from error
    return [axis for axis, part in zip(axes, parts, strict=True) for _ in flatten(part, is_leaf)[0]]


def members_of_call(
    in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any], size: int | None = None
) -> Members:
    """As in `jax.vmap`, keywords are mapped along axis 0. What is not an array passes whole."""
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if isinstance(prefix, tuple) and len(prefix) != len(args):
        raise ValueError(
            f"in_axes={in_axes!r} has {len(prefix)} entries, but the call has {len(args)} "
            "positional arguments."
        )
    axes = [
        *leaf_axes(prefix, args, "in_axes", is_opaque),
        *leaf_axes(0, kwargs, "keywords", is_opaque),
    ]
    leaves = flatten((args, kwargs), is_opaque)[0]
    axes = [
        a if numerics.is_array(x) or isinstance(x, Opaque) else None
        for a, x in zip(axes, leaves, strict=True)
    ]
    return Members((args, kwargs), axes, ("args", "kwargs"), size)


def output_axis(axis: int, member_ndim: int) -> int:
    if not -member_ndim - 1 <= axis <= member_ndim:
        raise ValueError(
            f"out_axes asks for axis {axis} of a result that has {member_ndim + 1} axes."
        )
    return axis % (member_ndim + 1)


def with_axis_on(x: Any, axis: int, mesh_axes: Any) -> Any:
    """`x`, with `axis` explicitly sharded over `mesh_axes`, or whole if that is None."""
    spec = list(jax.typeof(x).sharding.spec)
    if spec[axis] == mesh_axes:
        return x
    spec[axis] = mesh_axes
    return jax.sharding.reshard(x, jax.P(*spec))
