"""`SlowModel`: a copy of a model that trails it, as a target network or an average of weights."""

import functools
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from cellax.core import numerics, refs
from cellax.core.cell import Cell
from cellax.core.kinds import Narrowed, Rng, State
from cellax.core.protocol import give_name, set_stack_depths, stack_depths, traits
from cellax.core.types import PyTree
from cellax.transforms.jit import jit
from cellax.trees.copying import substitute
from cellax.trees.module import Module
from cellax.trees.omissions import warn_of_hidden_cells
from cellax.trees.paths import cell_paths
from cellax.trees.shard import beside


class SlowModel(Module):
    """A copy of `source` that is called and read like it, gets no gradient, and trails it.

    Calls 0, `every`, 2·`every`… of `update()` do `slow += rate * (source - slow)`. Floats are kept
    in at least float32 and used in the source's dtype; other dtypes are copied; an `Rng` is shared.

    >>> model = {"w": cx.Param(0.0)}
    >>> slow = cx.SlowModel(model, rate=0.25)
    >>> model["w"][...] = 4.0
    >>> slow.update()
    >>> print(slow["w"][...])
    1.0
    """

    # The prefix keeps our names clear of the source's, which `__getattr__` passes on.
    _cx_rate: float
    _cx_every: int
    _cx_copy: PyTree
    _cx_pairs: tuple[tuple[Cell, State], ...]
    _cx_own: dict[str, State]

    def __init__(self, source: PyTree, *, rate: float = 1.0, every: int = 1) -> None:
        if not (isinstance(rate, numbers.Real) and 0 < float(rate) <= 1):
            raise ValueError(f"rate must be a number above 0 and at most 1, not {rate!r}.")
        if not (isinstance(every, numbers.Integral) and every >= 1):
            raise ValueError(f"every must be an integer from 1 up, not {every!r}.")
        found = {c: names for c, names in cell_paths(source).items() if not isinstance(c, Rng)}
        if not found:
            raise ValueError(
                f"This {type(source).__name__} holds no cells to copy. Turn arrays into cells "
                "with cx.wrap."
            )
        warn_of_hidden_cells(source, "SlowModel")
        kept = {cell: _kept_copy(cell, names[0]) for cell, names in found.items()}
        used = {id(c): k if k.dtype == c.dtype else Narrowed(k, c.dtype) for c, k in kept.items()}
        self._cx_rate, self._cx_every = float(rate), int(every)
        self._cx_copy = substitute(source, used)
        self._cx_pairs = tuple(kept.items())
        self._cx_own = {name: kept[cell] for cell, names in found.items() for name in names}
        if every > 1:
            self._cx_own["_phase"] = State(beside(next(iter(kept)), jnp.int32(0)))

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
        for source, kept in self._cx_pairs:
            new = source.get()
            if self._cx_rate < 1 and numerics.is_inexact(kept.dtype):
                new = _towards(kept.get(), new, self._cx_rate)
            with refs.marked(refs.Use.COPY):
                kept.set(new)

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
def _towards(slow: jax.Array, fast: jax.Array, rate: float) -> jax.Array:
    # An infinite entry, as in a mask, has no finite distance to anything.
    finite = jax.lax.select(abs(slow) == jnp.inf, jnp.zeros_like(slow), slow)
    return slow + rate * (fast.astype(slow.dtype) - finite)


def _kept_copy(cell: Cell, path: str) -> State:
    value = cell.get()
    # In 16 bits, a small step rounds to nothing and the copy never moves.
    if numerics.is_inexact(value.dtype) and value.dtype.itemsize < 4:
        value = value.astype(jnp.float32)
    source = traits(cell)
    kept = State(value, rollback=source.rollback, merge=source.merge)
    give_name(kept, f"SlowModel.{source.name or type(cell).__name__}")
    set_stack_depths(kept, stack_depths(cell, path))
    return kept
