"""The answer of `explain`, and its wording."""

import dataclasses
from collections.abc import Iterator, Mapping

from cellax.core.cell import Cell
from cellax.core.protocol import cell_of, describe, stack_depths
from cellax.diagnose.blaming import text_of
from cellax.diagnose.sites import Site
from cellax.diagnose.values import Origin
from cellax.program.annotations import Loop
from cellax.trees.paths import member_path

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


def of_origin(
    found: Origin, is_backward: bool, paths: Mapping[Cell | None, str], *last_lines: str
) -> Explanation:
    """`is_backward` is for the cause of `found`, if it has one."""
    origin = found.cause or found
    site, value = origin.site, text_of(origin.value) if not origin.is_nan else "NaN"
    if origin.is_input:
        path, name = _input(origin, paths)
        lines = [f"{value} in {name}{_at(origin)}, from the start."]
        lines += [f"It is first used{_where(site, origin.rows)}."] if site else []
    else:
        path = site.place.path(origin.rows) if site else ""
        phase = "backward" if is_backward else _phase(site)
        lines = [f"{value} from {origin.operation}{_where(site, origin.rows)} ({phase}): "]
        lines = [lines[0] + _call(origin), *_surroundings(origin)]
    if found.cause:
        turned = f"{found.operation}{_where(found.site, found.rows)}"
        lines.append(f"It turns into NaN in {turned}: {_call(found)}")
    text = "\n".join([*lines, *last_lines])
    return Explanation(text, origin.operation, _source(site), path, is_backward)


def of_check(site: Site) -> Explanation:
    text = f"The check of an atomic call{_where(site, {})} refused it, on finite values."
    return Explanation(text, "check", _source(site), site.place.path({}))


def of_nothing(name: str) -> Explanation:
    return Explanation(
        f"The fault did not come back when {name} ran again, one operation at a time. Rounding "
        "differs from that of a compiled step, and so do keys that are drawn outside the atomic "
        "call. Ask before any cell changes, with the same arguments."
    )


def _input(origin: Origin, paths: Mapping[Cell | None, str]) -> tuple[str, str]:
    """Its path, and what to call it."""
    if isinstance(origin.holder, str):
        return origin.holder, f"the argument {origin.holder}"
    if origin.holder is None:
        path = origin.site.place.path(origin.rows) if origin.site else ""
        return path, "an array that the function closes over" if origin.entry else "a constant"
    cell, name = cell_of(origin.holder), describe(origin.holder)  # type: ignore[arg-type]
    if cell is None or cell not in paths:
        return "", f"the cell {name}"
    path = member_path(cell, paths[cell], origin.entry[: len(stack_depths(cell, paths[cell]))])
    return path, f"the cell {path}, a {name},"


def _source(site: Site | None) -> str | None:
    return str(site.frames[0]) if site and site.frames[0] else None


def _phase(site: Site | None) -> str:
    return getattr(site and site.place.cls, "_cx_phase", "forward")


def _where(site: Site | None, rows: Mapping[object, int]) -> str:
    module = site and site.place.cls and (site.place.path(rows) or site.place.cls.__name__)
    parts = [f" at {_source(site)}" if _source(site) else "", f" in {module}" if module else ""]
    return ",".join(filter(None, parts))


def _at(origin: Origin) -> str:
    return f" at {list(origin.entry)}" if origin.entry else ""


def _call(origin: Origin) -> str:
    power = origin.site.eqn.params.get("y") if origin.site else None  # That of `integer_pow`.
    operands = origin.operands if power is None else f"{origin.operands}, {power}"
    return f"{origin.operation}({operands}){_at(origin)}."


def _surroundings(origin: Origin) -> Iterator[str]:
    rounds = [f"in {x.wording.format(i)}" for x, i in origin.rows.items() if isinstance(x, Loop)]
    if origin.device:
        rounds.append(f"on device {list(origin.device)} of a shard_map")
    if origin.site and (library := origin.site.frames[1]):
        rounds.append(f"inside {library.library}:{library.line}")
    if rounds:
        yield f"That is {', '.join(rounds)}."
    if origin.operation in _HINTS:
        yield _HINTS[origin.operation]
