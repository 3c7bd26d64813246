"""Named scopes that carry an object. JAX keeps them on each equation, through every transform."""

import contextlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from cellax.private_jax import internals

# The wrappers that do nothing but label the calls of a module's method.
wrappers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class _Label(str):
    """To JAX and in a profile, it is its text."""

    meaning: object


def labelled(text: str, meaning: object) -> contextlib.AbstractContextManager[Any]:
    """Labels the equations that are traced in the block. `meaning` lives as long as they do."""
    return jax.named_scope(_label(text, meaning))


def noted(meaning: object) -> contextlib.AbstractContextManager[Any]:
    """As `labelled`, but a profile does not show it."""
    return source_info_util.set_name_stack(source_info_util.current_name_stack() + note(meaning))


def note(meaning: object) -> source_info_util.NameStack:
    return internals.unseen_scope(_label("", meaning))


def _label(text: str, meaning: object) -> _Label:
    label = _Label(text)
    label.meaning = meaning
    return label


def labels_of(eqn: JaxprEqn) -> list[object]:
    """The meanings, outermost first, since the start of the program that holds `eqn`."""
    return [name.meaning for name, _ in internals.scopes_of(eqn) if isinstance(name, _Label)]


def as_written(fn: Any) -> Any:
    """A function or bound method without the wrapper that labels its calls."""
    if isinstance(fn, types.MethodType):
        return types.MethodType(as_written(fn.__func__), fn.__self__)
    return vars(fn)["__wrapped__"] if isinstance(fn, types.FunctionType) and fn in wrappers else fn
