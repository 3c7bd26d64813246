"""Weights that are computed from other cells. `replace` puts one where a weight stood."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cellax.arguments.checks import check_type
from cellax.arguments.layers import check_rng, is_integer
from cellax.base.messages import refuse
from cellax.base.numerics import widened
from cellax.base.types import DType, Index, Shape
from cellax.core.cell import Cell
from cellax.core.kinds import Param, Rng, State
from cellax.nn._arrays import resharded
from cellax.nn._settings import Setting
from cellax.trees.module import Module
from cellax.trees.views import uncast

# As in PyTorch.
_FIRST_ITERATIONS = 15
_LEAST_NORM = 1e-12


class _Computed(Module):
    __iter__ = None  # Python would iterate by index, and an array's index never runs out.

    @abc.abstractmethod
    def _value(self) -> jax.Array:
        """The weight, in any dtype."""

    @property
    @abc.abstractmethod
    def _first(self) -> Any:
        """The part whose dtype the weight has."""

    @property
    def shape(self) -> Shape:
        return self._first.shape

    @property
    def dtype(self) -> DType:
        return self._first.dtype

    def __getitem__(self, index: Index) -> jax.Array:
        return self._value().astype(self.dtype)[index]


class Parametrized(_Computed):
    """A weight whose `[...]` is `fn` of the values of `parts`, in the dtype of the first.

    It has a `shape` and a `dtype`. Its cells are `parts.0`, `parts.1` and so on.

    >>> layer = cx.nn.Linear(2, 2, rng=cx.Rng(0))
    >>> causal = cx.replace(layer, "weight", lambda w: cx.nn.Parametrized(jnp.tril, w))
    >>> print(causal.weight[0, 1], list(cx.cells(causal)))
    0.0 ['weight.parts.0', 'bias']
    """

    def __init__(self, fn: Callable[..., jax.Array], *parts: Any) -> None:
        check_type("fn", fn, Callable, "a function of the parts' values")
        if not parts:
            raise TypeError("Parametrized needs one or more parts after fn, such as a cx.Param.")
        for i, part in enumerate(parts):
            if not (hasattr(part, "shape") and hasattr(part, "dtype")):
                refuse(f"parts[{i}]", part, "a cell or an array")
        self.fn, self.parts = fn, parts

    def _value(self) -> jax.Array:
        return self._apply([part[...] for part in self.parts])

    def _apply(self, values: list[jax.Array]) -> jax.Array:
        if not isinstance(value := self.fn(*values), jax.Array):
            refuse("The result of a Parametrized's fn", value, "one JAX array")
        return value

    @property
    def _first(self) -> Any:
        return self.parts[0]

    @property
    def shape(self) -> Shape:
        types = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in self.parts]
        return jax.eval_shape(lambda values: self._apply(values), types).shape


class WeightNorm(_Computed):
    """A weight with the direction of `v`, whose slices along `axis` have the lengths `g`.

    `v` is the given cell, and `g` starts such that the weight is unchanged.

    >>> weight = cx.nn.WeightNorm(cx.Param([[3.0, 4.0]]))
    >>> print(weight.g[...], weight[...])
    [[5.]] [[3. 4.]]
    """

    axis = Setting[int]()

    def __init__(self, weight: Cell, *, axis: int = 0) -> None:
        self._axis = _checked_axis(weight, axis, least_rank=1)
        self.g = Param(self._lengths(_precise(weight)).astype(uncast(weight).dtype))
        self.v = weight

    def _lengths(self, v: jax.Array) -> jax.Array:
        others = tuple(axis for axis in range(v.ndim) if axis != self._axis)
        return jnp.sqrt(jnp.square(v).sum(others, keepdims=True))

    def _value(self) -> jax.Array:
        v = _precise(self.v)
        return v * (resharded(_precise(self.g)) / self._lengths(v))

    @property
    def _first(self) -> Any:
        return self.v


class SpectralNorm(_Computed):
    """`weight`, divided by its largest singular value as a matrix whose rows lie along `axis`.

    The cells `u` and `v` estimate the singular vectors. Read it through `view(training=...)`: while
    training, each read improves them by one power iteration. A snapshot does not store the result.

    >>> weight = cx.nn.SpectralNorm(cx.Param(4 * jnp.eye(2)), rng=cx.Rng(0))
    >>> print(cx.view(weight, training=True)[0].round(3))
    [1. 0.]
    """

    training: bool | None = None
    axis = Setting[int]()

    def __init__(self, weight: Cell, *, rng: Rng, axis: int = 0) -> None:
        self._axis = _checked_axis(weight, axis, least_rank=2)
        check_rng(rng)
        matrix = self._matrix(_precise(weight))
        u, v = _first_vectors(matrix, rng())
        self.weight = weight
        # The members of a map all write the same vectors, so their mean is one iteration.
        self.u, self.v = State(u, merge="mean"), State(v, merge="mean")

    def _matrix(self, weight: jax.Array) -> jax.Array:
        return jnp.moveaxis(resharded(weight), self._axis, 0).reshape(weight.shape[self._axis], -1)

    def _value(self) -> jax.Array:
        if self.training is None:
            raise TypeError(
                "This SpectralNorm does not know whether it trains. Call cx.view(model, "
                "training=True) in place of the model, or training=False to leave u and v alone."
            )
        weight = _precise(self.weight)
        matrix = self._matrix(weight)
        u, v = (resharded(cell[...]).astype(matrix.dtype) for cell in (self.u, self.v))
        if self.training:
            u, v = _iterated(matrix, v)
            if isinstance(self.u, Cell):
                self.u[...], self.v[...] = u.astype(self.u.dtype), v.astype(self.v.dtype)
        return weight / (jax.lax.stop_gradient(u) @ matrix @ jax.lax.stop_gradient(v))

    @property
    def _first(self) -> Any:
        return self.weight


def _checked_axis(weight: Any, axis: int, least_rank: int) -> int:
    is_weight = isinstance(weight, Cell | _Computed) and jnp.issubdtype(weight.dtype, jnp.floating)
    if not is_weight:
        refuse("weight", weight, "a cell of floats")
    if (rank := len(weight.shape)) < least_rank:
        raise ValueError(
            f"weight must have {least_rank} or more axes, not the shape {weight.shape}."
        )
    if not is_integer(axis, -rank) or axis >= rank:
        raise ValueError(f"axis must be an axis of weight, of shape {weight.shape}, not {axis!r}.")
    return int(axis) % rank


def _precise(part: Any) -> jax.Array:
    """The value before any view's cast, in at least float32."""
    return widened(jnp.asarray(uncast(part)[...]))


@jax.jit(inline=True)
def _iterated(matrix: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    def unit(x: jax.Array) -> jax.Array:
        return x / jnp.maximum(jnp.linalg.norm(x), _LEAST_NORM)

    matrix = jax.lax.stop_gradient(matrix)
    u = unit(matrix @ v)
    return u, unit(u @ matrix)


@jax.jit
def _first_vectors(matrix: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    first = _iterated(matrix, jax.random.normal(key, matrix.shape[1:], matrix.dtype))
    return jax.lax.fori_loop(0, _FIRST_ITERATIONS, lambda _, uv: _iterated(matrix, uv[1]), first)
