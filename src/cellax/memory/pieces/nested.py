"""Lets the pass go on inside a loop, a branch or a `shard_map`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from cellax.memory.footprint import variables
from cellax.memory.pieces.inflation import Inflation
from cellax.memory.pieces.regions import Inserted
from cellax.private_jax import internals
from cellax.program.evaluate import bind, evaluate, step_into
from cellax.program.primitives import AnyJaxpr, is_scan
from cellax.program.rules import Values


def with_bodies_run_by(
    run: Callable[[ClosedJaxpr], Values],
    eqn: JaxprEqn,
    inflation: Inflation,
    producers: Mapping[Var, JaxprEqn],
) -> Inserted:
    """The equation, where `run` gets each body as a program with constants in place of inputs.

    JAX moves a mask out of a scan, and `atomic` moves a backward pass into a branch. Each body
    computes such inflated operands for itself, so that they need not reach it whole.
    """
    shared = eqn.invars[: internals.scan_counts(eqn)[0]] if is_scan(eqn) else []
    moved = set(variables(shared)) - inflation.products  # A loop would repeat the product.
    if "branches" in eqn.params:
        shared = eqn.invars
        moved = set(variables(shared))
    moved &= inflation.origins.keys()
    cone = _cone(moved, inflation, producers)
    is_moved = [
        i < len(shared) and isinstance(x, Var) and x in moved for i, x in enumerate(eqn.invars)
    ]
    passed = [x for x, skip in zip(eqn.invars, is_moved, strict=True) if not skip]
    sources = [x for each in cone for x in variables(each.invars) if x not in inflation.origins]
    needed = list(dict.fromkeys([*sources, *variables(passed)]))

    def call(values: Values) -> Values:
        known = dict(zip(needed, values, strict=True))

        def read(atom: Any) -> Any:
            return known[atom] if isinstance(atom, Var) else atom.val

        def whole(body: AnyJaxpr, inputs: Values) -> Values:
            for each in cone:
                known.update(zip(each.outvars, bind(each, [*map(read, each.invars)]), strict=True))
            return evaluate(body, [known[x] if isinstance(x, Var) else x for x in inputs], bind)

        # The rule hands shared operands on untouched, so a variable can stand for a moved one.
        operands = [x if skip else read(x) for x, skip in zip(eqn.invars, is_moved, strict=True)]
        return step_into(eqn, operands, lambda *args: run(jax.make_jaxpr(lambda: whole(*args))()))

    return Inserted(needed, eqn.outvars, call, eqn.effects)


def _cone(
    wanted: set[Var], inflation: Inflation, producers: Mapping[Var, JaxprEqn]
) -> list[JaxprEqn]:
    """The equations that compute these inflated arrays from ones that are not, in order."""
    needed, cone = set(wanted), dict[JaxprEqn, None]()
    for var in reversed(inflation.origins) if wanted else ():
        if var in needed:
            cone[producers[var]] = None
            needed.update(variables(producers[var].invars))
    return list(reversed(cone))
