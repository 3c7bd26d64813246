"""The pass that takes the taps out of a program, and brings their values out of its loops.

Each tap becomes a write to a ref, which discharging carries through scans and checkpoints.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from cellax.base.numerics import widened
from cellax.base.types import Arrays, PyTree
from cellax.private_jax import internals
from cellax.program.annotations import Backward, Loop
from cellax.program.evaluate import bind, context_of, evaluate, step_into
from cellax.program.primitives import AnyJaxpr, is_scan, opened
from cellax.program.rules import Values
from cellax.program.skeleton import split
from cellax.transforms.capture.nesting import Level, Nest
from cellax.transforms.capture.records import Record
from cellax.transforms.capture.taps import CallSite, Chain, Holds, taps_in
from cellax.transforms.capture.watcher import Watcher


class Collector:
    """Reads where the taps of `watcher` stand in `program`, and refuses what it cannot follow."""

    def __init__(self, program: AnyJaxpr, watcher: Watcher) -> None:
        self._program, self._watcher = program, watcher
        unnamed = functools.cache(lambda _, count: Loop("", count))
        self._nests = {tap: Nest(tap, unnamed) for tap in taps_in(opened(program), watcher.key)}
        self._around = {tap[:end] for tap in self._nests for end in range(1, len(tap))}
        self._records: list[Record] = []
        self._targets: dict[Chain, Record] = {}  # Where each tap's values go, if anywhere.
        self._scales: dict[Backward | None, jax.Array] = {}
        self._assign_records()
        watcher.check_sites([record.site for record in self._records])
        reached = set(self._targets.values())
        for record in self._records:
            if record not in reached and record.site.skeleton is not None:
                raise ValueError(
                    f"No gradient reaches '{record.site.name}'. With gradients=True, the function "
                    "must run cx.grad or minimize on a loss that depends on that value, and the "
                    "value on what is differentiated. Else leave that path out."
                )

    def _assign_records(self) -> None:
        """Each block of a loop has a copy of a tap, and those share a record. A cached trace that
        is called again has a copy too, and that is another call."""
        calls = collections.defaultdict[Hashable, list[Record]](list)
        repeats = collections.Counter[Hashable]()
        waiting = collections.defaultdict[Hashable, list[Record]](list)  # For their gradients.
        for tap, nest in self._nests.items():
            holds, site = tap[-1].params["holds"], tap[-1].params["site"]
            call = site, *(level.loop for level in nest.levels)
            block = call, *(level.first for level in nest.levels)
            if holds is Holds.GRADIENT and waiting[block]:
                record = waiting[block].pop()  # The backward pass meets the last call first.
                if nest.backward:
                    self._watcher.check_place(site, nest.obstacles)
                    self._targets[tap] = record
            elif holds in (Holds.NOTHING, Holds.VALUE) and not nest.is_recomputed:
                self._watcher.check_place(site, nest.obstacles, is_repeat=block in repeats)
                if repeats[block] == len(calls[call]):
                    calls[call].append(self._new_record(site, nest.levels))
                waiting[block].append(record := calls[call][repeats[block]])
                repeats[block] += 1
                if holds is Holds.VALUE:
                    self._targets[tap] = record

    def _new_record(self, site: CallSite, levels: list[Level]) -> Record:
        places = [len(self._records)] * (len(levels) + 1)
        for last in self._records[-1:]:
            pairs = zip(last.levels, levels, strict=False)
            shared = len(list(itertools.takewhile(lambda p: p[0].loop is p[1].loop, pairs)))
            places[:shared] = last.places[:shared]
        self._records.append(Record(site, levels, places))
        return self._records[-1]

    def run(self, inputs: Values) -> tuple[Values, PyTree]:
        """The outputs of the program, and what its taps held, by path."""
        self._outermost = internals.current_trace()
        outputs = self._evaluate((), (), self._program, inputs)
        entries = (entry for record in self._records if record.refs for entry in record.entries())
        seen: dict[str, list[PyTree]] = {}
        for _, path, value in sorted(entries, key=lambda entry: entry[0]):
            seen.setdefault(path, []).append(value)
        pairs = ((path, values[0] if len(values) == 1 else values) for path, values in seen.items())
        return outputs, collections.OrderedDict(pairs)

    def _evaluate(self, around: Chain, rounds: Values, program: AnyJaxpr, inputs: Values) -> Values:
        """`rounds` holds the number of the current round of each scan among `around`."""

        def hook(eqn: JaxprEqn, operands: Values) -> Values:
            chain = (*around, eqn)
            if chain in self._nests:
                with context_of(eqn):
                    self._keep(chain, list(map(jnp.asarray, operands[1:])), rounds)
                return []
            if chain not in self._around:
                return bind(eqn, operands)
            if not is_scan(eqn):
                return step_into(eqn, operands, functools.partial(self._evaluate, chain, rounds))

            def step(body: AnyJaxpr, row: Values) -> Values:
                return self._evaluate(chain, (*rounds, row[-1]), body, row[:-1])

            numbers = jnp.arange(eqn.params["length"], dtype=jnp.int32)
            numbered = eqn.replace(invars=[*eqn.invars, Var(jax.typeof(numbers))])
            return step_into(numbered, [*operands, numbers], step)

        return evaluate(program, inputs, hook)

    def _keep(self, tap: Chain, arrays: Arrays, rounds: Values) -> None:
        nest, holds, site = self._nests[tap], tap[-1].params["holds"], tap[-1].params["site"]
        if holds is Holds.LOSS_SCALE:
            self._scales[nest.backward] = arrays[0]
        if tap not in self._targets:
            return
        finish: Callable[..., PyTree] = site.skeleton.fill
        if holds is Holds.GRADIENT:
            if (scale := self._scales.get(nest.backward)) is not None:
                arrays = [_unscaled(gradient, scale) for gradient in arrays]
            finish = lambda xs: self._watcher.reduce(site.skeleton.fill(xs))  # noqa: E731
            for _ in nest.sizes:
                finish = jax.vmap(finish)
        kept, skeleton = split(finish(arrays))
        for axis in reversed(nest.directions):
            kept = [jax.lax.index_in_dim(x, 0, axis, keepdims=False) for x in kept]
        self._targets[tap].write(skeleton.fill(kept), nest.levels, rounds, self._outermost)


def _unscaled(gradient: jax.Array, scale: Any) -> jax.Array:
    """In float32, since the scale is there because the gradient underflows in 16 bits."""
    return widened(gradient) / jnp.expand_dims(scale, range(scale.ndim, gradient.ndim))
