"""Runs one operation of a `shard_map` on all its devices, so that collectives need no rule.

Between operations, a value has a leading axis for each axis of the mesh.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from cellax.private_jax import internals
from cellax.program.rules import Function
from cellax.runtime.cache import RecentCache

_recent = RecentCache[Callable[..., Any]](512)


class Devices:
    def __init__(self, eqn: JaxprEqn) -> None:
        self._mesh, manual = eqn.params["mesh"], eqn.params["newly_manual_axes"]
        self.axes = [axis for axis in self._mesh.axis_names if axis in manual]
        self._each = jax.P(*self.axes)
        self._check_vma = eqn.params["check_vma"]

    def enter(self, spec: jax.P, arrays: Sequence[Any]) -> list[jax.Array]:
        return self._mapped(("enter", spec), self._with_lead, spec, self._each)(*arrays)

    def leave(self, spec: jax.P, arrays: Sequence[Any]) -> list[jax.Array]:
        return self._mapped(("leave", spec), self._without_lead, self._each, spec)(*arrays)

    def run(self, eqn: JaxprEqn, fn: Function, arrays: Sequence[Any]) -> list[jax.Array]:
        """`fn` is what the equation does on one device."""
        if internals.primitive_name(eqn) == "pvary":  # Every value is typed as varying already.
            return list(arrays)
        key: Hashable = (internals.primitive_name(eqn), *eqn.params.items())
        try:
            hash(key)
        except TypeError:
            key = id(eqn)  # `fn` keeps it alive.

        def body(*arrays: Any) -> list[Any]:
            return self._with_lead(*fn(self._without_lead(*arrays)))

        return self._mapped(key, body, self._each, self._each, self._check_vma)(*arrays)

    def _with_lead(self, *arrays: Any) -> list[Any]:
        return [jax.lax.expand_dims(x, range(len(self.axes))) for x in arrays]

    def _without_lead(self, *arrays: Any) -> list[Any]:
        return [jax.lax.squeeze(x, range(len(self.axes))) for x in arrays]

    def _mapped(
        self, key: Hashable, body: Any, given: jax.P, returned: jax.P, check: bool = False
    ) -> Callable[..., Any]:
        key = key, self._mesh, self._each, check
        if (compiled := _recent.find(key)) is None:
            options: Any = {"mesh": self._mesh, "axis_names": set(self.axes), "check_vma": check}
            compiled = jax.jit(jax.shard_map(body, in_specs=given, out_specs=returned, **options))
            _recent.keep(key, compiled)
        return compiled
