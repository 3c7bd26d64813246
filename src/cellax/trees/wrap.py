"""`wrap`: a tree of cells from a tree of arrays."""

from collections.abc import Callable

from cellax.arguments.checks import check_callback, check_instance
from cellax.base import numerics
from cellax.base.types import PyTree
from cellax.core.kinds import Param, State
from cellax.core.protocol import give_name, set_stack_depths, stack_depths
from cellax.trees import paths
from cellax.trees.copying import rebuild
from cellax.trees.paths import cell_paths
from cellax.trees.stack.stack import Stack


def wrap(pytree: PyTree, *, trainable: Callable[[str], bool] | None = None) -> PyTree:
    """`pytree` with a `Param` for each trainable float or complex array, else a `State`.

    >>> cx.wrap({"w": jnp.ones(2), "mean": jnp.zeros(2)}, trainable=lambda path: path == "w")
    {'w': Param(float32[2]), 'mean': State(float32[2])}
    """
    check_instance("pytree", pytree)
    if trainable is not None:
        check_callback("trainable", trainable, "path", "bool")

    def to_cell(path: str, leaf: object) -> object:
        if not numerics.is_array(leaf):
            return leaf
        trains = numerics.is_inexact(leaf.dtype) and (trainable is None or trainable(path))
        cell = Param(leaf) if trains else State(leaf)
        give_name(cell, path)
        return cell

    wrapped = rebuild(pytree, to_cell)
    _set_stack_depths_in(wrapped)
    return wrapped


def _set_stack_depths_in(tree: PyTree) -> None:
    """Tells cells made from the arrays of a snapshot which of their axes are a stack's."""
    stacks = [(path, node) for path, node, _ in paths.walk(tree) if isinstance(node, Stack)]
    members = [(paths.parts_of(at), set(map(id, node._per_member()))) for at, node in stacks]
    for cell, (path, *_) in cell_paths(tree).items() if stacks else ():
        parts = paths.parts_of(path)
        around = [at for at, ids in members if id(cell) in ids and parts[: len(at)] == at]
        depths = [len(parts) - len(at) for at in around]
        if not stack_depths(cell, path):
            set_stack_depths(cell, tuple(depths))
