"""Decorators that make one function out of another."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from cellax.arguments.checks import check_function, check_type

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
    _check_template("namestr", namestr, fields)
    _check_template("docstr", docstr, fields)

    def decorate(wrapper: F) -> F:
        check_function(wrapper, "The decorator that wraps returns")
        functools.update_wrapper(wrapper, wrapped)
        wrapper.__name__ = name if namestr is None else namestr.format(**fields)
        if docstr is not None:
            wrapper.__doc__ = docstr.format(**fields)
        return wrapper

    return decorate


def _check_template(name: str, template: str | None, fields: dict[str, Any]) -> None:
    check_type(name, template, str | None, "None or a string such as 'fast_{fun}'")
    try:
        (template or "").format(**fields)
    except LookupError:
        raise ValueError(
            f"{name} may use only the fields {list(fields)}, but it is {template!r}. Pass others "
            "as keywords."
        ) from None


def curry(f: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    """`curry(f)(*first)(*rest)` is `f(*first, *rest)`.

    >>> cx.util.curry(pow)(2)(5)
    32
    """
    check_function(f, "f")
    return wraps(f)(lambda *args, **kwargs: functools.partial(f, *args, **kwargs))
