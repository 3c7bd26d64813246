"""Annotates each traced call of a module's method, so that an equation has its module's path."""

import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jax.extend.core import JaxprEqn

from cellax.base.annotate import ANNOTATED_METHOD, annotated, annotations_of
from cellax.base.types import Args, Kwargs
from cellax.core import scope
from cellax.core.cell import Cell
from cellax.core.nodes import branches
from cellax.core.opaque import Composite, stood_for
from cellax.private_jax.internals import is_eager
from cellax.trees.ancestors import Ancestors, ancestors_of

PathParts = tuple[str | None, ...]  # A path, split at its dots. None stands for a stack's index.


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """The annotation of one call of a method. It holds neither the module, which it would keep
    alive, nor anything about the caller, since a cached trace may serve another caller."""

    cls: type
    ancestors: Ancestors
    inner: Mapping[object, PathParts]  # The first path of each submodule, keyed by its token.

    def find(self, other: "Call") -> tuple[PathParts, list[object]] | None:
        """The path of `other`'s module or its original, and the rows that each copy selected."""
        for i, (token, _) in reversed(list(enumerate(other.ancestors))):
            if token in self.inner:
                return self.inner[token], [r for _, r in other.ancestors[i + 1 :] if r is not None]
        return None


class CallStack(NamedTuple):
    """The methods that were running as an equation was traced.

    To walk a jaxpr, start with `CallStack()`, and use `stack.at(eqn)` for an equation's sub-jaxprs.
    """

    calls: tuple[Call, ...] = ()

    def at(self, eqn: JaxprEqn) -> Self:
        return type(self)((*self.calls, *(x for x in annotations_of(eqn) if isinstance(x, Call))))

    @property
    def cls(self) -> type | None:
        """The class of the innermost module, if there is one."""
        return self.calls[-1].cls if self.calls else None

    def path(self, rows: Mapping[object, int] | None = None) -> str:
        """The path from the outermost module to the innermost, written as in `cells`.

        Given `rows`, the current iteration of each loop, it includes the index into each stack.
        """
        return ".".join(_path(self.calls, rows)) if self.calls else ""


def _path(calls: Sequence[Call], rows: Mapping[object, int] | None) -> list[str]:
    for i, caller in enumerate(calls[:-1]):
        if found := caller.find(calls[-1]):
            parts, choices = found
            indices = iter(() if rows is None else member_indices(choices, rows))
            filled = (next(indices, None) if part is None else part for part in parts)
            return [*_path(calls[: i + 1], rows), *(str(x) for x in filled if x is not None)]
    return [calls[-1].cls.__name__] if len(calls) > 1 else []


def member_indices(choices: list[Any], rows: Mapping[object, int]) -> list[int | None]:
    """One index for each stack. `stack[2:][1]` makes two choices, which give the one index 3."""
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
    """The outermost of the modules that have a method being traced right now."""
    return _running.modules[0][0] if _running.modules else None


def should_annotate(name: str, value: object) -> bool:
    """Whether an attribute of a class is a method that may compute something."""
    if not isinstance(value, types.FunctionType) or inspect.isgeneratorfunction(value):
        return False
    is_special = name.startswith(("__", "_cx_")) and name != "__call__"
    return not (is_special or inspect.iscoroutinefunction(value))


def annotating_calls(method: Callable[..., Any]) -> Callable[..., Any]:
    # Cloudpickle stores this wrapper's code with a script's class, so it uses just one global.
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call_annotated(method, args, kwargs)

    vars(wrapper)[ANNOTATED_METHOD] = method
    return wrapper


def call_annotated(method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if is_eager() or not args or not _is_built(module := args[0]):
        return method(*args, **kwargs)
    run = functools.partial(_annotating, module, method, args, kwargs)
    for watcher in reversed(scope.current.watchers):
        run = functools.partial(watcher.around, module, method, run)
    return run()


def running_modules() -> list[Composite]:
    return [module for module, _ in _running.modules]


def call_of(module: Composite) -> Call:
    return Call(type(module), ancestors_of(module), _modules_in(module))


def _annotating(module: Composite, method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    outer = _running.modules
    if outer and outer[-1][0] is module:
        return method(*args, **kwargs)
    call = call_of(module)
    _running.modules = (*outer, (module, call))
    try:
        with annotated(call, _name(call, [caller for _, caller in outer])):
            return method(*args, **kwargs)
    finally:
        _running.modules = outer


def _is_built(module: object) -> bool:
    return isinstance(module, Composite) and hasattr(module, "_cx_frozen")


def _name(call: Call, callers: list[Call]) -> str:
    """What a profile shows: the path from the nearest caller that holds it, or else its class."""
    found = next(filter(None, (caller.find(call) for caller in reversed(callers))), ((), []))
    return ".".join(filter(None, found[0])) or call.cls.__name__


def _modules_in(module: Composite) -> Mapping[object, PathParts]:
    if module._cx_derived.inner_paths is None:
        found: dict[object, PathParts] = {}
        seen: dict[int, object] = {}
        pending: list[tuple[PathParts, object]] = [((), module)]
        while pending:
            path, node = pending.pop()
            if isinstance(node, Cell) or id(node) in seen:
                continue
            seen[id(node)] = node
            if isinstance(node, Composite):
                found[ancestors_of(node)[-1][0]] = path
                path = (*path, None) if node._cx_has_members else path
            inside = stood_for(node)
            children = reversed(branches(node) or ()) if inside is node else [("", inside)]
            pending.extend(((*path, name) if name else path, child) for name, child in children)
        module._cx_derived.inner_paths = found
    return module._cx_derived.inner_paths
