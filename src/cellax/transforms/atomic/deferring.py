"""Splits a pure function into a part that runs now and a part that may never need to."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives
from jax.extend.source_info_util import NameStack

from cellax.base.types import Arrays, PyTree
from cellax.private_jax import internals
from cellax.program.discharge import as_array, context_of
from cellax.program.primitives import Atom, Role, lookup, opened
from cellax.transforms.atomic.row_log import RowLog, is_worth_logging


class _Value:
    """A value in the flattened program: given, or one result of a step."""

    def __init__(self, step: "_Step | None" = None, known: Any = None) -> None:
        self.step, self.known = step, known


class _Step:
    def __init__(self, eqn: JaxprEqn, operands: list[_Value], names: NameStack) -> None:
        self.eqn, self.operands = eqn, operands
        self.names = names  # Those of the calls that it was taken out of.
        self.results = [_Value(self) for _ in eqn.outvars]
        self.log: RowLog | None = None  # Of the array whose rows it writes.
        self.read_logs: list[RowLog] = []


class Deferred:
    """For `early, late = fn(*args)`: computes `early`, and `late()` at each call of that.

    Side effects run now, and with `only_cheap` so does all but the elementwise end of `late`.
    So does a late value that differs from its `old` one in a few rows. `logs` has these, by place.
    """

    def __init__(
        self, fn: Callable[..., tuple[PyTree, Arrays]], *args: PyTree, old: Arrays, only_cheap: bool
    ) -> None:
        traced, (early, late) = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
        steps: list[_Step] = []
        results = _flatten(traced, [], steps, NameStack())
        count = len(results) - len(late)
        self._late_values = results[count:]

        logs = map(functools.partial(_log_rows, steps), self._late_values, old)
        self.logs = {i: log for i, log in enumerate(logs) if log is not None}

        needed = {value.step for value in results[:count]}
        needed.update(self._late_values[i].step for i in self.logs)
        for step in reversed(steps):
            costly = only_cheap and lookup(step.eqn).role is not Role.ELEMENTWISE
            if step in needed or step.eqn.effects or step.read_logs or costly:
                needed.update([step, *(operand.step for operand in step.operands)])
        self._late_steps = [step for step in steps if step not in needed]
        self._known = _run([step for step in steps if step in needed], {})
        self.early = jax.tree.unflatten(
            jax.tree.structure(early), _looked_up(results[:count], self._known)
        )

    def late(self) -> list[jax.Array]:
        return _looked_up(self._late_values, _run(self._late_steps, self._known))


def _log_rows(steps: Sequence[_Step], new: _Value, old: jax.Array) -> RowLog | None:
    """If writes to a few rows lead from `old` to `new`, has them and all readers use one log."""
    writes: list[_Step] = []
    while (step := new.step) and (
        lookup(step.eqn).update_at or step.eqn.primitive is primitives.stop_gradient_p
    ):
        writes += [step] if lookup(step.eqn).update_at else []
        new = step.operands[0]
    if new.known is not old or not is_worth_logging(jax.typeof(old), [s.eqn for s in writes]):
        return None
    log, wholes = RowLog(), {new}
    for step in steps:
        if wholes.isdisjoint(step.operands):
            continue
        if step in writes:
            step.log = log
        if any(getattr(var.aval, "size", 0) >= old.size for var in step.eqn.outvars):
            wholes.update(step.results)  # XLA may fuse it into a later reader.
        else:
            step.read_logs.append(log)
    return log


def _flatten(
    program: Jaxpr | ClosedJaxpr, inputs: list[_Value], steps: list[_Step], names: NameStack
) -> list[_Value]:
    """Lists the equations with those of inner calls in their place, so that they split too."""
    jaxpr = opened(program)
    given = [*(_Value(known=const) for const in getattr(program, "consts", ())), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def value_of(atom: Atom) -> _Value:
        return _Value(known=as_array(atom)) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        operands = [value_of(atom) for atom in eqn.invars]
        primitive = lookup(eqn)
        if primitive.role is Role.CALL and not _has_shardings(eqn):
            (body,) = primitive.bodies(eqn)
            inside = names + eqn.source_info.name_stack + NameStack()
            results = _flatten(body.program, operands, steps, inside)
        else:
            steps.append(_Step(eqn, operands, names))
            results = steps[-1].results
        values.update(zip(eqn.outvars, results, strict=True))
    return [value_of(atom) for atom in jaxpr.outvars]


def _has_shardings(eqn: JaxprEqn) -> bool:
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _run(steps: Sequence[_Step], before: dict[_Value, jax.Array]) -> dict[_Value, jax.Array]:
    known = dict(before)
    for step in steps:
        operands = _looked_up(step.operands, known)
        with context_of(step.eqn, step.names):
            if step.log is not None:
                operands = step.log.before_write(step.eqn, operands)
            results = internals.bind(step.eqn, operands)
            for log in step.read_logs:
                results = log.after_read(results)
        known.update(zip(step.results, results, strict=True))
    return known


def _looked_up(values: Sequence[_Value], known: dict[_Value, jax.Array]) -> list[jax.Array]:
    return [value.known if value.step is None else known[value] for value in values]
