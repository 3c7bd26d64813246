"""Caches whose keys tell apart whatever would give another trace."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

from cellax.arguments.checks import check_function, check_hashable, check_type
from cellax.base.annotate import as_written
from cellax.base.types import Args, Kwargs
from cellax.private_jax.internals import trace_settings
from cellax.util._keys import typed_key


@dataclasses.dataclass(frozen=True)
class _KeyedArguments:
    key: Hashable
    args: Args = dataclasses.field(compare=False)  # Held, so that no `id` in the key is reused.
    kwargs: Kwargs = dataclasses.field(compare=False)


def _keyed(args: Args, kwargs: Kwargs) -> _KeyedArguments:
    try:
        key = typed_key((args, tuple(sorted(kwargs.items()))), [])
    except TypeError:
        for name, value in (*enumerate(args), *kwargs.items()):
            check_hashable(f"Argument {name} of a cached function", value)
        raise
    return _KeyedArguments((key, trace_settings()), args, kwargs)


def cache(max_size: int | None = 4096) -> Callable[[Callable[..., Any]], Any]:
    """As `functools.lru_cache`, but keyed on types at any depth, and on JAX's trace settings.

    >>> describe = cx.util.cache(max_size=8)(repr)
    >>> print(describe((1,)), describe((1.0,)), describe((1,)), describe.cache_info().hits)
    (1,) (1.0,) (1,) 1
    """
    if callable(max_size):
        return cache()(max_size)
    check_type("max_size", max_size, int | None, "None or an int")

    def decorate(f: Callable[..., Any]) -> Any:
        check_function(f, "f")
        cached = functools.lru_cache(max_size)(lambda call: f(*call.args, **call.kwargs))
        wrapper: Any = functools.wraps(f)(lambda *args, **kwargs: cached(_keyed(args, kwargs)))
        wrapper.cache_clear, wrapper.cache_info = cached.cache_clear, cached.cache_info
        return wrapper

    return decorate


def memoize(f: Callable[..., Any]) -> Any:
    """`cache` with no limit.

    >>> zeros = cx.util.memoize(np.zeros)
    >>> zeros(3) is zeros(3)
    True
    """
    return cache(None)(f)


class HashableFunction:
    """`f`, equal to another if the code, the defaults, the bound `self` and `closure` are.

    `closure` must hold whatever else `f` depends on.

    >>> def scaler(gain):
    ...     return cx.util.HashableFunction(lambda x: gain * x, closure=gain)
    >>> scaler(2) == scaler(2), scaler(2) == scaler(3)
    (True, False)
    """

    def __init__(self, f: Callable[..., Any], closure: Hashable) -> None:
        check_function(f, "f")
        self.f, self.closure = f, closure
        try:
            self._key = _function_key(f), typed_key(closure, [])
        except TypeError:
            check_hashable("closure", closure)
            raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.f(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HashableFunction) and self._key == other._key

    def __repr__(self) -> str:
        return f"HashableFunction({self.f!r}, closure={self.closure!r})"


def as_hashable_function(closure: Hashable) -> Callable[[Callable[..., Any]], HashableFunction]:
    """`HashableFunction` as a decorator.

    >>> def scaler(gain):
    ...     @cx.util.as_hashable_function(closure=gain)
    ...     def scale(x):
    ...         return gain * x
    ...     return scale
    >>> len({scaler(2), scaler(2)}), scaler(2)(5)
    (1, 10)
    """
    return lambda f: HashableFunction(f, closure)


def _function_key(f: Any) -> Hashable:
    if isinstance(f, types.MethodType):
        return _function_key(f.__func__), id(f.__self__)
    if isinstance(f, functools.partial):
        return _function_key(f.func), _arguments_key(f.args, f.keywords)
    if isinstance(f := as_written(f), types.FunctionType):
        defaults = _arguments_key(f.__defaults__ or (), f.__kwdefaults__ or {})
        return f.__code__, id(f.__globals__), defaults
    return typed_key(f, [])


def _arguments_key(args: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    def key(value: Any) -> Hashable:
        try:
            return typed_key(value, [])
        except TypeError:  # A list or an array is compared by identity.
            return id(value)

    return tuple(map(key, args)), tuple((name, key(keywords[name])) for name in sorted(keywords))
