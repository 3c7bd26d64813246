"""Calling a compiled program without `jit`, which looks at every buffer on every call."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cellax.private_jax.internals import ConcreteArray, checks_values, config, outside_traces


class DirectCall:
    """A compiled program for one device, called without `jit`'s look at each argument.

    `finish(start(inputs))` gives its results, and runs no Python. Each input must `fit`.
    """

    def __init__(self, compiled: Any) -> None:
        call = compiled._executable.unsafe_call
        self.start = call.xla_executable.execute_sharded
        self.finish = operator.methodcaller("consume_with_handlers", call.out_handler.handlers)
        self._layouts = call.xla_executable.get_parameter_layouts()
        self._shardings = list(call.in_handler.in_shardings)

    def fits(self, arrays: Sequence[Any], first: int) -> bool:
        """Whether arrays of the right types lie as the inputs from `first` on must."""
        for i, array in enumerate(arrays, first):
            # Deletion comes first: to ask a deleted array for its layout crashes JAX 0.10.
            if type(array) is not ConcreteArray or array.is_deleted():
                return False
            if array._sharding is not self._shardings[i]:
                if array._sharding != self._shardings[i]:
                    return False
                self._shardings[i] = array._sharding  # The next one is likely to have this too.
            if array._pjrt_layout != self._layouts[i]:
                return False
        return True

    @classmethod
    def of(cls, traced: jax.stages.Traced, compiled: jax.stages.Compiled) -> "DirectCall | None":
        """None for a program, a setting or a JAX that needs more of `jit`, which then serves."""
        modes = (config.enable_pgle.value, config.no_execution.value, checks_values())
        avals = [*traced.jaxpr.in_avals, *traced.jaxpr.out_avals]
        is_plain = all(isinstance(a.dtype, np.dtype) and a.dtype != jax.float0 for a in avals)
        if any(modes) or traced.jaxpr.effects or not is_plain or not direct_calls_work():
            return None
        return cls(compiled)


@functools.cache
def direct_calls_work() -> bool:
    try:
        with outside_traces(), jax.set_mesh(None), jax.transfer_guard("allow"):
            value = jax.device_put(np.int32(3), jax.local_devices()[0])
            direct = DirectCall(jax.jit(operator.neg).lower(value).compile())
            (result,) = direct.finish(direct.start([value]))
            return direct.fits([value], 0) and np.asarray(result) == -3
    except Exception:
        return False
