"""A program as a jitted function of its cells' buffers, compiled once for all equal programs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from cellax.base import numerics
from cellax.base.types import Arrays, Aval
from cellax.core import refs
from cellax.private_jax import internals
from cellax.private_jax.direct_call import DirectCall
from cellax.program.effects import refuse_cells_in_callbacks
from cellax.program.trace import Program
from cellax.runtime.cache import ProgramCache
from cellax.runtime.compiler_options import options_for
from cellax.runtime.host_memory import discharge_on_device


class Calls(NamedTuple):
    """Two ways to call one function, and what is known of it."""

    jitted: jax.stages.Wrapped
    direct: DirectCall | None
    has_callbacks: bool
    compiled: jax.stages.Compiled


_shared = ProgramCache[Calls](256)


def temporary_bytes(program: Program, arrays: Arrays) -> int:
    """XLA's figure for the scratch memory of the program, run in place. Runs nothing."""
    jitted = jit_on_buffers(program, donate=True)
    traced = jitted.trace(*_buffer_types(program), *program.consts, *arrays)
    analysis: Any = internals.lower(traced).compile().memory_analysis()
    return analysis.temp_size_in_bytes


def _buffer_types(program: Program) -> list[jax.ShapeDtypeStruct]:
    """We lower for types and not for buffers, since another thread may donate those meanwhile."""
    for ref in program.refs:
        refs.check_width(ref)
    buffers = map(getattr, *refs.slots_of(program.refs))
    return [jax.ShapeDtypeStruct(b.shape, b.dtype, sharding=b.sharding) for b in buffers]


def output_order(program: Program) -> list[int]:
    """The written refs, small ones first: XLA's CPU runtime then keeps its threads busier."""
    return sorted(program.written, key=lambda i: program.refs[i].size)


def consts_of(program: Program) -> list[jax.Array]:
    return [
        c if isinstance(c, jax.Array) else jax.device_put(np.array(c, jax.typeof(c).dtype))
        for c in program.consts
    ]


def jit_on_buffers(
    program: Program, donate: bool, compiler_options: Mapping[str, Any] | None = None
) -> jax.stages.Wrapped:
    shardings = [buffer.sharding for buffer in _buffer_types(program)]
    written = output_order(program)
    # No closure over the program: a shared executable must not keep one model's refs alive.
    flat: Any = functools.partial(_run_on_buffers, program.jaxpr, len(shardings), written)
    flat.__name__ = program.name
    out_shardings = [shardings[i] for i in written] + [None] * len(program.output_types)
    options: dict[str, Any] = {"out_shardings": out_shardings}
    if _on_one_device(shardings):
        # Else a result that is fed back in, now committed to the device, would compile again.
        others = program.jaxpr.in_avals[len(shardings) :]
        options["in_shardings"] = (*shardings, *(_input_sharding(shardings[0], a) for a in others))
    donated = program.written if donate and not internals.checks_values() else ()
    options["compiler_options"] = options_for(program.jaxpr, compiler_options)
    # An input that is only overwritten must stay, to donate its buffer and its devices.
    return jax.jit(flat, donate_argnums=donated, keep_unused=True, **options)


def _input_sharding(cell: jax.sharding.Sharding, aval: Aval) -> jax.sharding.Sharding | None:
    """Puts an input on the cells' one device, unless its type has a sharding or memory space."""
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
    outputs, last = discharge_on_device(jaxpr, state, inputs[state_count:])
    # A direct call trusts the layouts of cells. This copy is free, and ends a layout constraint.
    new = [last[i] if _is_on_host(last[i]) else last[i].copy() for i in written]
    return [*(jax.random.key_data(x) if numerics.is_key(x.dtype) else x for x in new), *outputs]


def _is_on_host(value: jax.Array) -> bool:
    return jax.typeof(value).memory_space == jax.memory.Space.Host


class Lowering:
    """`jitted`, lowered for the program's cells and for these arrays or their types."""

    def __init__(self, program: Program, jitted: jax.stages.Wrapped, arrays: Sequence[Any]) -> None:
        buffers = _buffer_types(program)
        self._jitted, self._shardings = jitted, tuple(buffer.sharding for buffer in buffers)
        self._traced = jitted.trace(*buffers, *consts_of(program), *arrays)
        self.lowered = internals.lower(self._traced)
        if internals.has_callbacks(self.lowered):
            refuse_cells_in_callbacks(self._traced.jaxpr.jaxpr)

    def compile(self) -> Calls:
        """Compiles the function, or reuses the executable of one with the same lowered program."""
        traced, lowered = self._traced, self.lowered
        if not internals.text_tells_all(lowered):
            # Compile now and not in the first call, which holds a lock and defers signals.
            return Calls(self._jitted, None, internals.has_callbacks(lowered), lowered.compile())
        # The text has neither devices, nor weak types, nor what tells keys from their bits.
        types = tuple(traced.jaxpr.in_avals), tuple(traced.jaxpr.out_avals)
        shardings = self._shardings, internals.inner_shardings(traced, lowered)
        settings = internals.call_settings(), internals.compiler_options(lowered)
        return _shared.get(lowered, (shardings, types, settings), self._compile_anew)

    def _compile_anew(self) -> Calls:
        compiled = self.lowered.compile()
        direct = DirectCall.of(self._traced, compiled) if _on_one_device(self._shardings) else None
        return Calls(self._jitted, direct, False, compiled)


def _on_one_device(shardings: Sequence[jax.sharding.Sharding]) -> bool:
    """Whether calls can take the shortcuts for one device. One that only compiles has no calls."""
    is_one = len(set(shardings)) == 1 and shardings[0].num_devices == 1
    return is_one and not internals.only_compiles(shardings[0])
