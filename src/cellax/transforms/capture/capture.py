"""`capture` and `patch`. A watcher acts as the function is traced, and a pass then collects."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.arguments.checks import check_callback, check_flag, check_type
from cellax.base import numerics
from cellax.base.numerics import type_text
from cellax.base.types import Args, Arrays, Kwargs, P, PyTree, R
from cellax.core import scope
from cellax.core.protocol import describe
from cellax.program.skeleton import is_numeric, split
from cellax.program.trace import name_of, trace_call
from cellax.runtime.run import run
from cellax.transforms.capture.collecting import Collector
from cellax.transforms.capture.taps import CallSite, Holds, tap, with_gradient_tapped
from cellax.transforms.capture.watcher import Watcher, on_rows
from cellax.transforms.transformed import Transformed
from cellax.trees.patterns import ANY_MEMBER, Pattern

Change = Callable[[Any], PyTree]


def capture(
    fn: Callable[P, R], *patterns: str, reduce: Change | None = None, gradients: bool = False
) -> Callable[P, tuple[R, collections.OrderedDict[str, Any]]]:
    """Returns `(out, seen)`, where `seen` holds by path what the matching modules returned.

    A stack counts as a list of its members. Any other loop or map adds a leading axis, and a module
    that is called from several places gives a list. Gradients flow through `seen`.

    Args:
        fn: A module, or a function that calls one. Paths start at that module.
        patterns: Paths, in which `*` stands for one part and `**` for any number.
        reduce: A function of one call's value. Only its result is kept.
        gradients: Whether to keep instead the gradient that reaches each value, in the `grad` or
            `minimize` that runs inside `fn`.

    >>> layers = cx.LayerScan(lambda: cx.nn.Linear(4, 4, rng=cx.Rng(0)), 2)
    >>> out, seen = cx.capture(layers, "*")(jnp.ones(4))
    >>> print(list(seen), jnp.array_equal(seen["1"], out))
    ['0', '1'] True
    """
    if not patterns:
        raise TypeError("capture needs a pattern, as in cx.capture(model, 'blocks.*').")
    if reduce is not None:
        check_callback("reduce", reduce, "value", "what_to_keep")
    check_flag("gradients", gradients, "whether to keep gradients in place of values")
    return _Capture(fn, tuple(Pattern(text).text for text in patterns), reduce, bool(gradients))


def patch(fn: Callable[P, R], patches: Mapping[str, Change]) -> Callable[P, R]:
    """`fn`, in which each matching module returns `patches[pattern](value)` in place of its value.

    The patterns are those of `capture`. A patch keeps the value's shapes and dtypes. It may use
    cells and closed-over arrays, and gradients reach both.

    >>> layers = cx.LayerScan(cx.nn.Identity, 3)
    >>> print(cx.patch(layers, {"1": lambda y: 10 * y})(jnp.ones(2)))
    [10. 10.]
    """
    check_type("patches", patches, Mapping, "a dict such as {'blocks.3': lambda y: 2 * y}")
    for text, change in patches.items():
        check_callback(f"The patch of '{Pattern(text).text}'", change, "value", "new_value")
    return _Patch(fn, dict(patches))


class _Capture(Transformed):
    def __init__(
        self, fn: Callable[..., Any], patterns: Sequence[str], reduce: Change | None, grads: bool
    ) -> None:
        super().__init__(fn)
        self._patterns, self._reduce, self._gradients = patterns, reduce, grads

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kind = _CapturingGradients if self._gradients else _Capturing
        return _watch(kind(self._patterns, self._reduce), self._fn, args, kwargs)


class _Patch(Transformed):
    def __init__(self, fn: Callable[..., Any], patches: dict[str, Change]) -> None:
        super().__init__(fn)
        self._patches = patches

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _watch(_Patching(self._patches), self._fn, args, kwargs)[0]


def _watch(watcher: Watcher, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> PyTree:
    # With `jit` disabled, JAX would unroll each scan, and its values would get no axis.
    with scope.watched_by((*scope.current.watchers, watcher)), jax.disable_jit(False):
        program, arrays = trace_call(fn, args, kwargs)

    def pure(state: list[jax.Array], arrays: list[jax.Array]) -> tuple[PyTree, Arrays]:
        with jax.disable_jit(False):
            collector = Collector(jax.make_jaxpr(program)(state, arrays), watcher)
            collecting, inputs = trace_call(collector.run, ([*state, *arrays],), {}, is_numeric)
        for ref in collecting.refs:
            raise TypeError(
                f"With gradients=True, reduce runs in the backward pass of {name_of(fn)}, so it "
                f"cannot use {describe(ref)}. Read the cell beforehand, or use it on the result."
            )
        results, seen = collecting.outputs.fill(collecting([], inputs)[0])
        count = len(program.output_types)
        return (results[:count], seen), results[count:]

    outputs, seen = run(program.refs, program.uses, pure, arrays, compiled=True)
    return program.outputs.fill(outputs), seen


class _Capturing(Watcher):
    name = "capture"

    def __init__(self, patterns: Sequence[str], reduce: Change | None) -> None:
        super().__init__(list(map(Pattern, patterns)))
        self.reduce = _same if reduce is None else reduce

    def act(self, site: CallSite, value: PyTree) -> PyTree:
        if ANY_MEMBER in site.name.split("."):
            self.refuse_unknown_member(site.name)
        return self._tapped(site, value)

    def _tapped(self, site: CallSite, value: PyTree) -> PyTree:
        arrays, skeleton = split(value)

        def reduced(arrays: Arrays) -> Arrays:
            kept = self.call_users(self.reduce, skeleton.fill(arrays))
            arrays, site.skeleton = split(kept, is_numeric)
            return list(map(jnp.asarray, arrays))

        if self.reduce is _same:
            kept = reduced(arrays)
        else:
            nothing = functools.partial(numerics.zeros_for, reduced)
            kept = on_rows(site, site.paths, reduced, nothing, arrays)
        tap(self.key, Holds.VALUE, site, kept)
        return value


class _CapturingGradients(_Capturing):
    def before_backward(self, loss_scale: ArrayLike) -> None:
        if numerics.is_array(loss_scale):
            tap(self.key, Holds.LOSS_SCALE, None, [loss_scale])

    def _tapped(self, site: CallSite, value: PyTree) -> PyTree:
        floats, skeleton = split(value, _has_gradient)
        # Any other leaf, such as an integer, has None for its gradient.
        others = set(map(id, skeleton.statics()))
        leaves = [None if id(leaf) in others else leaf for leaf in skeleton.leaves]
        site.skeleton = skeleton._replace(leaves=leaves)
        tap(self.key, Holds.NOTHING, site)
        return skeleton.fill(with_gradient_tapped(self.key, site, floats))


class _Patching(Watcher):
    name = "patch"
    followed = (
        "a cond",
        "a while_loop",
        "microbatch=",
        "shard_map",
        "jax.jacfwd",
        "lax.map's batches",
    )

    def __init__(self, patches: Mapping[str, Change]) -> None:
        super().__init__(list(map(Pattern, patches)))
        self._changes = list(patches.values())

    def act(self, site: CallSite, value: PyTree) -> PyTree:
        tap(self.key, Holds.NOTHING, site)
        old, skeleton = split(value, is_numeric)

        def changed(change: Change, path: str, arrays: Arrays) -> Arrays:
            result = self.call_users(change, skeleton.fill(arrays))
            new, new_skeleton = split(result, is_numeric)
            if not new_skeleton.is_like(skeleton) or _texts(new) != _texts(arrays):
                raise TypeError(
                    f"The patch of '{path}' takes {skeleton.fill(_texts(arrays))}, but returns "
                    f"{new_skeleton.fill(_texts(new))}. Give it the same structure, shapes and "
                    "dtypes, as with astype or jnp.broadcast_to."
                )
            return new

        for pattern, change in zip(self.patterns, self._changes, strict=True):
            if paths := {rows: path for rows, path in site.paths.items() if pattern.matches(path)}:
                fn = functools.partial(changed, change, next(iter(paths.values())))
                old = on_rows(site, paths, fn, list, old)
        return skeleton.fill(old)


def _same(value: PyTree) -> PyTree:
    return value


def _has_gradient(leaf: Any) -> bool:
    return numerics.is_array(leaf) and numerics.is_inexact(leaf.dtype)


def _texts(arrays: Arrays) -> list[str]:
    return [type_text(jax.typeof(x)) for x in arrays]
