import abc
import collections
import copy
import dataclasses
import functools
import inspect
import pickle
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import SAMPLES, InnerLoop, Tied, X, build
from support import Bag, assert_close, bytes_of, state_of

import cellax as cx


def test_paths_follow_the_order_of_assignment_and_list_a_tied_cell_once():
    w, Pair = cx.Param(1.0), collections.namedtuple("Pair", "left right")
    m = Bag(z=[Bag(w=w), None], _a={"y": cx.State(0), "x": w}, pair=Pair(3, cx.Rng(0)), text="t")
    assert list(cx.cells(m)) == ["z.0.w", "_a.y", "pair.right"]
    assert cx.cells(m, cx.Param) == {"z.0.w": w}
    assert cx.cells(cx.cells(m)) == cx.cells(m)


def test_paths_pass_through_a_transformed_module():
    w = cx.Param(1.0)

    class Layer(Bag):
        def __call__(self, train):
            return self.w[...]

    for wrapper in (cx.jit, cx.checkpoint, lambda m: functools.partial(m, train=True)):
        assert cx.cells(Bag(layer=wrapper(Layer(w=w)))) == {"layer.w": w}


def test_cycles_and_clashing_paths_raise():
    class Parent(cx.Module):
        def __init__(self):
            self.child = Bag(parent=self)

    loop = []
    loop.append(loop)
    for make in (Parent, lambda: loop, lambda: Bag(loop=loop)):
        with pytest.raises(ValueError, match="cycle"):
            cx.cells(make())
    with pytest.raises(ValueError, match=r"both have the path 'a\.b'"):
        cx.cells({"a.b": cx.Cell(0), "a": {"b": cx.Cell(0)}})


def test_a_module_is_frozen_with_read_only_copies():
    items, table = [1, [2]], np.zeros(2)
    m = Bag(w=cx.Param(0.0), items=items, names={"a": 1}, table=table)
    items.append(3)
    table[0] = 1
    assert m.items == [1, [2]] and m.table[0] == 0
    with pytest.raises(AttributeError, match=r"self.w\[\.\.\.\] = value"):
        m.w = 1.0
    for change in (lambda: setattr(m, "train", True), lambda: delattr(m, "items")):
        with pytest.raises(AttributeError, match="frozen"):
            change()
    for change in (lambda: m.items[1].append(1), lambda: m.names.update(b=2), m.items.sort):
        with pytest.raises(TypeError, match="frozen"):
            change()
    with pytest.raises(ValueError, match="read-only"):
        m.table[0] = 1
    assert cx.jit(lambda items, names: items[1][0] + names["a"])(m.items, m.names) == 3


def test_a_subclass_freezes_only_after_its_own_init():
    class Child(Bag):
        def __init__(self, size: int):
            super().__init__(a=1)
            self.b = size

    assert Child(2).b == 2
    assert list(inspect.signature(Child).parameters) == ["size"]


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}], ids=str)
def test_dataclass_modules_with_equal_fields_do_not_share_a_trace(options):
    @dataclasses.dataclass(**options)
    class Scale(cx.Module):
        size: int
        w: cx.Param = dataclasses.field(compare=False)

    a, b = Scale(1, cx.Param(2.0)), Scale(1, cx.Param(3.0))
    assert a == b and list(cx.cells(a)) == ["w"] and "w: Param" in repr(a)
    for jit in (cx.jit, jax.jit, functools.partial(cx.jit, static_argnums=0)):
        get = jit(lambda m: m.w[...])
        assert (get(a), get(b), get(copy.deepcopy(a))) == (2, 3, 2)


def test_a_module_can_be_abstract():
    class Base(cx.Module, abc.ABC):
        @abc.abstractmethod
        def act(self): ...

    with pytest.raises(TypeError, match="abstract"):
        Base()
    with pytest.raises(TypeError, match="argument"):
        cx.Module(1)


def test_repr_shows_paths_shapes_and_the_parameter_count():
    m = Bag(layer=cx.nn.Linear(100, 20, rng=cx.Rng(0)), steps=cx.State(0))
    assert repr(m).splitlines() == [
        "Bag(2,020 parameters)",
        "  layer.weight: Param float32[20,100]",
        "  layer.bias: Param float32[20]",
        "  steps: State int32[]",
    ]


@pytest.mark.parametrize("make", [lambda w: w, lambda w: Bag(w=w)])
def test_jax_tree_functions_do_not_see_inside(make):
    tree = make(cx.Param(jnp.ones(2)))
    for misuse in (
        jax.grad(lambda m: 1.0),
        jax.vmap(lambda m: 1.0),
        functools.partial(jax.tree.map, lambda x: x * 2),
        functools.partial(jax.tree.map, lambda x: jnp.ones(x.shape)),
    ):
        with pytest.raises((TypeError, ValueError)):
            misuse(tree)
    assert jax.device_put(tree) is tree and jax.block_until_ready(tree) is tree


@pytest.mark.sampled(3)
@pytest.mark.parametrize("sample", SAMPLES)
def test_write_restores_what_read_saw(sample):
    m = build(sample)
    before, snapshot, flat = bytes_of(m), cx.read(m), state_of(m)
    for values in (snapshot, flat):
        cx.jit(m)(X)
        cx.write(m, values)
        assert bytes_of(m) == before
    assert type(snapshot) is type(m) and not cx.cells(snapshot)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_deep_copy_runs_alike_and_apart(sample):
    m = build(sample)
    twins = (
        [copy.deepcopy(m), pickle.loads(pickle.dumps(m))]
        if sample is not InnerLoop
        else [copy.deepcopy(m)]
    )
    expected = cx.jit(m)(X), state_of(m)
    for twin in twins:
        assert_close((cx.jit(twin)(X), state_of(twin)), expected)
    assert_close(state_of(m), expected[1])


def test_write_checks_everything_first():
    tree = {"a": cx.Cell(1.0), "b": cx.Cell(jnp.ones(2, int))}
    before = bytes_of(tree)
    for values, message in [
        ({"a": 5.0}, r"no value: \['b'\]"),
        ({"a": 5.0, "b": 1, "c": 0}, r"no cell: \['c'\]"),
        ({"a": 5.0, "b": [1, 2, 3]}, "shape"),
        ({"a": 5.0, "b": 0.5}, "float32"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            cx.write(tree, values)
        assert bytes_of(tree) == before


def test_a_tied_cell_takes_one_value_under_any_path():
    m = build(Tied)
    cx.write(m, {"parts.decode.0": 2.0})
    assert m.encode[0, 0] == 2
    cx.write(m, {"encode": 3.0, "parts.decode.0": jnp.full((3, 5), 3.0)})
    with pytest.raises(ValueError, match="one tied cell"):
        cx.write(m, {"encode": 4.0, "parts.decode.0": 5.0})
    assert m.encode[0, 0] == 3


def test_wrap_picks_kinds_and_keeps_the_rest():
    tree = {
        "w": np.ones(2),
        "z": jnp.ones(2, complex),
        "n": jnp.int32(1),
        "fixed": [jnp.ones(1)],
        "f": len,
        "x": 0.5,
    }
    wrapped = cx.wrap(tree, trainable=lambda path: path != "fixed.0")
    kinds = {path: type(cell) for path, cell in cx.cells(wrapped).items()}
    assert kinds == {"w": cx.Param, "z": cx.Param, "n": cx.State, "fixed.0": cx.State}
    assert (wrapped["f"], wrapped["x"]) == (len, 0.5)


def test_a_wrapped_equinox_model_has_its_own_gradient():
    model = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    m = cx.wrap(model)
    grads = cx.jit(cx.grad(lambda: cx.read(m)(X[0])[0], wrt=m))()
    expected = eqx.filter_grad(lambda model: model(X[0])[0])(model)
    assert_close(grads["layers.0.weight"], expected.layers[0].weight)


class Indirect(cx.Module):
    def __init__(self, make):
        self.w = cx.Param(1.0)
        self.f = make(self)

    def forward(self):
        return self.w[...]


COPIERS = {
    "deepcopy": copy.deepcopy,
    "read": cx.read,
    "SlowModel": cx.SlowModel,
    "Stack": lambda m: cx.Stack.of([m]).unstack()[0],
}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize(
    "make",
    [
        lambda m: lambda: m.w[...],
        lambda m: jax.jit(m.forward),
        lambda m: lambda w=m.w: w[...],
        lambda m: cx.jit(lambda: m.w[...]),
    ],
)
def test_a_copy_refuses_a_function_that_holds_the_original(make, copier):
    with pytest.raises(TypeError, match=r"original's Indirect.w.*through 'f"):
        COPIERS[copier](Indirect(make))


def test_a_copy_refuses_a_plain_object_that_holds_the_original():
    with pytest.raises(TypeError, match=r"through 'f\.held'"):
        cx.SlowModel(Indirect(lambda m: types.SimpleNamespace(held=m.w)))


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.forward,
        lambda m: cx.jit(m.forward, max_traces=1),
        lambda m: cx.checkpoint(m.forward),
        lambda m: functools.partial(Indirect.forward, m),
    ],
)
def test_a_copy_rebinds_methods(make, copier):
    m = Indirect(make)
    assert m.f() == 1
    twin = COPIERS[copier](m)
    m.w[...] = 2
    assert (m.f(), twin.f()) == (2, 1)


@pytest.mark.parametrize("sample", [Tied, lambda rng: cx.LayerScan(lambda: Tied(rng), 2)])
def test_a_snapshot_is_an_ordinary_pytree(sample):
    m = build(sample)
    expected = cx.grad(lambda: m(X).sum(), wrt=m)()["encode"]
    assert_close(jax.jit(jax.grad(lambda s: s(X).sum()))(cx.read(m)).encode, expected)
    assert not cx.grad(lambda: jax.lax.stop_gradient(cx.read(m))(X).sum(), wrt=m)()["encode"].any()
    pair = jax.tree.map(lambda a, b: jnp.stack([a, 0 * b]), cx.read(m), cx.read(m))
    assert_close(jax.vmap(lambda s: s(X))(pair), jnp.stack([m(X), 0 * X]))
    assert_close(jax.device_get(cx.read(m))(X), m(X))
    assert_close(cx.jit(cx.grad(lambda s: s(X).sum()))(cx.read(m)).encode, expected)
    assert_close(
        cx.scan(lambda s, _: (s, None), cx.jit(lambda: cx.read(m))(), length=2)[0](X), m(X)
    )
    assert_close(
        cx.vmap(lambda k: jax.tree.map(lambda x: k * x, cx.read(m)))(jnp.array([1.0, 0.0])), pair
    )
    again = cx.wrap(cx.read(m))
    assert list(cx.cells(again)) == ["encode"]
    assert_close(again(X), m(X))


@pytest.mark.parametrize("wrapper", [jax.jit, jax.checkpoint, jax.tree_util.Partial])
def test_a_module_behind_a_wrapper_of_jax_is_listed_and_not_shared_by_a_copy(wrapper):
    m = Bag(layer=wrapper(build(Tied)))
    assert list(cx.cells(m)) == ["layer.encode"]
    with pytest.raises(TypeError, match="through 'layer"):
        cx.SlowModel(m)


net = Bag(w=cx.Param(1.0))


def test_an_attribute_named_like_a_global_is_no_closure():
    assert cx.read(Bag(net=net, get=lambda agent: agent.net)).net.w == 1


def test_write_does_not_drop_a_value_for_a_plain_array():
    with pytest.raises(ValueError, match=r"no cell: \['table'\]"):
        cx.write(Bag(w=cx.Param(1.0), table=jnp.ones(2)), {"w": 2.0, "table": jnp.zeros(2)})


def test_a_module_with_only_plain_arrays_is_still_closed_over():
    m = Bag(table=jnp.arange(3))
    for jit in (cx.jit, jax.jit):
        assert jit(lambda m: jnp.zeros(np.asarray(m.table)[2]))(m).shape == (2,)
