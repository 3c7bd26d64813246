"""Gradients that are summed in float32, although their values have 16 bits.

In bfloat16, 256 + 1 is 256. So a long sum stops growing, and the gradient comes out too small.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from cellax.base.numerics import is_traced
from cellax.base.types import Arrays, DType, PyTree

Copies = dict[int, jax.Array]  # Some arrays of a list in a wider dtype, by their index.


def is_narrow(dtype: DType) -> bool:
    return dtype.itemsize < 4 and jax.dtypes.issubdtype(dtype, jnp.floating)


def wide_copies(arrays: Arrays, indices: Iterable[int]) -> Copies:
    """Of those arrays that have 16 bits and may get a gradient. Make them before a loop."""
    narrow = (i for i in indices if is_traced(arrays[i]) and is_narrow(arrays[i].dtype))
    return {i: arrays[i].astype(jnp.float32) for i in narrow}


def with_gradients_to(copies: Copies, arrays: Arrays) -> list[jax.Array]:
    """The same arrays, but the gradient of one that has a copy goes to that copy.

    Nothing reads a copy's value, so XLA does not compute it. In a loop, pass all inputs of the
    step: JAX then applies the rule below if any of them has a tangent. If it skipped the rule, it
    would take each result for a new array, and from 0.12 save that once for every step.
    """
    joined = _joined(copies, list(arrays)) if copies else {}
    return [joined.get(i, x) for i, x in enumerate(arrays)]


@jax.custom_jvp
def _joined(copies: Copies, arrays: Arrays) -> Copies:
    return {i: arrays[i] for i in copies}


def _tangents_of_copies(primals: PyTree, tangents: PyTree) -> tuple[Copies, Copies]:
    (_, arrays), (wide, own) = primals, tangents
    return {i: arrays[i] for i in wide}, {
        i: own[i] if isinstance(t, SymbolicZero) else t.astype(arrays[i].dtype)
        for i, t in wide.items()
    }


_joined.defjvp(_tangents_of_copies, symbolic_zeros=True)
