"""Cutting a batch into pieces, and adding up their gradients in place."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.base.numerics import type_text
from cellax.base.types import Arrays, Aval
from cellax.private_jax.internals import jit_is_disabled
from cellax.program.annotations import backward_pass
from cellax.program.discharge import discharge
from cellax.program.trace import types_of

# Before this, adding into a ref fails on its way through a scan.
_ADDS_IN_PLACE = jax.__version_info__ >= (0, 11)


@dataclasses.dataclass
class Pieces:
    """Some pieces of one size, out of `total`. Piece i holds rows i, i + total, and so on."""

    numbers: range
    total: int = 1
    size: int = 0
    rows: int = 0
    batched: tuple[int, ...] = ()  # Which arrays are cut.

    @property
    def weight(self) -> float:
        return self.size / self.rows

    def indices(self) -> jax.Array:
        return jnp.arange(self.numbers.start, self.numbers.stop, dtype=jnp.int32)

    def take(self, arrays: Arrays, index: jax.Array) -> list[jax.Array]:
        return [self._rows(x, index) if i in self.batched else x for i, x in enumerate(arrays)]

    def types(self, arrays: Arrays) -> list[Aval]:
        types = types_of(arrays)
        return jax.make_jaxpr(self.take)(types, 0).out_avals if self.batched else types

    def _rows(self, x: jax.Array, index: jax.Array) -> jax.Array:
        x = jnp.asarray(x)
        if self.rows % self.total:
            return x[index + self.total * jnp.arange(self.size)]
        # The leading axis stays in place, so a sharded batch needs no communication.
        strided = x.reshape(self.size, self.total, *x.shape[1:])
        return jax.lax.dynamic_index_in_dim(strided, index, 1, keepdims=False)


def split_rows(arrays: Arrays, skipped: int, microbatch: int | None) -> list[Pieces]:
    """The pieces by size, in order. The first `skipped` arrays, and scalars, stay whole."""
    if microbatch is None:
        return [Pieces(range(1))]
    batched = tuple(i for i, x in enumerate(arrays) if i >= skipped and x.ndim)
    lengths = sorted({arrays[i].shape[0] for i in batched})
    if len(lengths) != 1:
        raise ValueError(
            "microbatch cuts the leading axis of every array argument, so it needs one length, "
            f"but finds {lengths}. Pass the batch as arguments, and close over other arrays."
        )
    (rows,) = lengths
    if rows <= microbatch:
        return [Pieces(range(1))]
    total = -(-rows // microbatch)
    size, longer = divmod(rows, total)
    groups = [(range(longer), size + 1), (range(longer, total), size)]
    return [Pieces(numbers, total, size, rows, batched) for numbers, size in groups if numbers]


def row_axis(piece: Aval, whole: Aval, pieces: Pieces, name: str) -> int | None:
    """The axis along which a result has an entry for each row, or None if it is to be averaged."""
    if piece.shape == whole.shape:
        return None
    for axis, length in enumerate(whole.shape):
        cut_here = (*whole.shape[:axis], pieces.size, *whole.shape[axis + 1 :])
        if length == pieces.rows and cut_here == piece.shape:
            return axis
    raise TypeError(
        f"With microbatch, the aux of {name} must have a fixed shape, or an entry for "
        f"each row. But it is {type_text(whole)} for {pieces.rows} rows, and {type_text(piece)} "
        f"for {pieces.size}."
    )


def interleaved(stages: Arrays, axis: int, rows: int) -> jax.Array:
    """A result for each row, from those of the pieces, which are stacked by their size."""
    stages = [jnp.moveaxis(x, axis + 1, 0) for x in stages]
    if len(stages) == 2:  # The shorter pieces get a row more, which is then cut off.
        stages = [jnp.concatenate([stages[0], jnp.concatenate([stages[1], stages[1][:1]])], 1)]
    size, count, *rest = stages[0].shape
    return jnp.moveaxis(stages[0].reshape(size * count, *rest)[:rows], 0, axis)


def add_gradient(
    loss: Callable[..., Any], points: Arrays, seed: ArrayLike, totals: Arrays | None
) -> tuple[list[jax.Array], Any]:
    """`totals + seed * gradient`, and the aux of `loss`."""
    backward: Any
    value, backward, aux = jax.vjp(loss, points, has_aux=True)
    with backward_pass(seed):
        seed = jnp.ones_like(value) * jnp.asarray(seed, value.dtype)
        if totals is None:
            return backward(seed)[0], aux
    same_dtypes = all(t.dtype == jnp.result_type(p) for t, p in zip(totals, points, strict=True))
    # Under `disable_jit`, JAX fails to compare the known indices at which it adds into a ref.
    if not (_ADDS_IN_PLACE and same_dtypes) or jit_is_disabled():
        return [t + g.astype(t.dtype) for t, g in zip(totals, backward(seed)[0], strict=True)], aux

    # With refs, a scanned stack adds each layer's gradient at once, and never holds them all.
    slots = [jax.ref.AbstractRef(jax.typeof(total)) for total in totals]

    def add_into(slots: list[jax.Ref]) -> None:
        backward.with_refs(slots)(seed)

    return discharge(jax.make_jaxpr(add_into)(slots), totals, [])[1], aux
