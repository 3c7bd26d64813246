"""Annotations on equations: named scopes that carry an object, which survive every transform."""

import contextlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from cellax.private_jax import internals

# The wrappers that do nothing but annotate the calls of a module's method.
wrappers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class _Name(str):
    """JAX and the profiler see only its text."""

    annotation: object


def annotated(annotation: object, text: str = "") -> contextlib.AbstractContextManager[Any]:
    """Annotates the equations that are traced in the block. A profile shows only the `text`."""
    name = _Name(text)
    name.annotation = annotation
    if text:
        return jax.named_scope(name)
    names = source_info_util.current_name_stack() + internals.unseen_scope(name)
    return source_info_util.set_name_stack(names)


def annotations_of(eqn: JaxprEqn) -> list[object]:
    """Outermost first, since the start of the program that holds `eqn`."""
    return [name.annotation for name, _ in internals.scopes_of(eqn) if isinstance(name, _Name)]


def as_written(fn: Any) -> Any:
    """A function or bound method without the wrapper that annotates its calls."""
    if isinstance(fn, types.MethodType):
        return types.MethodType(as_written(fn.__func__), fn.__self__)
    return vars(fn)["__wrapped__"] if isinstance(fn, types.FunctionType) and fn in wrappers else fn
