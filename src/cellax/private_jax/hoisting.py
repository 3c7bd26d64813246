"""An older JAX moves all that is the same in each step out of a scan that it differentiates."""

import sys
import traceback
from typing import Any

from jax.extend.core import Primitive, primitives
from jax.interpreters.partial_eval import custom_partial_eval_rules as rules

from cellax.private_jax.internals import NoteEffect

_HOISTERS = {"_scan_known_hoisting", "_scan_partial_eval_custom"}


def keep_in_scans(note: Primitive) -> None:
    """Keeps this primitive inside, and any checkpoint that holds a `NoteEffect`."""
    of_checkpoint = rules[primitives.remat_p]

    def stays(trace: Any, primitive: Primitive, operands: Any, params: Any) -> Any:
        unknown = list(map(trace.instantiate_const, operands))
        return trace.default_process_primitive(primitive, unknown, params)

    def for_note(trace: Any, *operands: Any, **params: Any) -> Any:
        if _is_hoisting():
            return stays(trace, note, operands, params)
        return trace.default_process_primitive(note, operands, params)

    def for_checkpoint(trace: Any, *operands: Any, **params: Any) -> Any:
        if any(isinstance(x, NoteEffect) for x in params["jaxpr"].effects) and _is_hoisting():
            return stays(trace, primitives.remat_p, operands, params)
        return of_checkpoint(trace, *operands, **params)

    rules[note], rules[primitives.remat_p] = for_note, for_checkpoint


def _is_hoisting() -> bool:
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_code.co_name in _HOISTERS for frame, _ in frames)
