"""Runs a program on the cells' own buffers, in place."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax

from cellax.base.locks import call_locked, exhaust, lock
from cellax.base.types import Arrays
from cellax.core import pending, refs
from cellax.core.protocol import describe
from cellax.private_jax import internals
from cellax.program.trace import Program
from cellax.runtime.lowering import Calls, Lowering, consts_of, output_order


class Executable:
    """A program bound to its refs' buffers. A call returns the output arrays."""

    def __init__(
        self, program: Program, function: jax.stages.Wrapped | Calls, arrays: Arrays
    ) -> None:
        pending.before_use(program.refs)
        pending.before_write(program.refs[i] for i in program.written)
        self._held, self._ids = program.refs, frozenset(map(id, program.refs))
        self._consts = consts_of(program)
        self._sources = refs.slots_of(program.refs)
        self._targets = refs.slots_of(program.refs[i] for i in output_order(program))
        try:
            if not isinstance(function, Calls):
                function = Lowering(program, function, arrays).compile()
        except Exception as error:
            self._explain(error)
            raise
        self.calls = function
        self._jitted, self._direct, self._has_callbacks = function[:3]
        fitted = self._direct.fitted(self._consts, len(self._held)) if self._direct else None
        self._direct, self._fitted_consts = None if fitted is None else self._direct, fitted or []
        self._first_array = len(self._held) + len(self._consts)

    def __call__(self, arrays: Arrays) -> list[jax.Array]:
        try:
            direct = self._direct
            fitted = None if direct is None else direct.fitted(arrays, self._first_array)
            if fitted is not None:
                return call_locked(self._ids, self._run_directly, self._fitted_consts + fitted)
            with lock(self._ids):
                results = self._jitted(*self._inputs([*self._consts, *arrays]))
                if self._has_callbacks:
                    # Keep the lock, or a callback and the next user of these cells could deadlock.
                    jax.block_until_ready(results)
                return self._commit(iter([results]))
        except Exception as error:
            self._explain(error)
            raise

    def _run_directly(self, arrays: Arrays) -> list[jax.Array]:
        direct: Any = self._direct
        call = map(direct.finish, map(direct.start, map(list, [self._inputs(arrays)])))
        return self._commit(call)

    def _inputs(self, arrays: Arrays) -> Iterator[jax.Array]:
        return itertools.chain(map(getattr, *self._sources), arrays)

    def _commit(self, call: Iterator[list[jax.Array]]) -> list[jax.Array]:
        """Runs the lazy `call` and stores its results in one C call, which no signal can split."""
        results = itertools.chain.from_iterable(call)
        exhaust(map(setattr, *self._targets, results))
        return list(results)

    def _explain(self, error: Exception) -> None:
        gone = [describe(ref) for ref in self._held if internals.held_array(ref).is_deleted()]
        if gone:
            error.add_note(f"These cells have no value: {', '.join(gone)}. {refs.LOST_REMEDY}")
        elif self._held and isinstance(error, ValueError) and "device" in str(error):
            by_devices = {frozenset(ref.sharding.device_set): ref for ref in reversed(self._held)}
            where = ", and ".join(f"{describe(r)} is on {r.sharding}" for r in by_devices.values())
            error.add_note(
                f"A step's cells and arguments must be on the same devices, but {where}. Move "
                "the cells with cx.shard, or create them under jax.set_mesh(mesh)."
            )
