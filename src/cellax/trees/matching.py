"""Checks that two members of a stack are alike, and pairs up their cells."""

import types
from collections.abc import Set
from typing import Any, NoReturn

from cellax.base import numerics
from cellax.base.numerics import type_text
from cellax.base.types import PyTree
from cellax.core.cell import Cell
from cellax.core.nodes import LEAF, join, kind_of, references
from cellax.core.opaque import Composite
from cellax.core.protocol import traits
from cellax.core.reach import reachable_cells

_COMPARED_BY_PARTS = (Composite, dict, list, tuple, types.FunctionType, types.MethodType)


def are_alike(first: PyTree, other: PyTree) -> bool:
    """Whether two trees differ in nothing but the values of their cells."""
    try:
        return bool(Match(first, other, 1))
    except ValueError:
        return False


class Match:
    """Compares member `number` with member 0. `partners` maps member 0's cells to the other's."""

    def __init__(self, first: PyTree, other: PyTree, number: int) -> None:
        self.number = number
        self.partners: dict[Cell, Cell] = {}
        self._compared: dict[tuple[int, int], tuple[object, object]] = {}
        self._compare(first, other, "")

    def _compare(self, a: Any, b: Any, path: str) -> None:
        if a is b:
            for inner, held in reachable_cells(a):
                self._pair(held, held, join(path, inner))
            return
        if (id(a), id(b)) in self._compared:
            return
        self._compared[id(a), id(b)] = (a, b)
        if type(a) is not type(b):
            self._refuse(path, type(a).__name__, type(b).__name__)
        elif isinstance(a, Cell) and kind_of(a) is LEAF:
            self._pair(a, b, path)
        elif numerics.is_array(a):
            has_no_value = numerics.is_traced(a)
            if not (type_text(a) == type_text(b) if has_no_value else numerics.same_bits(a, b)):
                self._refuse(path, "one plain array", "another")
        elif isinstance(a, types.FunctionType) and a.__code__ is not b.__code__:
            if a.__code__.replace(co_firstlineno=1) != b.__code__.replace(co_firstlineno=1):
                self._refuse(path, a, b)
            self._compare_parts(a, b, path)
        elif isinstance(a, _COMPARED_BY_PARTS) or (references(a) and not isinstance(a, Set)):
            self._compare_parts(a, b, path)
        elif a != b and (a == a or b == b):  # NaN matches NaN.
            self._refuse(path, a, b)

    def _compare_parts(self, a: Any, b: Any, path: str) -> None:
        ours, theirs = references(a), references(b)
        if isinstance(a, Composite):
            ours, theirs = (sorted(parts, key=lambda part: part[0]) for parts in (ours, theirs))
        names, other_names = ([name for name, _ in parts] for parts in (ours, theirs))
        if names != other_names:
            self._refuse(path, f"the parts {names}", str(other_names))
        for (name, x), (_, y) in zip(ours, theirs, strict=True):
            self._compare(x, y, join(path, name))

    def _pair(self, a: Cell, b: Cell, path: str) -> None:
        if type_text(a) != type_text(b):
            self._refuse(path, type_text(a), type_text(b), "Stack only members that are alike.")
        if (traits(a).merge, traits(a).rollback) != (traits(b).merge, traits(b).rollback):
            self._refuse(path, "one merge or rollback", "another", "Give them the same options.")
        if self.partners.setdefault(a, b) is not b:
            self._refuse(path, "a tied cell", "a separate one", "Tie the same cells in each.")

    def _refuse(self, path: str, first: object, other: object, remedy: str = "") -> NoReturn:
        remedy = remedy or (
            "Members share one program, so what differs between them must be in a cell: use "
            "cx.State or cx.wrap, and optax.inject_hyperparams for an optimiser's settings. "
            "If the class takes no cell there, keep the members in a list."
        )
        raise ValueError(
            f"The members of a Stack differ at '{path}': member 0 has {first}, and member "
            f"{self.number} has {other}. {remedy}"
        )
