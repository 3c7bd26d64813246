"""How each primitive runs with values in place of refs. `primitives` says which rule is whose.

A rule takes the equation, its operands, and a function for each of its inner programs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from cellax.base.types import Arrays
from cellax.private_jax import internals


class Box:
    """What stands for a ref while the program runs."""

    def __init__(self, value: jax.Array) -> None:
        self.value = value


Values = Sequence[Any]  # Arrays, and a `Box` for each ref.
Function = Callable[[Values], Values]


def with_real_refs(eqn: JaxprEqn, operands: Values) -> Values:
    """For bare refs, in an indexed access or a primitive that we do not know."""
    pairs = zip(eqn.invars, operands, strict=True)
    kinds = {x: getattr(var.aval, "kind", None) for var, x in pairs if isinstance(x, Box)}
    refs = {box: jax.new_ref(box.value, kind=kind) for box, kind in kinds.items()}
    results = internals.bind(eqn, [refs[x] if isinstance(x, Box) else x for x in operands])
    for box, ref in refs.items():
        box.value = jax.freeze(ref)
    return results


def new_ref(eqn: JaxprEqn, operands: Values) -> Values:
    return [Box(jnp.asarray(operands[0], eqn.outvars[0].aval.dtype))]  # type: ignore[attr-defined]


def empty_ref(eqn: JaxprEqn, operands: Values) -> Values:
    return [Box(jnp.zeros_like(eqn.params["ty"]))]


def freeze(eqn: JaxprEqn, operands: Values) -> Values:
    return _contents(operands)


def free_ref(eqn: JaxprEqn, operands: Values) -> Values:
    return []


def get(eqn: JaxprEqn, operands: Values) -> Values:
    return with_real_refs(eqn, operands) if _is_indexed(eqn) else _contents(operands)


def swap(eqn: JaxprEqn, operands: Values) -> Values:
    if _is_indexed(eqn):
        return with_real_refs(eqn, operands)
    box, new = operands
    old, box.value = box.value, jnp.asarray(new)
    return [old]


def addupdate(eqn: JaxprEqn, operands: Values) -> Values:
    if _is_indexed(eqn):
        return with_real_refs(eqn, operands)
    box, change = operands
    box.value = box.value + change
    return []


def barrier(eqn: JaxprEqn, operands: Values) -> Values:
    pairs = list(zip(operands, lax.optimization_barrier(_contents(operands)), strict=True))
    if len(eqn.outvars) == len(operands):  # Older versions of JAX return the refs too.
        return [x if isinstance(x, Box) else pinned for x, pinned in pairs]
    return [pinned for x, pinned in pairs if not isinstance(x, Box)]


def call(eqn: JaxprEqn, operands: Values, body: Function) -> Values:
    return body(operands)


def jit(eqn: JaxprEqn, operands: Values, body: Function) -> Values:
    def constrain(x: Any, sharding: object) -> Any:
        applies = isinstance(sharding, jax.sharding.Sharding) and not isinstance(x, Box)
        return lax.with_sharding_constraint(x, sharding) if applies else x

    results = body(list(map(constrain, operands, eqn.params["in_shardings"])))
    return list(map(constrain, results, eqn.params["out_shardings"]))


def cond(eqn: JaxprEqn, operands: Values, *bodies: Function) -> Values:
    boxes = _written(eqn, operands)

    def run_branch(body: Function) -> tuple[Values, Arrays]:
        with _holding(boxes, _contents(boxes)):
            return body(operands[1:]), _contents(boxes)

    branches = [functools.partial(run_branch, body) for body in bodies]
    if platforms := eqn.params.get("branches_platforms"):
        pairs = zip(platforms, branches, strict=True)
        by_name = {name: run for names, run in pairs for name in names or ["default"]}
        results, after = lax.platform_dependent(**by_name)
    else:
        results, after = lax.switch(operands[0], branches)
    _fill(boxes, after)
    return results


def while_loop(eqn: JaxprEqn, operands: Values, condition: Function, body: Function) -> Values:
    boxes, split = _written(eqn, operands), eqn.params["cond_nconsts"]
    end = split + eqn.params["body_nconsts"]

    # The condition runs at the end of the body, where it too may write.
    def tested(carry: Values) -> tuple[jax.Array, Values, Arrays]:
        (goes_on,) = condition([*operands[:split], *carry])
        return goes_on, list(carry), _contents(boxes)

    def step(loop_carry: tuple[jax.Array, Values, Arrays]) -> tuple[jax.Array, Values, Arrays]:
        goes_on, old, contents = loop_carry
        with _holding(boxes, contents):
            new = body([*operands[split:end], *old])
            # Under `jax.vmap`, a member that has finished waits for the others.
            return tested(per_member(goes_on, new, old) if goes_on.ndim else new)

    def per_member(goes_on: jax.Array, new: Values, old: Values) -> Values:
        if boxes:
            raise TypeError("jax.vmap cannot map a while_loop that writes to cells. Use cx.vmap.")
        masks = [lax.broadcast_in_dim(goes_on, x.shape, range(goes_on.ndim)) for x in old]
        return list(map(jnp.where, masks, new, old))

    _, results, after = lax.while_loop(lambda c: c[0].any(), step, tested(operands[end:]))
    _fill(boxes, after)
    return results


def scan(eqn: JaxprEqn, operands: Values, body: Function) -> Values:
    const_count, carry_count = internals.scan_counts(eqn)
    consts, carry = operands[:const_count], operands[const_count : const_count + carry_count]
    xs, boxes = operands[const_count + carry_count :], _written(eqn, operands)
    sliced = [i for i, x in enumerate(xs) if isinstance(x, Box) and x in boxes]

    def step(loop_carry: tuple[Values, Arrays], row: tuple[Any, Values]) -> tuple[Any, Values]:
        with _holding(boxes, loop_carry[1]):
            results = one_row(loop_carry[0], row[0], list(row[1]))
            return (results[:carry_count], _contents(boxes)), results[carry_count:]

    def one_row(carry: Values, index: jax.Array, inputs: list[Any]) -> Values:
        for i in sliced:
            inputs[i] = lax.dynamic_index_in_dim(xs[i].value, index, keepdims=False)
        inputs = [Box(v) if isinstance(x, Box) else v for x, v in zip(xs, inputs, strict=True)]
        results = body([*consts, *carry, *inputs])
        for i in sliced:
            xs[i].value = lax.dynamic_update_index_in_dim(xs[i].value, inputs[i].value, index, 0)
        return results

    rows = [None if i in sliced else x for i, x in enumerate(_contents(xs))]
    indices = jnp.arange(eqn.params["length"], dtype=jnp.uint32) if sliced else None
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    (carry, after), ys = lax.scan(step, (list(carry), _contents(boxes)), (indices, rows), **options)
    _fill(boxes, after)
    return [*carry, *ys]


def checkpoint(eqn: JaxprEqn, operands: Values, body: Function) -> Values:
    def wrapper(pure: Callable[..., Values], values: Arrays) -> Values:
        return internals.bind_checkpoint(eqn, jax.make_jaxpr(pure)(*values), values)

    return _wrapped(wrapper, eqn, operands, body)


def checkpoint_anew(eqn: JaxprEqn, operands: Values, body: Function) -> Values:
    params = internals.params_of(eqn)
    options = {name: params[name] for name in ("policy", "prevent_cse") if name in params}

    def wrapper(pure: Callable[..., Values], values: Arrays) -> Values:
        return jax.checkpoint(pure, **options)(*values)

    return _wrapped(wrapper, eqn, operands, body)


def shard_map(eqn: JaxprEqn, operands: Values, body: Function) -> Values:
    params = eqn.params
    spec_of = dict(zip(map(id, operands), params["in_specs"], strict=True))
    written_specs = [spec_of[id(box)] for box in _written(eqn, operands)]

    def wrapper(pure: Callable[..., Values], values: Arrays) -> Values:
        return jax.shard_map(
            pure,
            mesh=params["mesh"],
            in_specs=params["in_specs"],
            out_specs=[*params["out_specs"], *written_specs],
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*values)

    return _wrapped(wrapper, eqn, operands, body)


def _wrapped(
    wrapper: Callable[..., Values], eqn: JaxprEqn, operands: Values, body: Function
) -> Values:
    """Runs `wrapper(pure, values)`, where `pure` is the body, which also returns what it wrote."""
    written = _written(eqn, operands)

    def pure(*values: jax.Array) -> Values:
        pairs = list(zip(operands, values, strict=True))
        inner = {x: Box(v) for x, v in pairs if isinstance(x, Box)}
        results = body([inner[x] if isinstance(x, Box) else v for x, v in pairs])
        return [*results, *(inner[box].value for box in written)]

    results = wrapper(pure, _contents(operands))
    _fill(written, results[len(eqn.outvars) :])
    return results[: len(eqn.outvars)]


def _is_indexed(eqn: JaxprEqn) -> bool:
    return eqn.params["tree"] != jax.tree.structure(())


def _written(eqn: JaxprEqn, operands: Values) -> list[Box]:
    written = internals.written_refs(eqn)
    pairs = zip(eqn.invars, operands, strict=True)
    return list(dict.fromkeys(x for var, x in pairs if isinstance(x, Box) and var in written))


def _contents(values: Values) -> list[jax.Array]:
    return [x.value if isinstance(x, Box) else x for x in values]


@contextlib.contextmanager
def _holding(boxes: Sequence[Box], values: Arrays) -> Iterator[None]:
    """Fills the boxes for an inner trace, and restores them so that none of its tracers leak."""
    before = _contents(boxes)
    _fill(boxes, values)
    try:
        yield
    finally:
        _fill(boxes, before)


def _fill(boxes: Sequence[Box], values: Arrays) -> None:
    for box, value in zip(boxes, values, strict=True):
        box.value = value
