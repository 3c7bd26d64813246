import collections
import itertools
import os
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from release.every_class import Everything, filled
from safetensors.numpy import load_file, save_file
from samples import Deep
from support import Bag, assert_close, bytes_of

import cellax as cx


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def attention():
    return {name: cx.nn.Linear(2, 2, bias=False, rng=cx.Rng(0)) for name in "qkv"}


def split(name, array):
    parts = np.split(array.T, 3)
    return {name.replace("qkv", f"{n}.weight"): x for n, x in zip("qkv", parts, strict=True)}


def test_a_square_kernel_is_transposed(path):
    kernel, bias, x = normal(3, 3), normal(3, seed=1), normal(5, 3, seed=2)
    save_file({"kernel": kernel, "bias": bias}, path)
    layer, names = cx.nn.Linear(3, 3, rng=cx.Rng(0)), {"kernel": "weight", "bias": "bias"}
    cx.load(path, layer, rename=names.get, convert=lambda n, a: a.T if n == "kernel" else a)
    assert_close(layer(x), x @ kernel + bias)


@pytest.mark.parametrize("stacked", [False, True])
def test_fused_kernels_are_split_in_two_runs_each(path, stacked):
    kernels, calls = normal(12, 2, 6), collections.Counter()
    save_file({f"h.{i}.qkv": kernel for i, kernel in enumerate(kernels)}, path)
    blocks = cx.Stack(attention, 12) if stacked else [attention() for _ in range(12)]

    def counted(name, array):
        calls[name] += 1
        return split(name, array)

    result = cx.load(path, blocks, convert=counted, rename=lambda name: name.removeprefix("h."))
    assert result == ([], []) and list(calls.values()) == [2] * 12
    for block, kernel in zip(blocks.unstack() if stacked else blocks, kernels, strict=True):
        assert_close(np.hstack([block[name](np.eye(2, dtype="f4")) for name in "qkv"]), kernel)


def test_a_vocabulary_is_padded_for_a_tied_cell(path):
    table, w = normal(5, 2), cx.Param(jnp.ones((8, 2)))
    save_file({"embed": table, "head": table}, path)
    tree = {"embed": w, "head": w}
    cx.load(path, tree, convert=lambda _, array: jnp.pad(array, [(0, 3), (0, 0)]))
    assert w[...].tolist() == table.tolist() + [[0, 0]] * 3
    with pytest.raises(ValueError, match="differ, but are one tied cell"):
        cx.load(path, tree, convert=lambda name, array: np.full((8, 2), len(name), "f4"))


def test_a_converted_stack_goes_into_a_list(path):
    kernels, calls = normal(4, 2, 3), []
    save_file({"w": kernels}, path)
    blocks = [{"w": cx.Param(jnp.zeros((3, 2)))} for _ in range(4)]
    cx.load(path, blocks, convert=lambda name, array: calls.append(name) or array.swapaxes(1, 2))
    assert [block["w"][...].T.tolist() for block in blocks] == kernels.tolist()
    assert calls == ["w", "w"]


def test_a_change_in_place_counts_and_an_empty_dict_drops(path):
    save_file({"w": np.ones(2, "f4"), "junk": np.ones(1)}, path)
    w = cx.Param(jnp.zeros(2))
    cx.load(path, {"w": w}, convert=lambda n, a: np.multiply(a, 3, out=a) if n == "w" else {})
    assert w[...].tolist() == [3, 3]


def test_convert_gets_numpy_arrays_of_every_dtype_and_no_keys(path):
    def tree():
        odd = [cx.State(np.ones(shape, "uint4")) for shape in [(), (3,), (0, 2)]]
        return [Everything(), cx.Param(jnp.ones((2, 3), "bfloat16"))], odd

    source, target, seen = tree(), tree(), {}
    filled(source[0]), cx.write(target[1], jax.tree.map(np.zeros_like, cx.read(target[1])))

    def flip(name, array):
        seen[name] = type(array), array.dtype
        return np.flip(array)

    expected = {
        name: (np.ndarray, cell.dtype)
        for name, cell in cx.cells(source).items()
        if not isinstance(cell, cx.Rng)
    }
    for function, cells in (cx.save, source), (cx.load, target):
        seen.clear(), function(path, cells, convert=flip)
        assert seen == expected
    assert bytes_of(target) == bytes_of(source)


def test_converted_values_are_checked_before_anything_is_written(path):
    save_file({"a": np.ones(1, "f4"), "b": np.ones(1, "i8")}, path)
    tree = {"a": cx.Param(jnp.zeros(1, "float16")), "b": cx.State(jnp.zeros(1, "int32"))}
    for change, error, message in [
        ({"b": np.ones(2, "i4")}, ValueError, r"'b' has shape \[2\]"),
        ({"b": np.full(1, 2**40)}, ValueError, "'b' holds values out of range"),
        ({"a": np.full(1, 1e6)}, cx.CellWarning, "'a' holds values that overflow"),
    ]:
        with pytest.raises(error, match=message):
            cx.load(path, tree, cast=True, convert=change.get)
        assert tree["a"][0] == tree["b"][0] == 0


@pytest.mark.parametrize("function", [cx.save, cx.load])
@pytest.mark.parametrize(
    ("for_b", "error", "message"),
    [
        (lambda a: 1 / 0, ZeroDivisionError, r"in convert\('b', array\), with float32\[2\]"),
        (lambda a: None, TypeError, r"convert\('b', array\) must give an array.*None"),
        (lambda a: (a, a), TypeError, "must give an array"),
        (lambda a: {0: a}, TypeError, "must give an array"),
        (lambda a: a.astype(object), TypeError, "the dtype object"),
        (lambda a: a.astype(">f4"), TypeError, "the dtype >f4"),
        (lambda a: jax.random.key(0), TypeError, "the dtype key"),
        (lambda a: {"a": a}, ValueError, "convert gives 'a' for both 'a' and 'b'"),
    ],
)
def test_a_bad_convert_changes_nothing(path, function, for_b, error, message):
    save_file({"a": np.ones(2, "f4"), "b": np.ones(2, "f4")}, path)
    tree = {name: cx.Param(jnp.zeros(2)) for name in "ab"}
    before = path.read_bytes(), bytes_of(tree)
    with pytest.raises(error, match=message):
        function(path, tree, convert=lambda name, a: for_b(a) if name == "b" else a)
    assert (path.read_bytes(), bytes_of(tree)) == before


@pytest.mark.parametrize("function", [cx.save, cx.load])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (np.zeros(2, "f4"), "other values"),
        (np.ones(1, "f4"), r"float32\[2\]}, and then {'w': float32\[1\]"),
        (np.ones(2, "i4"), "and then {'w': int32"),
        ({}, "and then {}"),
    ],
)
def test_a_second_run_must_give_what_the_first_did(path, function, second, message):
    tree, results = {"w": cx.Param(jnp.full(2, 5.0))}, iter([np.ones(2, "f4"), second])
    cx.save(path, tree)
    old = path.read_bytes()
    with pytest.raises(ValueError, match=f"{message}.*when it ran again"):
        function(path, tree, convert=lambda *_: next(results))
    assert path.read_bytes() == old and os.listdir(path.parent) == [path.name]
    assert tree["w"][...].tolist() == [5, 5]


def test_save_unstacks_then_converts_then_renames(path):
    values, seeds = normal(3, 2, 3), itertools.count()
    stack = cx.Stack(lambda: Bag(w=cx.Param(values[next(seeds)]), rng=cx.Rng(0)), 3)
    cx.save(
        path,
        {"h": stack},
        unstack=True,
        convert=lambda at, a: {f"{at}.half": a.T.astype("f2"), f"{at}.wide": a.astype("f8")},
        rename=lambda name: None if "rng" in name or name == "h.1.w.wide" else f"m.{name}",
    )
    expected = {f"m.h.{i}.w.half": values[i].T.astype("f2") for i in range(3)}
    expected |= {f"m.h.{i}.w.wide": values[i].astype("f8") for i in (0, 2)}
    assert {n: (a.dtype, a.tolist()) for n, a in load_file(path).items()} == {
        n: (a.dtype, a.tolist()) for n, a in expected.items()
    }


def test_unstack_writes_what_lists_would(path):
    stack = filled(cx.Stack(lambda: Bag(rows=cx.Stack(lambda: [cx.Param(0.0), cx.Rng(0)], 2)), 3))
    cx.save(path, [Bag(rows=member.rows.unstack()) for member in stack.unstack()])
    expected = {name: array.tolist() for name, array in load_file(path).items()}
    cx.save(path, stack, unstack=True)
    assert {name: array.tolist() for name, array in load_file(path).items()} == expected


@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.adafactor(0.1, min_dim_size_to_factor=2)])
def test_an_unstacked_file_loads_back(path, tx):
    def make(seed):
        rng = cx.Rng(seed)
        blocks, empty = cx.Stack(lambda: Deep(rng), 3), cx.Stack(lambda: cx.Param(0.0), 0)
        return [blocks, cx.Optimizer(blocks, tx), empty, Everything()]

    source, target = filled(make(0)), make(1)
    cx.save(path, source, unstack=True), cx.load(path, target)
    assert bytes_of(target) == bytes_of(source)


def test_wrong_options_are_named_and_leave_the_old_file(path):
    tree = {"s": cx.Stack(lambda: cx.Param(0.0), 2), "s.0": cx.Param(1.0)}
    cx.save(path, tree)
    old = path.read_bytes()
    for options, error, message in [
        ({"rename": {}}, TypeError, "rename must be a function from a path"),
        ({"convert": "float16"}, TypeError, "convert must be a function"),
        ({"rename": lambda _: "w"}, ValueError, "'w' for both 's' and 's.0'"),
        ({"rename": len}, TypeError, "rename must give a str or None"),
        ({"rename": lambda _: None}, ValueError, "leave no array"),
        ({"rename": {"s": "__metadata__"}.get}, ValueError, "reserves"),
        ({"unstack": True}, ValueError, "two arrays have the path 's.0'"),
        ({"unstack": "no"}, cx.CellWarning, "unstack takes True or False"),
    ]:
        with pytest.raises(error, match=message):
            cx.save(path, tree, **options)
        assert path.read_bytes() == old
    with pytest.raises(TypeError, match="convert must be a function"):
        cx.load(path, tree, convert={})


@pytest.mark.parametrize("unstack", [False, True])
def test_host_memory_stays_near_one_array(path, unstack):
    tree = {f"s{i}": cx.Stack(lambda: cx.State(jnp.zeros((512, 512))), 4) for i in range(12)}
    tracemalloc.start()
    cx.save(path, tree, unstack=unstack, convert=lambda _, array: array + 1)
    cx.load(path, tree, convert=lambda _, array: array.swapaxes(-1, -2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.5 * 2**22 and all((cell[...] == 1).all() for cell in cx.cells(tree).values())


def test_a_masked_array_is_refused_as_a_result_and_as_an_attribute(tmp_path):
    def masked(*_):
        return np.ma.masked_array([1.0, 2.0], [False, True])

    with pytest.raises(ValueError, match=r"for 'w' is a NumPy masked array"):
        cx.save(tmp_path / "file", {"w": cx.Param(1.0)}, convert=masked)
    with pytest.raises(ValueError, match=r"Bag\.table is a NumPy masked array"):
        Bag(table=masked())
