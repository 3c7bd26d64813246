"""Helpers for authors of JAX transforms, in place of the `jax.util` that JAX no longer has."""

from cellax.util._caching import HashableFunction, as_hashable_function, cache, memoize
from cellax.util._functions import curry, wraps
from cellax.util._graphs import OrderedSet, toposort
from cellax.util._sequences import (
    canonicalize_axis,
    ceil_of_ratio,
    partition_list,
    safe_map,
    safe_zip,
    split_dict,
    split_list,
    split_merge,
    subvals,
    tuple_delete,
    tuple_insert,
    unzip2,
    unzip3,
)

__all__ = [
    "HashableFunction",
    "OrderedSet",
    "as_hashable_function",
    "cache",
    "canonicalize_axis",
    "ceil_of_ratio",
    "curry",
    "memoize",
    "partition_list",
    "safe_map",
    "safe_zip",
    "split_dict",
    "split_list",
    "split_merge",
    "subvals",
    "toposort",
    "tuple_delete",
    "tuple_insert",
    "unzip2",
    "unzip3",
    "wraps",
]
