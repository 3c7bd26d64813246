"""Read-only copies of lists, dicts and NumPy arrays, for the attributes of a module."""

import collections
from typing import Any, NoReturn

import jax
import numpy as np

from cellax.core.opaque import is_opaque

WHY_FROZEN = (
    "A module is frozen once __init__ returns, since a compiled step would not see the change. "
    "Keep what changes in a cell, and pass modes such as train=True as arguments."
)


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(f"Cannot change a {type(self).__base__.__name__} in a module. {WHY_FROZEN}")  # type: ignore[union-attr]


class FrozenList(list[Any]):
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


class FrozenDict(dict[Any, Any]):
    clear = pop = popitem = setdefault = update = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


LISTS = (list, FrozenList)
DICTS = (dict, FrozenDict, collections.OrderedDict, collections.defaultdict)

jax.tree_util.register_pytree_with_keys(
    FrozenList,
    lambda items: ([(jax.tree_util.SequenceKey(i), v) for i, v in enumerate(items)], None),
    lambda _, values: FrozenList(values),
)
jax.tree_util.register_pytree_with_keys(
    FrozenDict,
    lambda items: (
        [(jax.tree_util.DictKey(k), items[k]) for k in sorted(items)],
        tuple(sorted(items)),
    ),
    lambda keys, values: FrozenDict(zip(keys, values, strict=True)),
)


def freeze(value: Any, name: str, enclosing: tuple[int, ...] = ()) -> Any:
    if id(value) in enclosing:
        raise ValueError(f"{name} contains itself. A tree of cells cannot have a cycle.")
    enclosing = (*enclosing, id(value))
    if type(value) in LISTS:
        return FrozenList(freeze(item, name, enclosing) for item in value)
    if type(value) in DICTS:
        return FrozenDict((key, freeze(item, name, enclosing)) for key, item in value.items())
    if type(value) is tuple:
        return tuple(freeze(item, name, enclosing) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(freeze(item, name, enclosing) for item in value)
    if type(value) is set:
        return frozenset(value)
    if isinstance(value, np.ndarray) and (value.flags.writeable or not value.flags.owndata):
        value = np.array(value)
        value.flags.writeable = False
    return value


def thaw(tree: Any) -> Any:
    """`tree` with plain lists and dicts, which JAX tells from the read-only ones."""

    def plain(node: Any) -> Any:
        return (
            thaw(list(node) if type(node) is FrozenList else dict(node))
            if is_frozen(node)
            else node
        )

    def is_frozen(node: Any) -> bool:
        return type(node) in (FrozenList, FrozenDict)

    return jax.tree.map(plain, tree, is_leaf=lambda node: is_frozen(node) or is_opaque(node))
