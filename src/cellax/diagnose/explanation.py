"""The answer of `explain`, and its wording."""

import dataclasses
from collections.abc import Iterator, Mapping

from cellax.core.cell import Cell
from cellax.core.protocol import cell_of, describe, stack_depths
from cellax.diagnose.blaming import text_of
from cellax.diagnose.tracking import Fault
from cellax.program.annotations import Loop
from cellax.trees.paths import member_path
from cellax.trees.sites import Site

_HINTS = {
    "gather": "An index that is out of range gives NaN.",
    "convert_element_type": "The value does not fit its new dtype.",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Where a NaN or inf began. Print it.

    Attributes:
        operation: JAX's name for it, such as "log". "argument", "cell" or "constant" for an input
            that was bad to begin with, "check" for a check that refused finite values, and None
            if the fault did not come back.
        source: Such as "model.py:41". For an input, the line of its first use.
        path: That of the module, or of the cell, or the name of the argument.
        backward: Whether only a derivative runs that operation.
    """

    _text: str
    operation: str | None = None
    source: str | None = None
    path: str | None = None
    backward: bool = False

    def __repr__(self) -> str:
        return self._text


def of_fault(
    found: Fault, is_backward: bool, paths: Mapping[Cell | None, str], *last_lines: str
) -> Explanation:
    """`is_backward` is for the cause of `found`, if it has one."""
    fault = found.cause or found
    site, value = fault.site, text_of(fault.value) if not fault.is_nan else "NaN"
    if fault.is_input:
        path, name = _input(fault, paths)
        lines = [f"{value} in {name}{_at(fault)}, from the start."]
        lines += [f"It is first used{_where(site, fault.rows)}."] if site else []
    else:
        path = site.call_stack.path(fault.rows) if site else ""
        cls = site and site.call_stack.cls
        phase = "backward" if is_backward else getattr(cls, "_cx_phase", "forward")
        heading = f"{value} from {fault.operation}{_where(site, fault.rows)} ({phase})"
        lines = [f"{heading}: {_call(fault)}", *_surroundings(fault)]
    if found.cause:
        turned = f"{found.operation}{_where(found.site, found.rows)}"
        lines.append(f"It turns into NaN in {turned}: {_call(found)}")
    text = "\n".join([*lines, *last_lines])
    return Explanation(text, fault.operation, _source(site), path, is_backward)


def of_check(site: Site) -> Explanation:
    text = f"The check of an atomic call{_where(site, {})} refused it, on finite values."
    return Explanation(text, "check", _source(site), site.call_stack.path({}))


def of_nothing(name: str) -> Explanation:
    return Explanation(
        f"The fault did not come back when {name} ran again, one operation at a time. Rounding "
        "differs from that of a compiled step, and so do keys that are drawn outside the atomic "
        "call. Ask before any cell changes, with the same arguments."
    )


def _input(fault: Fault, paths: Mapping[Cell | None, str]) -> tuple[str, str]:
    """Its path, and what to call it."""
    if isinstance(fault.holder, str):
        return fault.holder, f"the argument {fault.holder}"
    if fault.holder is None:
        path = fault.site.call_stack.path(fault.rows) if fault.site else ""
        return path, "an array that the function closes over" if fault.entry else "a constant"
    cell, name = cell_of(fault.holder), describe(fault.holder)  # type: ignore[arg-type]
    if cell is None or cell not in paths:
        return "", f"the cell {name}"
    path = member_path(cell, paths[cell], fault.entry[: len(stack_depths(cell, paths[cell]))])
    return path, f"the cell {path}, a {name},"


def _source(site: Site | None) -> str | None:
    return str(site.frames[0]) if site and site.frames[0] else None


def _where(site: Site | None, rows: Mapping[object, int]) -> str:
    stack = site and site.call_stack
    module = stack and stack.cls and (stack.path(rows) or stack.cls.__name__)
    parts = [f" at {_source(site)}" if _source(site) else "", f" in {module}" if module else ""]
    return ",".join(filter(None, parts))


def _at(fault: Fault) -> str:
    return f" at {list(fault.entry)}" if fault.entry else ""


def _call(fault: Fault) -> str:
    power = fault.site.eqn.params.get("y") if fault.site else None  # That of `integer_pow`.
    operands = fault.operands if power is None else f"{fault.operands}, {power}"
    return f"{fault.operation}({operands}){_at(fault)}."


def _surroundings(fault: Fault) -> Iterator[str]:
    where = [f"in {x.wording.format(i)}" for x, i in fault.rows.items() if isinstance(x, Loop)]
    if fault.device:
        where.append(f"on device {list(fault.device)} of a shard_map")
    if fault.site and (library := fault.site.frames[1]):
        where.append(f"inside {library.library}:{library.line}")
    if where:
        yield f"That is {', '.join(where)}."
    if fault.operation in _HINTS:
        yield _HINTS[fault.operation]
