"""Splits a pure function into a part that runs now and a part that may never need to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from cellax.base.types import Arrays, PyTree
from cellax.private_jax import internals
from cellax.program.evaluate import Environment, as_jax_array, context_of
from cellax.program.inline import inline
from cellax.program.rules import Values
from cellax.transforms.atomic.row_log import row_logs


class Deferred:
    """For `early, late = fn()`: computes `early` now, and `late` at each call of `late()`.

    An equation waits only if `early` does not need it, it has no effect, and `may_wait` allows it.

    `old` has the value that each late one replaces. Where they differ in only a few rows, those are
    written now, in place. `logs` can undo that, and is keyed by the index in `late`.
    """

    def __init__(
        self,
        fn: Callable[[], tuple[PyTree, Arrays]],
        old: Arrays,
        may_wait: Callable[[JaxprEqn], bool],
        on_cpu: bool,
    ) -> None:
        traced, (early, late) = jax.make_jaxpr(fn, return_shape=True)()
        flat = inline(traced)
        eqns, outputs, count = (
            flat.jaxpr.eqns,
            flat.jaxpr.outvars,
            len(traced.out_avals) - len(late),
        )
        self._late = outputs[count:]
        self.logs = row_logs(flat, self._late, old, on_cpu)

        needed = {*outputs[:count], *(self._late[i] for i in self.logs)}
        now = {eqn for log in self.logs.values() for eqn in log.reads}
        for eqn in reversed(eqns):
            if eqn in now or eqn.effects or not (may_wait(eqn) and needed.isdisjoint(eqn.outvars)):
                now.add(eqn)
                needed.update(eqn.invars)
        self._waiting = [eqn for eqn in eqns if eqn not in now]
        self._values = Environment(flat, [], as_jax_array)
        self._values.run([eqn for eqn in eqns if eqn in now], self._run_logged)
        self.early = jax.tree.unflatten(
            jax.tree.structure(early), self._values.read(outputs[:count])
        )

    def late(
        self, indices: Sequence[int], others: Mapping[int, jax.Array] | None = None
    ) -> list[jax.Array]:
        """The late values at these indices, with `others` in place of the arrays with those ids."""
        values, wanted = self._values.fork(), [self._late[i] for i in indices]
        eqns = self._waiting
        if others:  # Such a call is one of many, so it runs only what it needs.
            eqns, inputs = self._leading_to(wanted)
            values.known.update({v: others.get(id(x := values.known[v]), x) for v in inputs})
        return values.run(eqns, self._run_logged).read(wanted)

    def inputs_of(self, index: int) -> list[jax.Array]:
        """The arrays from which a late value will be computed."""
        return self._values.read(self._leading_to([self._late[index]])[1])

    def _leading_to(self, wanted: Sequence[Any]) -> tuple[list[JaxprEqn], set[Var]]:
        eqns, inputs = [], set(wanted)
        for eqn in reversed(self._waiting):
            if not inputs.isdisjoint(eqn.outvars):
                eqns.append(eqn)
                inputs.difference_update(eqn.outvars)
                inputs.update(eqn.invars)
        return eqns[::-1], inputs

    def _run_logged(self, eqn: JaxprEqn, operands: Values) -> Values:
        with context_of(eqn):
            for log in self.logs.values():
                operands = log.before_write(eqn, operands) if eqn in log.writes else operands
            results = internals.bind(eqn, operands)
            for log in self.logs.values():
                results = log.after_read(results) if eqn in log.reads else results
        return results
