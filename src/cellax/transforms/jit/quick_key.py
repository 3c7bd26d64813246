"""A second key for a call's trace, which is quick to make and serves for the usual arguments."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from cellax.base.types import Args, Kwargs
from cellax.core.opaque import Composite, hides_arrays, is_opaque
from cellax.core.view import View
from cellax.private_jax.internals import ConcreteArray, key_bits, key_kind
from cellax.runtime.signature import Static, settings_token

_flatten = jax.tree_util.default_registry.flatten
_PLAIN = frozenset([bool, int, str])


def quick_key(
    fn: Composite, leaves: Args, kwargs: Kwargs, has_static: bool, structure: object = None
) -> tuple[Hashable, list[Any], Composite]:
    """The key, the arrays, and the module that keeps the trace."""
    if kwargs:
        leaves, structure = _flatten((leaves, kwargs), is_opaque)  # type: ignore[assignment]
    parts, arrays, owner = [structure, id(fn), settings_token()], [], fn
    for leaf in leaves:
        kind = type(leaf)
        if kind is ConcreteArray:
            parts.append(leaf.aval)
        elif is_opaque(leaf):
            parts.append(id(leaf))
            if owner is fn and isinstance(leaf, Composite):
                owner = leaf
            continue
        elif kind is np.ndarray:
            parts.append((leaf.shape, leaf.dtype))
        elif has_static and kind in _PLAIN:
            parts.append((kind, leaf))
            continue
        elif kind is float or kind is int or kind is bool:
            parts.append(kind)
        elif (bits := key_bits(leaf)) is not None:
            parts.append((key_kind(leaf), bits.aval))
        elif structure is None:
            leaves, structure = _flatten((leaves, {}), is_opaque)  # type: ignore[assignment]
            return quick_key(fn, leaves, {}, has_static, structure)
        else:
            return None, [], fn
        arrays.append(leaf)
    return tuple(parts), arrays, owner


def has_quick_key(leaf: object) -> bool:
    """Whether a leaf's part of that key tells as much as its part of the full one."""
    if isinstance(leaf, Static):
        return leaf.value is None or type(leaf.value) in _PLAIN
    return not is_opaque(leaf) or (hides_arrays(leaf) and not isinstance(leaf, View))
