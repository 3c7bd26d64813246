"""The boundary: code that uses cells goes in, and a pure program from old values to new comes out.

Every transform traces its function here, applies JAX's transform to the program, and writes back.
"""

import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from cellax.core import discharge, jaxprs, private_jax, scope
from cellax.core.cell import Cell
from cellax.core.numerics import is_traced
from cellax.core.reach import reachable
from cellax.core.refs import Ref, Use, describe
from cellax.core.skeleton import Skeleton, is_numeric, split

Arrays = Sequence[Any]


@dataclasses.dataclass(eq=False)
class Program:
    """A traced function. Its state is the refs that it closed over, then any stand-ins."""

    name: str
    refs: list[Ref]
    uses: list[Use]  # One for each piece of state.
    consts: list[Any]
    jaxpr: Any  # (*state, *consts, *arrays) -> outputs. It holds no ref itself.
    outputs: Skeleton

    def __post_init__(self) -> None:
        self.written = [i for i, use in enumerate(self.uses) if use & Use.CHANGE]
        self.output_types = self.jaxpr.out_avals

    def __call__(self, state: Arrays, arrays: Arrays) -> tuple[list[Any], list[Any]]:
        """A pure function: the output arrays, and the new value of each written piece of state."""
        outputs, last = discharge.run(self.jaxpr, state, [*self.consts, *arrays])
        return outputs, [last[i] for i in self.written]


def trace(
    fn: Callable[[list[Any], list[Cell]], Any],
    types: Sequence[Any],
    stand_ins: Sequence[tuple[Cell, Any]] = (),
    name: str = "fn",
    axes: Sequence[tuple[Hashable, int]] = (),
) -> Program:
    """Traces `fn(arrays, stand_in_cells)` once, for arrays of the given types. Runs nothing.

    A stand-in is a cell like the given one but of the given type, whose value is left open.
    `axes` are the names and sizes that collectives in `fn` may use.
    """
    private_jax.verify()
    skeletons = []

    def flat(slots: list[Ref], arrays: list[Any]) -> list[Any]:
        lent = [
            cell._like(slot, stand_in=True)
            for (cell, _), slot in zip(stand_ins, slots, strict=True)
        ]
        outputs, skeleton = split(fn(arrays, lent), is_numeric)
        _refuse_hidden_tracers(skeleton, name)
        skeletons.append(skeleton)
        return outputs

    flat.__name__ = flat.__qualname__ = name
    slots = [jax.ref.AbstractRef(aval, kind=cell._kind) for cell, aval in stand_ins]
    with scope.tracing() as traced:
        try:
            closed = jax.make_jaxpr(flat, axis_env=axes)(slots, list(types))
        except Exception as error:
            if traced.by_mesh and re.search(r"(?i)mesh.* should (match|be equal)", str(error)):
                places = [f"{describe(ref)} is on {mesh}" for mesh, ref in traced.by_mesh.items()]
                error.add_note(f"{', and '.join(places)}. Move them to one mesh with cx.shard.")
            raise
        _refuse_kept_cells(traced, skeletons[0], name)

    closed_over = list(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    refs = {var: const for var, const in closed_over if jaxprs.is_ref(var)}
    consts = {var: const for var, const in closed_over if var not in refs}
    state = [*refs, *closed.jaxpr.invars[: len(slots)]]
    jaxpr = private_jax.with_inputs(closed, [*state, *consts, *closed.jaxpr.invars[len(slots) :]])
    owners = [*refs.values(), *(cell._ref for cell, _ in stand_ins)]
    uses = jaxprs.Accesses(jaxpr.jaxpr, state, lambda i: describe(owners[i])).uses
    return Program(name, list(refs.values()), uses, list(consts.values()), jaxpr, skeletons.pop())


def trace_call(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Program, list[Any]]:
    """Traces `fn(*args, **kwargs)` over the arrays among the arguments, which it also returns."""
    arrays, skeleton = split((args, kwargs))
    program = trace(lambda traced, _: skeleton.call(fn, traced), types_of(arrays), name=name_of(fn))
    return program, arrays


def types_of(arrays: Arrays) -> list[Any]:
    return [jax.typeof(array) for array in arrays]


def name_of(fn: Any) -> str:
    return getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)


def _refuse_hidden_tracers(outputs: Skeleton, name: str) -> None:
    for leaf in outputs.statics():
        for path, held in reachable(leaf):
            if is_traced(held) and private_jax.is_from_current_trace(held):
                raise TypeError(
                    f"{name} returns a {type(leaf).__name__} with an array at '{path}', where JAX "
                    "cannot see it. Return arrays in a pytree, such as cx.read(cx.cells(tree))."
                )


def _refuse_kept_cells(traced: scope.Scope, outputs: Skeleton, name: str) -> None:
    def holds_born_cell(tree: Any) -> bool:
        return any(isinstance(x, Cell) and x in traced.born for _, x in reachable(tree))

    returned = [held for _, held in reachable(outputs.statics()) if isinstance(held, Cell)]
    for cell in filter(set(traced.stand_ins).__contains__, returned):
        raise TypeError(f"{name} returns {cell._describe()} of one member. Return cell[...].")
    for cell in traced.kept_cells(holds_born_cell):
        raise RuntimeError(
            f"{cell._describe()} was made inside the transformed function {name}, which keeps or "
            "returns it. Such a cell would start afresh on every call, so it lives only until "
            "the transform returns. Create it beforehand, or return its value, cell[...]."
        )
