"""Computes a lazy cell's first value when it is needed, from a pruned trace of its factory."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from cellax.core import pending, refs, scope
from cellax.core.cell import Cell
from cellax.core.protocol import cell_of, describe, is_valid, ref_of
from cellax.core.refs import Use
from cellax.private_jax import internals
from cellax.program.trace import Program
from cellax.transforms.lazy.recipe import Recipe

# Cells of up to so many entries are filled apart, so that reading a key initialises no weights.
_SMALL = 1024


@dataclasses.dataclass(eq=False)
class _Reinitializer:
    """Makes an optimiser's state or a slow copy anew from `sources`, after those were loaded."""

    recipe: Recipe
    state: list[weakref.ref[Cell]]
    written: list[weakref.ref[Cell]]
    sources: Sequence[Cell]  # Kept alive, since the user may drop them and keep what follows them.


class FirstValues:
    """Fills the cells that one factory made, when they are first used."""

    def __init__(self, recipe: Recipe, cells: Sequence[Cell], outer: dict[int, jax.Array]) -> None:
        """`cells` get the first results. `outer` has the values that the factory read, by index."""
        self._recipe, self._outer = recipe, outer
        self._indices = weakref.WeakKeyDictionary({cell: i for i, cell in enumerate(cells)})
        self._made_by = weakref.WeakKeyDictionary[Cell, _Reinitializer]()
        self._followers = weakref.WeakKeyDictionary[Cell, weakref.WeakSet[_Reinitializer]]()
        self._overwritten = weakref.WeakSet[Cell]()  # Those whose value is not the factory's.
        self._lock = threading.RLock()

    def add_reinitializer(self, program: Program, mesh: jax.sharding.Mesh | None) -> None:
        state = [cell for ref in program.refs if (cell := cell_of(ref)) is not None]
        written = [state[i] for i in program.written]
        sources = [cell for cell, use in zip(state, program.uses, strict=True) if use == Use.READ]
        recipe = Recipe(program, mesh)
        recipe.own_constants()
        held = (list(map(weakref.ref, cells)) for cells in (state, written))
        reinit = _Reinitializer(recipe, next(held), next(held), sources)
        self._made_by.update(dict.fromkeys(written, reinit))
        for source in sources:
            self._followers.setdefault(source, weakref.WeakSet()).add(reinit)

    def fill(self, targets: list[jax.Ref]) -> None:
        if internals.only_compiles(targets[0].sharding):
            raise RuntimeError(
                f"{describe(targets[0])} is on devices that only compile, so it can have no value. "
                "Pass the step to cx.inspect, or call its lower()."
            )
        with self._filling():
            self._fill([cell for ref in targets if (cell := cell_of(ref)) is not None])

    def before_write(self, ref: jax.Ref, *, is_loading: bool) -> None:
        if (cell := cell_of(ref)) is None or cell not in self._followers:
            return
        # Optimiser state and slow copies start from a loaded value, but before any other write.
        if is_loading:
            self._overwritten.add(cell)
            return
        with self._filling():
            reinits = self._followers.get(cell, ())
            self._fill([c for each in reinits for c in _alive(each.written)])
            self._followers.pop(cell, None)

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        with self._lock, internals.outside_traces(), scope.outside():
            yield

    def _fill(self, cells: Sequence[Cell]) -> None:
        # Each pass goes through the whole program, so it fills a whole group: the cells of one
        # reinitializer, all the small cells, or all the large ones.
        groups = {self._group_of(cell) for cell in _still_pending(cells)}
        for reinit in groups - {"small", "large"}:
            self._reinitialize(reinit)
        wanted = [c for c in _still_pending(list(self._indices)) if self._group_of(c) in groups]
        _adopt(wanted, self._from_factory(wanted))

    def _group_of(self, cell: Cell) -> Any:
        return self._made_by.get(cell) or ("large" if cell.size > _SMALL else "small")

    def _from_factory(self, cells: Sequence[Cell]) -> list[jax.Array]:
        indices, shardings = [self._indices[c] for c in cells], [ref_of(c).sharding for c in cells]
        return self._recipe.compute(indices, self._outer.__getitem__, shardings)

    def _has_changed(self, cell: Cell) -> bool:
        sources = self._made_by[cell].sources if cell in self._made_by else []
        return cell in self._overwritten or any(map(self._has_changed, sources))

    def _reinitialize(self, reinit: _Reinitializer) -> None:
        if not any(map(self._has_changed, reinit.sources)):
            return
        state: list[Any] = [held() for held in reinit.state]  # None where a cell was dropped.
        written: list[Any] = [held() for held in reinit.written]
        unfilled = set(_still_pending(_alive(reinit.written)))
        wanted = [i for i, cell in enumerate(written) if cell in unfilled]

        def value(i: int) -> jax.Array:
            if state[i] in unfilled:
                return self._from_factory([state[i]])[0]
            return refs.load(ref_of(state[i]))

        cells = [written[i] for i in wanted]
        _adopt(cells, reinit.recipe.compute(wanted, value, [ref_of(c).sharding for c in cells]))


def _alive(cells: Sequence[weakref.ref[Cell]]) -> list[Cell]:
    return [cell for held in cells if (cell := held()) is not None and is_valid(cell)]


def _still_pending(cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if is_valid(cell) and pending.is_pending(ref_of(cell))]


def _adopt(cells: Sequence[Cell], values: list[jax.Array]) -> None:
    for ref in map(ref_of, reversed(cells)):
        value = refs.copy_for(ref, values.pop())  # Two results may be one array.
        if pending.is_pending(ref):
            internals.hold(ref, value)
