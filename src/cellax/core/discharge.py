"""Runs a traced program with plain values in place of its refs.

JAX has such a pass too, but it is meant to run after differentiation: it drops custom derivative
rules, and carries refs that are only read through a loop, whose gradient then saves the weights
once for every step. Here a loop or branch carries only what it writes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from cellax.core import private_jax

Values = Sequence[Any]


class _Box:
    """What stands for a ref while the program runs."""

    def __init__(self, value: Any) -> None:
        self.value = value


def run(jaxpr: Any, state: Values, arrays: Values) -> tuple[list[Any], list[Any]]:
    """The outputs of a program whose first inputs are refs, and those refs' last values."""
    boxes = [_Box(value) for value in state]
    return _evaluate(jaxpr, [*boxes, *arrays]), [box.value for box in boxes]


def _evaluate(closed: Any, inputs: Values) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = [*getattr(closed, "consts", ()), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
    for eqn in jaxpr.eqns:
        operands = [v.val if isinstance(v, Literal) else known[v] for v in eqn.invars]
        stateful = private_jax.is_stateful(eqn) or any(isinstance(x, _Box) for x in operands)
        rule = _RULES.get(eqn.primitive.name, _with_refs) if stateful else private_jax.bind
        with private_jax.context_of(eqn):
            known.update(zip(eqn.outvars, rule(eqn, operands), strict=True))
    return [as_array(v) if isinstance(v, Literal) else known[v] for v in jaxpr.outvars]


def as_array(literal: Any) -> Any:
    return literal.val if literal.aval.dtype == jax.dtypes.float0 else jnp.asarray(literal.val)


def _with_refs(eqn: JaxprEqn, operands: Values) -> Values:
    """Anything else, such as an indexed access to a bare ref, gets real refs for its duration."""
    refs = {x: jax.new_ref(x.value) for x in operands if isinstance(x, _Box)}
    results = private_jax.bind(eqn, [refs[x] if isinstance(x, _Box) else x for x in operands])
    for box, ref in refs.items():
        box.value = jax.freeze(ref)
    return results


def _access(eqn: JaxprEqn, operands: Values) -> Values:
    if eqn.params["tree"] != jax.tree.structure(()):
        return _with_refs(eqn, operands)
    box, old = operands[0], operands[0].value
    if eqn.primitive.name != "get":
        box.value = jnp.asarray(operands[1]) if eqn.primitive.name == "swap" else old + operands[1]
    return [old] * len(eqn.outvars)


def _written(eqn: JaxprEqn, operands: Values) -> list[_Box]:
    written = private_jax.written_refs(eqn)
    pairs = zip(eqn.invars, operands, strict=True)
    return list(dict.fromkeys(x for var, x in pairs if isinstance(x, _Box) and var in written))


def _contents(boxes: Sequence[_Box]) -> list[Any]:
    return [box.value for box in boxes]


def _fill(boxes: Sequence[_Box], values: Values) -> None:
    for box, value in zip(boxes, values, strict=True):
        box.value = value


def _jit(eqn: JaxprEqn, operands: Values) -> Values:
    def placed(values: Values, shardings: Values) -> list[Any]:
        return [
            lax.with_sharding_constraint(x, s)
            if isinstance(s, jax.sharding.Sharding) and not isinstance(x, _Box)
            else x
            for x, s in zip(values, shardings, strict=True)
        ]

    results = _evaluate(eqn.params["jaxpr"], placed(operands, eqn.params["in_shardings"]))
    return placed(results, eqn.params["out_shardings"])


def _cond(eqn: JaxprEqn, operands: Values) -> Values:
    if eqn.params.get("branches_platforms"):
        return _with_refs(eqn, operands)
    boxes = _written(eqn, operands)
    before = _contents(boxes)

    def branch(jaxpr: Any) -> Callable[[], tuple[Values, Values]]:
        def run_branch() -> tuple[Values, Values]:
            _fill(boxes, before)
            return _evaluate(jaxpr, operands[1:]), _contents(boxes)

        return run_branch

    results, after = lax.switch(operands[0], [branch(jaxpr) for jaxpr in eqn.params["branches"]])
    _fill(boxes, after)
    return results


def _while(eqn: JaxprEqn, operands: Values) -> Values:
    boxes, split = _written(eqn, operands), eqn.params["cond_nconsts"]
    end = split + eqn.params["body_nconsts"]

    # The condition runs at the end of the body, where it too may write.
    def tested(carry: Values) -> tuple[Any, Values, Values]:
        (goes_on,) = _evaluate(eqn.params["cond_jaxpr"], [*operands[:split], *carry])
        return goes_on, list(carry), _contents(boxes)

    def body(loop_carry: tuple[Any, Values, Values]) -> tuple[Any, Values, Values]:
        goes_on, old, contents = loop_carry
        _fill(boxes, contents)
        new = _evaluate(eqn.params["body_jaxpr"], [*operands[split:end], *old])
        if goes_on.ndim:  # Under `jax.vmap`, a member that has finished waits for the others.
            if boxes:
                raise TypeError("jax.vmap cannot map a while_loop that writes to cells.")
            masks = [lax.broadcast_in_dim(goes_on, x.shape, range(goes_on.ndim)) for x in old]
            new = list(map(jnp.where, masks, new, old))
        return tested(new)

    _, results, after = lax.while_loop(lambda c: c[0].any(), body, tested(operands[end:]))
    _fill(boxes, after)
    return results


def _scan(eqn: JaxprEqn, operands: Values) -> Values:
    const_count, carry_count = private_jax.scan_counts(eqn)
    consts, carry = operands[:const_count], operands[const_count : const_count + carry_count]
    xs, boxes = operands[const_count + carry_count :], _written(eqn, operands)
    sliced = [i for i, x in enumerate(xs) if isinstance(x, _Box) and x in boxes]

    def body(loop_carry: tuple[Values, Values], row: tuple[Any, list[Any]]) -> tuple[Any, Values]:
        _fill(boxes, loop_carry[1])
        index, inputs = row[0], list(row[1])
        for i in sliced:
            inputs[i] = lax.dynamic_index_in_dim(xs[i].value, index, keepdims=False)
        inputs = [_Box(v) if isinstance(x, _Box) else v for x, v in zip(xs, inputs, strict=True)]
        results = _evaluate(eqn.params["jaxpr"], [*consts, *loop_carry[0], *inputs])
        for i in sliced:
            xs[i].value = lax.dynamic_update_index_in_dim(xs[i].value, inputs[i].value, index, 0)
        return (results[:carry_count], _contents(boxes)), results[carry_count:]

    length = eqn.params["length"]
    rows = [
        None if i in sliced else x.value if isinstance(x, _Box) else x for i, x in enumerate(xs)
    ]
    indices = jnp.arange(length, dtype=jnp.uint32) if sliced else None
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    (carry, after), ys = lax.scan(body, (list(carry), _contents(boxes)), (indices, rows), **options)
    _fill(boxes, after)
    return [*carry, *ys]


def _checkpoint(eqn: JaxprEqn, operands: Values) -> Values:
    written = _written(eqn, operands)
    values = [x.value if isinstance(x, _Box) else x for x in operands]

    def body(*values: Any) -> list[Any]:
        pairs = list(zip(operands, values, strict=True))
        inner = {x: _Box(v) for x, v in pairs if isinstance(x, _Box)}
        results = _evaluate(
            eqn.params["jaxpr"], [inner[x] if isinstance(x, _Box) else v for x, v in pairs]
        )
        return [*results, *(inner[box].value for box in written)]

    results = private_jax.bind_checkpoint(eqn, jax.make_jaxpr(body)(*values), values)
    _fill(written, results[len(eqn.outvars) :])
    return results[: len(eqn.outvars)]


_RULES: dict[str, Callable[[JaxprEqn, Values], Values]] = {
    "new_ref": lambda eqn, operands: [_Box(jnp.asarray(operands[0], eqn.outvars[0].aval.dtype))],  # type: ignore[attr-defined]
    "empty_ref": lambda eqn, _: [_Box(jnp.zeros_like(eqn.params["ty"]))],
    "freeze": lambda _, operands: [operands[0].value],
    "free_ref": lambda *_: [],
    "get": _access,
    "swap": _access,
    "addupdate": _access,
    "jit": _jit,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "remat2": _checkpoint,
}
