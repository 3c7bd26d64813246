"""Type aliases for the whole package."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax

PyTree: TypeAlias = Any  # Arrays, cells or modules in any containers. Python has no type for it.
Args: TypeAlias = tuple[PyTree, ...]
Kwargs: TypeAlias = dict[str, PyTree]
Arrays: TypeAlias = Sequence[jax.Array]
Aval: TypeAlias = jax.core.ShapedArray  # The type of an array, as `jax.typeof` gives it.
Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = Any  # That of NumPy, or one of a PRNG key, whose class is private to JAX.
Index: TypeAlias = Any  # Whatever may stand between the brackets of a `jax.Array`.
Policy: TypeAlias = Callable[..., Any]  # One of `jax.checkpoint_policies`.
PyTreeDef: TypeAlias = Any  # `jax.tree_util.PyTreeDef`, whose stubs hide it from type checkers.

P = ParamSpec("P")  # The parameters of a function that is transformed.
R = TypeVar("R")  # Its result.
T = TypeVar("T")
