"""Splits a pure function into a part that runs now and a part that may never need to."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from cellax.core import private_jax
from cellax.core.discharge import as_array

# Operations that XLA fuses into their user, so that to repeat them takes no memory.
_CHEAP = frozenset(
    """abs add add_any and broadcast_in_dim clamp convert_element_type copy div dynamic_update_slice
    eq ge gt integer_pow is_finite le lt max min mul ne neg not or pow reshape rsqrt select_n sign
    sqrt square squeeze stop_gradient sub""".split()  # noqa: SIM905
)


class _Value:
    """A value in the flattened program: given, or one result of a step."""

    def __init__(self, step: "_Step | None" = None, known: Any = None) -> None:
        self.step, self.known = step, known


class _Step:
    def __init__(self, eqn: Any, operands: list[_Value]) -> None:
        self.eqn, self.operands = eqn, operands
        self.results = [_Value(self) for _ in eqn.outvars]


class Deferred:
    """For `early, late = fn(*args)`: computes `early`, and `late()` at each call of that.

    Side effects run now, and with `only_cheap` so does all but the elementwise end of `late`.
    """

    def __init__(
        self, fn: Callable[..., tuple[Any, list[Any]]], *args: Any, only_cheap: bool
    ) -> None:
        traced, (early, late) = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
        steps: list[_Step] = []
        results = _flatten(traced, [], steps)
        count = len(results) - len(late)
        self._late_values = results[count:]

        needed = {value.step for value in results[:count]}
        for step in reversed(steps):
            costly = only_cheap and step.eqn.primitive.name not in _CHEAP
            if step in needed or step.eqn.effects or costly:
                needed.update([step, *(operand.step for operand in step.operands)])
        self._late_steps = [step for step in steps if step not in needed]
        self._known = _run([step for step in steps if step in needed], {})
        self.early = jax.tree.unflatten(
            jax.tree.structure(early), _looked_up(results[:count], self._known)
        )

    def late(self) -> list[Any]:
        return _looked_up(self._late_values, _run(self._late_steps, self._known))


def _flatten(closed: Any, inputs: list[_Value], steps: list[_Step]) -> list[_Value]:
    """Lists the equations with those of inner `jit`s in their place, so that they split too."""
    given = [*(_Value(known=const) for const in closed.consts), *inputs]
    values = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], given, strict=True))

    def value_of(atom: Any) -> _Value:
        return _Value(known=as_array(atom)) if isinstance(atom, Literal) else values[atom]

    for eqn in closed.jaxpr.eqns:
        operands = [value_of(atom) for atom in eqn.invars]
        if eqn.primitive.name == "jit" and not _has_shardings(eqn):
            results = _flatten(eqn.params["jaxpr"], operands, steps)
        else:
            steps.append(_Step(eqn, operands))
            results = steps[-1].results
        values.update(zip(eqn.outvars, results, strict=True))
    return [value_of(atom) for atom in closed.jaxpr.outvars]


def _has_shardings(eqn: Any) -> bool:
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _run(steps: Sequence[_Step], before: dict[_Value, Any]) -> dict[_Value, Any]:
    known = dict(before)
    for step in steps:
        with private_jax.context_of(step.eqn):
            results = private_jax.bind(step.eqn, _looked_up(step.operands, known))
        known.update(zip(step.results, results, strict=True))
    return known


def _looked_up(values: Sequence[_Value], known: dict[_Value, Any]) -> list[Any]:
    return [value.known if value.step is None else known[value] for value in values]
