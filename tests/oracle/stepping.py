"""Runs a pure jaxpr one operation at a time, which is much quicker than to compile it whole."""

import jax.numpy as jnp
from jax.extend.core import Literal

from cellax.private_jax.internals import bind, scan_counts


def evaluate(closed, inputs):
    jaxpr = getattr(closed, "jaxpr", closed)
    values = [*getattr(closed, "consts", ()), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

    def read(atoms):
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        results = RULES.get(eqn.primitive.name, bind)(eqn, read(eqn.invars))
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _while(eqn, operands):
    split = eqn.params["cond_nconsts"]
    end = split + eqn.params["body_nconsts"]
    carry = operands[end:]
    while (goes_on := evaluate(eqn.params["cond_jaxpr"], operands[:split] + carry)[0]).ndim == 0:
        if not goes_on:
            return carry
        carry = evaluate(eqn.params["body_jaxpr"], operands[split:end] + carry)
    return bind(eqn, operands)  # Mapped members stop at different steps.


def _scan(eqn, operands):
    (split, count), order = scan_counts(eqn), -1 if eqn.params["reverse"] else 1
    carry, xs = operands[split : split + count], list(map(jnp.unstack, operands[split + count :]))
    rows = []
    for i in range(eqn.params["length"])[::order]:
        results = evaluate(eqn.params["jaxpr"], [*operands[:split], *carry, *(x[i] for x in xs)])
        carry = results[:count]
        rows.append(results[count:])
    return [*carry, *map(jnp.stack, zip(*rows[::order], strict=True))]


def _call(eqn, operands):
    return evaluate(eqn.params["jaxpr"], operands)


RULES = {
    "jit": _call,
    "remat2": _call,
    "closed_call": lambda eqn, operands: evaluate(eqn.params["call_jaxpr"], operands),
    "cond": lambda eqn, operands: evaluate(eqn.params["branches"][int(operands[0])], operands[1:]),
    "while": _while,
    "scan": _scan,
}
