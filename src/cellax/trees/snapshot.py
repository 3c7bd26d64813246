"""A module with arrays in place of its cells is an ordinary pytree to JAX."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from cellax.core.cell import Cell
from cellax.trees import paths
from cellax.trees.copying import IS_SNAPSHOT, rebuild
from cellax.trees.frozen import freeze
from cellax.trees.matching import Match


@dataclasses.dataclass(frozen=True)
class _Hole:
    number: int


class Template:
    """A snapshot without its arrays. Templates are equal if their modules are alike."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __hash__(self) -> int:
        return hash(type(self.module))

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, Template) and bool(Match(self.module, other.module, 1))
        except ValueError:
            return False

    def __repr__(self) -> str:
        return "snapshot"

    def fill(self, leaves: Iterable[Any]) -> Any:
        leaves = [freeze(x, "") if isinstance(x, np.ndarray) else x for x in leaves]  # Keeps ties.
        filled = rebuild(self.module, lambda _, x: leaves[x.number] if isinstance(x, _Hole) else x)
        # JAX may fill in anything, such as axes, and expects to find it again.
        filled._cx_memo[Template] = (leaves, self)
        return filled


def take_apart(module: Any) -> tuple[list[Any], Template] | None:
    """The arrays and the template of a snapshot, or None for any other module."""
    if IS_SNAPSHOT not in module._cx_memo:
        return None
    if Template not in module._cx_memo:
        if any(isinstance(held, Cell) for _, held in paths.leaves(module)):
            module._cx_memo[Template] = None
            return None
        arrays: list[Any] = []

        def to_hole(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array):
                return leaf
            arrays.append(leaf)
            return _Hole(len(arrays) - 1)

        template = Template(rebuild(module, to_hole))
        module._cx_memo[Template] = (arrays, template) if arrays else None
    return module._cx_memo[Template]
