"""Handing a function one member of its arguments: a slice of each array, stand-ins for cells."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import reshard

from cellax.base import numerics
from cellax.base.types import Arrays, Aval, PyTree, PyTreeDef
from cellax.core.cell import Cell
from cellax.core.opaque import Opaque, is_opaque, stood_for
from cellax.core.protocol import describe, type_of
from cellax.program.annotations import Loop
from cellax.program.skeleton import is_numeric
from cellax.program.trace import Program, types_of
from cellax.transforms.loops.resolving import substitute_at, whole_state
from cellax.trees.stack.stack import Stack, unwrap


class Members:
    """A tree with an axis for each leaf. A leaf whose axis is None is the same for all members."""

    def __init__(
        self,
        tree: PyTree,
        axes: Sequence[int | None],
        what: str | tuple[str, ...],
        size: int | None,
    ) -> None:
        self._structure: PyTreeDef
        pairs, self._structure = jax.tree.flatten_with_path(tree, is_opaque)
        self._given = [leaf for _, leaf in pairs]
        self._leaves = list(self._given)
        self._layout = axes, what, size
        self._modules: list[int] = []  # The indices of the mapped cells, modules and stacks.
        self._sizes = {} if size is None else {size: "the size given"}
        self.arrays: list[jax.Array] = []
        self.array_axes: list[int] = []
        self._array_indices: list[int | None] = []  # None for an array inside a snapshot.
        self.cell_axes: dict[Cell, int] = {}
        for i, ((keys, leaf), axis) in enumerate(zip(pairs, axes, strict=True)):
            if axis is not None:
                name = what if isinstance(what, str) else what[keys[0].idx]
                name += jax.tree_util.keystr(keys if isinstance(what, str) else keys[1:])
                self._add(i, leaf, axis, name)
        if len(self._sizes) != 1:
            found = ", but ".join(f"{name} has {size}" for size, name in self._sizes.items())
            raise ValueError(
                f"The mapped axes must be equally long: {found}."
                if found
                else "No argument has an axis to run over. Pass an array, or give the size."
            )
        (self.count,) = self._sizes
        self.loop = Loop("step {} of a scan" if what == "xs" else "member {} of a map", self.count)
        given = [stood_for(self._given[i]) for i in self._modules]
        self._has_rows = bool(given) and all(isinstance(x, Stack | Cell) for x in given)
        # A watcher tells the members apart by one more array, which holds their numbers.
        self._is_numbered = self._has_rows and bool(self.loop.watchers)
        if self._is_numbered:
            numbers, spec = np.arange(self.count, dtype=np.int32), self.spec_entry()
            self._add_part(None, reshard(numbers, jax.P(spec)) if spec else numbers, 0, "")

    def _add(self, index: int, leaf: object, axis: int, name: str) -> None:
        if not isinstance(leaf, Opaque):
            self._add_part(index, leaf, axis, name)
            return
        self._leaves[index], parts, length = unwrap(leaf)
        self._modules.append(index)
        if length is not None:
            if axis != 0:
                raise ValueError(f"{name} is a Stack, whose members lie along axis 0, not {axis}.")
            self._sizes.setdefault(length, name)
        for part in parts:
            self._add_part(None, part, axis, describe(part) if isinstance(part, Cell) else name)

    def _add_part(self, index: int | None, part: Any, axis: int, name: str) -> None:
        if not (is_numeric(part) or isinstance(part, Cell)):
            raise TypeError(f"{name} is a {type(part).__name__}, which has no axis to run over.")
        shape = getattr(part, "shape", ())
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{name} has shape {shape}, so it has no axis {axis} to run over.")
        axis %= len(shape)
        self._sizes.setdefault(shape[axis], name)
        if not isinstance(part, Cell):
            self.arrays.append(part)
            self.array_axes.append(axis)
            self._array_indices.append(index)
        elif self.cell_axes.setdefault(part, axis) != axis:
            raise ValueError(
                f"{name} is mapped along two axes, {self.cell_axes[part]} and {axis}. Pick one."
            )

    @property
    def cells(self) -> Iterable[Cell]:
        return self.cell_axes

    def with_cells(self, replacements: Mapping[int, Cell]) -> Self:
        leaves = substitute_at(self._given, self._modules, replacements)
        return type(self)(self._structure.unflatten(leaves), *self._layout)

    @property
    def array_types(self) -> list[Aval]:
        return list(map(numerics.without_axis, types_of(self.arrays), self.array_axes))

    @property
    def stand_ins(self) -> list[tuple[Cell, Aval]]:
        axes = self.cell_axes.items()
        return [(cell, numerics.without_axis(type_of(cell), axis)) for cell, axis in axes]

    def member(self, slices: Arrays, stand_ins: Sequence[Cell]) -> PyTree:
        """The tree as one member sees it."""
        return self._structure.unflatten(self._member_leaves(slices, stand_ins))

    def call(self, fn: Callable[..., PyTree], slices: Arrays, stand_ins: Sequence[Cell]) -> PyTree:
        """Calls `fn` for one member, if the tree is `(args, kwargs)`."""
        args, kwargs = self.member(slices, stand_ins)
        return fn(*args, **kwargs)

    def builder(self, stand_ins: Sequence[Cell]) -> Callable[[Arrays], PyTree]:
        """`member`, for many calls with the same stand-ins. It copies modules only once."""
        if None in self._array_indices:
            return lambda slices: self.member(slices, stand_ins)
        leaves: Any = self._member_leaves(self.arrays, stand_ins)

        def build(slices: Arrays) -> PyTree:
            for index, piece in zip(self._array_indices, slices, strict=True):
                leaves[index] = piece
            return self._structure.unflatten(leaves)

        return build

    def _member_leaves(self, slices: Arrays, stand_ins: Sequence[Cell]) -> list[PyTree]:
        leaves = list(self._leaves)
        replacements: dict[int, object] = dict(zip(map(id, self.cell_axes), stand_ins, strict=True))
        for index, array, piece in zip(self._array_indices, self.arrays, slices, strict=True):
            if index is None:
                replacements[id(array)] = piece
            else:
                leaves[index] = piece
        rows: object = self.loop if self._has_rows else None
        if self._is_numbered and numerics.is_traced(slices[-1]):
            self.loop.row = weakref.ref(slices[-1])
        elif self._is_numbered:
            rows = int(slices[-1])
        return substitute_at(leaves, self._modules, replacements, rows=rows)

    def spec_entry(self) -> Hashable:
        """The explicit mesh axes, if any, over which the members are spread."""
        types = [*map(type_of, self.cell_axes), *types_of(self.arrays)]
        axes = [*self.cell_axes.values(), *self.array_axes]
        return next((t.sharding.spec[axis] for t, axis in zip(types, axes, strict=True)), None)

    def state(self, program: Program) -> list[jax.Ref]:
        return whole_state(program, program.refs, list(self.cell_axes))
