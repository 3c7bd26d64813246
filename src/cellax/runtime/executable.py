"""Runs a program on the cells' own buffers, in place."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from cellax.core import numerics, refs
from cellax.core.locks import call_locked, exhaust, lock
from cellax.core.protocol import describe
from cellax.core.types import Arrays, Aval
from cellax.private_jax import internals
from cellax.private_jax.direct_call import DirectCall
from cellax.program.discharge import discharge
from cellax.program.effects import refuse_cells_in_callbacks
from cellax.program.trace import Program
from cellax.runtime.cache import ProgramCache


class _Calls(NamedTuple):
    """Two ways to call one function."""

    jitted: jax.stages.Wrapped
    direct: DirectCall | None = None
    has_callbacks: bool = False


_shared = ProgramCache[_Calls](256)


class Executable:
    """A program bound to its refs' buffers. A call returns the output arrays."""

    def __init__(self, program: Program, arrays: Arrays, *, donate: bool) -> None:
        self._held, self._ids = program.refs, frozenset(map(id, program.refs))
        self._consts = [c if isinstance(c, jax.Array) else _on_device(c) for c in program.consts]
        self._sources = refs.slots_of(program.refs)
        self._targets = refs.slots_of(program.refs[i] for i in _output_order(program))
        donate = donate and not internals.checks_values()
        try:
            inputs = (*_buffer_types(program), *self._consts, *arrays)
            calls = _compiled(_jit(program, donate), inputs, len(self._held))
        except Exception as error:
            self._explain(error)
            raise
        self._jitted, self._direct, self._has_callbacks = calls
        if self._direct and not self._direct.fits(self._consts, len(self._held)):
            self._direct = None
        self._first_array = len(self._held) + len(self._consts)

    def __call__(self, arrays: Arrays) -> list[jax.Array]:
        try:
            if self._direct and self._direct.fits(arrays, self._first_array):
                return call_locked(self._ids, self._run_directly, arrays)
            with lock(self._ids):
                results = self._jitted(*self._inputs(arrays))
                if self._has_callbacks:
                    # Else the next holder of these cells may wait for a callback that waits for it.
                    jax.block_until_ready(results)
                return self._commit(iter([results]))
        except Exception as error:
            self._explain(error)
            raise

    def _run_directly(self, arrays: Arrays) -> list[jax.Array]:
        direct: Any = self._direct
        return self._commit(
            map(direct.finish, map(direct.start, map(list, [self._inputs(arrays)])))
        )

    def _inputs(self, arrays: Arrays) -> Iterator[jax.Array]:
        return itertools.chain(map(getattr, *self._sources), self._consts, arrays)

    def _commit(self, call: Iterator[list[jax.Array]]) -> list[jax.Array]:
        """The call is lazy, so it and the commit are one C function, which no signal splits."""
        results = itertools.chain.from_iterable(call)
        exhaust(map(setattr, *self._targets, results))
        return list(results)

    def _explain(self, error: Exception) -> None:
        gone = [describe(ref) for ref in self._held if internals.held_array(ref).is_deleted()]
        if gone:
            error.add_note(f"These cells have no value: {', '.join(gone)}. {refs.LOST_REMEDY}")
        elif self._held and isinstance(error, ValueError) and "device" in str(error):
            places = {frozenset(ref.sharding.device_set): ref for ref in reversed(self._held)}
            where = ", and ".join(
                f"{describe(ref)} is on {ref.sharding}" for ref in places.values()
            )
            error.add_note(
                f"A step's cells and arguments must be on the same devices, but {where}. Move "
                "the cells with cx.shard, or create them under jax.set_mesh(mesh)."
            )


def temporary_bytes(program: Program, arrays: Arrays) -> int:
    """XLA's figure for the scratch memory of the program, run in place. Runs nothing."""
    traced = _jit(program, donate=True).trace(*_buffer_types(program), *program.consts, *arrays)
    analysis: Any = internals.lower(traced).compile().memory_analysis()
    return analysis.temp_size_in_bytes


def _buffer_types(program: Program) -> list[jax.ShapeDtypeStruct]:
    """Not the buffers themselves, which another thread may donate meanwhile."""
    buffers = map(getattr, *refs.slots_of(program.refs))
    return [jax.ShapeDtypeStruct(b.shape, b.dtype, sharding=b.sharding) for b in buffers]


def _output_order(program: Program) -> list[int]:
    """The written refs, small ones first: XLA's CPU runtime then keeps its threads busier."""
    return sorted(program.written, key=lambda i: program.refs[i].size)


def _on_device(const: ArrayLike) -> jax.Array:
    return jax.device_put(np.array(const, jax.typeof(const).dtype))


def _jit(program: Program, donate: bool) -> jax.stages.Wrapped:
    shardings = [buffer.sharding for buffer in _buffer_types(program)]
    written = _output_order(program)
    # No closure over the program: a shared executable must not keep one model's refs alive.
    flat: Any = functools.partial(_run_on_buffers, program.jaxpr, len(shardings), written)
    flat.__name__ = program.name
    options: dict[str, Any] = {
        "out_shardings": [shardings[i] for i in written] + [None] * len(program.output_types)
    }
    if _on_one_device(shardings):
        # Else a result that is fed back in, now committed to the device, would compile again.
        others = program.jaxpr.in_avals[len(shardings) :]
        options["in_shardings"] = (*shardings, *(_beside(shardings[0], a) for a in others))
    # An input that is only overwritten must stay, to donate its buffer and its devices.
    return jax.jit(
        flat, donate_argnums=program.written if donate else (), keep_unused=True, **options
    )


def _beside(cell: jax.sharding.Sharding, aval: Aval) -> jax.sharding.Sharding | None:
    """The place on a cell's one device for an input, unless its type says how it lies."""
    if aval.memory_space != jax.memory.Space.Device or any(aval.sharding.spec):
        return None
    whole = cell.update(spec=jax.P()) if isinstance(cell, jax.NamedSharding) else cell
    return whole.with_memory_kind("device")


def _run_on_buffers(
    jaxpr: ClosedJaxpr, state_count: int, written: list[int], *inputs: jax.Array
) -> list[jax.Array]:
    """Keys travel as their bits, which C++ dispatch handles without calling back into Python."""
    state = [
        jax.random.wrap_key_data(bits, dtype=aval.dtype) if numerics.is_key(aval.dtype) else bits
        for bits, aval in zip(inputs[:state_count], jaxpr.in_avals, strict=False)
    ]
    outputs, last = discharge(jaxpr, state, inputs[state_count:])
    new = [_as_cell(last[i], jaxpr.in_avals[i].inner_aval) for i in written]
    return [*(jax.random.key_data(x) if numerics.is_key(x.dtype) else x for x in new), *outputs]


def _as_cell(value: jax.Array, cell: Aval) -> jax.Array:
    """`value` in the cell's memory and layout, which a direct call takes on trust."""
    if jax.typeof(value).memory_space != cell.memory_space:
        return jax.device_put(value, cell.memory_space)
    return value.copy()  # Free, and ends a layout constraint.


def _compiled(jitted: jax.stages.Wrapped, inputs: Sequence[Any], state_count: int) -> _Calls:
    """For the function, or for an earlier one that has the same lowered program."""
    traced = jitted.trace(*inputs)
    lowered = internals.lower(traced)
    shardings = tuple(buffer.sharding for buffer in inputs[:state_count])
    if has_callbacks := internals.has_callbacks(lowered):
        refuse_cells_in_callbacks(traced.jaxpr.jaxpr)
    if not internals.text_tells_all(lowered):
        lowered.compile()  # Now, while no thread waits for us and signals are not put off.
        return _Calls(jitted, None, has_callbacks)

    def compile_it() -> _Calls:
        compiled = lowered.compile()
        return _Calls(
            jitted, DirectCall.of(traced, compiled) if _on_one_device(shardings) else None
        )

    # The text has neither devices, nor weak types, nor what tells keys from their bits.
    types = tuple(traced.jaxpr.in_avals), tuple(traced.jaxpr.out_avals)
    places = shardings, internals.inner_places(traced, lowered)
    return _shared.get(lowered, (places, types, internals.call_settings()), compile_it)


def _on_one_device(shardings: Sequence[jax.sharding.Sharding]) -> bool:
    return len(set(shardings)) == 1 and shardings[0].num_devices == 1
