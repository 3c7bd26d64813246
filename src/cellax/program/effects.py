"""What a traced program does to its refs. A use of a cell that we cannot follow raises."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var

from cellax.core.cell import CUSTOM_RULE_REMEDY, Cell
from cellax.core.nodes import references
from cellax.core.opaque import Opaque, hides_arrays
from cellax.core.protocol import describe
from cellax.core.refs import Use, annotated_use, makes_a_cell
from cellax.private_jax import internals
from cellax.program.primitives import Role, all_equations, is_ref, lookup, touches_refs


@dataclasses.dataclass(eq=False)
class _Tracked:
    """One ref, under whichever variable an inner program has for it."""

    cell: Cell | JaxprEqn | None  # Or the equation that makes a local one. None for a bare ref.
    use: Use = Use.NONE

    def __str__(self) -> str:
        if isinstance(self.cell, JaxprEqn):
            return f"a cell (created at {source_info_util.summarize(self.cell.source_info)})"
        return "a ref" if self.cell is None else describe(self.cell)


def uses_of(jaxpr: Jaxpr, cells: Sequence[Cell | None]) -> list[Use]:
    """How the program uses each of its first inputs: refs, of these cells or bare."""
    inputs = [_Tracked(cell) for cell in cells]
    _visit(jaxpr, dict(zip(jaxpr.invars, inputs, strict=False)))
    return [tracked.use for tracked in inputs]


def _visit(jaxpr: Jaxpr, known: dict[Var, _Tracked]) -> bool:
    """Records each use, and returns whether a ref from outside `jaxpr` is changed."""
    outer, changed = set(known.values()), set[_Tracked]()
    for eqn in filter(touches_refs, jaxpr.eqns):
        primitive, written = lookup(eqn), internals.written_refs(eqn)
        handed = {v: known[v] for v in eqn.invars if isinstance(v, Var) and v in known}
        changed.update(tracked for var, tracked in handed.items() if var in written)
        if primitive.role is Role.NEW_REF:
            known[eqn.outvars[0]] = _Tracked(eqn if makes_a_cell(eqn) else None)
        elif primitive.role is Role.ACCESS:
            annotated = annotated_use(eqn)
            for tracked in handed.values():
                tracked.use |= primitive.use if annotated is None else annotated
        elif bodies := primitive.bodies(eqn):
            changes = [_visit(body.jaxpr, body.inputs_of(known)) for body in bodies]
            if any(changes) and not written:  # The rules go by what JAX says is written.
                _refuse(eqn, next(iter(handed.values())))
        else:
            _record_opaque_use(eqn, handed)
    return not changed.isdisjoint(outer)


def _record_opaque_use(eqn: JaxprEqn, handed: Mapping[Var, _Tracked]) -> None:
    role, written = lookup(eqn).role, internals.written_refs(eqn)
    for var, tracked in handed.items():
        if role is Role.CUSTOM_RULE:
            name = internals.primitive_name(eqn).lower()
            rule = next(kind for kind in ("jvp", "vjp", "vmap") if kind in name)
            raise TypeError(f"A custom_{rule} function uses {tracked}. {CUSTOM_RULE_REMEDY}")
        if role is not Role.PASSIVE and tracked.cell is not None:
            _refuse(eqn, tracked)
        is_written = var in written and role is not Role.PASSIVE
        tracked.use |= Use.READ | Use.WRITE if is_written else Use.READ


def _refuse(eqn: JaxprEqn, tracked: _Tracked) -> NoReturn:
    raise TypeError(
        f"JAX's {internals.primitive_name(eqn)} is handed {tracked}, and cellax cannot tell what "
        "it does to a cell. Use the cell outside, and pass values in and out. For a model in a "
        "solver, give the solver cx.read(model), taken inside the loss."
    )


def refuse_cells_in_callbacks(jaxpr: Jaxpr) -> None:
    """Such a callback would fail only as it runs, when the step's cells have been donated."""
    for eqn in all_equations(jaxpr):
        # To JAX, a cell or module is one leaf of dtype float0.
        dtypes = (getattr(x.aval, "dtype", None) for x in eqn.invars if not is_ref(x))
        has_dummy_leaf = any(dtype == jax.dtypes.float0 for dtype in dtypes)
        if has_dummy_leaf and lookup(eqn).role is Role.CALLBACK:
            for given in _opaque_arguments(eqn.params, depth=4):
                what = describe(given) if isinstance(given, Cell) else f"a {type(given).__name__}"
                raise TypeError(
                    f"A callback or debug print is given {what}, whose values JAX does not see. "
                    "Pass cell[...], or cx.read(cx.cells(module))."
                )


def _opaque_arguments(holder: Any, depth: int) -> list[Opaque]:
    """Searches a callback's closures and attributes for the tree structure of its arguments."""
    if isinstance(holder, jax.tree_util.PyTreeDef):
        arguments = holder.unflatten([None] * holder.num_leaves)
        return [x for x in jax.tree.leaves(arguments, hides_arrays) if isinstance(x, Opaque)]
    held = references(holder) if depth else []
    return [given for _, part in held for given in _opaque_arguments(part, depth - 1)]
