"""One step of a recurrent network."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cellax.arguments.layers import (
    as_array,
    check_bias,
    check_dtype,
    check_rng,
    check_sizes,
    with_features,
)
from cellax.core.kinds import Param, Rng
from cellax.nn._arrays import affine, gathered, uniform_within, vector_of
from cellax.nn._settings import Setting
from cellax.trees.module import Module


class _Recurrent(Module):
    in_features = Setting[int](lambda layer: layer.weight_ih.shape[-1])
    hidden = Setting[int](lambda layer: layer.weight_hh.shape[-1])
    _gates: int

    def __init__(
        self,
        in_features: int,
        hidden: int,
        *,
        rng: Rng,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        check_sizes(in_features=in_features, hidden=hidden)
        check_rng(rng)
        check_bias(bias)
        check_dtype(dtype)
        uniform, rows = uniform_within(hidden**-0.5), self._gates * hidden
        self.weight_ih = Param(uniform(rng(), (rows, in_features), dtype))
        self.weight_hh = Param(uniform(rng(), (rows, hidden), dtype))
        self.bias_ih = Param(uniform(rng(), (rows,), dtype)) if bias else None
        self.bias_hh = Param(uniform(rng(), (rows,), dtype)) if bias else None

    def _from_input(self, x: ArrayLike) -> jax.Array:
        x = with_features(self, x, self.weight_ih.shape[-1])
        return affine(x, self.weight_ih[...], vector_of(self.bias_ih))

    def _from_hidden(self, h: jax.Array, from_input: jax.Array) -> jax.Array:
        # A first state of zeros may be whole on each device, although the batch is sharded.
        return affine(h, gathered(self.weight_hh[...], from_input), vector_of(self.bias_hh))

    def _zero_state(self, from_input: jax.Array) -> jax.Array:
        return jnp.zeros_like(from_input[..., : self.weight_hh.shape[-1]])

    def _checked_state(self, name: str, state: ArrayLike, from_input: jax.Array) -> jax.Array:
        state, shape = as_array(name, state), (*from_input.shape[:-1], self.weight_hh.shape[-1])
        if state.shape != shape:
            raise ValueError(
                f"For this x, a {type(self).__name__} takes {name} of shape {shape}, not "
                f"{state.shape}. To start from zeros, pass state=None."
            )
        return state


class GRUCell(_Recurrent):
    """One step of a GRU. The state has the shape `(..., hidden)`, and `None` means zeros.

    The rows of the weights and biases are those of the reset, update and new gates.

    >>> gru = cx.nn.GRUCell(3, 8, rng=cx.Rng(0))
    >>> gru(jnp.ones((5, 3)), jnp.zeros((5, 8))).shape
    (5, 8)
    """

    _gates = 3

    def __call__(self, x: ArrayLike, state: ArrayLike | None = None) -> jax.Array:
        from_input = self._from_input(x)
        if state is None:
            state = self._zero_state(from_input)
        h = self._checked_state("state", state, from_input)
        reset_x, update_x, new_x = jnp.split(from_input, 3, -1)
        reset_h, update_h, new_h = jnp.split(self._from_hidden(h, from_input), 3, -1)
        reset, update = jax.nn.sigmoid(reset_x + reset_h), jax.nn.sigmoid(update_x + update_h)
        return (1 - update) * jnp.tanh(new_x + reset * new_h) + update * h


class LSTMCell(_Recurrent):
    """One step of an LSTM. The state is `(h, c)`, each `(..., hidden)`, and `None` means zeros.

    The rows of the weights and biases are those of the input, forget, cell and output gates.

    >>> h, c = cx.nn.LSTMCell(3, 8, rng=cx.Rng(0))(jnp.ones((5, 3)), None)
    >>> h.shape, c.shape
    ((5, 8), (5, 8))
    """

    _gates = 4

    def __call__(
        self, x: ArrayLike, state: tuple[ArrayLike, ArrayLike] | None = None
    ) -> tuple[jax.Array, jax.Array]:
        from_input = self._from_input(x)
        if state is None:
            state = self._zero_state(from_input), self._zero_state(from_input)
        if not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(
                "An LSTMCell takes state as a pair (h, c), or None for zeros, but this "
                f"{type(state).__name__} is neither."
            )
        h = self._checked_state("state[0]", state[0], from_input)
        c = self._checked_state("state[1]", state[1], from_input)
        gates = from_input + self._from_hidden(h, from_input)
        admit, forget, new, output = jnp.split(gates, 4, -1)
        c = jax.nn.sigmoid(forget) * c + jax.nn.sigmoid(admit) * jnp.tanh(new)
        return jax.nn.sigmoid(output) * jnp.tanh(c), c
