"""Gathers the results of a Python loop into outputs that are allocated once."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import numerics
from cellax.base.messages import check_unmasked
from cellax.program.skeleton import flatten, is_numeric
from cellax.transforms.maps.axes import leaf_axes, output_axis


class Results:
    def __init__(self, count: int, out_axes: Any, name: str) -> None:
        self._count, self._out_axes, self._name = count, out_axes, name
        self._structure: Any = None
        self._columns: list[_Constant | _Output] = []

    @property
    def has_unmapped(self) -> bool:
        return any(isinstance(c, _Constant) and is_numeric(c.value) for c in self._columns)

    def start(self, result: Any, is_batch: bool = False) -> None:
        leaves, self._structure = flatten(result)
        for leaf, axis in zip(leaves, leaf_axes(self._out_axes, result, "out_axes"), strict=True):
            if axis is not None and is_numeric(leaf):
                self._columns.append(_Output(leaf, axis, self._count, is_batch))
            else:
                self._columns.append(_Constant(leaf))

    def add(self, index: int, result: Any, *, is_batch: bool) -> None:
        if self._structure is None:
            self.start(result, is_batch)
        leaves, structure = flatten(result)
        if structure != self._structure:
            raise ValueError(
                f"{self._name} returned {self._structure} at first, but now {structure}."
            )
        for column, leaf in zip(self._columns, leaves, strict=True):
            column.add(index, leaf)

    def finish(self) -> Any:
        return self._structure.unflatten([column.finish() for column in self._columns])


class _Constant:
    """A result that has no axis, and so must be the same for every element."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def add(self, index: int, value: Any) -> None:
        if value is self.value:
            return
        is_same = numerics.same_bits if is_numeric(value) else operator.eq
        if not is_same(value, self.value):
            raise ValueError(
                "A result that is not an array, or whose out_axes is None, must be the same for "
                f"all elements, but {self.value!r} became {value!r}. Return an array, and give it "
                "an axis."
            )

    def finish(self) -> Any:
        return self.value


class _Output:
    """One result of all elements. It is a NumPy array if theirs are, or if JAX would wrap it."""

    def __init__(self, first: Any, axis: int, count: int, is_batch: bool) -> None:
        self.is_numpy, self.is_batch = isinstance(first, np.ndarray | np.generic), is_batch
        first = first if numerics.is_array(first) else np.asarray(first)
        self.axis, self.dtype = output_axis(axis, first.ndim - is_batch), first.dtype
        self.shape, shape = first.shape, list(first.shape)
        shape[self.axis : self.axis + is_batch] = [count]
        # Tracers and keys cannot go into a NumPy array.
        stays_in_jax = numerics.is_traced(first) or numerics.is_key(first.dtype)
        self.pieces: list[Any] | None = [] if count and stays_in_jax else None
        if self.pieces is None:
            self.output = np.empty(shape, self.dtype)
            self.rows = np.moveaxis(self.output, self.axis, 0)

    def add(self, index: int, value: Any) -> None:
        if self.pieces is not None:
            self.pieces.append(value if self.is_batch else jnp.expand_dims(value, self.axis))
            return
        check_unmasked("A result of lmap", value)
        value = np.asarray(value)
        if self.is_batch:
            self.rows[index : index + value.shape[self.axis]] = np.moveaxis(value, self.axis, 0)
        elif value.shape == self.shape and value.dtype == self.dtype:
            self.rows[index] = value
        else:
            raise ValueError(
                "Every element must give results of one shape and dtype, but "
                f"{self.dtype}{list(self.shape)} became {value.dtype}{list(value.shape)}. Pad or "
                "cast them."
            )

    def finish(self) -> Any:
        if self.pieces is not None:
            return jnp.concatenate(self.pieces, self.axis)
        stays_in_numpy = self.is_numpy or numerics.would_wrap(self.output)
        return self.output if stays_in_numpy else jax.device_put(self.output)
