"""Decorators that make one function out of another."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def wraps(
    wrapped: Callable[..., Any],
    namestr: str | None = None,
    docstr: str | None = None,
    **fields: Any,
) -> Callable[[F], F]:
    """`functools.wraps` with templates: `{fun}` and `{doc}` are the wrapped name and doc.

    >>> cx.util.wraps(sum, namestr="fast_{fun}")(lambda items: sum(items)).__name__
    'fast_sum'
    """
    name = getattr(getattr(wrapped, "func", wrapped), "__name__", type(wrapped).__name__)
    fields = {"fun": name, "doc": wrapped.__doc__ or "", **fields}

    def decorate(wrapper: F) -> F:
        functools.update_wrapper(wrapper, wrapped)
        wrapper.__name__ = name if namestr is None else namestr.format(**fields)
        if docstr is not None:
            wrapper.__doc__ = docstr.format(**fields)
        return wrapper

    return decorate


def curry(f: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    """`curry(f)(*first)(*rest)` is `f(*first, *rest)`.

    >>> cx.util.curry(pow)(2)(5)
    32
    """
    return wraps(f)(lambda *args, **kwargs: functools.partial(f, *args, **kwargs))
