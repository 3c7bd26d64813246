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
        self.last_written: jax.Ref | None = None


class _Current(threading.local):
    scope: Scope | None = None
    mode: Any = None  # A `refs.Mode` that takes over all reads and writes.
    differentiating: bool = False
    # While cells show placeholders: the mesh axes along which each may differ.
    varying: VaryingAxes | None = None
    mesh_serial: int = 0  # Cells with a higher serial were made on that mesh.


current = _Current()
_cache_key = jax.make_user_context(None)
_has_mode = jax.make_user_context(False)
serials = itertools.count()  # Tells which of two cells is the younger.


@contextlib.contextmanager
def tracing(scope: Scope) -> Iterator[None]:
    outer, current.scope = current.scope, scope
    try:
        with contextlib.nullcontext() if current.mode is None else in_mode(None):
            yield
    finally:
        current.scope = outer


@contextlib.contextmanager
def in_mode(mode: object) -> Iterator[None]:
    """Cells are used through `mode`, or in the usual way if it is None."""
    outer, current.mode = current.mode, mode
    try:
        with _has_mode(mode is not None):  # A trace that JAX has cached would go past the mode.
            yield
    finally:
        current.mode = outer


@contextlib.contextmanager
def outside() -> Iterator[None]:
    """For eager work in the midst of a trace."""
    saved = vars(current).copy()
    vars(current).clear()
    try:
        yield
    finally:
        vars(current).update(saved)


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """For the time in which the only user code that runs is custom derivative rules."""
    outer, current.differentiating = current.differentiating, True
    try:
        yield
    finally:
        current.differentiating = outer


@contextlib.contextmanager
def on_another_mesh(varying: VaryingAxes = lambda _: (), key: Hashable = None) -> Iterator[None]:
    """For a trace in which a cell's own ref would have the wrong type.

    `key` tells one `varying` from another, so that no cached trace serves for both.
    """
    outer = current.varying, current.mesh_serial
    current.varying, current.mesh_serial = varying, next(serials)
    try:
        with _cache_key(key):
            yield
    finally:
        current.varying, current.mesh_serial = outer
