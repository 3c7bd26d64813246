"""Computes a lazy cell's first value when it is needed, from a pruned trace of its factory."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from cellax.base import placement
from cellax.base.types import Arrays
from cellax.core import pending, refs, scope
from cellax.core.cell import Cell
from cellax.core.protocol import cell_of, describe, is_valid, ref_of
from cellax.private_jax import internals
from cellax.program.discharge import discharge
from cellax.program.trace import Program

# Cells of up to so many entries are filled apart, so that reading a key initialises no weights.
_SMALL = 1024


class Recipe:
    """A traced program that keeps no cell alive. It returns its outputs, then the written state."""

    def __init__(self, program: Program, mesh: jax.sharding.Mesh | None) -> None:
        self._jaxpr, self._written, self._mesh = program.jaxpr, program.written, mesh
        self._consts = list(map(_own_copy, program.consts))
        self._state_count, self._x64 = len(program.refs), jax.enable_x64.value

    @functools.cached_property
    def _pure(self) -> ClosedJaxpr:
        def pure(state: Arrays, consts: Arrays) -> list[jax.Array]:
            outputs, last = discharge(self._jaxpr, state, consts)
            return [*outputs, *(last[i] for i in self._written)]

        types, count = self._jaxpr.in_avals, self._state_count
        with self._settings():
            return jax.make_jaxpr(pure)([ref.inner_aval for ref in types[:count]], types[count:])

    def needed_state(self, wanted: Sequence[int]) -> list[int]:
        return [i for i in self._pruned(wanted)[1] if i < self._state_count]

    def compute(
        self, wanted: Sequence[int], state: Callable[[int], jax.Array], shardings: list[Any]
    ) -> list[jax.Array]:
        """The results at the sorted indices `wanted`. It calls `state(i)` only if they need it.

        A sharding of None leaves a result on the default device.
        """
        if not wanted:
            return []
        jaxpr, used = self._pruned(wanted)
        count = self._state_count
        consts = [*self._consts, *self._pure.consts]
        inputs = [state(i) if i < count else consts[i - count] for i in used]

        def first_values(inputs: Arrays) -> list[jax.Array]:
            return jax.core.eval_jaxpr(jaxpr, (), *inputs)

        with self._settings():
            if all(sharding is None or sharding.num_devices == 1 for sharding in shardings):
                # One operation at a time, like the factory: nothing large to compile.
                return first_values(inputs)
            # On automatic axes, XLA infers the intermediate shardings from those of the results.
            if self._mesh is None:
                shardings = [placement.automatic(sharding) for sharding in shardings]
                everywhere = placement.everywhere(shardings[0])
                inputs = [placement.put(x, everywhere) for x in inputs]
            return jax.jit(first_values, out_shardings=shardings)(inputs)

    def _pruned(self, wanted: Sequence[int]) -> tuple[Jaxpr, list[int]]:
        chosen = set(wanted)
        is_wanted = [i in chosen for i in range(len(self._pure.out_avals))]
        opened = internals.with_inputs(
            self._pure, [*self._pure.jaxpr.invars, *self._pure.jaxpr.constvars]
        )
        jaxpr, is_used = dce_jaxpr(opened.jaxpr, is_wanted)
        return jaxpr, [i for i, used in enumerate(is_used) if used]

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with jax.set_mesh(self._mesh), jax.enable_x64(self._x64), jax.transfer_guard("allow"):
            yield


def _own_copy(const: jax.Array) -> jax.Array:
    return const if isinstance(const, jax.Array) else np.array(const, jax.typeof(const).dtype)


@dataclasses.dataclass(eq=False)
class _Reinitializer:
    """Makes an optimiser's state or a slow copy anew from `sources`, after those were loaded."""

    recipe: Recipe
    state: list[weakref.ref[Cell]]
    written: list[weakref.ref[Cell]]
    sources: list[weakref.ref[Cell]]


class FirstValues:
    """Fills the cells that one factory made, when they are first used. It keeps none alive."""

    def __init__(self, recipe: Recipe, cells: Sequence[Cell], outer: dict[int, jax.Array]) -> None:
        """`cells` get the first results. `outer` has the values that the factory read, by index."""
        self._recipe, self._outer = recipe, outer
        self._indices = weakref.WeakKeyDictionary({cell: i for i, cell in enumerate(cells)})
        self._made_by = weakref.WeakKeyDictionary[Cell, _Reinitializer]()
        self._followers = weakref.WeakKeyDictionary[Cell, list[_Reinitializer]]()
        self._overwritten = weakref.WeakSet[Cell]()  # Those whose value is not the factory's.
        self._lock = threading.RLock()

    def add_reinitializer(
        self, program: Program, sources: Sequence[Cell], mesh: jax.sharding.Mesh | None
    ) -> None:
        state = [cell for ref in program.refs if (cell := cell_of(ref)) is not None]
        written = [state[i] for i in program.written]
        parts = (list(map(weakref.ref, cells)) for cells in (state, written, sources))
        reinit = _Reinitializer(Recipe(program, mesh), *parts)
        self._made_by.update(dict.fromkeys(written, reinit))
        for source in dict.fromkeys(sources):
            self._followers.setdefault(source, []).append(reinit)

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
        if is_loading or pending.is_pending(ref):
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
        sources = _alive(self._made_by[cell].sources) if cell in self._made_by else []
        return cell in self._overwritten or any(map(self._has_changed, sources))

    def _reinitialize(self, reinit: _Reinitializer) -> None:
        state, written = _alive(reinit.state), _alive(reinit.written)
        is_stale = any(map(self._has_changed, _alive(reinit.sources)))
        if len(state) < len(reinit.state) or not is_stale:
            return
        unfilled = set(_still_pending(written))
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
