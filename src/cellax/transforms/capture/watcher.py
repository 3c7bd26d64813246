"""Gives each call of a module its path as it is traced, and acts where a pattern matches."""

import itertools
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Sequence
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cellax.base.annotate import as_written
from cellax.base.types import PyTree
from cellax.core import scope
from cellax.core.opaque import Composite, hides_arrays, stood_for
from cellax.private_jax import unseen
from cellax.program.annotations import Loop
from cellax.transforms.autodiff.checkpoint import checkpoint
from cellax.transforms.capture.taps import CallSite, Rows
from cellax.transforms.transformed import Transformed
from cellax.trees.calls import Call, PathParts, call_of, member_indices, running_modules
from cellax.trees.patterns import ANY_MEMBER, Pattern, listed_modules


class Watcher:
    """Serves one call of `capture` or `patch`."""

    name: ClassVar[str]
    followed: ClassVar[Container[str]] = ()  # Of the transforms out of which no value can come.
    reduce: Callable[[PyTree], PyTree]  # Of a gradient, if it taps any.

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.patterns, self.key = patterns, object()  # Programs and caches hold only the key.
        self._depth = unseen.python_depth()
        self._running: tuple[Call, ...] = ()  # The roots: modules that no running module holds.
        self._roots: dict[int, Composite] = {}

    def cache_key(self) -> Hashable:
        # Below a root, a module has one path whoever calls it, so layers still share traces.
        return self.key, *(root.ancestors[-1][0] for root in self._running)

    def act(self, site: CallSite, value: PyTree) -> PyTree:
        """What the model goes on with, where the module of `site` has returned `value`."""
        raise NotImplementedError

    def before_backward(self, loss_scale: ArrayLike) -> None:
        pass

    def around(self, module: Composite, method: object, run: Callable[[], PyTree]) -> PyTree:
        call = call_of(module)
        for root in self._running:
            if found := root.find(call):
                break
        else:
            return self._as_root(module, call, run)
        value = run()
        if method is not _call_method(module) or stood_for(module) is not module:
            return value
        loops, paths = _paths_by_row(*found, self.key)
        for pattern, path in itertools.product(self.patterns, paths.values()):
            if ANY_MEMBER in path and pattern.picks_a_member(path):
                self.refuse_unknown_member(path)
        paths = {at: p for at, p in paths.items() if any(x.matches(p) for x in self.patterns)}
        if not paths:
            return value
        origin = root.ancestors[-1][0], root.cls.__name__
        is_snapshot = not all(map(hides_arrays, [*running_modules(), module]))
        site = CallSite(origin, loops, paths, is_snapshot)
        self.check_place(site, sorted(unseen.transforms_since(self._depth)))
        return self.act(site, value)

    def _as_root(self, module: Composite, call: Call, run: Callable[[], PyTree]) -> PyTree:
        outer, self._running = self._running, (*self._running, call)
        self._roots[id(module)] = module
        try:
            with scope.watched_by(scope.current.watchers):
                return run()
        finally:
            self._running = outer

    def call_users(self, fn: Callable[[Any], PyTree], value: PyTree) -> PyTree:
        """Only the watchers around this one see the modules that `fn` calls."""
        watchers = scope.current.watchers
        with scope.watched_by(watchers[: watchers.index(self)]):
            return fn(value)

    def check_place(
        self, site: CallSite, transforms: Iterable[str], is_repeat: bool = False
    ) -> None:
        for transform in transforms:
            if transform not in self.followed:
                raise TypeError(
                    f"{self.name} cannot follow '{site.name}' under {transform}. Apply it inside "
                    "that, such as to the model in the loss, and return what you need."
                )
        if is_repeat and site.is_snapshot:
            raise TypeError(
                f"{self.name} cannot tell '{site.name}' from like snapshots, which share its trace "
                "under jit. Use the live model."
            )

    def refuse_unknown_member(self, path: str) -> NoReturn:
        raise TypeError(
            f"{self.name} cannot tell which member of a stack '{path}' is in, as its index is "
            f"traced or a device's. Apply {self.name} to that member itself, or use a Python index."
        )

    def check_sites(self, sites: Collection[CallSite]) -> None:
        """Raises unless each pattern has matched a call, and all under one root."""
        by_root = list({s.root: f"'{s.name}' in a {s.root[1]}" for s in sites}.values())
        if len(by_root) > 1:
            raise ValueError(
                f"{self.name} matches {by_root[0]}, and {by_root[1]} that is another module, so "
                "paths have no one start. Hold both in one module, and call a method of that."
            )
        roots = self._roots.values()
        listed = (listed_modules(root, lambda stack, _: stack._tree) for root in roots)
        known = {path: module for path, module in itertools.chain(*listed) if path}
        seen = {path for site in sites for path in site.paths.values()}
        for pattern in self.patterns:
            matched = [path for path in known if pattern.matches(path)]
            for path in matched:
                if callable(known[path]) and _call_method(known[path]) is None:
                    raise TypeError(
                        f"{self.name} cannot see the calls of '{path}', whose __call__ is under "
                        "jax.jit or from a class that is no cx.Module. Define it in the module's "
                        "class, with cx.jit if any."
                    )
            if any(map(pattern.matches, seen)):
                continue
            if matched or not self._roots:
                which = f"'{matched[0]}' is never called" if matched else "no module is called"
                raise ValueError(
                    f"'{pattern.text}' matches no call: {which}. {self.name} sees what a module's "
                    "__call__ returns. To name any other value, pass it through an nn.Identity."
                )
            raise pattern.missed(known)


def on_rows(
    site: CallSite,
    rows: Collection[Rows],
    fn: Callable[[PyTree], PyTree],
    otherwise: Callable[[PyTree], PyTree],
    arrays: PyTree,
) -> PyTree:
    """`fn(arrays)` in these rows of the site's loops, and `otherwise(arrays)` in the others."""
    if site.is_every_row(rows):
        return fn(arrays)
    here = jnp.stack([loop.row() for loop in site.loops])
    is_chosen = (here[None] == np.array(list(rows), np.int32)).all(1).any()
    # Without the checkpoint, a gradient would keep what `fn` computes for every row of the scan.
    return checkpoint(lambda xs: jax.lax.cond(is_chosen, fn, otherwise, xs))(arrays)


def _call_method(module: object) -> object:
    """The function whose call we see as the module's `__call__`, if we see any."""
    method = type(module).__call__
    while isinstance(method, Transformed):
        method = method._fn
    return None if as_written(method) is method else as_written(method)


def _paths_by_row(
    parts: PathParts, choices: list[object], key: object
) -> tuple[list[Loop], dict[Rows, str]]:
    """The loops whose rows are part of a module's path, and the path in each of their rows."""
    single = [choice for choice in choices if not isinstance(choice, range | tuple)]
    if len(single) < parts.count(None):  # A map has cut a stack without saying how.
        choices, single = [], []
    loops = [x for x in single[: parts.count(None)] if isinstance(x, Loop) and key in x.watchers]
    paths = {}
    for rows in itertools.product(*(range(loop.count or 0) for loop in loops)):
        indices = iter(member_indices(choices, dict(zip(loops, rows, strict=True))))
        filled = (next(indices, None) if part is None else part for part in parts)
        paths[rows] = ".".join(ANY_MEMBER if part is None else str(part) for part in filled)
    return loops, paths
