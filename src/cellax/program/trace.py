"""Traces code that uses cells into a pure program, from the cells' old values to their new ones.

Every transform traces its function here, applies JAX's transform to the program, and writes back.
"""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr

from cellax.base.numerics import is_array, is_traced
from cellax.base.types import Args, Arrays, Aval, Kwargs, PyTree
from cellax.base.warning import PACKAGE_FOLDER
from cellax.base.wide_sums import Copies, wide_copies, with_gradients_to
from cellax.core import scope
from cellax.core.cell import Cell
from cellax.core.protocol import cell_of, describe, invalidate, is_valid, stand_in, traits
from cellax.core.reach import reachable, reachable_cells
from cellax.core.refs import Use, has_gradient
from cellax.private_jax import internals
from cellax.private_jax.verify import verify
from cellax.program.discharge import discharge
from cellax.program.effects import uses_of
from cellax.program.hints import hinting
from cellax.program.primitives import is_ref
from cellax.program.skeleton import Skeleton, is_numeric, split

source_info_util.register_exclusion(PACKAGE_FOLDER)  # So an equation's line is the user's.


@dataclasses.dataclass(eq=False)
class Program:
    """A traced function. Its state is the refs that it closed over, then any stand-ins."""

    name: str
    refs: list[jax.Ref]
    uses: list[Use]  # One for each piece of state.
    consts: list[jax.Array]
    jaxpr: ClosedJaxpr  # (*state, *consts, *arrays) -> outputs. It holds no ref itself.
    outputs: Skeleton
    copies: Copies = dataclasses.field(default_factory=dict)  # See `for_a_loop`.

    def __post_init__(self) -> None:
        self.written = [i for i, use in enumerate(self.uses) if use & Use.CHANGE]
        self.output_types: list[Aval] = self.jaxpr.out_avals

    def __call__(self, state: Arrays, arrays: Arrays) -> tuple[list[jax.Array], list[jax.Array]]:
        """A pure function: the output arrays, and the new value of each written piece of state."""
        inputs = with_gradients_to(self.copies, [*state, *self.consts, *arrays])
        outputs, last = discharge(self.jaxpr, inputs[: len(state)], inputs[len(state) :])
        return outputs, [last[i] for i in self.written]

    def for_a_loop(self, state: Arrays) -> "Program":
        """The same program, where what all steps share has its gradient summed in float32."""
        inputs = [*state, *self.consts]
        cells = [i for i, r in enumerate(self.refs) if has_gradient(r) and i not in self.written]
        copies = wide_copies(inputs, [*cells, *range(len(state), len(inputs))])
        return dataclasses.replace(self, copies=copies)


def trace(
    fn: Callable[[list[jax.Array], list[Cell]], PyTree],
    types: Sequence[Aval],
    stand_ins: Sequence[tuple[Cell, Aval]] = (),
    name: str = "fn",
    axes: Sequence[tuple[Hashable, int]] = (),
) -> Program:
    """Traces `fn(arrays, stand_in_cells)` once, for arrays of the given types. Runs nothing.

    A stand-in is a cell like the given one but of the given type, whose value is left open.
    `axes` are the names and sizes that collectives in `fn` may use.
    """
    verify()
    originals, skeletons, traced = [cell for cell, _ in stand_ins], [], scope.Scope()

    def flat(slots: list[jax.Ref], arrays: list[jax.Array]) -> list[jax.Array]:
        with _ending_its_cells(traced), scope.tracing(traced), hinting(traced):
            outputs, skeleton = split(fn(arrays, list(map(stand_in, originals, slots))), is_numeric)
            _refuse_hidden_tracers(skeleton, name)
            _refuse_kept_cells(traced, skeleton, name)
        skeletons.append(skeleton)
        return outputs

    flat.__name__ = flat.__qualname__ = name
    slots = [jax.ref.AbstractRef(aval, kind=traits(cell).ref_kind) for cell, aval in stand_ins]
    with hinting(traced):  # JAX checks some things only at the end.
        closed = jax.make_jaxpr(flat, axis_env=axes)(slots, list(types))

    closed_over = list(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    refs = {var: const for var, const in closed_over if is_ref(var)}
    consts = {var: const for var, const in closed_over if var not in refs}
    inputs = closed.jaxpr.invars
    jaxpr = internals.with_inputs(
        closed, [*refs, *inputs[: len(slots)], *consts, *inputs[len(slots) :]]
    )
    uses = uses_of(jaxpr.jaxpr, [*map(cell_of, refs.values()), *originals])
    return Program(name, list(refs.values()), uses, list(consts.values()), jaxpr, skeletons.pop())


def trace_call(
    fn: Callable[..., PyTree],
    args: Args,
    kwargs: Kwargs,
    is_input: Callable[[object], bool] = is_array,
) -> tuple[Program, list[jax.Array]]:
    """Traces `fn(*args, **kwargs)` over the arrays among the arguments, which it also returns."""
    arrays, skeleton = split((args, kwargs), is_input)
    program = trace(lambda traced, _: skeleton.call(fn, traced), types_of(arrays), name=name_of(fn))
    return program, arrays


def types_of(arrays: Arrays) -> list[Aval]:
    return [jax.typeof(array) for array in arrays]


def name_of(fn: object) -> str:
    return getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)


@contextlib.contextmanager
def _ending_its_cells(traced: scope.Scope) -> Iterator[None]:
    """Lets go of every tracer afterwards, which `jax.checking_leaks` would report."""
    try:
        yield
    finally:
        for cell in traced.local_cells:
            invalidate(cell, scope.WAS_LOCAL)
        for cell in traced.stand_ins:
            invalidate(cell, scope.WAS_A_STAND_IN)
        traced.accessed = {i: ref for i, ref in traced.accessed.items() if not is_traced(ref)}


def _refuse_hidden_tracers(outputs: Skeleton, name: str) -> None:
    for leaf in outputs.statics():
        for path, held in reachable(leaf):
            if is_traced(held) and internals.is_from_current_trace(held):
                raise TypeError(
                    f"{name} returns a {type(leaf).__name__} with an array at '{path}', where JAX "
                    "cannot see it. Return arrays in a pytree, such as cx.read(cx.cells(tree))."
                )


def _refuse_kept_cells(traced: scope.Scope, outputs: Skeleton, name: str) -> None:
    stand_ins = set(traced.stand_ins)
    for cell in stand_ins.intersection(cell for _, cell in reachable_cells(outputs.statics())):
        raise TypeError(f"{name} returns {describe(cell)} of one member. Return cell[...].")
    if any(map(is_valid, traced.local_cells)):
        # JAX's caches and unreachable cycles may hold a cell that the user has dropped.
        for handle in list(traced.handles.values()):
            if any(cell in traced.local_cells for _, cell in reachable_cells(handle.target)):
                handle.target = None
        gc.collect()
    for cell in filter(is_valid, traced.local_cells):
        raise RuntimeError(
            f"{describe(cell)} was made inside the transformed function {name}, which keeps or "
            "returns it. Such a cell would start afresh on every call, so it lives only until "
            "the transform returns. Create it beforehand, or return its value, cell[...]."
        )
