"""Labels each traced call of a module's method, and tells from the labels where an equation is."""

import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jax.extend.core import JaxprEqn

from cellax.base.annotate import annotated, annotations_of, wrappers
from cellax.core.cell import Cell
from cellax.core.nodes import branches
from cellax.core.opaque import Composite
from cellax.private_jax.internals import is_eager
from cellax.trees.ancestors import Ancestors, ancestors_of

Parts = tuple[str | None, ...]  # Those of a path, with None for the index of a stack's member.


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """The label of a method. It holds no module, and nothing about the caller, since a cached
    trace may serve another."""

    cls: type
    ancestors: Ancestors
    inner: Mapping[object, Parts]  # The first path of each module in it, by its token.

    def find(self, other: "Call") -> tuple[Parts, list[object]] | None:
        """The path of `other`, or of what it is a copy of, and the rows that the copies took."""
        for i, (token, _) in reversed(list(enumerate(other.ancestors))):
            if token in self.inner:
                return self.inner[token], [r for _, r in other.ancestors[i + 1 :] if r is not None]
        return None


class CallStack(NamedTuple):
    """The methods that were running as an equation was traced.

    A walker starts with `CallStack()`, and enters an equation's programs with `place.at(eqn)`.
    """

    calls: tuple[Call, ...] = ()

    def at(self, eqn: JaxprEqn) -> Self:
        return type(self)((*self.calls, *(x for x in annotations_of(eqn) if isinstance(x, Call))))

    @property
    def cls(self) -> type | None:
        """The class of the innermost module, if there is one."""
        return self.calls[-1].cls if self.calls else None

    def path(self, rows: Mapping[object, int] | None = None) -> str:
        """That of the innermost module, from the outermost, as in `cells`.

        With `rows`, it holds the index in each stack. `rows` has the present row of each loop.
        """
        return ".".join(_path(self.calls, rows)) if self.calls else ""


def _path(calls: Sequence[Call], rows: Mapping[object, int] | None) -> list[str]:
    for i, caller in enumerate(calls[:-1]):
        if found := caller.find(calls[-1]):
            parts, choices = found
            indices = iter(() if rows is None else _indices(choices, rows))
            filled = (next(indices, None) if part is None else part for part in parts)
            return [*_path(calls[: i + 1], rows), *(str(x) for x in filled if x is not None)]
    return [calls[-1].cls.__name__] if len(calls) > 1 else []


def _indices(choices: list[Any], rows: Mapping[object, int]) -> list[int | None]:
    """One for each stack. Several rows are a smaller stack, which the next choice is from."""
    indices: list[Any] = []
    for choice in (rows.get(choice, choice) for choice in choices):
        if indices and isinstance(among := indices[-1], range | tuple):
            if isinstance(choice, range | tuple):
                indices[-1] = tuple(among[i] for i in choice)
            else:
                indices[-1] = among[choice] if isinstance(choice, int) else None
        else:
            indices.append(choice)
    return [index if isinstance(index, int) else None for index in indices]


class _Running(threading.local):
    modules: tuple[tuple[Composite, Call], ...] = ()


_running = _Running()


def outermost_module() -> Composite | None:
    """Of those whose method is being traced."""
    return _running.modules[0][0] if _running.modules else None


def should_annotate(name: str, value: object) -> bool:
    """Whether an attribute of a class is a method that may compute something."""
    if not isinstance(value, types.FunctionType) or inspect.isgeneratorfunction(value):
        return False
    is_special = name.startswith(("__", "_cx_")) and name != "__call__"
    return not (is_special or inspect.iscoroutinefunction(value))


def annotating_calls(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def labelling(*args: Any, **kwargs: Any) -> Any:
        if is_eager() or not args or not _is_built(module := args[0]):
            return method(*args, **kwargs)
        outer = _running.modules
        if outer and outer[-1][0] is module:
            return method(*args, **kwargs)
        call = Call(type(module), ancestors_of(module), _modules_in(module))
        _running.modules = (*outer, (module, call))
        try:
            with annotated(call, _name(call, [caller for _, caller in outer])):
                return method(*args, **kwargs)
        finally:
            _running.modules = outer

    wrappers.add(labelling)
    return labelling


def _is_built(module: object) -> bool:
    return isinstance(module, Composite) and hasattr(module, "_cx_frozen")


def _name(call: Call, callers: list[Call]) -> str:
    """What a profile shows: the path from the nearest caller that holds it, or else its class."""
    found = next(filter(None, (caller.find(call) for caller in reversed(callers))), ((), []))
    return ".".join(filter(None, found[0])) or call.cls.__name__


def _modules_in(module: Composite) -> Mapping[object, Parts]:
    if Call not in module._cx_memo:
        found: dict[object, Parts] = {}
        seen: dict[int, object] = {}
        pending: list[tuple[Parts, object]] = [((), module)]
        while pending:
            path, node = pending.pop()
            if isinstance(node, Cell) or id(node) in seen:
                continue
            seen[id(node)] = node
            if isinstance(node, Composite):
                found[ancestors_of(node)[-1][0]] = path
                path = (*path, None) if node._cx_has_members else path
            children = reversed(branches(node) or ())
            pending.extend(((*path, name) if name else path, child) for name, child in children)
        module._cx_memo[Call] = found
    return module._cx_memo[Call]
