"""Where an operation runs: its line, its module, the iteration of each loop, and its pass."""

import functools
import os
import site
import sysconfig
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from cellax.base.annotate import annotations_of
from cellax.base.warning import LIBRARY_FOLDERS
from cellax.private_jax import internals
from cellax.program.annotations import Batch, Caller, Loop, Rounds
from cellax.trees.calls import CallStack

_INSTALLED = tuple(p + os.sep for p in (*site.getsitepackages(), site.getusersitepackages()))
_PYTHONS = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_ALL = np.asarray(True)


class Frame(NamedTuple):
    code: CodeType
    offset: int  # It tells apart the calls on one line.

    @property
    def library(self) -> str | None:
        """The path of its file from the folder of installed packages, if it lies there."""
        name = self.code.co_filename
        return next((name.removeprefix(p) for p in _INSTALLED if name.startswith(p)), None)

    @property
    def line(self) -> int | None:
        return next((n for start, end, n in self.code.co_lines() if start <= self.offset < end), 0)

    def __str__(self) -> str:
        return f"{os.path.basename(self.code.co_filename)}:{self.line}"


class Site:
    """An equation as it runs inside `outer`, in this iteration if it is a loop."""

    def __init__(self, outer: "Site | None", eqn: JaxprEqn, iteration: int | None = None) -> None:
        self.outer, self.eqn, self.iteration = outer, eqn, iteration
        # In a `shard_map`: the devices that take this branch, or are still in this loop.
        self.active: np.ndarray = outer.active if outer else _ALL

    def only_on(self, devices: np.ndarray) -> "Site":
        twin = Site(self.outer, self.eqn, self.iteration)
        twin.active = self.active & devices
        return twin

    @property
    def operation(self) -> str:
        return internals.primitive_name(self.eqn)

    @functools.cached_property
    def transforms(self) -> frozenset[str]:
        own = {name for name, is_transform in internals.scopes_of(self.eqn) if is_transform}
        return (self.outer.transforms if self.outer else frozenset()) | own

    @property
    def is_transposed(self) -> bool:
        """Whether it is in a backward pass, which may also repeat forward operations."""
        return "transpose" in self.transforms

    @property
    def is_linearized(self) -> bool:
        """Whether it is in the forward pass of `grad`, which also computes local derivatives."""
        return "jvp" in self.transforms and not self.is_transposed

    @functools.cached_property
    def call_stack(self) -> CallStack:
        return (self.outer.call_stack if self.outer else CallStack()).at(self.eqn)

    @functools.cached_property
    def frames(self) -> tuple[Frame | None, Frame | None]:
        """The nearest frame of the user's code, and any nearer one in an installed library."""
        library = None
        for traceback in self._tracebacks():
            for frame in map(Frame, *traceback.raw_frames()):
                if frame.code.co_filename.startswith(LIBRARY_FOLDERS):
                    continue
                if frame.library:
                    library = library or frame
                elif not frame.code.co_filename.startswith(_PYTHONS):
                    return frame, library
        return library, None

    def _tracebacks(self) -> Iterator[Any]:
        for at in reversed(self._chain()):
            callers = [x.traceback for x in annotations_of(at.eqn) if isinstance(x, Caller)]
            yield from filter(None, [at.eqn.source_info.traceback, *reversed(callers)])

    def _chain(self) -> list["Site"]:
        return [*(self.outer._chain() if self.outer else ()), self]

    def rows(self, bad: np.ndarray, entry: tuple[int, ...], lead: int) -> dict[object, int]:
        """The row of each enclosing loop and map, where it is known, for these bad entries."""
        rows: dict[object, int] = {}
        unknown, seen = set[object](), set[int]()
        waiting: Rounds | None = None  # An annotation whose scan is further in, behind a call.
        for at in self._chain():
            for annotation in annotations_of(at.eqn):
                if id(annotation) in seen:  # A checkpoint's backward pass repeats outer ones.
                    continue
                seen.add(id(annotation))
                # JAX moves out of a scan what is the same in each iteration.
                unknown.update([waiting.loop] if waiting else [])
                waiting = None
                if isinstance(annotation, Rounds):
                    waiting = None if annotation.length is None else annotation
                    rows[annotation.loop] = rows.get(annotation.loop, 0) + annotation.first
                elif isinstance(annotation, Batch):
                    row = _member(annotation, bad, entry, lead)
                    rows[annotation.loop] = rows.get(annotation.loop, 0) + (row or 0)
                    unknown.update([annotation.loop] if row is None else [])
            if at.iteration is None:
                continue
            if waiting and waiting.length == at.eqn.params.get("length"):
                rows[waiting.loop] += waiting.stride * at.iteration
                waiting = None
            else:
                name = "scan" if at.operation == "scan" else "while_loop"
                rows[Loop(f"step {{}} of a {name}")] = at.iteration
        unknown.update([waiting.loop] if waiting else [])
        return {loop: row for loop, row in rows.items() if loop not in unknown}


def _member(batch: Batch, bad: np.ndarray, entry: tuple[int, ...], lead: int) -> int | None:
    """A member that has a bad entry, whichever of the axes of this size the map runs along."""
    size = batch.size
    axes = [axis for axis in range(lead, bad.ndim) if bad.shape[axis] == size]
    if size == 1 or len(axes) == 1:
        return entry[axes[0]] if size > 1 else 0
    has_bad = [np.moveaxis(bad, axis, 0).reshape(size, -1).any(1) for axis in axes]
    sure = np.flatnonzero(np.all(has_bad, 0) if axes else False)
    return int(sure[0]) if len(sure) else None
