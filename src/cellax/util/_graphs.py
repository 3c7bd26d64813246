"""A topological sort, and a set that keeps its order."""

from collections.abc import Hashable, Iterable, Iterator, MutableSet
from typing import Any, TypeVar

from cellax.arguments.checks import check_hashable, check_iterable
from cellax.base.messages import refuse

T = TypeVar("T", bound=Hashable)
_DONE: Any = object()


def toposort(end_nodes: Iterable[Any]) -> list[Any]:
    """All nodes that `end_nodes` reach through `.parents`, each once and after its parents.

    >>> from types import SimpleNamespace as Node
    >>> a = Node(name="a", parents=[])
    >>> b = Node(name="b", parents=[a])
    >>> [node.name for node in cx.util.toposort([b, a])]
    ['a', 'b']
    """
    check_iterable("end_nodes", end_nodes, "a list of nodes")
    ordered: dict[int, Any] = {}
    # The nodes being visited, outermost first. No recursion, so a chain may be of any length.
    visiting: dict[int, Any] = {}
    pending: list[Iterator[Any]] = [iter(end_nodes)]
    while pending:
        node = next(pending[-1], _DONE)
        if node is _DONE:
            pending.pop()
            if visiting:
                ordered.update([visiting.popitem()])
        elif id(node) in visiting:
            cycle = [*list(visiting.values())[list(visiting).index(id(node)) :], node]
            raise ValueError(f"The graph has a cycle: {' -> '.join(map(repr, cycle))}.")
        elif id(node) not in ordered:
            if not hasattr(node, "parents"):
                refuse("Each node that end_nodes reach", node, "an object with .parents")
            visiting[id(node)] = node
            pending.append(iter(node.parents))
    return list(ordered.values())


class OrderedSet(MutableSet[T]):
    """A set that iterates in the order of first insertion, so that traces are reproducible.

    >>> cx.util.OrderedSet([3, 1, 3]) | {2}
    OrderedSet([3, 1, 2])
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        check_iterable("items", items)
        self._items = dict.fromkeys(items)

    def add(self, value: T) -> None:
        check_hashable("value", value)
        self._items[value] = None

    def discard(self, value: T) -> None:
        check_hashable("value", value)
        self._items.pop(value, None)

    def update(self, items: Iterable[T]) -> None:
        check_iterable("items", items)
        self._items.update(dict.fromkeys(items))

    def __and__(self, other: Any) -> "OrderedSet[T]":
        return OrderedSet(item for item in self if item in other)

    def __contains__(self, value: object) -> bool:
        return value in self._items

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"OrderedSet({list(self)})"
