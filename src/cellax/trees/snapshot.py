"""A module with arrays in place of its cells is an ordinary pytree to JAX."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from cellax.core.cell import Cell
from cellax.core.opaque import Composite
from cellax.trees import paths
from cellax.trees.copying import rebuild
from cellax.trees.frozen import freeze
from cellax.trees.matching import are_alike


@dataclasses.dataclass(frozen=True)
class _Hole:
    number: int


class Template:
    """A snapshot without its arrays. Templates are equal if their modules are alike."""

    def __init__(self, module: Composite) -> None:
        self.module = module

    def __hash__(self) -> int:
        return hash(type(self.module))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and are_alike(self.module, other.module)

    def __repr__(self) -> str:
        return "snapshot"

    def fill(self, leaves: Iterable[object]) -> Composite:
        leaves = [freeze(x, "") if isinstance(x, np.ndarray) else x for x in leaves]  # Keeps ties.
        filled = rebuild(self.module, lambda _, x: leaves[x.number] if isinstance(x, _Hole) else x)
        if any(isinstance(x, np.ndarray | np.generic) for x in leaves):  # As by `jax.device_get`.
            holes = [path for path, x in paths.leaves(self.module) if isinstance(x, _Hole)]
            object.__setattr__(filled, "_cx_snapshot", tuple(holes))
        # JAX may fill in anything, such as axes, and expects to find it again.
        filled._cx_derived.snapshot = (leaves, self)
        return filled


def take_apart(module: Composite) -> tuple[list[Any], Template] | None:
    """The arrays and the template of a snapshot, or None for any other module."""
    if not hasattr(module, "_cx_snapshot"):
        return None
    if module._cx_derived.snapshot is None:
        if any(isinstance(held, Cell) for _, held in paths.leaves(module)):
            module._cx_derived.snapshot = ()
            return None
        arrays: list[Any] = []

        def to_hole(path: str, leaf: object) -> object:
            if not (isinstance(leaf, jax.Array) or path in module._cx_snapshot):
                return leaf
            arrays.append(leaf)
            return _Hole(len(arrays) - 1)

        template = Template(rebuild(module, to_hole))
        module._cx_derived.snapshot = (arrays, template) if arrays else ()
    return module._cx_derived.snapshot or None
