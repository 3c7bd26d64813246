"""`scan`: a loop that is traced once, over arrays and the members of stacks."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp

from cellax.arguments.checks import check_callback, check_flag
from cellax.arguments.transforms import check_length, check_remat, check_unroll, checked_policy
from cellax.base import numerics
from cellax.base.annotate import annotated
from cellax.base.messages import shown
from cellax.base.numerics import type_text
from cellax.base.types import Arrays, Aval, Policy, PyTree
from cellax.core.cell import Cell
from cellax.core.opaque import Opaque, is_opaque, stood_for
from cellax.memory.blocks import scan_in_blocks
from cellax.memory.loop_search import LoopSearch
from cellax.memory.trial import Trial
from cellax.program.annotations import Loop, Rounds
from cellax.program.skeleton import Skeleton, flatten, is_numeric, split
from cellax.program.trace import Program, name_of, trace, types_of
from cellax.runtime.as_python import try_as_python
from cellax.runtime.repeats import run_loop
from cellax.transforms.loops.members import Members
from cellax.transforms.loops.python_scan import python_scan
from cellax.transforms.loops.resolving import on_plain_cells
from cellax.trees.frozen import thaw
from cellax.trees.stack.stack import Stack

Carry = TypeVar("Carry")
Y = TypeVar("Y")


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Y]],
    init: Carry,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    remat: int = 0,
    policy: Policy | None = None,
    memory: int | str | None = None,
) -> tuple[Carry, Y]:
    """As `jax.lax.scan`, but a `Stack` in `xs` hands `f` one member at a time.

    Args:
        f: `(carry, x) -> (carry, y)`. Its writes happen in order, as in a Python loop.
        init: The first carry.
        xs: A pytree of arrays and stacks, or None.
        length: The number of steps, if `xs` does not tell.
        reverse: Whether to run from the last row to the first.
        unroll: How many steps make one round of the compiled loop.
        remat: Levels of nested checkpoints. 1 keeps a carry for each of the n steps, 2 keeps about
            2·√n, and so on. Each level costs one more forward pass.
        policy: What a step may keep all the same; see `jax.checkpoint_policies`.
        memory: Bytes of temporaries for the gradient, or a string such as "2GiB". It picks `remat`.

    >>> gains = cx.Stack.of([cx.Param(2.0), cx.Param(3.0)])
    >>> total, steps = cx.scan(lambda x, gain: (x * gain[...], x), 1.0, gains)
    >>> print(total, steps)
    6.0 [1. 2.]
    """
    check_callback("f", f, "carry, x", "(carry, y)")
    check_length("length", length)
    check_flag("reverse", reverse, "whether to run from the last row to the first")
    check_unroll(unroll)
    budget = check_remat(remat, policy, memory)
    members = Members(xs, [_axis_of(leaf) for leaf in flatten(xs, is_opaque)[0]], "xs", length)
    policy = checked_policy(policy)
    if members.count and (done := try_as_python(lambda: python_scan(f, init, members, reverse))):
        return done.commit()
    options = {"reverse": reverse, "unroll": unroll, "policy": policy}
    traced = functools.partial(_traced_scan, f, init, remat, budget, options)
    return on_plain_cells(traced, members, name_of(f))


def _traced_scan(
    f: Callable[[Any, Any], tuple[PyTree, PyTree]],
    init: PyTree,
    remat: int,
    budget: int | None,
    options: dict[str, Any],
    members: Members,
) -> tuple[PyTree, PyTree]:
    order = options["reverse"], repr(options["unroll"])
    carry, carry_skeleton = split(thaw(init), is_numeric)
    program, carry = _trace_step(f, carry, carry_skeleton, members)
    state, arrays = members.state(program), [*carry, *members.arrays]
    loop: Callable[..., _PureScan] = functools.partial(
        _PureScan, loop=members.loop, carry_count=len(carry), length=members.count, **options
    )
    if budget is not None:
        # Past the logarithm of the length, a further level keeps more carries, not fewer.
        levels = [0, 1, 2, max(3, round(math.log(members.count + 1)))]
        axes = [*members.cell_axes.values(), *[None] * len(carry), *members.array_axes]
        trial = Trial(program, state, arrays, axes, backward=True)
        remat = LoopSearch(loop, trial, budget, order).remat_level(levels)
    settings = "scan", len(program.refs), len(carry), members.count, order, remat
    outputs = run_loop(program, settings, state, program.uses, loop(program, remat), arrays)
    return program.outputs.fill(outputs)


def _axis_of(leaf: object) -> int | None:
    if isinstance(leaf, Opaque) and not isinstance(stood_for(leaf), Stack):
        raise TypeError(
            f"xs holds a {type(leaf).__name__}, but only arrays and Stacks can be scanned. "
            "Pass cell[...] for a cell, and cx.Stack.of(layers) for a list of layers."
        )
    return 0 if isinstance(leaf, Opaque) or is_numeric(leaf) else None


def _trace_step(
    f: Callable[[Any, Any], tuple[PyTree, PyTree]],
    carry: list[jax.Array],
    skeleton: Skeleton,
    members: Members,
) -> tuple[Program, list[jax.Array]]:
    """Traces `f`. As in JAX, a Python number in the carry takes the dtype that `f` gives it."""
    name, count = name_of(f), len(carry)

    def step(arrays: list[jax.Array], stand_ins: list[Cell]) -> tuple[Any, Any]:
        result = f(skeleton.fill(arrays[:count]), members.member(arrays[count:], stand_ins))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"{name} must return a pair (carry, y), not {shown(result)}.")
        new = split(thaw(result[0]), is_numeric)[1]
        if not new.is_like(skeleton):
            returned = f"{new.structure}, or other constants in it"
            _refuse_carry(name, "", str(skeleton.structure), returned)
        return thaw(result[0]), result[1]

    while True:
        given = types_of(carry)
        program = trace(step, [*given, *members.array_types], members.stand_ins, name)
        pairs = list(zip(given, program.output_types, strict=False))
        promoted = [i for i, (old, new) in enumerate(pairs) if _is_promoted(carry[i], old, new)]
        if not promoted:
            break
        for i in promoted:
            carry[i] = jnp.asarray(carry[i], program.output_types[i].dtype)
    for path, old, new in zip(skeleton.array_paths(), given, program.output_types, strict=False):
        if type_text(old) != type_text(new):
            _refuse_carry(name, path, type_text(old), type_text(new))
    return program, carry


def _is_promoted(value: jax.Array, old: Aval, new: Aval) -> bool:
    may_change = old.weak_type and old.dtype != new.dtype
    return may_change and jnp.result_type(value, new.dtype) == new.dtype


def _refuse_carry(name: str, path: str, old: str, new: str) -> NoReturn:
    raise TypeError(
        f"A scan's carry must keep its type, but {name} takes carry{path} as {old} and returns it "
        f"as {new}. Change the first value, or cast the result."
    )


@dataclasses.dataclass(eq=False)
class _PureScan:
    """The pure loop: (state, carry and xs) -> (carry and ys, written state).

    Stacked cells that are only read go in as `xs`. Written ones are carried whole and updated in
    place, because emitting them as `ys` would copy a whole cache on each call.
    """

    program: Program
    remat: int
    loop: Loop
    carry_count: int
    length: int
    reverse: bool
    unroll: int | bool
    policy: Policy | None

    def __post_init__(self) -> None:
        written, shared_count = self.program.written, len(self.program.refs)
        self.shared = [i for i in written if i < shared_count]
        self.rewritten = written[len(self.shared) :]
        stacked = range(shared_count, len(self.program.uses))
        self.only_read = [i for i in stacked if i not in self.rewritten]

    def __call__(self, state: list[jax.Array], arrays: list[jax.Array]) -> tuple[PyTree, Arrays]:
        types = self.program.output_types
        carry = [
            jnp.asarray(x, None if t.weak_type else t.dtype)
            for x, t in zip(arrays[: self.carry_count], types, strict=False)
        ]
        read = [*(state[i] for i in self.only_read), *arrays[self.carry_count :]]
        first = carry, [state[i] for i in self.shared]
        rewritten = [state[i] for i in self.rewritten]
        y_types = types[self.carry_count :]
        if self.length == 0:
            ys = [numerics.zeros_of(numerics.with_axis(aval, 0, 0)) for aval in y_types]
            return [*carry, *ys], [*first[1], *rewritten]
        flat = functools.partial(self._flat, self.program.for_a_loop(state).__call__, state)
        sizes = _block_sizes(self.length, self.remat)
        nested = scan_in_blocks(flat, sizes, y_types, self.loop, self.reverse)
        (carry, shared), rows = nested(first, self.length, read, rewritten)
        return [*carry, *rows[len(rewritten) :]], [*shared, *rows[: len(rewritten)]]

    def _flat(
        self, step: Any, state: Arrays, carry: PyTree, length: int, read: Arrays, rewritten: Arrays
    ) -> tuple[PyTree, Arrays]:
        if self.remat:
            prevent_cse = self.unroll != 1 or length == 1  # A true loop needs no barrier.
            step = jax.checkpoint(step, prevent_cse=prevent_cse, policy=self.policy)
        state_order = [*self.program.written, *self.only_read]

        def body(loop_carry: PyTree, row: PyTree) -> tuple[Any, Any]:
            ((carry, shared), wholes), (index, read) = loop_carry, row
            rows = [jax.lax.dynamic_index_in_dim(x, index, keepdims=False) for x in wholes]
            known = dict(zip(state_order, [*shared, *rows, *read], strict=False))
            seen = [known.get(i, x) for i, x in enumerate(state)]
            outputs, new = step(seen, [*carry, *read[len(self.only_read) :]])
            wholes = [
                jax.lax.dynamic_update_index_in_dim(x, row, index, 0)
                for x, row in zip(wholes, new[len(shared) :], strict=True)
            ]
            carry, ys = outputs[: self.carry_count], outputs[self.carry_count :]
            return ((carry, new[: len(shared)]), wholes), ys

        indices = jnp.arange(length, dtype=jnp.uint32) if rewritten else None
        first, xs = (carry, list(rewritten)), (indices, list(read))
        with annotated(Rounds(self.loop, length=length)):
            (carry, wholes), ys = jax.lax.scan(body, first, xs, length, self.reverse, self.unroll)
        return carry, [*wholes, *ys]


def _block_sizes(length: int, levels: int) -> list[int]:
    """For all levels but the last. Each keeps about the `levels`-th root of `length` in carries."""
    levels = min(levels, int(length).bit_length() - 1)
    if levels <= 1:
        return []
    blocks = math.ceil(length ** (1 / levels) - 1e-9)  # Rounding must not raise an exact root.
    size = math.ceil(length / blocks)
    return [size, *_block_sizes(size, levels - 1)]
