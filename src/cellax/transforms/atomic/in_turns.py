"""The default verdict for cells in host memory, which must not all come to the device at once.

They are fetched twice, to be checked and to be updated, and each time a few after the other.
"""

from collections.abc import Callable, Container, Mapping

import jax

from cellax.base.types import Arrays
from cellax.runtime.host_memory import barrier_on_host
from cellax.transforms.atomic.deferring import Deferred


class InTurns:
    """`late` has, for a cell's index in the `state`, that of its new value in `deferred`."""

    def __init__(
        self, deferred: Deferred, state: Arrays, late: Mapping[int, int], on_host: set[int]
    ) -> None:
        self._deferred, self._state, self._late, self._on_host = deferred, state, late, on_host
        by_id = {id(state[i]): i for i in on_host}
        # A weight's new value needs its slots, so they all take their turn together.
        self._groups: list[set[int]] = []
        for i, n in late.items():
            group = {i, *(by_id[id(x)] for x in deferred.inputs_of(n) if id(x) in by_id)}
            if not group.isdisjoint(on_host):
                group = group.union(*(other for other in self._groups if other & group))
                self._groups = [*(other for other in self._groups if not other & group), group]

    def map(
        self,
        fn: Callable[[int, jax.Array, jax.Array], jax.Array],
        wanted: Container[int],
        after: jax.Array | None = None,
    ) -> dict[int, jax.Array]:
        """`fn(index, old, new)` for each wanted cell whose new value needs the host.

        Given `after`, the turns wait for it, and the results are values for the cells.
        """
        results: dict[int, jax.Array] = {}
        previous: list[int] = []
        for group in map(sorted, self._groups):
            fetched = [i for i in group if i in self._on_host]
            arrays = [*(self._state[i] for i in fetched), *(results[i] for i in previous)]
            goes_back = [after is not None and i in self._on_host for i in previous]
            # The barrier ends the previous turn before this one's cells are fetched.
            passed = barrier_on_host(arrays, [True] * len(fetched) + goes_back, after)
            old = dict(zip(fetched, passed, strict=False))
            results.update(zip(previous, passed[len(fetched) :], strict=False))
            previous = [i for i in group if i in wanted and i in self._late]
            others = {id(self._state[i]): x for i, x in old.items()}
            new = self._deferred.late([self._late[i] for i in previous], others)
            for i, x in zip(previous, new, strict=True):
                results[i] = fn(i, old.get(i, self._state[i]), x)
        return results
