"""`in_axes` and `out_axes`: from a prefix of a tree to one axis for each leaf."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from cellax.base import numerics
from cellax.base.types import Args, Kwargs, PyTree
from cellax.core.opaque import Opaque, hides_arrays, is_opaque
from cellax.program.skeleton import flatten
from cellax.program.trace import Program
from cellax.transforms.loops.members import Members


def leaf_axes(
    prefix: PyTree, tree: PyTree, name: str, is_leaf: Callable[[object], bool] = hides_arrays
) -> list[Any]:
    """The entry of `prefix`, an axis, a spec or None, for each leaf of `tree`."""
    leaves, structure = flatten(tree, is_leaf)
    plain = structure.unflatten([0] * len(leaves))  # JAX would not put an axis in a cell's place.
    try:
        return structure.flatten_up_to(jax.tree.broadcast(prefix, plain, lambda x: x is None))
    except ValueError as error:
        raise ValueError(f"{name}={prefix!r} must be a prefix of the tree {structure}.") from error


def result_axes(prefix: PyTree, program: Program, name: str) -> list[Any]:
    """The entry of `prefix` for each array that the program returns."""
    results = program.outputs.fill(program.output_types)
    pairs = zip(leaf_axes(prefix, results, name), flatten(results)[0], strict=True)
    return [entry for entry, leaf in pairs if isinstance(leaf, jax.core.ShapedArray)]


def members_of_call(
    in_axes: PyTree, args: Args, kwargs: Kwargs, size: int | None = None
) -> Members:
    """As in `jax.vmap`, keywords are mapped along axis 0. What is not an array passes whole."""
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if isinstance(prefix, tuple) and len(prefix) != len(args):
        raise ValueError(
            f"in_axes={in_axes!r} has {len(prefix)} entries, but the call has {len(args)} "
            "positional arguments."
        )
    axes = leaf_axes(prefix, args, "in_axes", is_opaque)
    axes += leaf_axes(0, kwargs, "keywords", is_opaque)
    leaves = flatten((args, kwargs), is_opaque)[0]
    axes = [
        int(a) if a is not None and (numerics.is_array(x) or isinstance(x, Opaque)) else None
        for a, x in zip(axes, leaves, strict=True)
    ]
    return Members((args, kwargs), axes, ("args", "kwargs"), size)


def output_axis(axis: int, member_ndim: int) -> int:
    if not -member_ndim - 1 <= axis <= member_ndim:
        raise ValueError(
            f"out_axes asks for axis {axis} of a result that has {member_ndim + 1} axes."
        )
    return int(axis) % (member_ndim + 1)


def with_axis_on(x: jax.Array, axis: int, mesh_axes: Hashable) -> jax.Array:
    """`x`, with `axis` explicitly sharded over `mesh_axes`, or whole if that is None."""
    spec = list(jax.typeof(x).sharding.spec)
    if spec[axis] == mesh_axes:
        return x
    spec[axis] = mesh_axes
    return jax.sharding.reshard(x, jax.P(*spec))
