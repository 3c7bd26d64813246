import dataclasses
import functools
import graphlib
import random

import jax
import pytest

from cellax import util


def test_sequences():
    assert util.safe_zip("ab", iter([1, 2])) == [("a", 1), ("b", 2)]
    assert util.safe_map(pow, [2, 3], [3, 2]) == [8, 9]
    assert (util.unzip2(iter([(1, 2), (3, 4)])), util.unzip2([])) == (((1, 3), (2, 4)), ((), ()))
    assert (util.unzip3([(1, 2, 3)]), util.unzip3([])) == (((1,), (2,), (3,)), ((), (), ()))
    assert util.subvals([1, 2, 3], [(0, 7), (-1, 9)]) == (7, 2, 9)
    assert util.split_list(range(5), [2, 0]) == [[0, 1], [], [2, 3, 4]]
    assert util.split_dict({"a": 1, "b": 2}, "ba") == [2, 1]
    assert util.partition_list([True, False, True], "abc") == (["b"], ["a", "c"])
    odd, even, merge = util.split_merge(lambda x: x % 2, [1, 2, 3])
    assert (odd, even, merge("ab", "c")) == ([1, 3], [2], ["a", "c", "b"])
    assert (util.tuple_insert((1, 2), 2, 3), util.tuple_delete((1, 2), 0)) == ((1, 2, 3), (2,))
    assert (util.canonicalize_axis(-1, 3), util.ceil_of_ratio(10**30 + 1, 10**30)) == (2, 2)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: util.safe_zip([1], []),
        lambda: util.safe_map(pytest.fail, [1, 2], [1]),
        lambda: util.unzip2([(1, 2), (1, 2, 3)]),
        lambda: util.unzip3([(1, 2)]),
        lambda: util.split_list([1], [2]),
        lambda: util.split_list([1], [-1]),
        lambda: util.split_dict({"a": 1, "b": 2}, "aa"),
        lambda: util.partition_list([True], []),
        lambda: util.split_merge(bool, [1])[2]([], []),
        lambda: util.tuple_insert((), 1, 0),
        lambda: util.tuple_delete((), 0),
        lambda: util.canonicalize_axis(3, 3),
    ],
)
def test_what_would_drop_something_raises(misuse):
    with pytest.raises((ValueError, IndexError)):
        misuse()


def test_wraps_and_curry():
    def power(x, n):
        """Raises to a power."""
        return x**n

    wrapper = util.wraps(power, "grad_{fun}", "{kind} of {fun}. {doc}", kind="Slope")(lambda: None)
    assert (wrapper.__name__, wrapper.__doc__) == (
        "grad_power",
        "Slope of power. Raises to a power.",
    )
    assert util.wraps(functools.partial(power, 2))(lambda: None).__name__ == "power"
    assert util.curry(power)(2)(n=3) == 8 and util.curry(power).__name__ == "power"


@dataclasses.dataclass
class Node:
    name: int
    parents: list = dataclasses.field(repr=False)


def test_toposort_on_random_graphs_a_long_chain_and_a_cycle():
    chance, nodes = random.Random(0), []
    for name in range(60):
        nodes.append(Node(name, chance.choices(nodes, k=min(name, chance.randrange(4)))))
    order = [node.name for node in util.toposort([*nodes[::-1], nodes[0]])]
    assert sorted(order) == sorted(
        graphlib.TopologicalSorter({n.name: [] for n in nodes}).static_order()
    )
    assert all(order.index(p.name) < order.index(n.name) for n in nodes for p in n.parents)
    chain = [Node(0, [])]
    for name in range(1, 100_000):
        chain.append(Node(name, [chain[-1]]))
    assert [node.name for node in util.toposort(chain[-1:])] == list(range(100_000))
    chain[1].parents.append(chain[2])
    with pytest.raises(
        ValueError, match=r"cycle: Node\(name=2\) -> Node\(name=1\) -> Node\(name=2\)\.$"
    ):
        util.toposort([chain[3]])
    assert util.toposort([]) == []


def test_ordered_set():
    items = util.OrderedSet("cab")
    items.add("c"), items.update("ed"), items.discard("a")
    assert list(items) == list("cbed") and items == set("bcde")
    assert (list(items & util.OrderedSet("dc")), list(items | {"z"}), list(items - {"b"})) == (
        list("cd"),
        list("cbedz"),
        list("ced"),
    )


@pytest.mark.parametrize("decorator", [util.cache(), util.cache, util.memoize])
def test_cache_keys(decorator):
    calls = []
    f = decorator(lambda *args, **kwargs: calls.append((args, kwargs)))
    keys = [1, 1.0, True, (1,), (1.0,), ((True,),), ((1,),), 0.0, -0.0]
    for key in keys * 2:
        f(key), f(named=key)
    assert len(calls) == 2 * len(keys)
    with jax.enable_x64(True):
        f(1)
    f.cache_clear()
    f(1)
    assert len(calls) == 2 * len(keys) + 2


def test_a_cache_has_a_limit():
    f = util.cache(2)(str)
    assert [f(i) for i in range(5)] == list("01234") and f.cache_info().currsize == 2


def test_hashable_functions():
    def make(default=0, keyword=0, closure=()):
        return util.as_hashable_function(closure)(lambda x=default, *, k=keyword: x + k)

    class Owner:
        def method(self):
            return self

    a, b = Owner(), Owner()
    assert make() == make() and hash(make()) == hash(make()) and make(2, 3)() == 5
    assert util.HashableFunction(a.method, ()) == util.HashableFunction(a.method, ())
    different = [
        make(),
        make(1),
        make(0.0),
        make([]),
        make(keyword=1),
        make(closure=1),
        make(closure=True),
    ]
    different += [
        util.HashableFunction(f, ())
        for f in (a.method, b.method, functools.partial(pow, 2), functools.partial(pow, 3))
    ]
    assert len(set(different)) == len(different)
