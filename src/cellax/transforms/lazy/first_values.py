"""The first values of lazy cells: programs for them, which run only as far as a use needs."""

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
from cellax.base.placement import Sharding
from cellax.base.types import Arrays
from cellax.core import pending, refs, scope
from cellax.core.cell import Cell
from cellax.core.protocol import cell_of, is_valid, ref_of
from cellax.private_jax import internals
from cellax.program.discharge import discharge
from cellax.program.trace import Program

_SMALL = 1024  # Entries. To look at a counter or draw a key should not draw all the weights.


class Recipe:
    """A program with no refs in it. Its results are its outputs, then the state that it writes."""

    def __init__(self, program: Program, mesh: jax.sharding.Mesh | None) -> None:
        self._jaxpr, self._written, self._mesh = program.jaxpr, program.written, mesh
        self._consts, self._x64 = list(map(_own_copy, program.consts)), jax.enable_x64.value
        self._state_count = len(program.refs)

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
        self, wanted: Sequence[int], state: Callable[[int], jax.Array], places: Sequence[Sharding]
    ) -> list[jax.Array]:
        """The results with these rising numbers. `state(i)` is asked only for what they need."""
        if not wanted:
            return []
        jaxpr, used = self._pruned(wanted)
        count = self._state_count
        consts = [*self._consts, *self._pure.consts]
        inputs = [state(i) if i < count else consts[i - count] for i in used]

        def first_values(inputs: Arrays) -> list[jax.Array]:
            return jax.core.eval_jaxpr(jaxpr, (), *inputs)

        with self._settings():
            if all(place.num_devices == 1 for place in places):
                # One operation at a time, like the factory: nothing large to compile.
                return first_values(inputs)
            # On automatic axes, XLA works out from the results how to split all that leads to them.
            if self._mesh is None:
                places = [placement.automatic(place) for place in places]
                everywhere = placement.everywhere(places[0])
                inputs = [placement.put(x, everywhere) for x in inputs]
            return jax.jit(first_values, out_shardings=list(places))(inputs)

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
class _Restart:
    """How an optimiser or a slow copy is made from its parameters as they are."""

    recipe: Recipe
    state: list[weakref.ref[Cell]]
    written: list[weakref.ref[Cell]]
    sources: list[weakref.ref[Cell]]


class FirstValues:
    """The origin of the cells that one factory made. It keeps none of them alive."""

    def __init__(self, recipe: Recipe, cells: Sequence[Cell], outer: dict[int, jax.Array]) -> None:
        """`cells` get the recipe's first results, which need the `outer` state as it was."""
        self._recipe, self._outer = recipe, outer
        self._numbers = weakref.WeakKeyDictionary({cell: i for i, cell in enumerate(cells)})
        self._made_by = weakref.WeakKeyDictionary[Cell, _Restart]()
        self._followers = weakref.WeakKeyDictionary[Cell, list[_Restart]]()
        self._given = weakref.WeakSet[Cell]()  # Those whose value is not the factory's.
        self._lock = threading.RLock()

    def add_restart(
        self, program: Program, sources: Sequence[Cell], mesh: jax.sharding.Mesh | None
    ) -> None:
        state = [cell for ref in program.refs if (cell := cell_of(ref)) is not None]
        written = [state[i] for i in program.written]
        parts = (list(map(weakref.ref, cells)) for cells in (state, written, sources))
        restart = _Restart(Recipe(program, mesh), *parts)
        self._made_by.update(dict.fromkeys(written, restart))
        for source in dict.fromkeys(sources):
            self._followers.setdefault(source, []).append(restart)

    def fill(self, targets: list[jax.Ref]) -> None:
        with self._filling():
            self._fill([cell for ref in targets if (cell := cell_of(ref)) is not None])

    def before_write(self, ref: jax.Ref, *, is_loading: bool) -> None:
        if (cell := cell_of(ref)) not in self._followers or cell is None:
            return
        if is_loading or pending.is_pending(ref):
            self._given.add(cell)
            return
        with self._filling():
            self._fill(
                [c for restart in self._followers.get(cell, ()) for c in _alive(restart.written)]
            )
            self._followers.pop(cell, None)

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        with self._lock, internals.outside_traces(), scope.outside():
            yield

    def _fill(self, cells: Sequence[Cell]) -> None:
        # Like cells come together, since each pass goes through the whole program.
        groups = {self._group_of(cell) for cell in _lacking(cells)}
        for restart in groups - {True, False}:
            self._restart(restart)
        wanted = [cell for cell in _lacking(list(self._numbers)) if self._group_of(cell) in groups]
        _adopt(wanted, self._from_factory(wanted))

    def _group_of(self, cell: Cell) -> Any:
        return self._made_by.get(cell) or cell.size > _SMALL

    def _from_factory(self, cells: Sequence[Cell]) -> list[jax.Array]:
        numbers, places = [self._numbers[c] for c in cells], [ref_of(c).sharding for c in cells]
        return self._recipe.compute(numbers, self._outer.__getitem__, places)

    def _has_changed(self, cell: Cell) -> bool:
        sources = _alive(self._made_by[cell].sources) if cell in self._made_by else []
        return cell in self._given or any(map(self._has_changed, sources))

    def _restart(self, restart: _Restart) -> None:
        state, written = _alive(restart.state), _alive(restart.written)
        if len(state) < len(restart.state) or not any(
            map(self._has_changed, _alive(restart.sources))
        ):
            return
        lacking = set(_lacking(written))
        wanted = [i for i, cell in enumerate(written) if cell in lacking]

        def value(i: int) -> jax.Array:
            if state[i] in lacking:
                return self._from_factory([state[i]])[0]
            return refs.load(ref_of(state[i]))

        cells = [written[i] for i in wanted]
        _adopt(cells, restart.recipe.compute(wanted, value, [ref_of(c).sharding for c in cells]))


def _alive(cells: Sequence[weakref.ref[Cell]]) -> list[Cell]:
    return [cell for held in cells if (cell := held()) is not None and is_valid(cell)]


def _lacking(cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if is_valid(cell) and pending.is_pending(ref_of(cell))]


def _adopt(cells: Sequence[Cell], values: list[jax.Array]) -> None:
    for ref in map(ref_of, reversed(cells)):
        value = refs.copy_for(ref, values.pop())  # Two results may be one array.
        if pending.is_pending(ref):
            internals.hold(ref, value)
