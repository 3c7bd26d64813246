"""Annotations on equations: named scopes that carry an object, which survive every transform."""

import contextlib
import types
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from cellax.private_jax import internals

# The attribute under which an annotating wrapper holds its method. Cloudpickles hold this name.
ANNOTATED_METHOD = "_cx_annotated"


class _Name(str):
    """The name of a scope, with an object attached. JAX and the profiler see only the text."""

    annotation: object


def annotated(annotation: object, text: str = "") -> contextlib.AbstractContextManager[Any]:
    """Annotates the equations that are traced in the block. A profile shows only the `text`."""
    if text:
        return jax.named_scope(_name(annotation, text))
    names = source_info_util.current_name_stack() + unseen_name(annotation)
    return source_info_util.set_name_stack(names)


def unseen_name(annotation: object) -> source_info_util.NameStack:
    return internals.unseen_scope(_name(annotation, ""))


def _name(annotation: object, text: str) -> _Name:
    name = _Name(text)
    name.annotation = annotation
    return name


def annotations_of(eqn: JaxprEqn) -> list[object]:
    """The annotations of `eqn`, outermost first. Those around its jaxpr are not included."""
    return [name.annotation for name, _ in internals.scopes_of(eqn) if isinstance(name, _Name)]


def current_annotations() -> list[object]:
    """Those that an equation would get here, or those of the one that JAX is transforming."""
    names = (scope.name for scope in source_info_util.current_name_stack().stack)
    return [name.annotation for name in names if isinstance(name, _Name)]


def as_written(fn: Any) -> Any:
    """A function or bound method without the wrapper that annotates its calls."""
    if isinstance(fn, types.MethodType):
        return types.MethodType(as_written(fn.__func__), fn.__self__)
    # A user's `functools.wraps` copies the attribute, but then `__wrapped__` is another function.
    method = vars(fn).get(ANNOTATED_METHOD) if isinstance(fn, types.FunctionType) else None
    return method if method and method is vars(fn).get("__wrapped__") else fn
