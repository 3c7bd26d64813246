"""Read-only copies of lists, dicts and NumPy arrays, for the attributes of a module."""

import copy
from typing import Any, NoReturn

import jax
import numpy as np

from cellax.base.messages import check_unmasked
from cellax.base.types import PyTree
from cellax.core.nodes import DICT, KINDS, SEQUENCE, kind_of
from cellax.core.opaque import is_opaque

WHY_FROZEN = (
    "A module is frozen once __init__ returns, since a compiled step would not see the change. "
    "Keep what changes in a cell, and pass modes such as train=True as arguments. cx.replace and "
    "cx.view(model, training=...) give a copy that differs."
)


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(f"Cannot change a {type(self.copy()).__name__} in a module. {WHY_FROZEN}")


class _Frozen:
    """It pickles as the plain container, which its module freezes again as it is loaded."""

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return type(self.copy()), (self.copy(),)

    def __copy__(self: Any) -> Any:
        return type(self)(self)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        return type(self)(copy.deepcopy(self.copy(), memo))


class FrozenList(_Frozen, list[Any]):
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse


class FrozenDict(_Frozen, dict[Any, Any]):
    clear = pop = popitem = setdefault = update = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse


KINDS.update({FrozenList: SEQUENCE, FrozenDict: DICT})
jax.tree_util.register_pytree_with_keys(
    FrozenList,
    lambda items: ([(jax.tree_util.SequenceKey(i), v) for i, v in enumerate(items)], None),
    lambda _, values: FrozenList(values),
)
jax.tree_util.register_pytree_with_keys(
    FrozenDict,
    lambda d: ([(jax.tree_util.DictKey(k), d[k]) for k in sorted(d)], tuple(sorted(d))),
    lambda keys, values: FrozenDict(zip(keys, values, strict=True)),
)


def freeze(
    value: PyTree, name: str, enclosing: tuple[int, ...] = (), *, owns: bool = False
) -> PyTree:
    """A read-only copy. If the caller `owns` the NumPy arrays, they are frozen in place."""
    if id(value) in enclosing:
        raise ValueError(f"{name} contains itself. A tree of cells cannot have a cycle.")
    kind = kind_of(value)
    if kind in (SEQUENCE, DICT) or (isinstance(value, tuple) and hasattr(value, "_make")):
        inside, children = (*enclosing, id(value)), kind.children(value) or ()
        twin = kind.rebuild(value, [freeze(item, name, inside, owns=owns) for _, item in children])
        frozen_class = FrozenDict if kind is DICT else FrozenList
        return twin if isinstance(twin, tuple) else frozen_class(twin)
    if type(value) is set:
        return frozenset(value)
    if isinstance(value, np.ndarray) and (value.flags.writeable or not value.flags.owndata):
        check_unmasked(name, value)
        value = value if owns else np.array(value)
        value.flags.writeable = False
    return value


def thaw(tree: PyTree) -> PyTree:
    """`tree` with plain lists and dicts, which JAX tells from the read-only ones."""
    return jax.tree.map(
        lambda node: thaw(node.copy()) if isinstance(node, _Frozen) else node,  # type: ignore[attr-defined]
        tree,
        is_leaf=lambda node: isinstance(node, _Frozen) or is_opaque(node),
    )
