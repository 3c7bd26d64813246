"""Calls a compiled program without `jit`, which would check every buffer on every call."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cellax.private_jax import internals
from cellax.private_jax.internals import ConcreteArray, config, key_bits, pxla

_ON_THE_HOST = frozenset([np.ndarray, float, int, bool])
_put: Any = getattr(getattr(pxla, "xc", None), "batched_device_put", None)


class DirectCall:
    """A compiled program for one device, called without `jit`'s check of each argument.

    `finish(start(inputs))` gives its results, and runs no Python. Its inputs must be `fitted`.
    """

    def __init__(self, compiled: Any, avals: Sequence[Any]) -> None:
        call = compiled._executable.unsafe_call
        self.start = call.xla_executable.execute_sharded
        self.finish = operator.methodcaller("consume_with_handlers", call.out_handler.handlers)
        self._layouts = call.xla_executable.get_parameter_layouts()
        self._shardings = list(call.in_handler.in_shardings)
        self._avals, self._devices = avals, list(call.xla_executable.local_devices())
        self._put_is_checked = [False] * len(avals)

    def fitted(self, values: Sequence[Any], first: int) -> list[jax.Array] | None:
        """`values` as the inputs from `first` on. None if one is deleted, on another device or in
        another layout. The caller has checked their types."""
        arrays = []
        for i, array in enumerate(values, first):
            if type(array) in _ON_THE_HOST:
                array = _put(self._avals[i], self._shardings[i], [array], self._devices)
                if self._put_is_checked[i]:  # `_put` always gives the same layout.
                    arrays.append(array)
                    continue
            elif type(array) is not ConcreteArray:
                array = None if config.debug_key_reuse.value else key_bits(array)
            # Deletion comes first: to ask a deleted array for its layout crashes JAX 0.10.
            if array is None or array.is_deleted():
                return None
            if array._sharding is not self._shardings[i]:
                if array._sharding != self._shardings[i]:
                    return None
                self._shardings[i] = array._sharding  # So that `is` succeeds on the next call.
            if array._pjrt_layout != self._layouts[i]:
                return None
            self._put_is_checked[i] |= type(values[i - first]) in _ON_THE_HOST
            arrays.append(array)
        return arrays

    @classmethod
    def of(cls, traced: jax.stages.Traced, compiled: jax.stages.Compiled) -> "DirectCall | None":
        """None if this program, a setting or this version of JAX needs the call to use `jit`."""
        modes = (config.enable_pgle.value, config.no_execution.value, internals.checks_values())
        inputs = traced.jaxpr.in_avals
        keyless = [a for a in inputs if not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)]
        avals = [*keyless, *traced.jaxpr.out_avals]
        is_plain = all(isinstance(a.dtype, np.dtype) and a.dtype != jax.float0 for a in avals)
        if any(modes) or traced.jaxpr.effects or not is_plain or not direct_calls_work():
            return None
        return cls(compiled, inputs)


@functools.cache
def direct_calls_work() -> bool:
    try:
        with internals.outside_traces(), jax.set_mesh(None), jax.transfer_guard("allow"):
            value = jax.device_put(np.int32(3), jax.local_devices()[0])
            compiled = jax.jit(operator.sub).lower(value, value).compile()
            direct = DirectCall(compiled, [jax.typeof(value)] * 2)
            (result,) = direct.finish(direct.start(direct.fitted([value, np.array(5, "i4")], 0)))
            return np.asarray(result) == -2
    except Exception:
        return False
