"""How cells and modules look to JAX: as one object, compared by identity."""

import copy
import dataclasses
import sys
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from cellax.base.types import PyTree
from cellax.core.scope import current
from cellax.core.tree_calls import TREE_FILES, warn_if_given_whole

# A leaf that `jax.grad`, `jax.vmap` and arithmetic refuse, and that `jax.jit` passes for free.
_DUMMY_LEAF = np.zeros((), jax.dtypes.float0)


class Handle:
    """Carries an object through a tree structure, never calling its `__eq__`."""

    __slots__ = ("__weakref__", "identity", "target")

    def __init__(self, target: "Opaque") -> None:
        self.target: Opaque | None = target
        self.identity = id(target)
        if current.scope is not None:
            current.scope.handles[id(self)] = self

    def __hash__(self) -> int:
        return self.identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self.target is other.target

    def __repr__(self) -> str:
        return f"{type(self.target).__name__} at {self.identity:#x}"


def _flatten(node: "Opaque") -> tuple[Sequence[Any], Hashable]:
    if snapshot := node._cx_arrays():
        return snapshot
    if (caller := sys._getframe().f_back) and caller.f_code.co_filename in TREE_FILES:
        warn_if_given_whole(node, caller)
    return (_DUMMY_LEAF,), Handle(node)


def _unflatten(handle: Any, leaves: Iterable[object]) -> "Opaque":
    if not isinstance(handle, Handle):
        return handle.fill(leaves)
    (leaf,) = leaves
    if handle.target is None:
        raise RuntimeError("A cell outlived the transform that made it. Create it beforehand.")
    if isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype != _DUMMY_LEAF.dtype:
        raise TypeError(
            f"JAX's tree functions do not see inside a {type(handle.target).__name__}. "
            "Map over cx.read(cx.cells(tree)), and put the result back with cx.write."
        )
    return handle.target


class Opaque:
    """Something whose inside JAX's tree functions do not see."""

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node(cls, _flatten, _unflatten)

    def _cx_arrays(self) -> tuple[list[Any], Any] | None:
        """If this is a snapshot: its arrays, and a template that can be filled with others."""
        return None

    def _cx_is_live(self) -> bool:
        """Whether it is a cell, or a module that holds one."""
        return True


@dataclasses.dataclass(slots=True)
class Derived:
    """The caches of one composite. They are neither copied nor pickled."""

    traces: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # Of `jit`, by key.
    views: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # By their options.
    rows: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # Of a stack, by index.
    parts: dict[int, Any] = dataclasses.field(default_factory=dict)  # Such as `stack.attention`.
    ancestors: tuple[Any, ...] = ()  # What it is a copy of.
    inner_paths: Any = None  # Those of the modules inside it.
    snapshot: Any = None  # Its arrays and template, or () if it turned out to be no snapshot.
    history: Any = None  # If it is a jitted function: all its traces, wherever they are kept.


class Composite(Opaque):
    """An opaque object whose attributes our own tree functions do see."""

    __slots__ = ("__dict__", "__weakref__", "_cx_derived", "_cx_snapshot")
    _cx_derived: Derived
    # Only in what `read` made, and its copies: the paths where NumPy arrays stand for cells.
    _cx_snapshot: tuple[str, ...]

    _cx_unviewed: ClassVar[tuple[str, ...]] = ()  # The attributes that `view` leaves as they are.
    _cx_has_members: ClassVar[bool] = False  # Whether an index follows its path, as in a list's.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_cx_derived", Derived())
        return self

    def _cx_parts(self) -> dict[str, Any]:
        """What `cells` lists, by name. Paths pass through a part whose name is empty."""
        return attributes(self)

    def _cx_name_of(self, attribute: str) -> str:
        """What a path calls this attribute."""
        return attribute

    def _cx_checked(self, name: str, value: Any) -> Any:
        """What to store if `replace` gives the part `name` this value. It raises for a bad one."""
        return value

    def _cx_followers(self) -> list[tuple[Any, Any]]:
        """Pairs `(own, source)` of cells, where `own` is to be sharded like `source`."""
        return []

    def _cx_reinitialize(self) -> None:
        """Sets its followers as if it had been built just now."""

    def _cx_retype(self) -> None:
        """Called on a new copy whose parameters may have another dtype."""

    def _cx_stands_for(self) -> PyTree:
        """The tree to use in place of this object. For a `SlowModel`, it is the copy inside."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        extra = {"_cx_snapshot": self._cx_snapshot} if hasattr(self, "_cx_snapshot") else {}
        return attributes(self) | extra

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = Composite.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin  # type: ignore[return-value]


is_opaque = Opaque.__instancecheck__  # A C function: `jit` runs it on every node of every call.


def hides_arrays(node: object) -> bool:
    """Whether `node` is opaque to JAX, which a snapshot is not."""
    return isinstance(node, Opaque) and node._cx_arrays() is None


def stood_for(tree: PyTree) -> PyTree:
    """`tree` itself or, for a slow copy, the model inside it."""
    inner = tree._cx_stands_for() if isinstance(tree, Composite) else tree
    return tree if inner is tree else stood_for(inner)


def attributes(instance: object) -> dict[str, Any]:
    """An object's own attributes in the order of assignment, then its slots."""
    found = dict(getattr(instance, "__dict__", ()))
    for name, slot in _slots(type(instance)):
        try:
            found[name] = slot.__get__(instance)
        except AttributeError:
            continue
    return found


def _slots(cls: type) -> list[tuple[str, types.MemberDescriptorType]]:
    return [
        (name, slot)
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType) and not name.startswith("_cx_")
    ]
