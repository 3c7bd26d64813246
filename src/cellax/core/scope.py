"""What this thread is tracing, and how long the cells made in that trace live."""

import contextlib
import gc
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING

import jax

from cellax.base.numerics import is_traced

if TYPE_CHECKING:
    from cellax.core.cell import Cell
    from cellax.core.journal import Journal
    from cellax.core.opaque import Handle

WAS_LOCAL = "was made inside a transform that has returned. Create it beforehand"
WAS_A_STAND_IN = "belongs to a stack's member that lasted for one call. Keep stack[i] instead"

VaryingAxes = Callable[["Cell"], tuple[Hashable, ...]]


class Scope:
    """One trace by the boundary."""

    def __init__(self) -> None:
        self.local_cells: weakref.WeakSet[Cell] = weakref.WeakSet()  # Those made in it.
        self.stand_ins: list[Cell] = []
        self.handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
        # The refs that Python code has accessed in it so far, by id.
        self.accessed: dict[int, jax.Ref] = {}
        self.written: set[int] = set()
        self.last_written: jax.Ref | None = None

    def close(self) -> None:
        """Lets go of every tracer, which `jax.checking_leaks` would report."""
        for cell in self.local_cells:
            cell._invalidate(WAS_LOCAL)
        for cell in self.stand_ins:
            cell._invalidate(WAS_A_STAND_IN)
        self.accessed = {i: ref for i, ref in self.accessed.items() if not is_traced(ref)}
        self.last_written = None

    def kept_cells(self, holds_local_cell: Callable[[object], bool]) -> list["Cell"]:
        """The cells made in this trace that the user's code still holds."""
        if any(cell._ref is not None for cell in self.local_cells):
            # JAX's caches and unreachable cycles may hold a cell that the user has dropped.
            for handle in list(self.handles.values()):
                if holds_local_cell(handle.target):
                    handle.target = None
            gc.collect()
        return [cell for cell in self.local_cells if cell._ref is not None]


class _Current(threading.local):
    scope: Scope | None = None
    journal: "Journal | None" = None
    differentiating: bool = False
    # While cells show placeholders: the mesh axes along which each may differ.
    varying: VaryingAxes | None = None
    mesh_serial: int = 0  # Cells with a higher serial were made on that mesh.
    nudges: Mapping[int, jax.Array] = types.MappingProxyType({})


current = _Current()
_cache_key = jax.make_user_context(None)
_in_journal = jax.make_user_context(False)
serials = itertools.count()  # Tells which of two cells is the younger.


@contextlib.contextmanager
def tracing(scope: Scope) -> Iterator[None]:
    """The cells made in the block end with it."""
    outer, current.scope = current.scope, scope
    try:
        with contextlib.nullcontext() if current.journal is None else journaling(None):
            yield
    finally:
        current.scope = outer
        scope.close()


@contextlib.contextmanager
def journaling(journal: "Journal | None") -> Iterator[None]:
    """Cells are used through `journal`, or through their refs if it is None."""
    outer, current.journal = current.journal, journal
    try:
        with _in_journal(journal is not None):  # A cached trace would go past the journal.
            yield
    finally:
        current.journal = outer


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
    """Marks the time in which the only user code that runs is custom derivative rules."""
    outer, current.differentiating = current.differentiating, True
    try:
        yield
    finally:
        current.differentiating = outer


@contextlib.contextmanager
def nudging(nudges: Mapping[int, jax.Array]) -> Iterator[None]:
    """Each read of the rows with these ids gets that array added, and counts as no use."""
    outer, current.nudges = current.nudges, nudges
    try:
        with _cache_key(object()):  # No cached trace may keep a nudge, or lack one.
            yield
    finally:
        current.nudges = outer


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
