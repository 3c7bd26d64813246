"""What this thread is tracing, and how long the cells made in that trace live."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

WAS_LOCAL = "was made inside a transform that has returned. Create it beforehand"
WAS_A_STAND_IN = "belongs to a stack's member that lasted for one call. Keep stack[i] instead"

VaryingAxes = Callable[[Any], tuple[Hashable, ...]]  # From a cell to axes of the mesh.


class Scope:
    """What has happened to cells so far in one trace. `program/trace.py` opens and ends it."""

    def __init__(self) -> None:
        self.local_cells = weakref.WeakSet[Any]()  # Those made in it.
        self.stand_ins: list[Any] = []
        self.handles = weakref.WeakValueDictionary[int, Any]()  # Those given to JAX, by id.
        self.accessed: dict[int, jax.Ref] = {}  # The refs that Python code has used, by id.
        self.written: set[int] = set()
        self.manual_axes = jax.sharding.get_abstract_mesh().manual_axes  # As it began.


class _Current(threading.local):
    scope: Scope | None = None
    mode: Any = None  # A `refs.Mode` that takes over all reads and writes.
    differentiating: bool = False
    # While cells use placeholder refs: the mesh axes along which each may differ.
    varying: VaryingAxes | None = None
    mesh_serial: int = 0  # Cells with a higher serial were made on that mesh.
    watchers: tuple[Any, ...] = ()  # They see each call of a module. The outermost comes first.


current = _Current()
_cache_key = jax.make_user_context(None)
_has_mode = jax.make_user_context(False)
_watchers_key = jax.make_user_context(())
serials = itertools.count()  # Tells which of two cells is the younger.


@contextlib.contextmanager
def _setting(**fields: object) -> Iterator[None]:
    """Sets these fields of `current` for the duration of the block."""
    outer = {name: getattr(current, name) for name in fields}
    vars(current).update(fields)
    try:
        yield
    finally:
        vars(current).update(outer)


@contextlib.contextmanager
def tracing(scope: Scope) -> Iterator[None]:
    with _setting(scope=scope), contextlib.nullcontext() if current.mode is None else in_mode(None):
        yield


@contextlib.contextmanager
def in_mode(mode: object) -> Iterator[None]:
    """Cells are used through `mode`, or in the usual way if it is None."""
    # `_has_mode` is part of JAX's cache keys, since a cached trace would bypass the mode.
    with _setting(mode=mode), _has_mode(mode is not None):
        yield


@contextlib.contextmanager
def outside() -> Iterator[None]:
    """For eager work in the midst of a trace."""
    saved = vars(current).copy()
    vars(current).clear()
    try:
        yield
    finally:
        vars(current).update(saved)


def differentiating() -> contextlib.AbstractContextManager[None]:
    """Forbids the use of cells while JAX differentiates, when only custom rules can run."""
    return _setting(differentiating=True)


@contextlib.contextmanager
def on_another_mesh(varying: VaryingAxes = lambda _: (), key: Hashable = None) -> Iterator[None]:
    """For a trace in which a cell's own ref would have the wrong type.

    `key` tells one `varying` from another, so that no cached trace serves for both.
    """
    with _setting(varying=varying, mesh_serial=next(serials)), _cache_key(key):
        yield


@contextlib.contextmanager
def watched_by(watchers: tuple[Any, ...]) -> Iterator[None]:
    """Their keys join those of JAX's caches and ours, since a cached trace would bypass them."""
    with _setting(watchers=watchers), _watchers_key(tuple(w.cache_key() for w in watchers)):
        yield
