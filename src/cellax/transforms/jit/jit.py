"""`jit`: compile a function, and update the cells that it writes in place."""

import contextlib
import functools
import re
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax

from cellax.arguments.checks import check_count, check_flag, check_type
from cellax.arguments.transforms import checked_static, parse_size
from cellax.base.types import Args, Arrays, Kwargs, P, R
from cellax.core import scope
from cellax.core.opaque import Composite, Opaque, hides_arrays, is_opaque
from cellax.core.protocol import identity_of, source_of
from cellax.core.view import View
from cellax.memory.attempt import current_attempt
from cellax.memory.step_search import fitted, placement_key
from cellax.private_jax.internals import ConcreteArray, is_eager, jit_is_disabled
from cellax.program.skeleton import split
from cellax.program.trace import name_of, trace, types_of
from cellax.runtime import signature
from cellax.runtime.as_python import call_uncompiled
from cellax.runtime.lowering import Lowering
from cellax.runtime.signature import Static, is_traceable
from cellax.runtime.traces import CachedTrace, History
from cellax.transforms.jit.quick_key import has_quick_key, quick_key
from cellax.transforms.jit.stages import Lowered
from cellax.transforms.transformed import Transformed
from cellax.util._keys import typed_key

Rest = ParamSpec("Rest")
Result = TypeVar("Result", covariant=True)
_flatten = jax.tree_util.default_registry.flatten
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class Step(Protocol[P, Result]):
    """What `jit` returns."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Result: ...

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered[P, Any]:
        """As JAX's, for arrays or `ShapeDtypeStruct`s. Once compiled, the step compiles nothing."""

    def clear_cache(self) -> None:
        """Frees the traces, and resets the count of `max_traces`."""

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(
        self: "Step[Concatenate[Any, Rest], Result]", instance: object, owner: type | None = None
    ) -> Callable[Rest, Result]: ...


@overload
def jit(
    fn: Callable[P, R],
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate: bool = True,
    max_traces: int | None = None,
    memory: int | str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> Step[P, R]: ...


@overload
def jit(
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate: bool = True,
    max_traces: int | None = None,
    memory: int | str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> Callable[[Callable[P, R]], Step[P, R]]: ...


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate: bool = True,
    max_traces: int | None = None,
    memory: int | str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> Any:
    """Compiles `fn`, and updates the cells that it writes in place. Works on methods.

    Args:
        fn: The function. Leave it out to get a decorator.
        static_argnums: Positions of arguments that are not traced. They compare by value and type.
        static_argnames: Names of such arguments.
        donate: Whether written cells donate their memory to the result. If False, a call that
            fails leaves every cell as it was.
        max_traces: A trace past this many raises, and says which argument changed.
        memory: Bytes for XLA's temporaries, or a string such as "2GiB". The gradients in `fn`
            recompute just enough to fit, and beyond that its largest arrays are cut into pieces.
            `fn` may be traced several times, which counts once.
        compiler_options: XLA's flags for this step. Inside another trace, the outermost rules.

    The result also has `lower(*args, **kwargs)`, as JAX's has, and `clear_cache()`.

    >>> calls = cx.State(0)
    >>> @cx.jit
    ... def double(x):
    ...     calls.addupdate(1)
    ...     return 2 * x
    >>> print(double(1.0), double(2.0), calls[...])
    2.0 4.0 2
    """
    numbers = checked_static("static_argnums", static_argnums, int, "an int or a tuple of ints")
    names = checked_static("static_argnames", static_argnames, str, "a name or a tuple of names")
    check_flag("donate", donate, "whether written cells donate their memory")
    check_count(max_traces, "max_traces")
    check_type("compiler_options", compiler_options, Mapping | None, "a dict of XLA's flags")
    budget = None if memory is None else parse_size(memory)
    options = numbers, names, donate, max_traces, compiler_options, budget
    if fn is None:
        return lambda fn: _Jit(fn, *options)
    return _Jit(fn, *options)


def planned_call(
    fn: object, args: Args, kwargs: Kwargs
) -> tuple[CachedTrace, list[jax.Array]] | None:
    """If `fn` is a step with a budget: the trace that this call would run, and its arrays."""
    if isinstance(fn, types.MethodType):
        return planned_call(fn.__func__, (fn.__self__, *args), kwargs)
    return fn._find(args, kwargs) if isinstance(fn, _Jit) and fn._budget is not None else None


class _Jit(Transformed):
    _budget: int | None = None  # An older pickle has none.

    def __init__(
        self,
        fn: Callable[..., Any],
        numbers: Iterable[int],
        names: Iterable[str],
        donate: bool,
        max_traces: int | None,
        compiler_options: Mapping[str, Any] | None,
        budget: int | None,
    ) -> None:
        super().__init__(fn)
        self._parameters = signature.Parameters(fn, numbers, names)
        self._has_static = bool(self._parameters.numbers or self._parameters.names)
        self._donate, self._max_traces, self._budget = donate, max_traces, budget
        self._compiler_options = dict(compiler_options or {})

    @property
    def _history(self) -> History:
        self._cx_derived.history = self._cx_derived.history or History()
        return self._cx_derived.history

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key, given, owner = quick_key(self, args, kwargs, self._has_static)
        cached = owner._cx_derived.traces.get(key)
        if cached is not None and is_eager():
            return cached.rebuild(cached.executable(given))
        if jit_is_disabled():
            return call_uncompiled(self._fn, args, kwargs)
        cached, arrays = self._find(args, kwargs)
        if key and cached.executable and self._is_quick(args, kwargs, given, arrays):
            cached.keep_too(owner._cx_derived.traces, key)
        return cached.rebuild(cached.run(arrays))

    def _is_quick(self, args: Args, kwargs: Kwargs, given: Arrays, arrays: Arrays) -> bool:
        """Whether the quick key identifies this call as the full key does, with the same arrays."""
        if self._budget is not None and placement_key(None, arrays):
            return False
        wrapped = self._parameters.wrap_static(args, kwargs)
        leaves = _flatten(wrapped, is_opaque)[0]
        return list(map(id, given)) == list(map(id, arrays)) and all(map(has_quick_key, leaves))

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered[..., Any]:
        cached, arrays = self._find(args, kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            found, arrays = self._find(args, kwargs, only=cached)
            return found.rebuild(found.run(arrays))

        return Lowered(Lowering(cached.program, cached.jitted, arrays), call)

    def clear_cache(self) -> None:
        self._history.cache_clear()

    def _find(
        self, args: Args, kwargs: Kwargs, only: CachedTrace | None = None
    ) -> tuple[CachedTrace, list[jax.Array]]:
        """The trace for a call, and its arrays. While `only` is cached, a new trace is an error."""
        if self._has_static:
            args, kwargs = self._parameters.wrap_static(args, kwargs)
        return self._lookup(args, kwargs, is_opaque, only)

    def _lookup(
        self, args: Args, kwargs: Kwargs, is_leaf: Callable[[Any], bool], only: CachedTrace | None
    ) -> tuple[CachedTrace, list[jax.Array]]:
        # No Python here may grow with the number of cells in a module.
        leaves, structure = _flatten((args, kwargs), is_leaf)
        by_identity: list[object] = [self, *scope.current.watchers]
        parts = [self._key_of(leaf, args, kwargs, by_identity) for leaf in leaves]
        key: Hashable = id(self), structure, signature.settings_token(), *parts
        arrays = [x for x in leaves if type(x) is ConcreteArray or is_traceable(x)]
        if self._budget is not None:
            key = placement_key(key, arrays)
        owner = next((x for x in leaves if isinstance(x, Composite)), self)

        cached = owner._cx_derived.traces.get(key)
        if cached is None:
            if is_leaf is is_opaque and not all(map(hides_arrays, filter(is_opaque, leaves))):
                # Snapshots are pytrees of arrays, so like ones share a trace. A function that
                # needs their values as it is traced gets one trace for each.
                with contextlib.suppress(*_NEEDS_VALUES):
                    return self._lookup(args, kwargs, hides_arrays, only)
            if only is not None and only.is_kept:
                raise TypeError(
                    f"This was compiled for other arguments of {name_of(self._fn)}. Call the step "
                    "itself, or lower it again."
                )
            cached = self._trace(args, kwargs, is_leaf)
            cached.keep(owner._cx_derived.traces, key, by_identity)
            self._history.traces.add(cached)
        return cached, arrays

    def _key_of(self, leaf: Any, args: Args, kwargs: Kwargs, by_identity: list[object]) -> Hashable:
        if not isinstance(leaf, Opaque) and is_traceable(leaf):
            return jax.typeof(leaf)
        if isinstance(leaf, View):
            by_identity.append(source_of(leaf))
            return identity_of(leaf)
        if isinstance(leaf, Opaque | jax.Ref) or self._parameters.is_self(leaf, args):
            by_identity.append(leaf)
            return id(leaf)
        if isinstance(leaf, Static):
            try:
                return typed_key(leaf.value, by_identity)
            except TypeError:
                problem = (
                    f"is static, but its {type(leaf.value).__name__} cannot be hashed. Pass a "
                    "tuple, a frozen dataclass or a cx.Module"
                )
        else:
            problem = (
                f"is a {type(leaf).__name__}, which jit cannot trace. List it in static_argnames, "
                "or make it a cx.Module"
            )
        name = next(n for n, x in self._parameters.named_leaves(args, kwargs).items() if x is leaf)
        raise TypeError(f"The argument {name} of {name_of(self._fn)} {problem}.")

    def _trace(self, args: Args, kwargs: Kwargs, is_leaf: Callable[[object], bool]) -> CachedTrace:
        name, history = name_of(self._fn), self._history
        is_limited = self._max_traces is not None
        summary = self._parameters.summary(args, kwargs, is_leaf) if is_limited else {}
        planned = bool(self._budget is not None or current_attempt() or scope.current.watchers)
        if history.count == self._max_traces and not history.is_repeat(summary, planned):
            changes = signature.differences(history.last_summary, summary)
            raise RuntimeError(
                f"{name} needs a new trace, past max_traces={self._max_traces}: {changes}. "
                "Keep that the same, or raise the limit."
            )
        arrays, skeleton = split((args, kwargs), is_traceable, is_leaf)
        statics = [leaf.value if isinstance(leaf, Static) else leaf for leaf in skeleton.leaves]
        call = functools.partial(skeleton._replace(leaves=statics).call, self._fn)

        def trace_once() -> CachedTrace:
            program = trace(lambda xs, _: call(xs), types_of(arrays), name=name)
            return CachedTrace(program, self._donate, self._compiler_options)

        try:
            cached = fitted(trace_once, arrays, self._budget)
        except TypeError as error:
            # JAX says which of our flat inputs it needed as a concrete value.
            leaves = self._parameters.named_leaves(args, dict(sorted(kwargs.items())), is_leaf)
            names = [name for name, leaf in leaves.items() if is_traceable(leaf)]
            for number in {int(n) for n in re.findall(r"\barrays\[(\d+)\]", str(error))}:
                if number < len(names) and f"function {name} " in str(error):
                    error.add_note(f"arrays[{number}] is the argument {names[number]} of {name}.")
            raise
        history.record(summary, planned)
        return cached
