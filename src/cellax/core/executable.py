"""Runs a program on the cells' own buffers, in place, through JAX's C++ dispatch."""

import collections
import functools
import hashlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cellax.core import discharge, numerics, private_jax, refs
from cellax.core.boundary import Arrays, Program
from cellax.core.refs import describe
from cellax.core.turns import Turn, exhaust

_SHARED_PROGRAMS = 256
_LONGEST_SHARED_TEXT = 2**24  # Longer means large constants, which sharing would keep alive.
_shared: collections.OrderedDict[Any, Any] = collections.OrderedDict()


class Executable:
    """A program bound to its refs' buffers. A call returns the output arrays."""

    def __init__(self, program: Program, arrays: Arrays, *, donate: bool) -> None:
        self._held, self._ids = program.refs, frozenset(map(id, program.refs))
        self._consts = [c if isinstance(c, jax.Array) else _on_device(c) for c in program.consts]
        self._sources = refs.slots_of(program.refs)
        self._targets = refs.slots_of(program.refs[i] for i in _output_order(program))
        donate = donate and not private_jax.checks_values()
        try:
            inputs = (*_buffer_types(program), *self._consts, *arrays)
            self._run = _compiled(_jit(program, donate), inputs, len(program.refs))
        except Exception as error:
            self._explain(error)
            raise

    def __call__(self, arrays: Arrays) -> list[Any]:
        with Turn(self._ids):
            inputs = (*map(getattr, *self._sources), *self._consts, *arrays)
            # Lazy, so that the call and the commit are one C function, which no signal can split.
            results = itertools.chain.from_iterable(itertools.starmap(self._run, (inputs,)))
            try:
                exhaust(map(setattr, *self._targets, results))
                return list(results)
            except Exception as error:
                self._explain(error)
                raise

    def _explain(self, error: Exception) -> None:
        gone = [describe(ref) for ref in self._held if private_jax.held_array(ref).is_deleted()]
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
    lowered = _jit(program, donate=True).lower(*_buffer_types(program), *program.consts, *arrays)
    return lowered.compile().memory_analysis().temp_size_in_bytes


def _buffer_types(program: Program) -> list[Any]:
    """Not the buffers themselves, which another thread may donate meanwhile."""
    buffers = map(getattr, *refs.slots_of(program.refs))
    return [jax.ShapeDtypeStruct(b.shape, b.dtype, sharding=b.sharding) for b in buffers]


def _output_order(program: Program) -> list[int]:
    """The written refs, small ones first: XLA's CPU runtime then keeps its threads busier."""
    return sorted(program.written, key=lambda i: program.refs[i].size)


def _on_device(const: Any) -> jax.Array:
    return jax.device_put(np.array(const, jax.typeof(const).dtype))


def _jit(program: Program, donate: bool) -> Any:
    shardings = [buffer.sharding for buffer in _buffer_types(program)]
    written = _output_order(program)
    # No closure over the program: a shared executable must not keep one model's refs alive.
    flat: Any = functools.partial(_run_on_buffers, program.jaxpr, len(shardings), written)
    flat.__name__ = program.name
    options: dict[str, Any] = {
        "out_shardings": [shardings[i] for i in written] + [None] * len(program.output_types)
    }
    if len(set(shardings)) == 1 and shardings[0].num_devices == 1:
        # Else a result that is fed back in, now committed to the device, would compile again.
        options = {"in_shardings": shardings[0], "out_shardings": shardings[0]}
    # An input that is only overwritten must stay, to lend its buffer and its devices.
    return jax.jit(
        flat, donate_argnums=program.written if donate else (), keep_unused=True, **options
    )


def _run_on_buffers(jaxpr: Any, state_count: int, written: list[int], *inputs: Any) -> list[Any]:
    """Keys travel as their bits, which C++ dispatch handles without calling back into Python."""
    state = [
        jax.random.wrap_key_data(bits, dtype=aval.dtype) if numerics.is_key(aval.dtype) else bits
        for bits, aval in zip(inputs[:state_count], jaxpr.in_avals, strict=False)
    ]
    outputs, last = discharge.run(jaxpr, state, inputs[state_count:])
    new = [last[i] for i in written]
    return [*(jax.random.key_data(x) if numerics.is_key(x.dtype) else x for x in new), *outputs]


def _compiled(jitted: Any, inputs: Arrays, state_count: int) -> Callable[..., list[Any]]:
    """An earlier jitted function with the same lowered program if there is one, else this."""
    traced = jitted.trace(*inputs)
    lowered, key = traced.lower(), None
    if (
        private_jax.text_tells_all(lowered)
        and len(text := lowered.as_text()) < _LONGEST_SHARED_TEXT
    ):
        key = (
            hashlib.sha256(text.encode()).digest(),
            # The text has neither devices, nor weak types, nor what tells keys from their bits.
            tuple(buffer.sharding for buffer in inputs[:state_count]),
            tuple(traced.jaxpr.in_avals),
            tuple(traced.jaxpr.out_avals),
            private_jax.trace_settings(),
        )
    earlier = _shared.pop(key, None)
    if earlier is None:
        lowered.compile()  # Now, while no thread waits for us and Ctrl-C is not put off.
    if key is not None:
        _shared[key] = earlier or jitted
        if len(_shared) > _SHARED_PROGRAMS:
            _shared.popitem(last=False)
    return earlier or jitted
