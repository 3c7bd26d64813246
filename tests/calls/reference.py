"""What a call should do: `jax.jit` on plain committed arrays. It does not use cellax."""

import functools
import types

import jax
import jax.numpy as jnp

from calls.functions import BODIES


class Box:
    """Stands for a cell: a write keeps its shape, dtype and sharding."""

    def __init__(self, value):
        self.value, self.is_written = value, False

    def __getitem__(self, _):
        return self.value

    def __setitem__(self, _, value):
        value = jnp.broadcast_to(jnp.asarray(value, self.value.dtype), self.value.shape)
        if any(jax.typeof(value).sharding.spec) and not any(jax.typeof(self.value).sharding.spec):
            raise ValueError("The value is split explicitly, and the cell is not.")
        if not isinstance(self.value, jax.core.Tracer):
            value = jax.device_put(value, self.value.sharding)
        self.value, self.is_written = value, True


class Reference:
    def __init__(self, run):
        self._jitted = functools.cache(lambda function: _jit(functools.partial(run, function)))

    def call(self, function, state, x):
        """The result, and the values of the written cells."""
        used = {name: state[name] for name in BODIES[function.body].cells}
        return self._jitted(function)(used, x)


def _jit(run):
    def pure(state, x):
        boxes = {name: Box(value) for name, value in state.items()}
        result = run(types.SimpleNamespace(**boxes), x)
        return result, {name: box.value for name, box in boxes.items() if box.is_written}

    # A cell that is only overwritten still decides the devices, and so does any argument.
    return jax.jit(pure, keep_unused=True)
