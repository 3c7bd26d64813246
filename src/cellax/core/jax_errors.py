"""Notes for the errors that JAX's own transforms raise about a cell: which one, and what to do."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from cellax.base.annotate import annotated, annotations_of, current_annotations
from cellax.private_jax.rule_errors import watch_rules

_NOTES = {
    "vmap of a write": (
        "jax.vmap cannot write to {}, and nor can jax.jacfwd and jax.hessian, which build on it. "
        "To draw a key is a write too. Use cx.vmap, cx.jacfwd or cx.hessian."
    ),
    "derivative of a write": (
        "JAX's derivatives cannot write a value that has a gradient to {}. Use cx.grad, cx.jvp or "
        "cx.vjp. To call a model on other values, as for another library's sampler or solver, use "
        "cx.pure(fn, model)(values) in place of cx.write."
    ),
    "vmap of control flow": (
        "jax.vmap cannot map a cond or while_loop that uses {}, and nor can jax.jacfwd and "
        "jax.hessian. Use cx.vmap, cx.jacfwd or cx.hessian, or read the cell outside."
    ),
    "derivative of control flow": (
        "JAX cannot differentiate this cond or checkpoint, which uses {}. Use cx.grad or cx.vjp, "
        "or read the cell outside."
    ),
}


class _Access(NamedTuple):
    cell: str
    has_gradient: bool


def accessing(cell: str, has_gradient: bool) -> contextlib.AbstractContextManager[Any]:
    """Annotates a read or write with its cell's name, for an error that comes after the trace."""
    return annotated(_Access(cell, has_gradient))


def add_hint(error: Exception, note: str) -> None:
    """Only the innermost caller adds a note, since it knows best which cell is at fault."""
    if not hasattr(error, "cellax_hint"):
        error.add_note(note)
        vars(error)["cellax_hint"] = note


def _on_error(case: str, error: Exception, params: dict[str, Any]) -> None:
    if case.endswith("a write"):
        annotations = current_annotations()
    elif isinstance(error, AssertionError) or re.search(r"State effect|\bRef", str(error)):
        annotations = list(_annotations_in(params))
    else:
        return
    if accesses := [x for x in annotations if isinstance(x, _Access)]:
        likeliest = max(accesses, key=lambda access: access.has_gradient)
        add_hint(error, _NOTES[case].format(likeliest.cell))


def _annotations_in(params: dict[str, Any]) -> Iterator[object]:
    for jaxpr in jaxprs_in_params(params):
        for eqn in jaxpr.eqns:
            yield from annotations_of(eqn)
            yield from _annotations_in(eqn.params)


watch_rules(_on_error)
