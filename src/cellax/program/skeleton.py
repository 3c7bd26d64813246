"""Splitting a tree into the arrays that a transform traces and the rest, which it leaves alone."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from cellax.base import numerics
from cellax.base.types import PyTree, PyTreeDef
from cellax.core.opaque import Opaque, hides_arrays

_HOLE = object()


class Skeleton(NamedTuple):
    """A tree with holes where its arrays were."""

    structure: PyTreeDef
    leaves: list[Any]

    def fill(self, arrays: Iterable[object]) -> PyTree:
        remaining = iter(arrays)
        return self.structure.unflatten([next(remaining) if x is _HOLE else x for x in self.leaves])

    def call(self, fn: Callable[..., PyTree], arrays: Iterable[jax.Array]) -> PyTree:
        """For the skeleton of `(args, kwargs)`."""
        args, kwargs = self.fill(arrays)
        return fn(*args, **kwargs)

    def statics(self) -> list[object]:
        return [leaf for leaf in self.leaves if leaf is not _HOLE]

    def is_like(self, other: "Skeleton") -> bool:
        return self.structure == other.structure and all(map(_same, self.leaves, other.leaves))

    def array_paths(self) -> list[str]:
        """Where each array goes, such as `[0]['x']`."""
        pairs, _ = jax.tree.flatten_with_path(self.structure.unflatten(self.leaves), hides_arrays)
        return [jax.tree_util.keystr(keys) for keys, leaf in pairs if leaf is _HOLE]


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and not isinstance(a, Opaque) and a == b)


def is_numeric(leaf: object) -> bool:
    return numerics.is_array(leaf) or isinstance(leaf, bool | int | float | complex)


def flatten(
    tree: PyTree, is_leaf: Callable[[object], bool] = hides_arrays
) -> tuple[list[Any], PyTreeDef]:
    """As `jax.tree.flatten`, with cells and live modules as leaves."""
    return jax.tree.flatten(tree, is_leaf)


def split(
    tree: PyTree,
    is_traced: Callable[[object], bool] = numerics.is_array,
    is_leaf: Callable[[object], bool] = hides_arrays,
) -> tuple[list[jax.Array], Skeleton]:
    leaves, structure = flatten(tree, is_leaf)
    arrays = [leaf for leaf in leaves if is_traced(leaf)]
    return arrays, Skeleton(structure, [_HOLE if is_traced(leaf) else leaf for leaf in leaves])
