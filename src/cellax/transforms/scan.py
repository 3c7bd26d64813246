"""`scan`: a loop that is traced once, over arrays and the members of stacks."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from cellax.core import boundary
from cellax.core.boundary import Arrays, Program
from cellax.core.cell import type_text
from cellax.core.crossing import cross
from cellax.core.opaque import Opaque, view_of
from cellax.core.skeleton import Skeleton, flatten, is_numeric, split
from cellax.core.stack import Stack
from cellax.transforms.members import Members


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    remat: int = 0,
    policy: Callable[..., Any] | None = None,
) -> tuple[Any, Any]:
    """As `jax.lax.scan`, but a `Stack` in `xs` hands `f` one member at a time.

    Args:
        f: `(carry, x) -> (carry, y)`. Its writes happen in order, as in a Python loop.
        init: The first carry.
        xs: A pytree of arrays and stacks, or None.
        length: The number of steps, if `xs` does not tell.
        reverse: Whether to run from the last row to the first.
        unroll: How many steps make one round of the compiled loop.
        remat: 1 recomputes each step in the backward pass, keeping only the carries.
        policy: What a step may keep all the same; see `jax.checkpoint_policies`.

    >>> gains = cx.Stack.of([cx.Param(2.0), cx.Param(3.0)])
    >>> total, steps = cx.scan(lambda x, gain: (x * gain[...], x), 1.0, gains)
    >>> print(total, steps)
    6.0 [1. 2.]
    """
    check_remat(remat, policy)
    members = Members(xs, [_axis_of(leaf) for leaf in flatten(xs)[0]], "xs", length)
    carry, carry_skeleton = split(init, is_numeric)
    program, carry = _trace_step(f, carry, carry_skeleton, members)
    loop = _Loop(program, len(carry), members.count, reverse, unroll, remat, policy)
    outputs = cross(
        members.state(program), program.uses, loop, [*carry, *members.arrays], compiled=True
    )
    return program.outputs.fill(outputs)


def check_remat(remat: int, policy: Any) -> None:
    if remat not in (0, 1):
        raise ValueError(f"remat must be 0 or 1, not {remat!r}.")
    if policy is not None and not remat:
        raise ValueError("A policy says what rematerialisation may keep, so it needs remat=1.")


def _axis_of(leaf: Any) -> int | None:
    if isinstance(leaf, Opaque) and not isinstance(view_of(leaf), Stack):
        raise TypeError(
            f"xs holds a {type(leaf).__name__}, but only arrays and Stacks can be scanned. "
            "Pass cell[...] for a cell, and cx.Stack.of(layers) for a list of layers."
        )
    return 0 if isinstance(leaf, Opaque) or is_numeric(leaf) else None


def _trace_step(
    f: Any, carry: list[Any], skeleton: Skeleton, members: Members
) -> tuple[Program, list[Any]]:
    """Traces `f`. As in JAX, a Python number in the carry takes the dtype that `f` gives it."""
    name, count = boundary.name_of(f), len(carry)

    def step(arrays: list[Any], stand_ins: Any) -> tuple[Any, Any]:
        result = f(skeleton.fill(arrays[:count]), members.member(arrays[count:], stand_ins))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"{name} must return a pair (carry, y), not a {type(result).__name__}.")
        new = split(result[0], is_numeric)[1]
        if new.structure != skeleton.structure or not all(map(_same, new.leaves, skeleton.leaves)):
            _refuse_carry(
                name, "", str(skeleton.structure), f"{new.structure}, or other constants in it"
            )
        return result[0], result[1]

    while True:
        given = boundary.types_of(carry)
        program = boundary.trace(step, [*given, *members.array_types], members.stand_ins, name)
        settled = True
        for i, (old, new) in enumerate(zip(given, program.output_types, strict=False)):
            if old.weak_type and old.dtype != new.dtype and jnp.result_type(old, new) == new.dtype:
                carry[i], settled = jnp.asarray(carry[i], new.dtype), False
        if settled:
            break
    for path, old, new in zip(skeleton.array_paths(), given, program.output_types, strict=False):
        if type_text(old) != type_text(new):
            _refuse_carry(name, path, type_text(old), type_text(new))
    return program, carry


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and not isinstance(a, Opaque) and a == b)


def _refuse_carry(name: str, path: str, old: str, new: str) -> NoReturn:
    raise TypeError(
        f"A scan's carry must keep its type, but {name} takes carry{path} as {old} and returns it "
        f"as {new}. Change the first value, or cast the result."
    )


class _Loop:
    """The pure loop: (state, carry and xs) -> (carry and ys, written state).

    Stacked cells that are only read go in as `xs`. Written ones are carried whole and updated in
    place, because emitting them as `ys` would copy a whole cache on each call.
    """

    def __init__(
        self,
        program: Program,
        carry_count: int,
        length: int,
        reverse: bool,
        unroll: int | bool,
        remat: int,
        policy: Any,
    ) -> None:
        self.program, self.carry_count = program, carry_count
        self.options: dict[str, Any] = {"length": length, "reverse": reverse, "unroll": unroll}
        self.step: Any = program.__call__
        if remat:
            self.step = jax.checkpoint(
                self.step, prevent_cse=unroll != 1 or length == 1, policy=policy
            )

    def __call__(self, state: list[Any], arrays: list[Any]) -> tuple[Any, Arrays]:
        written, shared_count = self.program.written, len(self.program.refs)
        stacked = range(shared_count, len(state))
        carried_rows = [i for i in written if i in stacked]

        def body(loop_carry: Any, row: Any) -> tuple[Any, Any]:
            (carry, carried), (index, read_rows, xs) = loop_carry, row
            values = dict(enumerate(state)) | read_rows | carried
            for i in carried_rows:
                values[i] = jax.lax.dynamic_index_in_dim(carried[i], index, keepdims=False)
            outputs, new = self.step(list(values.values()), [*carry, *xs])
            changes = dict(zip(written, new, strict=True))
            for i in carried_rows:
                changes[i] = jax.lax.dynamic_update_index_in_dim(carried[i], changes[i], index, 0)
            return (outputs[: self.carry_count], changes), outputs[self.carry_count :]

        length = self.options["length"]
        if length == 0:
            ys = [
                jnp.zeros((0, *y.shape), y.dtype)
                for y in self.program.output_types[self.carry_count :]
            ]
            return [*map(jnp.asarray, arrays[: self.carry_count]), *ys], [state[i] for i in written]
        indices = jnp.arange(length, dtype=jnp.uint32) if carried_rows else None
        rows = (
            indices,
            {i: state[i] for i in stacked if i not in carried_rows},
            arrays[self.carry_count :],
        )
        first = (arrays[: self.carry_count], {i: state[i] for i in written})
        (carry, carried), ys = jax.lax.scan(body, first, rows, **self.options)
        return [*carry, *ys], [carried[i] for i in written]
