"""The one inliner: puts the body of each call in its place, so that a pass can cut through it."""

import os
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from cellax.base.annotate import unseen_name
from cellax.private_jax import internals
from cellax.program.annotations import Caller
from cellax.program.evaluate import evaluate
from cellax.program.primitives import AnyJaxpr, Role, lookup, opened, shardings_of, touches_refs
from cellax.program.rules import Values

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


def body_of_call(eqn: JaxprEqn) -> AnyJaxpr | None:
    """A call that has shardings or refs stays, and so do loops and branches."""
    if lookup(eqn).role is not Role.CALL or shardings_of(eqn) or touches_refs(eqn):
        return None
    return lookup(eqn).bodies(eqn)[0].program


def inline(
    program: AnyJaxpr, body_of: Callable[[JaxprEqn], AnyJaxpr | None] = body_of_call
) -> ClosedJaxpr:
    """Traces nothing. `body_of` gives the program to put in place of an equation, if any."""
    consts: dict[Var, Any] = {}
    eqns: list[JaxprEqn] = []

    def constant(value: Any) -> Var:
        consts[var := Var(jax.typeof(value))] = value
        return var

    def record(eqn: JaxprEqn, operands: Values) -> Values:
        if (body := body_of(eqn)) is None:
            results = [Var(var.aval) for var in eqn.outvars]  # A body may be called twice.
            eqns.append(eqn.replace(invars=list(operands), outvars=results))
            return results
        caller = unseen_name(Caller(eqn.source_info.traceback))
        # JAX traces its own functions once, so their lines are those of the first call anywhere.
        is_from_jax = (opened(body).debug_info.func_filename or "").startswith(_JAX_FOLDER)

        def record_inner(inner: JaxprEqn, operands: Values) -> Values:
            source = (eqn if is_from_jax else inner).source_info.replace(
                name_stack=eqn.source_info.name_stack + caller + inner.source_info.name_stack
            )
            return record(inner.replace(source_info=source), operands)

        return evaluate(body, operands, record_inner, constant)

    outputs = evaluate(program, opened(program).invars, record, constant)
    return internals.with_equations(opened(program), consts, eqns, outputs)
