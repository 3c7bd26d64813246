"""A loop over blocks of rows, with no padding and no rearranged copy of an input or output."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cellax.base import numerics
from cellax.base.annotate import annotated
from cellax.base.types import Arrays, Aval, Index, PyTree
from cellax.program.annotations import Loop, Rounds

_DISTINCT_ROWS: dict[str, Any] = {
    "unique_indices": True,
    "indices_are_sorted": True,
    "wrap_negative_indices": False,
    "mode": "promise_in_bounds",
}


class Sliced(NamedTuple):
    """Arrays, and the axis along which the rows of each lie."""

    arrays: Arrays
    axes: Sequence[int]

    def block(self, start: jax.Array, size: int) -> list[jax.Array]:
        return [_take(x, axis, start, size) for x, axis in zip(*self, strict=True)]

    def with_block(self, start: jax.Array, blocks: Arrays) -> list[jax.Array]:
        return [_put(x, axis, start, block) for x, axis, block in zip(*self, blocks, strict=True)]


# (carry, start, size, blocks of the read arrays, blocks of the rewritten ones)
#     -> (carry, new blocks of the rewritten arrays followed by blocks of the outputs)
BlockStep = Callable[[Any, Any, int, list[jax.Array], list[jax.Array]], tuple[PyTree, Arrays]]
# (carry, length, read arrays, rewritten ones) -> (carry, the rewritten arrays and then the ys)
Scan = Callable[[Any, int, Arrays, Arrays], tuple[PyTree, Arrays]]


def scan_in_blocks(
    scan: Scan, sizes: Sequence[int], y_types: Sequence[Aval], loop: Loop, reverse: bool
) -> Scan:
    """The same scan, in checkpointed blocks of the first size, each in blocks of the next, etc."""

    def nested(carry: PyTree, length: int, read: Arrays, rewritten: Arrays) -> tuple[Any, Arrays]:
        smaller = [size for size in sizes if size < length]
        if not smaller:
            return scan(carry, length, read, rewritten)
        blank = [numerics.zeros_of(numerics.with_axis(aval, 0, length)) for aval in y_types]
        carry, rewritten, ys = run_in_blocks(
            lambda carry, _, *block: nested(carry, *block),
            carry,
            *(Sliced(part, [0] * len(part)) for part in (read, rewritten, blank)),
            loop=loop,
            count=length,
            size=smaller[0],
            rest_first=False,
            remat=True,
            reverse=reverse,
        )
        return carry, [*rewritten, *ys]

    return nested


def run_in_blocks(
    step: BlockStep,
    carry: PyTree,
    read: Sliced,
    rewritten: Sliced,
    outputs: Sliced,
    *,
    loop: Loop,
    count: int,
    size: int,
    rest_first: bool,
    remat: bool,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, list[jax.Array], list[jax.Array]]:
    """Runs `step` over `count` rows, `size` at a time, and over the rest as one smaller block.

    Returns the carry, the rewritten arrays and the filled outputs.
    """
    full, rest = divmod(count, size)
    axes, split = [*rewritten.axes, *outputs.axes], len(rewritten.arrays)

    def one_block(loop_carry: Any, start: jax.Array, size: int, remat: bool, in_loop: bool) -> Any:
        def run(carry: PyTree, start: jax.Array, old: list[jax.Array]) -> Any:
            # Sliced inside the checkpoint, so that no copy is saved for the backward pass.
            return step(carry, start, size, read.block(start, size), old)

        carry, wholes = loop_carry
        old = Sliced(wholes[:split], rewritten.axes).block(start, size)
        wrapped = jax.checkpoint(run, prevent_cse=not in_loop) if remat else run
        carry, blocks = wrapped(carry, start, old)
        return carry, Sliced(wholes, axes).with_block(start, blocks)

    def body(counted: tuple[Any, Any], _: None) -> tuple[Any, None]:
        start, loop_carry = counted
        loop_carry = one_block(loop_carry, start, size, remat, full > 1 and unroll == 1)
        return (start - size if reverse else start + size, loop_carry), None

    def rest_block(loop_carry: PyTree, remat: bool) -> Any:
        with annotated(Rounds(loop, rest_start)):
            return one_block(loop_carry, jnp.int32(rest_start), rest, remat, False)

    rest_is_low = rest_first != reverse
    rest_start = 0 if rest_is_low else full * size
    first = (rest if rest_is_low else 0) + ((full - 1) * size if reverse else 0)
    first_start = jnp.int32(first)
    if jax.sharding.get_abstract_mesh().explicit_axes:
        # A literal's type has no mesh, and JAX then fails to stack the starts when it unrolls.
        first_start = jax.sharding.reshard(first_start, jax.P())
    loop_carry = (carry, [*rewritten.arrays, *outputs.arrays])
    if rest and rest_first:
        loop_carry = rest_block(loop_carry, remat)
    with annotated(Rounds(loop, first, -size if reverse else size, full)):
        (_, loop_carry), _ = lax.scan(body, (first_start, loop_carry), length=full, unroll=unroll)
    if rest and not rest_first:
        # The backward pass starts here, so there is nothing to gain from recomputing it.
        loop_carry = rest_block(loop_carry, False)
    return loop_carry[0], loop_carry[1][:split], loop_carry[1][split:]


def _take(x: jax.Array, axis: int, start: jax.Array, size: int) -> jax.Array:
    """A dynamic slice, written as a gather: XLA adds up the gradients of those in place."""
    numbers = lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), (axis,))
    sizes = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    if x.size == 0 or numerics.is_explicit(jax.typeof(x)):
        return lax.dynamic_slice_in_dim(x, start, size, axis)
    if _may_be_sharded(x):
        return x.at[_rows(axis, start, size)].get(**_DISTINCT_ROWS)
    return lax.gather(x, start[None], numbers, sizes, unique_indices=True, mode="promise_in_bounds")


def _put(x: jax.Array, axis: int, start: jax.Array, block: jax.Array) -> jax.Array:
    if _may_be_sharded(x):
        return x.at[_rows(axis, start, block.shape[axis])].set(block, **_DISTINCT_ROWS)
    return lax.dynamic_update_slice_in_dim(x, block, start, axis, allow_negative_indices=False)


def _may_be_sharded(x: jax.Array) -> bool:
    """To slice along a sharded axis, XLA copies the whole array to each device.

    To index by rows, it moves only those rows.
    """
    mesh = jax.typeof(x).sharding.mesh
    return x.size > 0 and mesh.size > 1 and bool(mesh.auto_axes) and not mesh.explicit_axes


def _rows(axis: int, start: jax.Array, size: int) -> Index:
    return (*[slice(None)] * axis, start + jnp.arange(size, dtype=start.dtype))
