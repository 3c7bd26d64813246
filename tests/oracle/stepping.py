"""Runs a pure jaxpr one operation at a time, which is much quicker than to compile it whole."""

import jax
import numpy as np
from jax.extend.core import Literal

from cellax.private_jax.internals import bind, scan_counts
from oracle.operations import OPERATIONS


def run(closed, inputs):
    # JAX does not warn of an overflow or a NaN either.
    with np.errstate(all="ignore"):
        return list(map(_to_jax, evaluate(closed, map(_to_numpy, inputs)), closed.out_avals))


def evaluate(closed, inputs):
    jaxpr = getattr(closed, "jaxpr", closed)
    values = [*map(_to_numpy, getattr(closed, "consts", ())), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

    def read(atoms):
        return [
            np.asarray(a.val, a.aval.dtype) if isinstance(a, Literal) else known[a] for a in atoms
        ]

    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        rule = _in_numpy if name in OPERATIONS else RULES.get(name, _in_jax)
        known.update(zip(eqn.outvars, rule(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _is_key(dtype):
    return not isinstance(dtype, np.dtype)


def _to_numpy(x):
    if isinstance(x, jax.Ref):  # A pure program may make one for its own use.
        return x
    return np.asarray(jax.random.key_data(x))[..., 0] if _is_key(x.dtype) else np.asarray(x)


def _to_jax(x, aval):
    return jax.random.wrap_key_data(x[..., None], dtype=aval.dtype) if _is_key(aval.dtype) else x


def _in_jax(eqn, operands):
    operands = [_to_jax(x, atom.aval) for x, atom in zip(operands, eqn.invars, strict=True)]
    return list(map(_to_numpy, bind(eqn, operands)))


def _in_numpy(eqn, operands):
    result, aval = OPERATIONS[eqn.primitive.name](*operands, **eqn.params), eqn.outvars[0].aval
    assert result.shape == aval.shape, eqn
    return [np.asarray(result, np.uint32 if _is_key(aval.dtype) else aval.dtype)]


def _while(eqn, operands):
    split = eqn.params["cond_nconsts"]
    end = split + eqn.params["body_nconsts"]
    carry = operands[end:]
    while (goes_on := evaluate(eqn.params["cond_jaxpr"], operands[:split] + carry)[0]).ndim == 0:
        if not goes_on:
            return carry
        carry = evaluate(eqn.params["body_jaxpr"], operands[split:end] + carry)
    return _in_jax(eqn, operands)  # Mapped members stop at different steps.


def _scan(eqn, operands):
    (split, count), order = scan_counts(eqn), -1 if eqn.params["reverse"] else 1
    carry, xs = operands[split : split + count], operands[split + count :]
    rows = []
    for i in range(eqn.params["length"])[::order]:
        results = evaluate(
            eqn.params["jaxpr"], [*operands[:split], *carry, *(x[i, ...] for x in xs)]
        )
        carry = results[:count]
        rows.append(results[count:])
    return [*carry, *map(np.stack, zip(*rows[::order], strict=True))]


def _call(eqn, operands):
    return evaluate(eqn.params["jaxpr"], operands)


def _closed_call(eqn, operands):
    return evaluate(eqn.params["call_jaxpr"], operands)


def _high_level(eqn, operands):
    """With `JAX_REMAT3` a checkpoint is one of these, and so are the new custom rules."""
    operation = eqn.params["_prim"]
    if type(operation).__name__ == "RematTraced":
        return evaluate(operation.jaxpr, operands)
    return _in_jax(eqn, operands)


RULES = {
    "optimization_barrier": lambda eqn, operands: operands,
    "split": lambda eqn, operands: np.split(
        operands[0], np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"]
    ),
    "jit": _call,
    "remat2": _call,
    "closed_call": _closed_call,
    "eval_jaxpr": _closed_call,
    "custom_jvp_call": _closed_call,
    "custom_vjp_call": _closed_call,
    "custom_vmap_call": lambda eqn, operands: evaluate(eqn.params["call"], operands),
    "call_hi_primitive": _high_level,
    "cond": lambda eqn, operands: evaluate(eqn.params["branches"][int(operands[0])], operands[1:]),
    "while": _while,
    "scan": _scan,
}
