"""`smap`: the result of `vmap`, computed a batch at a time."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cellax.arguments.checks import check_count, check_flag
from cellax.arguments.transforms import check_unroll, parse_size
from cellax.base import numerics
from cellax.base.types import Arrays, DType, P, PyTree, R
from cellax.core.merges import Merge
from cellax.memory.blocks import Sliced, run_in_blocks
from cellax.memory.loop_search import LoopSearch
from cellax.memory.trial import Trial
from cellax.program.trace import Program
from cellax.runtime.run import Pure
from cellax.transforms.loops.members import Members
from cellax.transforms.maps.axes import with_axis_on
from cellax.transforms.maps.mapped_call import MappedCall, trace_member
from cellax.transforms.maps.vmap import Map


def smap(
    fun: Callable[P, R],
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    *,
    unroll: int | bool = 1,
    batch_size: int | None = None,
    memory: int | str | None = None,
    reduce: str | None = None,
    remat: bool = False,
) -> Callable[P, R]:
    """The result of `vmap`, computed in a compiled loop, `batch_size` members at a time.

    Args:
        fun: As in `vmap`, and so are `in_axes` and `out_axes`.
        unroll: How many batches make one round of the loop.
        batch_size: One, unless this or `memory` is given.
        memory: Bytes of temporaries, or a string such as "2GiB". It picks the batch size.
        reduce: "sum" or "mean" folds the mapped results inside the loop.
        remat: Whether to recompute each batch in the backward pass. `memory` then covers that too.

    >>> print(cx.smap(jnp.square, memory="1MiB", reduce="sum")(jnp.arange(4.0)))
    14.0
    """
    check_unroll(unroll, numbers.Real)
    check_flag("remat", remat, "whether to recompute each batch in the backward pass")
    check_count(batch_size, "batch_size")
    if memory is not None and batch_size is not None:
        raise ValueError("memory picks the batch size, so give memory or batch_size, not both.")
    if reduce not in (None, "sum", "mean"):
        raise ValueError(f"reduce must be None, 'sum' or 'mean', not {reduce!r}.")
    unroll = int(unroll) if isinstance(unroll, float) else unroll
    budget = None if memory is None else parse_size(memory)
    return _Smap(fun, in_axes, out_axes, batch_size or 1, budget, (unroll, reduce, bool(remat)))


class _Smap(Map):
    def __init__(
        self,
        fun: Callable[..., Any],
        in_axes: PyTree,
        out_axes: PyTree,
        size: int,
        budget: int | None,
        options: tuple[int | bool, str | None, bool],
    ) -> None:
        super().__init__(fun, in_axes, out_axes)
        self._size, self._budget, self._options = size, budget, options

    def _run(self, members: Members) -> PyTree:
        program = trace_member(self._fn, members)
        call = MappedCall(program, members, self._out_axes, "smap")
        loop, size = _PureSmap(call, *self._options), self._size
        if self._budget is not None and members.count:
            trial = Trial(program, call.state, members.arrays, call.in_axes, backward=loop.remat)
            search = LoopSearch(loop.of_size, trial, self._budget, repr(self._options))
            size = search.batch_size(members.count)
        return call.run_loop(loop.of_size(program, size), ("smap", size, repr(self._options)))


class _Total(NamedTuple):
    """A compensated sum: it carries its rounding error along, so that it does not drift."""

    total: Any  # None for a write that needs no total.
    error: jax.Array | None

    @classmethod
    def of(cls, zeros: jax.Array | None, is_summed: bool) -> "_Total":
        rounds = is_summed and zeros is not None and numerics.is_inexact(zeros.dtype)
        return cls(zeros, zeros if rounds else None)

    def plus(self, x: jax.Array | None) -> "_Total":
        if x is None or self.error is None:
            return self if x is None else _Total(self.total + x, None)
        step = x + self.error
        total = self.total + step
        error = jax.lax.stop_gradient(step - (total - self.total))
        return _Total(total, jnp.where(jnp.isfinite(error), error, 0))


def _first_total(merge: Merge, zeros: jax.Array | None) -> _Total:
    start = None if zeros is None else jnp.full_like(zeros, merge.empty_total(zeros.dtype))
    return _Total.of(start, merge.is_sum)


def _next_total(merge: Merge, so_far: _Total, x: jax.Array | None) -> _Total:
    if merge.is_sum or x is None:
        return so_far.plus(x)
    return _Total(merge.total(jnp.stack([so_far.total, x])), None)


@dataclasses.dataclass
class _PureSmap:
    """The pure function of an `smap`, for any batch size."""

    call: MappedCall
    unroll: int | bool
    reduce: str | None
    remat: bool

    def __post_init__(self) -> None:
        # Reduced and unmapped results are carried. The others fill an output, a block at a time.
        axes = self.call.out_axes
        self.filled = [i for i, axis in enumerate(axes) if axis is not None and not self.reduce]
        self.carried = [i for i in range(len(axes)) if i not in self.filled]

    def of_size(self, program: Program, size: int) -> Pure:
        if size < self.call.count:
            return functools.partial(self._in_blocks, program, size)
        at_once = functools.partial(self._at_once, program)
        return jax.checkpoint(at_once) if self.remat else at_once

    def _at_once(self, program: Program, state: Arrays, arrays: Arrays) -> tuple[PyTree, Arrays]:
        outputs, new = self.call.whole(program, state, arrays)
        return [self._finished(i, self._folded(i, x)) for i, x in enumerate(outputs)], new

    def _in_blocks(self, program: Program, size: int, state: Arrays, arrays: Arrays) -> PyTree:
        call, count = self.call, self.call.count
        shared, inputs = state[: call.shared_count], [*state[call.shared_count :], *arrays]
        merges = [write.merge for write in call.shared_writes.values()]
        if size == 1 and (any(merge.is_average for merge in merges) or None in call.out_axes):
            # Batches of one do not use `vmap`, so trace it once for the errors that it raises.
            jax.eval_shape(functools.partial(call.whole, program), state, arrays)
        program = program.for_a_loop(state)
        # A block may not divide among the devices, so an explicitly sharded axis is gathered.
        mesh_axes = call.members.spec_entry()
        inputs = [with_axis_on(x, axis, None) for x, axis in zip(inputs, call.in_axes, strict=True)]
        only_read = [i for i in range(len(inputs)) if i not in call.rewritten]
        to_read, to_rewrite = (
            Sliced([inputs[i] for i in chosen], [call.in_axes[i] for i in chosen])
            for chosen in (only_read, call.rewritten)
        )

        def block(start: jax.Array, size: int, read: Arrays, old: Arrays) -> tuple[Any, Arrays]:
            pieces = dict(zip([*only_read, *call.rewritten], [*read, *old], strict=True))
            in_order = [pieces[i] for i in sorted(pieces)]
            outputs, new, totals = self._batch(program, shared, start, size, in_order)
            folded = [self._folded(i, outputs[i]) for i in self.carried]
            return (folded, totals), [*new, *(outputs[i] for i in self.filled)]

        def step(carry: PyTree, start: jax.Array, size: int, read: Arrays, old: Arrays) -> Any:
            (folded, totals), blocks = block(start, size, read, old)
            kept = [
                _Total(x, None) if call.out_axes[i] is None else total.plus(x)
                for i, total, x in zip(self.carried, carry[0], folded, strict=True)
            ]
            return (kept, list(map(_next_total, merges, carry[1], totals))), blocks

        def first_carry(start: jax.Array) -> Any:
            return block(start, 1, to_read.block(start, 1), to_rewrite.block(start, 1))[0]

        folded, totals = list[Any](), list[Any]()
        if self.carried or call.shared_writes:
            folded, totals = numerics.zeros_for(first_carry, jnp.int32(0))
        is_reduced = [call.out_axes[i] is not None for i in self.carried]
        sums = list(map(_Total.of, folded, is_reduced)), list(map(_first_total, merges, totals))
        axes: Any = [call.out_axes[i] for i in self.filled]
        member_types = [program.output_types[i] for i in self.filled]
        types = map(functools.partial(numerics.with_axis, length=count), member_types, axes)
        # The smaller block goes first: the loop then depends on it, and reuses its memory.
        sums, rewritten, filled = run_in_blocks(
            step,
            sums,
            to_read,
            to_rewrite,
            Sliced([numerics.zeros_of(t) for t in types], axes),
            loop=call.members.loop,
            count=count,
            size=size,
            rest_first=True,
            remat=self.remat,
            unroll=self.unroll,
        )
        folded, totals = ([each.total for each in part] for part in sums)
        shard_again = functools.partial(with_axis_on, mesh_axes=mesh_axes)
        filled = list(map(shard_again, filled, axes))
        rewritten = list(map(shard_again, rewritten, call.rewritten_axes))
        outputs = dict(zip([*self.filled, *self.carried], [*filled, *folded], strict=True))
        new = [*call.merged(shared, totals), *rewritten]
        return [self._finished(i, outputs[i]) for i in sorted(outputs)], new

    def _batch(
        self, program: Program, shared: Arrays, start: jax.Array, size: int, inputs: Arrays
    ) -> Any:
        call = self.call
        if size > 1:
            indices = start + jnp.arange(size, dtype=jnp.int32)
            return call.batch(program, shared, indices, inputs)
        # Without `vmap`, a `cond` runs one branch, and nothing needs a batching rule.
        slices = list(map(jnp.squeeze, inputs, call.in_axes))
        outputs, new, shares = call.member(program, shared, start, slices)
        outputs = [
            x if axis is None else jnp.expand_dims(x, axis)
            for x, axis in zip(outputs, call.out_axes, strict=True)
        ]
        return outputs, list(map(jnp.expand_dims, new, call.rewritten_axes)), shares

    def _folded(self, i: int, x: jax.Array) -> jax.Array:
        """Reduces result `i` over a batch, in at least float32 so that any batch size agrees."""
        if not self.reduce or self.call.out_axes[i] is None:
            return x
        if self.reduce == "mean" or numerics.is_inexact(x.dtype):
            x = numerics.widened(x.astype(self._result_dtype(i)))
        return x.sum(self.call.out_axes[i])

    def _finished(self, i: int, x: jax.Array) -> jax.Array:
        if not self.reduce or self.call.out_axes[i] is None:
            return x
        return (x / self.call.count if self.reduce == "mean" else x).astype(self._result_dtype(i))

    def _result_dtype(self, i: int) -> DType:
        row = jax.ShapeDtypeStruct((1,), self.call.program.output_types[i].dtype)
        return jax.eval_shape(jnp.mean if self.reduce == "mean" else jnp.sum, row).dtype
