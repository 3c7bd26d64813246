"""Opens all that could hide an inflated array, in a program that nothing will differentiate."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, primitives
from jax.interpreters.partial_eval import dce_jaxpr

from cellax.base import placement
from cellax.base.annotate import annotated, annotations_of
from cellax.memory.pieces.inflation import Inflation
from cellax.private_jax import internals
from cellax.program.inline import body_of_call, inline
from cellax.program.primitives import AnyJaxpr, opened
from cellax.program.rules import Values

_RECOMPUTED = object()  # The annotation of the barrier that takes the place of a checkpoint.


def flatten(program: AnyJaxpr) -> tuple[ClosedJaxpr, Inflation]:
    """Inlines calls, custom rules and checkpoints, and says which arrays are inflated."""
    flat = inline(pruned(program), _body_of)
    jaxpr, eqns = flat.jaxpr, list[JaxprEqn]()
    inflation = Inflation([*jaxpr.constvars, *jaxpr.invars])
    renamed: dict[Var, Any] = {}
    for eqn in jaxpr.eqns:
        operands = [renamed.get(x, x) if isinstance(x, Var) else x for x in eqn.invars]
        pairs = list(zip(operands, eqn.outvars, strict=False))
        if _RECOMPUTED in annotations_of(eqn)[-1:]:
            # An inflated array goes around the barrier, and a weight is still one after it.
            renamed |= {new: x for x, new in pairs if _is_in(x, inflation.origins)}
            inflation.stored.update(new for x, new in pairs if _is_in(x, inflation.stored))
            inflation.from_inputs.update(n for x, n in pairs if _is_in(x, inflation.from_inputs))
            operands = [x for x, new in pairs if new not in renamed]
            eqn = eqn.replace(outvars=[new for new in eqn.outvars if new not in renamed])
        eqns.append(eqn.replace(invars=operands))
        inflation.add(eqns[-1])
    outputs = [renamed.get(x, x) if isinstance(x, Var) else x for x in jaxpr.outvars]
    consts = dict(zip(jaxpr.constvars, flat.consts, strict=True))
    return internals.with_equations(jaxpr, consts, eqns, outputs), inflation


def pruned(program: AnyJaxpr) -> ClosedJaxpr:
    """Without the equations that no result needs, at any depth."""
    jaxpr, values = opened(program), getattr(program, "consts", ())
    whole = internals.with_inputs(
        ClosedJaxpr(jaxpr, values), [*jaxpr.constvars, *jaxpr.invars]
    ).jaxpr
    small, _ = dce_jaxpr(whole, [True] * len(jaxpr.outvars), instantiate=True)
    consts = dict(zip(jaxpr.constvars, values, strict=True))
    return internals.with_equations(jaxpr, consts, small.eqns, small.outvars)


def _is_in(atom: Any, found: Any) -> bool:
    return isinstance(atom, Var) and atom in found


def _body_of(eqn: JaxprEqn) -> AnyJaxpr | None:
    if eqn.primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
        return eqn.params["call_jaxpr"]
    if eqn.primitive is not primitives.remat_p:
        return body_of_call(eqn)
    body, held = eqn.params["jaxpr"], eqn.params["differentiated"] and eqn.params["prevent_cse"]
    return _behind_barrier(eqn, held) if held else body


def _behind_barrier(eqn: JaxprEqn, held: bool | Sequence[bool]) -> ClosedJaxpr:
    """A backward checkpoint as JAX would lower it, so that XLA does not undo the recomputation."""
    body, groups = opened(eqn.params["jaxpr"]), collections.defaultdict(list)
    for i, var in enumerate(body.invars):
        if held is True or held[i]:  # type: ignore[index]
            aval: Any = var.aval
            groups[placement.varying_axes(aval)].append(var)  # A barrier cannot mix these.
    before = {var: Var(var.aval) for group in groups.values() for var in group}
    barriers = []
    for group in groups.values():
        with eqn.ctx.manager:
            (barrier,) = jax.make_jaxpr(_barrier)([var.aval for var in group]).eqns
        barriers.append(barrier.replace(invars=[before[var] for var in group], outvars=group))
    whole = internals.with_equations(body, {}, [*barriers, *body.eqns], body.outvars)
    return internals.with_inputs(whole, [before.get(var, var) for var in body.invars])


def _barrier(arrays: Values) -> Values:
    with annotated(_RECOMPUTED):
        return jax.lax.optimization_barrier(arrays)
