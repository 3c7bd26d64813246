"""One traced call of a loss, and its gradient, over the whole batch or over pieces of it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.base import numerics
from cellax.base.annotate import annotated
from cellax.base.numerics import type_text, widened
from cellax.base.types import Arrays, DType, PyTree
from cellax.base.wide_sums import Copies, wide_copies, with_gradients_to
from cellax.core import refs, scope
from cellax.core.kinds import Param
from cellax.core.protocol import part_of, ref_of, with_part
from cellax.core.refs import Use
from cellax.memory.rewrite import within_budget
from cellax.program.annotations import MICROBATCH, Loop, Rounds
from cellax.program.primitives import has_control_flow
from cellax.program.trace import Program, trace, types_of
from cellax.runtime.run import run
from cellax.transforms.autodiff import microbatch as microbatching


@dataclasses.dataclass
class Stage:
    """The loss, traced for pieces of one size. `indices` finds its state in the objective's."""

    pieces: microbatching.Pieces
    program: Program
    indices: list[int]

    def __call__(self, state: Arrays, arrays: Arrays) -> tuple[Arrays, dict[int, jax.Array]]:
        outputs, new = self.program([state[i] for i in self.indices], arrays)
        return outputs, {self.indices[i]: x for i, x in zip(self.program.written, new, strict=True)}

    def wide_copies(self, state: Arrays, arrays: Arrays) -> Copies:
        """Of what all pieces share, for a gradient that is taken of their loop from outside."""
        inputs = [*state, *arrays, *self.program.consts]
        written = [self.indices[i] for i in self.program.written]
        varying = {*written, *(len(state) + i for i in self.pieces.batched)}
        return wide_copies(inputs, (i for i in range(len(inputs)) if i not in varying))

    def with_gradients_to(self, copies: Copies, state: Arrays, arrays: Arrays) -> PyTree:
        inputs = with_gradients_to(copies, [*state, *arrays, *self.program.consts])
        end = len(state) + len(arrays)
        program = dataclasses.replace(self.program, consts=inputs[end:])
        return (
            Stage(self.pieces, program, self.indices),
            inputs[: len(state)],
            inputs[len(state) : end],
        )


class Objective:
    """`call(arrays)`, as a function of some `Param`s or of its first `point_count` arrays."""

    def __init__(
        self,
        call: Callable[[list[jax.Array]], Any],
        arrays: Arrays,
        *,
        name: str,
        has_aux: bool,
        microbatch: int | None,
        params: Sequence[Param] = (),
        point_count: int = 0,
    ) -> None:
        self._arrays, self._stages = arrays, []
        self._held: list[jax.Ref] = []
        self._uses: list[Use] = []
        self._indices: dict[int, int] = {}
        for pieces in microbatching.split_rows(arrays, point_count, microbatch):
            program = trace(lambda traced, _: call(traced), pieces.types(arrays), name=name)
            check_output(program.outputs.fill(program.output_types), name, has_aux)
            indices = list(map(self._index_for, program.refs, program.uses))
            self._stages.append(Stage(pieces, program, indices))
        self._is_split = self._stages[0].pieces.total > 1
        self._row_axes = self._find_row_axes(call) if self._is_split else {}
        # For each param that the loss uses, by its number: the index of its ref in the state.
        ids = (id(ref_of(param)) for param in params)
        self._used = {n: self._indices[i] for n, i in enumerate(ids) if i in self._indices}
        self._params, self._chosen = params, list(self._used.values())
        self.reads_a_param = any(self._uses[i] & Use.READ for i in self._chosen)
        self._chosen += range(len(self._held), len(self._held) + point_count)

    def _find_row_axes(self, call: Callable[[list[jax.Array]], PyTree]) -> dict[int, int]:
        """The outputs that have an entry for each row, with the axis of the rows."""
        first = self._stages[0]
        types, name = first.program.output_types, first.program.name
        if len(types) == 1 or (first.pieces.size > 1 and not any(t.shape for t in types)):
            return {}
        # Only another number of rows tells their axis from one that happens to be as long.
        try:
            whole = trace(lambda traced, _: call(traced), types_of(self._arrays), name=name)
        except (TypeError, ValueError):
            if len(self._stages) > 1:
                raise
            return {}  # It takes only pieces of this size, so it has no result for the batch.
        for stage in self._stages:
            pairs = zip(stage.program.output_types, whole.output_types, strict=True)
            axes = [
                microbatching.row_axis(piece, aval, stage.pieces, name) for piece, aval in pairs
            ]
        return {i: axis for i, axis in enumerate(axes) if axis is not None}

    def _index_for(self, ref: jax.Ref, use: Use) -> int:
        index = self._indices.setdefault(id(ref), len(self._held))
        if index == len(self._held):
            self._held.append(ref)
            self._uses.append(Use.NONE)
        self._uses[index] |= use
        return index

    def value_and_grad(self, scale: ArrayLike = 1.0) -> tuple[Any, list[jax.Array]]:
        """Runs the loss. The gradients, of `scale` times it, are the params' or the points'."""

        def pure(state: list[jax.Array], arrays: list[jax.Array]) -> tuple[PyTree, Arrays]:
            with scope.differentiating():
                outputs, grads, state = self._run(state, arrays, scale)
            new = [x for x, use in zip(state, self._uses, strict=True) if use & Use.CHANGE]
            return (outputs, grads), new

        program = self._stages[0].program
        compiled = self._is_split or has_control_flow(program.jaxpr)
        outputs, grads = run(self._held, self._uses, pure, self._arrays, compiled=compiled)
        found = dict(zip(self._used, grads, strict=False))
        of_params = [self._gradient_of(param, found.get(n)) for n, param in enumerate(self._params)]
        return program.outputs.fill(outputs), [*of_params, *grads[len(found) :]]

    def _points(self, state: Arrays, arrays: Arrays) -> list[jax.Array]:
        """The values with respect to which the loss is differentiated."""
        inputs = [*state, *arrays]
        return [inputs[i] for i in self._chosen]

    def _run_at(self, stage: Stage, state: Arrays, arrays: Arrays, points: Arrays) -> PyTree:
        moved = _changed([*state, *arrays], dict(zip(self._chosen, points, strict=True)))
        return stage(moved[: len(state)], moved[len(state) :])

    def _gradient_of(self, param: Param, found: jax.Array | None) -> jax.Array:
        """`found` is the gradient of the param's whole ref, or None if the loss does not use it."""
        return part_of(param, refs.zeros_like(ref_of(param)) if found is None else found)

    def as_function(self) -> Callable[[Sequence[jax.Array]], jax.Array]:
        """The loss at other values of the params, from the other cells as they are now."""
        with refs.annotated_as(Use.NONE):  # It reads no more than the loss itself does.
            state = [refs.load(ref) for ref in self._held]

        def value(params: Sequence[jax.Array]) -> tuple[jax.Array, None]:
            moved = list(state)
            for n, i in self._used.items():
                moved[i] = with_part(self._params[n], state[i], params[n])
            return self._run(moved, self._arrays, None)[0][0], None

        return lambda params: within_budget(value)(params)[0]

    def _run(
        self, state: list[jax.Array], arrays: Arrays, scale: ArrayLike | None
    ) -> tuple[Arrays, Arrays, list[jax.Array]]:
        """Pure: the outputs, the gradients unless `scale` is None, and the new state."""
        if not self._is_split:
            outputs, grads, changes = self._piece(self._stages[0], state, arrays, scale, None)
            return outputs, grads, _changed(state, changes)

        points = [] if scale is None else self._points(state, arrays)
        output_types = self._stages[0].program.output_types
        averaged = [i for i in range(len(output_types)) if i not in self._row_axes]
        means = {i: widened(numerics.zeros_of(output_types[i])) for i in averaged}
        grads = [widened(jnp.zeros_like(point)) for point in points]

        def body(stage: Stage, state: Arrays, copies: Copies, carry: PyTree, index: Any) -> PyTree:
            means, grads, changes = carry
            weight, piece = stage.pieces.weight, stage.pieces.take(arrays, index)
            seed, state = None if scale is None else scale * weight, _changed(state, changes)
            stage, state, piece = stage.with_gradients_to(copies, state, piece)
            outputs, grads, changes = self._piece(stage, state, piece, seed, grads)
            means = {i: mean + weight * widened(outputs[i]) for i, mean in means.items()}
            return (means, grads, changes), {i: outputs[i] for i in self._row_axes}

        by_stage = []
        for stage in self._stages:
            step = functools.partial(body, stage, state, stage.wide_copies(state, arrays))
            written = {stage.indices[i]: state[stage.indices[i]] for i in stage.program.written}
            numbers, indices = stage.pieces.numbers, stage.pieces.indices()
            with annotated(Rounds(Loop(MICROBATCH), numbers.start, length=len(numbers))):
                (means, grads, written), rows = jax.lax.scan(step, (means, grads, written), indices)
            state = _changed(state, written)
            by_stage.append(rows)

        def output(i: int, dtype: DType) -> jax.Array:
            if i in self._row_axes:
                stacks = [rows[i] for rows in by_stage]
                return microbatching.interleaved(
                    stacks, self._row_axes[i], self._stages[0].pieces.rows
                )
            return means[i].astype(dtype) if numerics.is_inexact(dtype) else means[i]

        outputs = [output(i, aval.dtype) for i, aval in enumerate(output_types)]
        grads = [g.astype(jnp.result_type(p)) for g, p in zip(grads, points, strict=True)]
        return outputs, grads, state

    def _piece(
        self, stage: Stage, state: Arrays, arrays: Arrays, seed: Any, totals: Arrays | None
    ) -> Any:
        if seed is None or not self._chosen:
            outputs, changes = stage(state, arrays)
            return outputs, [], changes

        def loss(points: list[jax.Array]) -> tuple[Any, Any]:
            outputs, changes = self._run_at(stage, state, arrays, points)
            return outputs[0], (outputs, changes)

        points = self._points(state, arrays)
        grads, (outputs, changes) = microbatching.add_gradient(
            within_budget(loss), points, seed, totals
        )
        return outputs, grads, changes


def _changed(values: Arrays, changes: dict[int, jax.Array]) -> list[jax.Array]:
    return [changes.get(i, old) for i, old in enumerate(values)]


def check_output(out: PyTree, name: str, has_aux: bool) -> None:
    """`out` holds the types of the results."""
    if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"With has_aux=True, {name} must return a pair (loss, aux).")
    loss = out[0] if has_aux else out
    is_array = isinstance(loss, jax.core.ShapedArray)
    if not is_array or loss.shape != () or not jnp.issubdtype(loss.dtype, jnp.floating):
        given = type_text(loss) if is_array else f"a {type(loss).__name__}"
        raise TypeError(
            f"A gradient needs a real float scalar, but {name} returns {given}. Reduce it "
            "with sum or mean; to return more beside it, pass has_aux=True."
        )
