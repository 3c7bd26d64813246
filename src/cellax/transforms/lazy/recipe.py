"""A traced factory, from which any few results can be computed without the others."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from cellax.base import placement
from cellax.base.types import Arrays
from cellax.private_jax import internals
from cellax.program.discharge import discharged
from cellax.program.primitives import Role, holds
from cellax.program.trace import Program


class Recipe:
    """A traced program that keeps no cell alive. It returns its outputs, then the written state."""

    def __init__(self, program: Program, mesh: jax.sharding.Mesh | None) -> None:
        self._jaxpr, self._written, self._mesh = program.jaxpr, program.written, mesh
        self._consts = program.consts
        self._state_count, self._x64 = len(program.refs), jax.enable_x64.value

    @functools.cached_property
    def _pure(self) -> ClosedJaxpr:
        with self._settings():
            return discharged(self._jaxpr, self._state_count, self._written)

    def own_constants(self) -> None:
        """Copies the arrays that it closes over, which their owner may change or donate."""
        with jax.set_mesh(None):
            self._consts = list(map(_own_copy, self._consts))

    def run_callbacks(self, state: Callable[[int], jax.Array]) -> None:
        """Runs them now and keeps their results, or each later computation would repeat them."""
        if not any(map(_calls_back, self._jaxpr.jaxpr.eqns)):
            return
        whole, jaxpr = self._pure, self._pure.jaxpr
        consts = dict(zip(jaxpr.constvars, whole.consts, strict=True))
        results = [var for eqn in filter(_calls_back, jaxpr.eqns) for var in eqn.outvars]
        results = [var for var in results if not isinstance(var, DropVar)]
        self._pure = internals.with_equations(jaxpr, consts, jaxpr.eqns, results)
        values = self._evaluate(range(len(results)), state, [None] * len(results))
        consts |= zip(results, map(_own_copy, values), strict=True)
        others = [eqn for eqn in jaxpr.eqns if not _calls_back(eqn)]
        self._pure = internals.with_equations(jaxpr, consts, others, jaxpr.outvars)

    def needed_state(self, wanted: Sequence[int]) -> list[int]:
        return [i for i in self._pruned(wanted)[1] if i < self._state_count]

    def compute(
        self, wanted: Sequence[int], state: Callable[[int], jax.Array], shardings: list[Any]
    ) -> list[jax.Array]:
        """The results at the sorted indices `wanted`. It calls `state(i)` only if they need it.

        A sharding of None leaves a result on the default device.
        """
        return self._evaluate(wanted, state, shardings) if wanted else []

    def _evaluate(
        self, wanted: Sequence[int], state: Callable[[int], jax.Array], shardings: list[Any]
    ) -> list[jax.Array]:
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
    if not isinstance(const, jax.Array):
        return np.array(const, jax.typeof(const).dtype)
    with placement.keeping(const.dtype):
        return const.copy()


def _calls_back(eqn: JaxprEqn) -> bool:
    return holds(eqn, Role.CALLBACK)
