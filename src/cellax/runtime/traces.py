"""The traces that `jit` keeps, and for how long."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from cellax.base import numerics
from cellax.base.types import Arrays, PyTree
from cellax.core import refs
from cellax.private_jax import internals
from cellax.program.skeleton import Skeleton
from cellax.program.trace import Program
from cellax.runtime.compiler_options import options_for
from cellax.runtime.executable import Executable
from cellax.runtime.lowering import jit_on_buffers
from cellax.runtime.run import Pure, run

# `explain` runs one operation at a time, so it can follow a step that fits only in pieces.
budgets_bind = contextvars.ContextVar("budgets_bind", default=True)


class Fit(NamedTuple):
    """What a memory budget chose for a step."""

    temp_bytes: int
    flops: int
    description: str


class CachedTrace:
    """One trace of a function, ready to run eagerly or under another trace."""

    def __init__(
        self, program: Program, donate: bool, compiler_options: Mapping[str, Any] | None
    ) -> None:
        self.program, self._options = program, (donate, compiler_options)
        self.compiled = program  # What runs outside any trace. A budget may cut it into pieces.
        self.executable: Executable | None = None
        self.fit: Fit | None = None  # What a budget chose.
        self.refusal: str | None = None  # Why it may run only where budgets do not bind.
        self.forget: Callable[..., object] = lambda: None
        self.is_kept = False
        self._watchers: list[object] = []
        outputs = program.outputs
        self.rebuild = outputs.fill if outputs.statics() else outputs.structure.unflatten

    def run(self, arrays: Arrays) -> list[jax.Array]:
        if not refs.is_direct():
            if self.refusal and budgets_bind.get():
                raise ValueError(self.refusal)
            return run(self.program.refs, self.program.uses, self._staged, arrays)
        if self.executable is None:
            self.executable = Executable(self.program, self.jitted, arrays)
        return self.executable(arrays)

    @functools.cached_property
    def jitted(self) -> jax.stages.Wrapped:
        donate, options = self._options
        if self.compiled is not self.program:  # Its checkpoints have become plain barriers.
            options = options_for(self.program.jaxpr, options)
        return jit_on_buffers(self.compiled, donate, options)

    @functools.cached_property
    def _staged(self) -> Pure:
        """The program as one equation, which an enclosing trace lowers once for all its calls."""
        call: Any = functools.partial(Program.__call__, self.program)
        call.__name__ = self.program.name
        return jax.jit(call)

    def keep(self, table: dict[Hashable, Any], key: Hashable, by_identity: list[object]) -> None:
        """Caches this trace in `table`, until any object dies whose `id` is part of the key."""
        if any(map(numerics.is_traced, (*self.program.refs, *self.program.consts))):
            return  # It holds an enclosing trace's values, so it is good for this call alone.
        keys = self._keys = [key]
        self._table = table
        self.forget = lambda _=None: [table.pop(key, None) for key in keys]
        weak: dict[int, _Weak] = {}
        for value in by_identity:
            try:
                weak[id(value)] = _Weak(value, self.forget)
            except TypeError:
                self._watchers.append(value)  # So that no other object gets its `id`.
        self._watchers += weak.values()
        outputs = self.program.outputs
        if any(id(leaf) in weak for leaf in outputs.leaves):
            # An argument that is also a result must not be kept alive by that.
            outputs = outputs._replace(leaves=[weak.get(id(x), x) for x in outputs.leaves])
            self.program.outputs = outputs
            self.rebuild = functools.partial(_fill_with_arguments, outputs)
        table[key], self.is_kept = self, True

    def keep_too(self, table: dict[Hashable, Any], key: Hashable) -> None:
        """Caches this trace under a second key, which is dropped with the first."""
        if self.is_kept and table is self._table and key not in table:
            self._keys.append(key)
            table[key] = self


class _Weak(weakref.ref[object]):
    """Told apart from any weak reference that the function itself returns."""


def _fill_with_arguments(outputs: Skeleton, arrays: Iterable[jax.Array]) -> PyTree:
    leaves = [x() if isinstance(x, _Weak) else x for x in outputs.leaves]
    return outputs._replace(leaves=leaves).fill(arrays)


class History:
    """The traces of one function, wherever they are stored, since JAX's caches were cleared."""

    def __init__(self) -> None:
        self.traces = weakref.WeakSet[CachedTrace]()
        self.count = 0
        self.last_summary: dict[str, str] = {}
        self._planned: dict[Hashable, bool] = {}  # By summary: whether a budget or watcher asked.
        internals.on_clear_caches(self)

    def is_repeat(self, summary: dict[str, str], planned: bool) -> bool:
        """Whether only a budget or a watcher causes this trace, so `max_traces` ignores it."""
        earlier = self._planned.get(tuple(summary.items()))
        return earlier is not None and (earlier or planned)

    def record(self, summary: dict[str, str], planned: bool) -> None:
        if not self.is_repeat(summary, planned):
            self.count, self.last_summary = self.count + 1, summary
            self._planned[tuple(summary.items())] = planned

    def cache_clear(self) -> None:
        for cached in list(self.traces):
            cached.forget()
            cached.is_kept = False
        self.count, self._planned = 0, {}
