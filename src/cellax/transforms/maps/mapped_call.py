"""One traced call of a map, as pure functions of a member, of a batch and of all members."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cellax.base.annotate import annotated
from cellax.base.types import Arrays, PyTree
from cellax.core.merges import NO_MERGE
from cellax.program.annotations import Batch
from cellax.program.trace import Program, name_of, trace
from cellax.runtime.repeats import run_loop
from cellax.runtime.run import Pure, run
from cellax.transforms.loops.members import Members
from cellax.transforms.maps.axes import output_axis, result_axes, with_axis_on
from cellax.transforms.maps.shared_writes import SharedWrite, refuse_reports, uses_of_map


def trace_member(fun: Callable[..., Any], members: Members, axis_name: Hashable = None) -> Program:
    call = functools.partial(members.call, fun)
    axes = [] if axis_name is None else [(axis_name, members.count)]
    program = trace(call, members.array_types, members.stand_ins, name_of(fun), axes)
    refuse_reports(program)
    return program


class MappedCall:
    """The program's state is the shared cells, then the mapped ones.

    A member takes slices of the mapped cells and of the arrays. It returns its outputs, the new
    values of the mapped cells that it writes, and its shares of the writes to shared cells.
    """

    def __init__(
        self,
        program: Program,
        members: Members,
        out_axes: PyTree,
        kind: str,
        axis_name: Hashable = None,
    ) -> None:
        self.program, self.members = program, members
        self.count, self.axis_name = members.count, axis_name
        self.state = members.state(program)
        self.shared_count = len(program.refs)
        self.in_axes = [*members.cell_axes.values(), *members.array_axes]
        self.rewritten = [i - self.shared_count for i in program.written if i >= self.shared_count]
        self.rewritten_axes = [self.in_axes[i] for i in self.rewritten]
        who, replicas = f"{self.count} members of this {kind}", axis_name is not None
        self.shared_writes = {
            i: SharedWrite(program.refs[i], program.uses[i], replicas=replicas, members=who)
            for i in program.written
            if i < self.shared_count
        }
        axes = zip(result_axes(out_axes, program, "out_axes"), program.output_types, strict=True)
        self.out_axes = [None if axis is None else output_axis(axis, t.ndim) for axis, t in axes]
        self._uses = uses_of_map(program.uses, self.shared_writes)

    def run_at_once(self, *, compiled: bool) -> Any:
        pure = functools.partial(self.whole, self.program)
        outputs = run(self.state, self._uses, pure, self.members.arrays, compiled=compiled)
        return self.program.outputs.fill(outputs)

    def run_loop(self, pure: Pure, options: Hashable) -> Any:
        """`options` holds all that `pure` depends on beside this call."""
        axes = self.count, self.shared_count, tuple(self.in_axes), tuple(self.out_axes)
        settings = options, axes, *((w.merge, w.member_use) for w in self.shared_writes.values())
        arrays = self.members.arrays
        outputs = run_loop(self.program, settings, self.state, self._uses, pure, arrays)
        return self.program.outputs.fill(outputs)

    def member(
        self, program: Program, shared: Arrays, index: jax.Array, inputs: Arrays
    ) -> tuple[list[jax.Array], list[jax.Array], list[jax.Array | None]]:
        cell_count = len(self.members.cell_axes)
        writes = self.shared_writes
        seen = [writes[i].seen(old, index) if i in writes else old for i, old in enumerate(shared)]
        outputs, new = program([*seen, *inputs[:cell_count]], inputs[cell_count:])
        shares = [w.merge.share(seen[i], x) for (i, w), x in zip(writes.items(), new, strict=False)]
        return outputs, new[len(writes) :], shares

    def batch(
        self, program: Program, shared: Arrays, indices: jax.Array, inputs: Arrays
    ) -> tuple[list[jax.Array], list[jax.Array], list[jax.Array]]:
        """As `member`, for several at once, with the shares added up."""
        same = [write.merge is NO_MERGE for write in self.shared_writes.values()]

        def mapped(out_axes: Sequence[int | None], same: list[bool]) -> Any:
            axes = (list(out_axes), self.rewritten_axes, [None if s else 0 for s in same])
            member = functools.partial(self.member, program, shared)
            return jax.vmap(member, (0, self.in_axes), axes, self.axis_name)(indices, list(inputs))

        try:
            with annotated(Batch(self.members.loop, len(indices))):
                outputs, rewritten, shares = mapped(self.out_axes, same)
        except ValueError:
            self._explain(mapped, same)
            raise
        pairs = zip(self.shared_writes.values(), shares, strict=True)
        return outputs, rewritten, [write.merge.total(x) for write, x in pairs]

    def whole(self, program: Program, state: Arrays, arrays: Arrays) -> tuple[Arrays, Arrays]:
        """All members at once."""
        shared, indices = state[: self.shared_count], jnp.arange(self.count, dtype=jnp.int32)
        inputs = [*state[self.shared_count :], *arrays]
        indices = with_axis_on(indices, 0, self.members.spec_entry())
        outputs, rewritten, totals = self.batch(program, shared, indices, inputs)
        return outputs, [*self.merged(shared, totals), *rewritten]

    def merged(self, shared: Arrays, totals: Arrays) -> list[jax.Array]:
        pairs = zip(self.shared_writes.items(), totals, strict=True)
        return [
            w.merge.merged(shared[i], total, self.count) if self.count else shared[i]
            for (i, w), total in pairs
        ]

    def _explain(self, mapped: Callable[..., Any], same: list[bool]) -> None:
        """Finds which result differs between the members although it must not."""

        def fails(output: int | None, write: int | None) -> bool:
            axes = [None if i == output else 0 for i in range(len(self.out_axes))]
            try:
                jax.eval_shape(lambda: mapped(axes, [i == write for i in range(len(same))]))
            except ValueError:
                return True
            return False

        if fails(None, None):
            return
        for i, path in enumerate(self.program.outputs.array_paths()):
            if self.out_axes[i] is None and fails(i, None):
                raise ValueError(
                    f"out_axes is None for result{path} of {self.program.name}, but that depends "
                    "on a mapped input. Give it an axis."
                ) from None
        for i, write in enumerate(self.shared_writes.values()):
            if same[i] and fails(None, i):
                raise write.refusal("they write different values, as without a pmean") from None
