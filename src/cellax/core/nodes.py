"""The one way to list what a node of a tree holds, and to build it anew around other things."""

import collections
import contextlib
import dis
import functools
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cellax.core.cell import Cell
from cellax.core.opaque import Composite, attributes
from cellax.core.view import View

Parts = list[tuple[str, Any]]  # A node's children by name. An empty name adds nothing to a path.


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


class Kind:
    """How to look into one kind of node. This base class is for leaves, which hold nothing."""

    def children(self, node: Any) -> Parts | None:
        """The children that a copy replaces, or None if a copy shares the node itself."""
        return None

    def rebuild(self, node: Any, children: Sequence[Any]) -> Any:
        """A node like this one around other `children`."""
        raise NotImplementedError

    def branches(self, node: Any) -> Parts | None:
        """The children that have paths, which `cells` searches. None makes the node a leaf."""
        return self.children(node)

    def references(self, node: Any) -> Parts:
        """All that the node refers to, including what cannot be copied, such as a closure."""
        return self.children(node) or []


class _Sequence(Kind):
    def children(self, node: Sequence[Any]) -> Parts:
        return [(str(i), item) for i, item in enumerate(node)]

    def rebuild(self, node: Sequence[Any], children: Sequence[Any]) -> Sequence[Any]:
        return tuple(children) if isinstance(node, tuple) else list(children)


class _Dict(Kind):
    """In the order of assignment, where JAX would sort."""

    def children(self, node: dict[Any, Any]) -> Parts:
        return [(str(key), value) for key, value in node.items()]

    def rebuild(self, node: dict[Any, Any], children: Sequence[Any]) -> dict[Any, Any]:
        twin = node.copy()
        twin.update(zip(node, children, strict=True))
        return twin


class _CompositeKind(Kind):
    def children(self, node: Composite) -> Parts:
        unnamed = node._cx_parts().get("", self)  # No child is `self`, so it stands for none.
        state = node.__getstate__().items()
        return [("" if x is unnamed else node._cx_name_of(name), x) for name, x in state]

    def rebuild(self, node: Composite, children: Sequence[Any], twin: Any = None) -> Composite:
        """`twin` is the empty new node, if it had to exist before its children."""
        twin = Composite.__new__(type(node)) if twin is None else twin
        twin.__setstate__(dict(zip(node.__getstate__(), children, strict=True)))
        return twin

    def branches(self, node: Composite) -> Parts:
        return list(node._cx_parts().items())

    def references(self, node: Composite) -> Parts:
        return [(node._cx_name_of(name), x) for name, x in attributes(node).items()]


class _ViewKind(Kind):
    def children(self, node: View) -> Parts:
        return [("", node._source)]

    def rebuild(self, node: View, children: Sequence[Any]) -> Cell | jax.Array:
        return node._over(*children)

    def branches(self, node: View) -> Parts | None:
        return None if node._is_part else self.children(node)

    def references(self, node: View) -> Parts:
        return [("", node._source), ("", node._settings)]


class _Method(Kind):
    """A bound method. A copy binds it to the copied object, but no path leads through it."""

    def children(self, node: types.MethodType) -> Parts:
        return [("", node.__self__)]

    def rebuild(self, node: types.MethodType, children: Sequence[Any]) -> types.MethodType:
        return types.MethodType(node.__func__, *children)

    def branches(self, node: types.MethodType) -> None:
        return None

    def references(self, node: types.MethodType) -> Parts:
        return [("", node.__self__), ("", node.__func__)]


class _Partial(Kind):
    def children(self, node: functools.partial[Any]) -> Parts:
        return [("", node.func), ("", node.args), ("", node.keywords)]

    def rebuild(self, node: functools.partial[Any], children: Sequence[Any]) -> Any:
        function, args, keywords = children
        return functools.partial(function, *args, **keywords)

    def branches(self, node: functools.partial[Any]) -> Parts | None:
        return _wrapped_module(node)


class _Function(Kind):
    def branches(self, node: types.FunctionType) -> Parts | None:
        return _wrapped_module(node)

    def references(self, node: types.FunctionType) -> Parts:
        defaults = [("", node.__defaults__), ("", node.__kwdefaults__)]
        return [*variables_of(node).items(), *defaults, *vars(node).items()]


class _Other(Kind):
    """A node of any class that is registered with JAX, or else a plain object, which is a leaf."""

    def children(self, node: Any) -> Parts | None:
        pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if pairs and pairs[0][1] is node:
            return None
        return [(jax.tree_util.keystr(keys, simple=True), child) for keys, child in pairs]

    def rebuild(self, node: Any, children: Sequence[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(node, lambda x: x is not node), children)

    def branches(self, node: Any) -> Parts | None:
        return _wrapped_module(node) or self.children(node)

    def references(self, node: Any) -> Parts:
        # Not its children, which leave out what JAX takes for static.
        if isinstance(node, dict):
            return DICT.children(node)
        if isinstance(node, list | tuple | set | frozenset | collections.deque):
            return SEQUENCE.children(list(node))
        if isinstance(node, functools.partial):
            return _Partial().children(node)
        return list(attributes(node).items())


LEAF, SEQUENCE, DICT, COMPOSITE = Kind(), _Sequence(), _Dict(), _CompositeKind()
_VIEW, _OTHER = _ViewKind(), _Other()

# By exact class: a subclass may need more than its items to be built anew.
KINDS: dict[type, Kind] = {
    **dict.fromkeys([list, tuple], SEQUENCE),
    **dict.fromkeys([dict, collections.OrderedDict, collections.defaultdict], DICT),
    types.MethodType: _Method(),
    functools.partial: _Partial(),
    types.FunctionType: _Function(),
}
_LEAVES = (
    *(str, bytes, int, float, complex, np.ndarray, np.generic, Cell),
    *(jax.core.Tracer, jax.Array, type, types.ModuleType),
)


def kind_of(node: object) -> Kind:
    if (kind := KINDS.get(type(node))) is not None:
        return kind
    if isinstance(node, View):
        return _VIEW
    if isinstance(node, Composite):
        return COMPOSITE
    return LEAF if isinstance(node, _LEAVES) else _OTHER


def branches(node: object) -> Parts | None:
    return kind_of(node).branches(node)


def references(node: object) -> Parts:
    return kind_of(node).references(node)


def _wrapped_module(node: Any) -> Parts | None:
    """The module that `functools.partial`, `jax.jit` or another wrapper holds, if any."""
    if isinstance(node, functools.partial):
        return [("", node.func)] if isinstance(node.func, Composite) else None
    while not isinstance(node, Composite | types.MethodType):
        if "__wrapped__" not in getattr(node, "__dict__", ()):
            break
        node = node.__wrapped__
    return [("", node)] if isinstance(node, Composite) else None


def variables_of(function: types.FunctionType) -> dict[str, Any]:
    """A function's closure, and the cells and modules among the globals that it names."""
    found = {
        name: value
        for name in function.__code__.co_names
        if isinstance(value := function.__globals__.get(name), Cell | Composite)
    }
    if found:  # `co_names` also lists attributes, so keep only what is loaded as a global.
        loaded = {i.argval for i in dis.get_instructions(function) if i.opname == "LOAD_GLOBAL"}
        found = {name: value for name, value in found.items() if name in loaded}
    for name, box in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = box.cell_contents
    return found
