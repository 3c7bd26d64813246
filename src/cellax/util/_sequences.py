"""Zipping, splitting and indexing, with errors where the built-ins would drop something."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, SupportsIndex, TypeVar

from cellax.arguments.checks import (
    check_function,
    check_integer,
    check_integers,
    check_iterable,
    check_number,
    check_type,
)
from cellax.base.messages import refuse

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")


def safe_zip(*iterables: Iterable[Any]) -> list[tuple[Any, ...]]:
    """`zip` as a list. Lengths that differ raise.

    >>> cx.util.safe_zip([1, 2], "ab")
    [(1, 'a'), (2, 'b')]
    """
    for iterable in iterables:
        check_iterable("Each of iterables", iterable)
    return list(zip(*iterables, strict=True))


def safe_map(f: Callable[..., A], *iterables: Iterable[Any]) -> list[A]:
    """`map` as a list. Lengths that differ raise before `f` is called.

    >>> cx.util.safe_map(pow, [2, 3], [3, 2])
    [8, 9]
    """
    check_function(f, "f")
    return list(itertools.starmap(f, safe_zip(*iterables)))


def unzip2(pairs: Iterable[tuple[A, B]]) -> tuple[tuple[A, ...], tuple[B, ...]]:
    """Two tuples from pairs, also from none.

    >>> cx.util.unzip2([(1, "a"), (2, "b")])
    ((1, 2), ('a', 'b'))
    """
    firsts, seconds = _columns("pairs", pairs, 2)
    return firsts, seconds


def unzip3(triples: Iterable[tuple[A, B, C]]) -> tuple[tuple[A, ...], tuple[B, ...], tuple[C, ...]]:
    """Three tuples from triples, also from none.

    >>> cx.util.unzip3([(1, 2, 3), (4, 5, 6)])
    ((1, 4), (2, 5), (3, 6))
    """
    firsts, seconds, thirds = _columns("triples", triples, 3)
    return firsts, seconds, thirds


def _columns(name: str, rows: Iterable[Iterable[Any]], width: int) -> list[tuple[Any, ...]]:
    check_iterable(name, rows)
    rows = list(rows)
    try:
        columns = list(zip(*rows, strict=True)) or [()] * width
    except TypeError:
        for row in rows:
            check_iterable(f"Each of {name}", row, f"a tuple of {width}")
        raise
    if len(columns) != width:
        raise ValueError(f"Each of {name} must have {width} items, not {len(columns)}.")
    return columns


def subvals(items: Iterable[A], replacements: Iterable[tuple[int, A]]) -> tuple[A, ...]:
    """`items` as a tuple, with each `(index, value)` of `replacements` put in.

    >>> cx.util.subvals([1, 2, 3], [(0, 10), (2, 30)])
    (10, 2, 30)
    """
    check_iterable("items", items)
    result = list(items)
    for index, value in zip(*_columns("replacements", replacements, 2), strict=True):
        check_type("Each index of replacements", index, SupportsIndex | slice, "an integer")
        result[index] = value
    return tuple(result)


def split_list(items: Iterable[A], sizes: Iterable[int]) -> list[list[A]]:
    """Lists of the given sizes, and one more with the rest.

    >>> cx.util.split_list(range(5), [1, 2])
    [[0], [1, 2], [3, 4]]
    """
    check_iterable("items", items)
    check_iterable("sizes", sizes)
    items, sizes = list(items), list(sizes)
    check_integers("sizes", sizes, "a list of integers")
    if min(sizes, default=0) < 0 or sum(sizes) > len(items):
        raise ValueError(f"Cannot take pieces of sizes {sizes} from {len(items)} items.")
    return [
        items[start:end]
        for start, end in itertools.pairwise([0, *itertools.accumulate(sizes), len(items)])
    ]


def split_dict(mapping: Mapping[A, B], names: Iterable[A]) -> list[B]:
    """The values in the order of `names`, which must be exactly the keys.

    >>> cx.util.split_dict({"a": 1, "b": 2}, ["b", "a"])
    [2, 1]
    """
    if not hasattr(mapping, "keys"):
        refuse("mapping", mapping, "a dict")
    check_iterable("names", names)
    names = list(names)
    if len(names) != len(mapping) or set(names) != set(mapping):
        raise ValueError(f"The names {names} must be exactly the keys {list(mapping)}.")
    return [mapping[name] for name in names]


def partition_list(flags: Iterable[Any], items: Iterable[A]) -> tuple[list[A], list[A]]:
    """The items whose flag is false, and those whose flag is true.

    >>> cx.util.partition_list([True, False, True], [1, 2, 3])
    ([2], [1, 3])
    """
    check_iterable("flags", flags)
    check_iterable("items", items)
    pairs = safe_zip(flags, items)
    return [item for flag, item in pairs if not flag], [item for flag, item in pairs if flag]


def split_merge(
    predicate: Callable[[A], Any], items: Iterable[A]
) -> tuple[list[A], list[A], Callable[[Sequence[B], Sequence[B]], list[B]]]:
    """The items for which `predicate` holds, the others, and a function that merges two such.

    >>> odd, even, merge = cx.util.split_merge(lambda n: n % 2, [1, 2, 3])
    >>> merge([-n for n in odd], even)
    [-1, 2, -3]
    """
    check_function(predicate, "predicate")
    check_iterable("items", items)
    items = list(items)
    flags = [bool(predicate(item)) for item in items]
    others, chosen = partition_list(flags, items)
    counts = len(chosen), len(others)

    def merge(new_chosen: Sequence[B], new_others: Sequence[B]) -> list[B]:
        if (len(new_chosen), len(new_others)) != counts:
            raise ValueError(
                f"merge needs lists of lengths {counts}, not {len(new_chosen), len(new_others)}."
            )
        sides = iter(new_others), iter(new_chosen)
        return [next(sides[flag]) for flag in flags]

    return chosen, others, merge


def tuple_insert(items: tuple[A, ...], index: int, value: A) -> tuple[A, ...]:
    """`items` with `value` at `index`, which runs from 0 to their number.

    >>> cx.util.tuple_insert((2, 3), 1, 8)
    (2, 8, 3)
    """
    check_type("items", items, Sized, "a tuple")
    check_integer("index", index)
    if not 0 <= index <= len(items):
        raise IndexError(f"Cannot insert at {index} into {len(items)} items.")
    return (*items[:index], value, *items[index:])


def tuple_delete(items: tuple[A, ...], index: int) -> tuple[A, ...]:
    """`items` without the one at `index`, which is not negative.

    >>> cx.util.tuple_delete((2, 8, 3), 1)
    (2, 3)
    """
    check_type("items", items, Sized, "a tuple")
    check_integer("index", index)
    if not 0 <= index < len(items):
        raise IndexError(f"Cannot delete at {index} from {len(items)} items.")
    return (*items[:index], *items[index + 1 :])


def canonicalize_axis(axis: SupportsIndex, ndim: int) -> int:
    """`axis`, counted from the front.

    >>> cx.util.canonicalize_axis(-1, 3)
    2
    """
    check_integer("axis", axis)
    check_number("ndim", ndim)
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of bounds for an array of dimension {ndim}.")
    return axis % ndim


def ceil_of_ratio(x: int, y: int) -> int:
    """`x / y` rounded up, exactly.

    >>> cx.util.ceil_of_ratio(7, 2)
    4
    """
    for name, value in ("x", x), ("y", y):
        if not hasattr(value, "__floordiv__"):
            refuse(name, value, "a number")
    if isinstance(y, int | float) and y == 0:
        raise ZeroDivisionError("y must be a number other than 0.")
    return -(-x // y)
