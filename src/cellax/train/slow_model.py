"""`SlowModel`: a moving average of a model, such as a target network."""

import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cellax.arguments.checks import no_cells_in
from cellax.base import numerics
from cellax.base.types import PyTree
from cellax.core import protocol, refs
from cellax.core.cell import Cell
from cellax.core.kinds import Rng, State
from cellax.program.skeleton import is_numeric
from cellax.train.metric import Metric, Tally
from cellax.transforms.jit.jit import jit
from cellax.trees import paths
from cellax.trees.copying import Copier, substitute
from cellax.trees.module import Module
from cellax.trees.omissions import warn_of_hidden_cells
from cellax.trees.paths import cell_paths
from cellax.trees.shard import beside, like
from cellax.trees.stack.rows import refuse_rows
from cellax.trees.views import Narrowed, Viewed

Schedule = Callable[[jax.Array], ArrayLike]


class SlowModel(Module):
    """A copy of `source` that is called and read like it, gets no gradient, and follows it slowly.

    Calls 0, `every`, 2·`every`… of `update()` do `slow += rate * (source - slow)`. Floats are kept
    in at least float32 and used in the source's dtype; other dtypes are copied; an `Rng` is shared.
    `rate` may be a function of the number of updates made so far, such as an optax schedule.

    >>> model = {"w": cx.Param(0.0)}
    >>> slow = cx.SlowModel(model, rate=0.25)
    >>> model["w"][...] = 4.0
    >>> slow.update()
    >>> print(slow["w"][...])
    1.0
    """

    # The prefix keeps our names clear of the source's, which `__getattr__` passes on.
    _cx_rate: float | Schedule
    _cx_every: int
    _cx_copy: PyTree
    _cx_pairs: tuple[tuple[Cell, State], ...]
    _cx_own: dict[str, State]

    _cx_unviewed = ("_cx_pairs", "_cx_own")

    def __init__(self, source: PyTree, *, rate: float | Schedule = 1.0, every: int = 1) -> None:
        if not (callable(rate) or (isinstance(rate, numbers.Real) and 0 < float(rate) <= 1)):
            raise ValueError(
                f"rate must be a number above 0 and at most 1, or a schedule, not {rate!r}."
            )
        if not (isinstance(every, numbers.Integral) and every >= 1):
            raise ValueError(f"every must be an integer from 1 up, not {every!r}.")
        listed = cell_paths(source).items()
        found = {cell: names for cell, names in listed if not isinstance(cell, Rng | Tally)}
        if not found:
            raise ValueError(no_cells_in("source", source, "cells to copy"))
        warn_of_hidden_cells(source, "SlowModel")
        refuse_rows({names[0]: cell for cell, names in found.items()}, "SlowModel", "")
        kept = {cell: _kept_copy(cell, names[0]) for cell, names in found.items()}
        self._cx_rate, self._cx_every = rate if callable(rate) else float(rate), int(every)
        muted = {id(m): m._muted() for _, m, _ in paths.walk(source) if isinstance(m, Metric)}
        self._cx_copy = substitute(source, muted | {id(c): _as_used(c, k) for c, k in kept.items()})
        self._cx_pairs = tuple(kept.items())
        self._cx_own = {name: kept[cell] for cell, names in found.items() for name in names}
        for name, is_needed in ("_phase", every > 1), ("_count", callable(rate)):
            if is_needed and name in self._cx_own:
                raise ValueError(f"SlowModel needs the path '{name}' itself. Rename that cell.")
            if is_needed:
                self._cx_own[name] = State(beside(next(iter(kept)), jnp.int32(0)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for source, kept in self._cx_pairs:
            if (
                isinstance(source, Cell)
                and isinstance(kept, Cell)
                and protocol.traits(source).is_weight
            ):
                protocol.treat_as_weight(kept)

    @jit
    def update(self) -> None:
        """Moves the copy towards the source, on every `every`-th call."""
        if self._cx_every == 1:
            self._cx_move()
        else:
            phase = self._cx_own["_phase"]
            count = phase.get()
            jax.lax.cond(count == 0, lambda: self._cx_move(), lambda: None)
            phase.set((count + 1) % self._cx_every)

    def _cx_move(self) -> None:
        rate: Any = self._cx_rate
        if callable(rate):
            count = self._cx_own["_count"]
            rate = rate(count.get())
            if not is_numeric(rate) or jnp.shape(rate):
                raise TypeError(f"The schedule of a SlowModel must give one number, not {rate!r}.")
            count.set(optax.safe_increment(count.get()))
        for source, kept in self._cx_pairs:
            new = like(kept, source.get())
            if numerics.is_inexact(kept.dtype) and (callable(self._cx_rate) or rate < 1):
                new = (_by_schedule if callable(self._cx_rate) else _towards)(kept.get(), new, rate)
            with refs.annotated_as(refs.Use.COPY):
                kept.set(new)

    def _cx_reinitialize(self) -> None:
        for source, kept in self._cx_pairs:
            kept.set(like(kept, source.get()))

    def _cx_retype(self) -> None:
        used = {id(kept): _as_used(source, kept) for source, kept in self._cx_pairs}
        for _, node, _ in paths.walk(self._cx_copy):
            if isinstance(node, Narrowed) and not isinstance(node, Viewed):
                kept = next(iter(cell_paths(node)))
                used[id(node)] = used.get(id(kept), node)
        # A view rightly goes on reading a kept cell itself, which `substitute` would refuse.
        copier = Copier(lambda _, leaf: leaf)
        copier.replacements = used
        self.__setstate__({**self.__getstate__(), "_cx_copy": copier.copy(self._cx_copy, "")})

    def _cx_parts(self) -> dict[str, Any]:
        return self._cx_own

    def _cx_followers(self) -> list[tuple[Cell, Cell]]:
        sources = {kept: source for source, kept in self._cx_pairs}
        return [(cell, sources.get(cell, self._cx_pairs[0][0])) for cell in self._cx_own.values()]

    def _cx_stands_for(self) -> Any:
        return self._cx_copy

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._cx_copy(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_cx_", "__")):
            raise AttributeError(name)
        return getattr(self._cx_copy, name)

    def __getitem__(self, key: Any) -> Any:
        return self._cx_copy[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cx_copy)

    def __len__(self) -> int:
        return len(self._cx_copy)

    def __bool__(self) -> bool:
        return True


@functools.partial(jax.jit, inline=True)  # Traced once for each shape, not for each cell.
def _towards(slow: jax.Array, fast: jax.Array, rate: ArrayLike) -> jax.Array:
    # An infinite entry, as in a mask, has no finite distance to anything.
    finite = jax.lax.select(abs(slow) == jnp.inf, jnp.zeros_like(slow), slow)
    return slow + rate * (fast.astype(slow.dtype) - finite)


@functools.partial(jax.jit, inline=True)
def _by_schedule(slow: jax.Array, fast: jax.Array, rate: ArrayLike) -> jax.Array:
    rate = jnp.asarray(rate).astype(slow.dtype)
    return jnp.where(rate == 1, fast.astype(slow.dtype), _towards(slow, fast, rate))


def _as_used(source: Cell, kept: State) -> Cell:
    return kept if kept.dtype == source.dtype else Narrowed(kept, source.dtype)


def _kept_copy(cell: Cell, path: str) -> State:
    value = cell.get()
    # In 16 bits, a small step rounds to nothing and the copy never moves.
    if numerics.is_inexact(value.dtype) and value.dtype.itemsize < 4:
        value = value.astype(jnp.float32)
    source = protocol.traits(cell)
    kept = State(value, rollback=source.rollback, merge=source.merge.name)
    protocol.give_name(kept, f"SlowModel.{source.name or type(cell).__name__}")
    protocol.set_stack_depths(kept, protocol.stack_depths(cell, path))
    return kept
