"""What this thread is tracing, and how long the cells made in that trace live."""

import contextlib
import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

WAS_LENT = "belongs to a member that was lent to one call. Do not keep the member"


class Scope:
    """One trace by the boundary."""

    def __init__(self) -> None:
        self.born: weakref.WeakSet[Any] = weakref.WeakSet()
        self.by_mesh: dict[Any, Any] = {}  # For errors: one ref that was read on each mesh.
        self.stand_ins: list[Any] = []
        self.handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def kept_cells(self, holds_born_cell: Callable[[Any], bool]) -> list[Any]:
        """The cells made in this trace that the user's code still holds."""
        if any(cell._ref is not None for cell in self.born):
            # JAX's caches and unreachable cycles may hold a cell that the user has dropped.
            for handle in list(self.handles.values()):
                if holds_born_cell(handle.target):
                    handle.target = None
            gc.collect()
        return [cell for cell in self.born if cell._ref is not None]


class _Current(threading.local):
    scope: Scope | None = None
    differentiating: bool = False
    # While cells are seen through views: the mesh axes along which each may differ.
    varying: Callable[[Any], tuple[Any, ...]] | None = None
    viewed_before: int = 0  # Younger cells were made on that mesh.


current = _Current()
serials = itertools.count()  # Tells which of two cells is the younger.


@contextlib.contextmanager
def tracing() -> Iterator[Scope]:
    """Opens a scope. The cells made in it end with it."""
    outer, scope = current.scope, Scope()
    current.scope = scope
    try:
        yield scope
    finally:
        current.scope = outer
        for cell in scope.born:
            cell._retire("was made inside a transform that has returned. Create it beforehand")
        for cell in scope.stand_ins:
            cell._retire(WAS_LENT)


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Marks the time in which the only user code that runs is custom derivative rules."""
    outer, current.differentiating = current.differentiating, True
    try:
        yield
    finally:
        current.differentiating = outer


@contextlib.contextmanager
def viewing(varying: Callable[[Any], tuple[Any, ...]] = lambda _: ()) -> Iterator[None]:
    """For a trace on another mesh, where a cell's own ref would have the wrong type."""
    outer = current.varying, current.viewed_before
    current.varying, current.viewed_before = varying, next(serials)
    try:
        yield
    finally:
        current.varying, current.viewed_before = outer
