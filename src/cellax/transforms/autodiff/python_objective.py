"""The gradient of a loss that runs as plain Python, under `jax.disable_jit()`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.base import numerics
from cellax.base.numerics import widened
from cellax.base.types import Arrays, PyTree
from cellax.core import refs, scope
from cellax.core.kinds import Param
from cellax.core.protocol import part_of, ref_of
from cellax.program.evaluate import as_jax_array
from cellax.program.skeleton import Skeleton, is_numeric, split
from cellax.program.trace import types_of
from cellax.runtime.as_python import call_in_journal, try_as_python
from cellax.runtime.journal import Journal, NeedsTrace
from cellax.transforms.autodiff.microbatch import split_rows
from cellax.transforms.autodiff.objective import Objective, check_output


@dataclasses.dataclass(eq=False)
class PythonObjective:
    """As `Objective`, but `reads_a_param` and `as_function` serve only after `value_and_grad`."""

    call: Callable[[list[jax.Array]], Any]
    arrays: Arrays
    name: str
    has_aux: bool
    microbatch: int | None
    params: Sequence[Param] = ()
    point_count: int = 0

    def __post_init__(self) -> None:
        self.arrays = list(map(as_jax_array, self.arrays))
        self._wholes = list({id(ref): ref for ref in map(ref_of, self.params)}.values())
        self._before: list[tuple[jax.Ref, jax.Array]] = []
        self._loss_at: Callable[[Arrays], jax.Array] = self._replayed
        self.reads_a_param = False

    @functools.cached_property
    def _traced(self) -> Objective:
        return Objective(**{f.name: getattr(self, f.name) for f in dataclasses.fields(self)})

    def value_and_grad(self, scale: ArrayLike = 1.0) -> tuple[Any, list[jax.Array]]:
        done = try_as_python(functools.partial(self._all_pieces, scale))
        if done is None:
            self.reads_a_param = self._traced.reads_a_param
            self._loss_at = self._traced.as_function()
            return self._traced.value_and_grad(scale)
        self._before = [(ref, refs.load(ref)) for ref in done.changed]
        return done.commit()

    def as_function(self) -> Callable[[Arrays], jax.Array]:
        return lambda params: self._loss_at(params)

    def _replayed(self, params: Arrays) -> jax.Array:
        with Journal(self._before).opened():
            return self._traced.as_function()(params)

    def _all_pieces(self, scale: ArrayLike) -> tuple[PyTree, list[jax.Array]]:
        groups = split_rows(self.arrays, self.point_count, self.microbatch)
        if groups[0].total == 1:
            skeleton, outputs, grads = self._piece(self.arrays, scale)
            return skeleton.fill(outputs), grads
        totals: list[jax.Array] = []
        for pieces in groups:
            for index in pieces.indices():
                piece = pieces.take(self.arrays, index)
                skeleton, outputs, grads = self._piece(piece, scale * pieces.weight)
                if any(x.ndim for x in outputs) or (len(outputs) > 1 and groups[0].size == 1):
                    raise NeedsTrace  # Only a trace tells which results have an entry for each row.
                parts = [*(pieces.weight * widened(x) for x in outputs), *map(widened, grads)]
                totals = list(map(jnp.add, totals, parts)) if totals else parts
        results = [
            total.astype(x.dtype) if numerics.is_inexact(x.dtype) else total
            for total, x in zip(totals, [*outputs, *grads], strict=True)
        ]
        return skeleton.fill(results[: len(outputs)]), results[len(outputs) :]

    def _piece(self, arrays: Arrays, seed: ArrayLike) -> tuple[Skeleton, Arrays, list[jax.Array]]:
        count, seen = len(self._wholes), []

        def loss(points: list[jax.Array]) -> tuple[jax.Array, PyTree]:
            call = functools.partial(self.call, [*points[count:], *arrays[self.point_count :]])
            done = call_in_journal(call, zip(self._wholes, points, strict=False))
            outputs, skeleton = split(done.result, is_numeric)
            outputs = list(map(as_jax_array, outputs))
            check_output(skeleton.fill(types_of(outputs)), self.name, self.has_aux)
            self.reads_a_param |= any(id(ref) in done.journal.read_ids for ref in self._wholes)
            seen.append((skeleton, done.changed))
            return outputs[0], (outputs, done.new_values)

        points = [*map(refs.load, self._wholes), *arrays[: self.point_count]]
        value, backward, (outputs, new) = jax.vjp(loss, points, has_aux=True)
        with scope.differentiating():
            (grads,) = backward(jnp.ones_like(value) * jnp.asarray(seed, value.dtype))
        skeleton, changed = seen.pop()
        refs.store_all(changed, new)
        of_wholes = dict(zip(map(id, self._wholes), grads, strict=False))
        of_params = [part_of(param, of_wholes[id(ref_of(param))]) for param in self.params]
        return skeleton, outputs, [*of_params, *grads[count:]]
