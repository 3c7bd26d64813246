"""Runs a program on the cells' own buffers, in place, through JAX's C++ dispatch."""

import collections
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cellax.core import discharge, private_jax, refs
from cellax.core.boundary import Arrays, Program
from cellax.core.cell import describe_ref

_SHARED_PROGRAMS = 256
_LONGEST_SHARED_TEXT = 2**24  # Longer means large constants, which sharing would keep alive.
_shared: collections.OrderedDict[Any, Any] = collections.OrderedDict()
_exhaust = collections.deque[None](maxlen=0).extend


class Executable:
    """A program bound to its refs' buffers. A call returns the output arrays."""

    def __init__(self, program: Program, arrays: Arrays, *, donate: bool) -> None:
        buffers, slots = _buffers(program), [private_jax.buffer_slot(ref) for ref in program.refs]
        self._refs = program.refs
        self._consts = [c if isinstance(c, jax.Array) else _on_device(c) for c in program.consts]
        self._sources = _columns(slots)
        self._targets = _columns([slots[i] for i in _output_order(program)])
        donate = donate and not private_jax.checks_values()
        jitted = _jit(program, [buffer.sharding for buffer in buffers], donate)
        try:
            self._run = _reuse(jitted, (*buffers, *self._consts, *arrays), len(buffers))
        except Exception as error:
            self._explain(error)
            raise

    def __call__(self, arrays: Arrays) -> list[Any]:
        inputs = (*map(getattr, *self._sources), *self._consts, *arrays)
        # Lazy, so that the call and the commit happen within one C function.
        results = itertools.chain.from_iterable(itertools.starmap(self._run, (inputs,)))
        try:
            _exhaust(map(setattr, *self._targets, results))
            return list(results)
        except Exception as error:
            self._explain(error)
            raise

    def _explain(self, error: Exception) -> None:
        if self._refs and isinstance(error, ValueError) and "device" in str(error):
            ref = self._refs[0]
            error.add_note(
                "A step's cells and arguments must be on the same devices, and "
                f"{describe_ref(ref)} "
                f"is on {ref.sharding}. Create the cells under jax.set_mesh(mesh)."
            )


def temporary_bytes(program: Program, arrays: Arrays) -> int:
    """XLA's figure for the scratch memory of the program, run in place. Runs nothing."""
    buffers = _buffers(program)
    jitted = _jit(program, [buffer.sharding for buffer in buffers], donate=True)
    compiled = jitted.lower(*buffers, *program.consts, *arrays).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def _buffers(program: Program) -> list[jax.Array]:
    return [getattr(*private_jax.buffer_slot(ref)) for ref in program.refs]


def _columns(slots: list[tuple[Any, str]]) -> tuple[list[Any], list[str]]:
    return [holder for holder, _ in slots], [name for _, name in slots]


def _output_order(program: Program) -> list[int]:
    """The written refs, small ones first: XLA's CPU runtime then keeps its threads busier."""
    return sorted(program.written, key=lambda i: program.refs[i].size)


def _on_device(const: Any) -> jax.Array:
    return jax.device_put(np.array(const, jax.typeof(const).dtype))


def _jit(program: Program, shardings: Sequence[Any], donate: bool) -> Any:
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
        jax.random.wrap_key_data(bits, dtype=aval.dtype) if refs.is_key(aval.dtype) else bits
        for bits, aval in zip(inputs[:state_count], jaxpr.in_avals, strict=False)
    ]
    outputs, last = discharge.run(jaxpr, state, inputs[state_count:])
    new = [last[i] for i in written]
    return [*(jax.random.key_data(x) if refs.is_key(x.dtype) else x for x in new), *outputs]


def _reuse(jitted: Any, inputs: Arrays, state_count: int) -> Callable[..., list[Any]]:
    """An earlier jitted function with the same lowered program if there is one, else this."""
    traced = jitted.trace(*inputs)
    lowered = traced.lower()
    if (
        not private_jax.text_tells_all(lowered)
        or len(text := lowered.as_text()) > _LONGEST_SHARED_TEXT
    ):
        return jitted
    key = (
        hashlib.sha256(text.encode()).digest(),
        # The text has neither devices, nor weak types, nor the difference between keys and bits.
        tuple(buffer.sharding for buffer in inputs[:state_count]),
        tuple(traced.jaxpr.in_avals),
        tuple(traced.jaxpr.out_avals),
        private_jax.trace_settings(),
    )
    _shared[key] = jitted = _shared.pop(key, jitted)
    if len(_shared) > _SHARED_PROGRAMS:
        _shared.popitem(last=False)
    return jitted
