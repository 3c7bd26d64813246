"""Splits a pure function into a part that runs now and a part that may never need to."""

from collections.abc import Callable

import jax
from jax.extend.core import JaxprEqn

from cellax.base.types import Arrays, PyTree
from cellax.private_jax import internals
from cellax.program.evaluate import Environment, as_jax_array, context_of
from cellax.program.inline import inline
from cellax.program.primitives import Role, lookup
from cellax.program.rules import Values
from cellax.transforms.atomic.row_log import row_logs


class Deferred:
    """For `early, late = fn(*args)`: computes `early` now, and `late` at each call of `late()`.

    Side effects run now. With `only_cheap`, only the elementwise steps at the end of `late` wait.

    `old` has the value that each late one replaces. Where they differ in only a few rows, those are
    written now, in place. `logs` can undo that, and is keyed by the index in `late`.
    """

    def __init__(
        self, fn: Callable[..., tuple[PyTree, Arrays]], *args: PyTree, old: Arrays, only_cheap: bool
    ) -> None:
        traced, (early, late) = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
        flat = inline(traced)
        eqns, outputs, count = (
            flat.jaxpr.eqns,
            flat.jaxpr.outvars,
            len(traced.out_avals) - len(late),
        )
        self._late = outputs[count:]
        self.logs = row_logs(flat, self._late, old)

        needed = {*outputs[:count], *(self._late[i] for i in self.logs)}
        now = {eqn for log in self.logs.values() for eqn in log.reads}
        for eqn in reversed(eqns):
            is_costly = only_cheap and lookup(eqn).role is not Role.ELEMENTWISE
            if eqn in now or eqn.effects or is_costly or not needed.isdisjoint(eqn.outvars):
                now.add(eqn)
                needed.update(eqn.invars)
        self._waiting = [eqn for eqn in eqns if eqn not in now]
        self._values = Environment(flat, [], as_jax_array)
        self._values.run([eqn for eqn in eqns if eqn in now], self._run_logged)
        self.early = jax.tree.unflatten(
            jax.tree.structure(early), self._values.read(outputs[:count])
        )

    def late(self) -> list[jax.Array]:
        return self._values.fork().run(self._waiting, self._run_logged).read(self._late)

    def _run_logged(self, eqn: JaxprEqn, operands: Values) -> Values:
        with context_of(eqn):
            for log in self.logs.values():
                operands = log.before_write(eqn, operands) if eqn in log.writes else operands
            results = internals.bind(eqn, operands)
            for log in self.logs.values():
                results = log.after_read(results) if eqn in log.reads else results
        return results
