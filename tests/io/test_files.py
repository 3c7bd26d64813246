import cProfile
import json
import os
import pstats
import random
import stat
import struct
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from release.every_class import Everything, filled
from samples import SAMPLES, Deep, Noisy, X, build
from support import Bag, assert_close, bytes_of, state_of

import cellax as cx
from cellax.io.reading import MOST_KEPT_OPEN


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def foreign(path, arrays, **metadata):
    safetensors.numpy.save_file(
        {n: np.asarray(x) for n, x in arrays.items()}, path, metadata or None
    )
    return path


def by_hand(path, arrays, metadata=None):
    """A file of arrays that are given as their dtype's code, their shape and their bytes."""
    header, data = {"__metadata__": metadata or {}}, b""
    for name, (code, shape, raw) in arrays.items():
        offsets = [len(data), len(data) + len(raw)]
        header[name], data = {"dtype": code, "shape": shape, "data_offsets": offsets}, data + raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def set_of_files(folder, count):
    """The index of a set whose file `i` holds the array `w.i`, with the value `i`."""
    for i in range(count):
        foreign(folder / str(i), {f"w.{i}": np.float32(i)})
    index = folder / "index.json"
    index.write_text(json.dumps({"weight_map": {f"w.{i}": str(i) for i in range(count)}}))
    return index


ONE = ("F32", [], struct.pack("<f", 1))


def test_every_class_and_dtype_goes_round(path):
    def tree():
        with jax.enable_x64(True):
            wide = cx.wrap([jnp.zeros(2, dtype) for dtype in ("complex128", "float64", "int64")])
        narrow = cx.wrap(
            [jnp.zeros(3, dtype) for dtype in ("bool", "float8_e4m3fn", "float16", "uint8")]
        )
        return [Everything(), narrow], wide

    (source, wide), (target, wide_target) = tree(), tree()
    cx.save(path, filled(source)), cx.load(path, target)
    assert bytes_of(target) == bytes_of(source)
    with jax.enable_x64(True):
        (
            wide.append(cx.Rng(jax.random.key(5, impl="rbg"))),
            wide_target.append(cx.Rng(jax.random.key(0, impl="rbg"))),
        )
        filled(wide[:3])
        cx.save(path, wide), cx.load(path, wide_target)
        assert bytes_of(wide_target) == bytes_of(wide)


def test_the_library_reads_our_files(path):
    m = build(Noisy)
    cx.save(path, m)
    assert_close(safetensors.numpy.load_file(path), state_of(m))
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["cellax.format"] == "1"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_resumed_run_is_bit_for_bit_the_same(sample, path):
    def make(seed):
        m = sample(cx.Rng(seed))
        return Bag(m=m, opt=cx.Optimizer(m, optax.adam(0.1)))

    step, first, second = (
        cx.jit(lambda t: t.opt.minimize(lambda: jnp.mean(t.m(X) ** 2))),
        make(0),
        make(1),
    )
    step(first)
    cx.save(path, first), cx.load(path, second)
    assert [step(first), step(first), bytes_of(first)] == [
        step(second),
        step(second),
        bytes_of(second),
    ]


def test_stacks_and_lists_convert_both_ways_with_shared_cells_and_optimisers(path):
    def make(seed, stacked):
        rng = cx.Rng(seed)
        blocks = (
            cx.Stack(lambda: Deep(rng), 3)
            if stacked
            else [
                Bag(noisy=d.noisy.unstack(), rings=d.rings.unstack())
                for d in (Deep(rng) for _ in range(3))
            ]
        )
        return Bag(blocks=blocks, opt=cx.Optimizer({"blocks": blocks}, optax.adam(0.1)))

    stack, lists, again = filled(make(0, True)), make(1, False), make(2, True)
    cx.save(path, stack), cx.load(path, lists)
    assert_close(
        lists.blocks[2].noisy[1].linear.weight[...],
        cx.cells(stack)["blocks.noisy.linear.weight"][2, 1],
    )
    cx.save(path, lists), cx.load(path, again)
    assert bytes_of(again) == bytes_of(stack)


def test_members_load_in_the_order_of_their_numbers(path):
    stack = cx.Stack(lambda: Bag(w=cx.Param(0.0)), 12)
    cx.load(foreign(path, {f"blocks.{i}.w": np.float32(i) for i in range(12)}), {"blocks": stack})
    assert stack.w[...].tolist() == list(range(12))


def test_ways_to_fit_that_are_the_same_count_once(path):
    stack, lists = cx.Stack(lambda: [cx.Param(0.0)], 1), [[cx.Param(0.0)]]
    cx.save(path, [[cx.Param(3.0)]]), cx.load(path, stack)
    cx.save(path, stack), cx.load(path, lists)
    assert cx.cells(stack)["0"][...].tolist() == [3] and lists[0][0][...] == 3


@pytest.mark.parametrize("name", "01")
def test_a_list_fills_a_tied_stack_by_either_path(path, name):
    stack = cx.Stack(lambda: {"c": cx.Param(0.0)}, 2)
    cx.save(path, {name: [{"c": cx.Param(1.0)}, {"c": cx.Param(2.0)}]})
    assert cx.load(path, [stack, stack]) == ([], []) and stack.c[...].tolist() == [1, 2]


def test_weights_as_pytorch_saves_them(path):
    m = build(Noisy)
    arrays = {
        f"model.{name}": np.full(c.shape, 2, jnp.bfloat16)
        for name, c in cx.cells(m).items()
        if name != "drop.rng"
    }
    arrays |= {"model.norm.num_batches_tracked": np.int64(9), "position_ids": np.arange(3)}
    foreign(path, arrays, format="pt")

    def rename(name):
        return name.removeprefix("model.") if name.startswith("model.") else None

    with pytest.raises(ValueError, match=r"is bfloat16 \(cast=True"):
        cx.load(path, m, rename=rename)
    assert cx.load(path, m, rename=rename, cast=True) == ([], [])
    assert (m.linear.weight[0, 0], m.norm.num_batches_tracked[...]) == (2, 9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_of_files(tmp_path, encoding):
    tree, index = (
        cx.wrap({"a": jnp.zeros(1), "b": jnp.zeros(1)}),
        tmp_path / "model.safetensors.index.json",
    )
    for value, name in enumerate("ab", start=1):
        foreign(tmp_path / name, {name: np.full(1, value, np.float32)})
    index.write_text(json.dumps({"weight_map": {"a": "a", "b": "b"}}), encoding)
    cx.load(str(index), tree)
    assert (tree["a"][0], tree["b"][0]) == (1, 2)
    for text, message in [
        ('{"weight_map": {"a": "b"}}', "lack them"),
        ("{}", "weight_map"),
        ("[", "weight_map"),
        ("[]", "weight_map"),
        ('{"weight_map": {"a": 1}}', "weight_map"),
        ('{"weight_map": {"a": "gone"}}', "gone"),
    ]:
        index.write_text(text)
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            cx.load(index, tree)


def test_a_tied_cell_by_any_path_and_loose_loading(path):
    w, one = cx.Param(0.0), np.float32(1)
    tree = {"in": w, "out": w, "new": cx.Param(5.0)}
    assert cx.load(foreign(path, {"out": one, "old": one}), tree, strict=False) == (
        ["new"],
        ["old"],
    )
    assert (w[...], tree["new"][...]) == (1, 5)
    assert cx.load(foreign(path, {"in": 2 * one, "out": 2 * one, "new": one}), tree) == ([], [])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"a": None, "renamed": np.float32(1)}, {}, r"(?s)lacks 'a'.*no cell takes 'renamed'"),
        (
            {"a": np.ones(1, np.float32)},
            {"strict": False},
            r"'a' has shape \[1\], but 'a' is float32\[\]",
        ),
        ({"a": np.float64(1), "n": np.float32(1)}, {}, r"(?s)'a' is float64.*'n' is float32"),
        ({"n": np.float32(1)}, {"cast": True}, "'n' is float32"),
        ({"n": np.int64(2**40)}, {}, "out of range"),
        (
            {"s.1": None},
            {"strict": False},
            r"the file has 's.0' \[\]: they do not make up the stack",
        ),
        ({"s.2": np.float32(1)}, {"strict": False}, "do not make up the stack"),
        (
            {"s.0": np.ones(2, np.float32), "s.1": None},
            {"strict": False},
            "do not make up the stack",
        ),
        ({"s.1": np.ones(2, np.float32)}, {}, "'s.1' has shape"),
        ({"tie": np.float32(2)}, {}, "differ, but are one tied cell"),
        ({}, {"strict": False, "rename": "x{}".format}, "nothing matches"),
        ({}, {"strict": False, "rename": lambda _: None}, "nothing matches"),
        ({}, {"rename": lambda _: "a"}, "for both"),
    ],
)
def test_a_file_that_does_not_fit_lists_the_causes_and_writes_nothing(
    path, changes, options, message
):
    tree = {
        "a": (a := cx.Param(0.0)),
        "tie": a,
        "n": cx.State(0),
        "s": cx.Stack(lambda: cx.Param(0.0), 2),
    }
    before, arrays = (
        bytes_of(tree),
        {"a": np.float32(1), "n": np.int32(1), "s.0": np.float32(1), "s.1": np.float32(1)}
        | changes,
    )
    with pytest.raises(ValueError, match=message):
        cx.load(foreign(path, {n: x for n, x in arrays.items() if x is not None}), tree, **options)
    assert bytes_of(tree) == before


def test_part_of_a_stack_in_the_tree_raises(path):
    cx.save(path, {"s": cx.Stack(lambda: cx.Param(1.0), 3)})
    with pytest.raises(ValueError, match="do not make up the stack"):
        cx.load(path, {"s": [cx.Param(0.0), cx.Param(0.0)]}, strict=False)


def test_truncated_foreign_and_newer_files(path):
    w = cx.Param(jnp.zeros(4))
    cx.save(path, {"w": cx.Param(jnp.ones(4))})
    whole = path.read_bytes()
    for damaged in (
        b"",
        whole[:5],
        whole[:30],
        whole[:-1],
        whole + b"\0",
        b"PK\x03\x04" + whole,
        b"version https://git-lfs",
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cut short, damaged, or not a safetensors file"):
            cx.load(path, {"w": w})
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        cx.load(foreign(path, {"w": np.ones(4, np.float32)}, **{"cellax.format": "2"}), {"w": w})
    assert not w[...].any()


def test_misuse_is_explained(path):
    w = cx.Param(0.0)
    for call, message in [
        (lambda: cx.save(path, {"w": jnp.ones(2)}), "no cells"),
        (lambda: cx.save(path.parent, w), "is a folder"),
        (lambda: cx.load(path.parent, w), "is a folder"),
        (lambda: cx.load(path, w), "No such file"),
        (cx.jit(lambda: cx.save(path, w)), "outside every transform"),
    ]:
        with pytest.raises((ValueError, OSError, RuntimeError), match=message):
            call()


def test_a_wrong_argument_is_named(path):
    w = cx.Param(0.0)
    cx.save(path, {"w": w})
    for function in cx.save, cx.load:
        for arguments, error, message in [
            (({"w": w}, path), TypeError, "path must be a str.*not dict. The path comes first"),
            ((None, w), TypeError, "path must be a str.*not NoneType"),
            ((bytes(path), w), TypeError, "path must be a str.*not bytes"),
            (("", w), ValueError, "path must name a file"),
            (("a\0b", w), ValueError, "path must name a file"),
            ((path, None), ValueError, "tree, a NoneType, holds no cells.*Give a module"),
        ]:
            with pytest.raises(error, match=message):
                function(*arguments)
    with pytest.raises(TypeError, match=r"rename must be a function.*names\.get"):
        cx.load(path, {"w": w}, rename={"w": "w"})
    with pytest.raises(KeyError, match=r"in rename\('w'\)"):
        cx.load(path, {"w": w}, rename={}.__getitem__)
    for flag, value in ("cast", jnp.bfloat16), ("strict", "no"):
        with pytest.warns(cx.CellWarning, match=f"{flag} takes True or False") as seen:
            cx.load(path, {"w": w}, **{flag: value})
        assert seen[0].filename == __file__


def test_the_remedy_for_a_head_of_another_size_works(path):
    def net(classes, seed):
        rng = cx.Rng(seed)
        return {"body": cx.nn.Linear(2, 2, rng=rng), "head": cx.nn.Linear(2, classes, rng=rng)}

    old, new = net(3, 0), net(5, 1)
    cx.save(path, old)
    with pytest.raises(ValueError, match="lambda name: None if") as caught:
        cx.load(path, new, strict=False)
    options = eval(f"dict({str(caught.value).split(' pass ')[1]})")
    assert cx.load(path, new, **options) == (["head.weight", "head.bias"], [])
    assert bytes_of(new) == bytes_of({"body": old["body"], "head": net(5, 1)["head"]})


@pytest.mark.parametrize("function", [cx.save, cx.load])
@pytest.mark.parametrize("url", ["gs://bucket/a", "custom+x://bucket/a", Path("s3://bucket/a")])
def test_a_url_is_refused(tmp_path, monkeypatch, function, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"is a URL.*Orbax"):
        function(url, cx.Param(1.0))
    assert not os.listdir()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("HOME", str(tmp_path / "home"))
    w = cx.Param(0.0)
    cx.save("~/a", cx.Param(1.0)), cx.load(Path("~/a"), w)
    assert w[...] == 1 and os.listdir() == ["home"] and os.listdir("home") == ["a"]


@pytest.mark.parametrize("name", ["~/a", "gs://bucket/a"])
def test_a_file_in_a_local_folder_with_such_a_name_still_opens(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("HOME", str(tmp_path / "home"))
    w = cx.Param(0.0)
    cx.save(tmp_path / name, cx.Param(1.0)), cx.load(name, w)
    assert w[...] == 1


@pytest.mark.parametrize("name", ["模" * 85, "😀" * 63, "a" * 255, "12:30", "~a~", "state.json"])
def test_any_name_goes_round(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    w = cx.Param(0.0)
    cx.save(name, cx.Param(1.0)), cx.load(name, w)
    assert w[...] == 1 and os.listdir() == [name]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Needs named pipes.")
@pytest.mark.parametrize("function", [cx.save, cx.load])
def test_a_pipe_is_neither_replaced_nor_waited_for(tmp_path, function):
    pipe, link = tmp_path / "pipe", tmp_path / "link"
    os.mkfifo(pipe), link.symlink_to(pipe)
    for path in pipe, link:
        with pytest.raises(OSError, match="not a regular file"):
            function(path, cx.Param(1.0))
    assert stat.S_ISFIFO(link.stat().st_mode) and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize(
    ("code", "dtype", "raw"),
    [
        ("F8_E8M0", "float8_e8m0fnu", b"\x80"),
        ("F8_E4M3FNUZ", "float8_e4m3fnuz", b"\x48"),
        ("F8_E5M2FNUZ", "float8_e5m2fnuz", b"\x44"),
    ],
)
def test_the_newer_dtypes_of_safetensors_are_read_but_not_written(path, code, dtype, raw):
    if code != "F8_E8M0":
        pytest.importorskip("safetensors", "0.8")
    by_hand(path, {"w": (code, [1], raw)})
    for target in "float32", "float8_e4m3fn", dtype:
        w = cx.State(np.ones(1, target))
        cx.load(path, {"w": w}, cast=target != dtype)
        assert np.asarray(w).astype("f4").tolist() == [2]
    cx.save(path, {"w": w})
    assert safetensors.numpy.load_file(path)["w"].tolist() == [list(raw)]


@pytest.mark.parametrize(
    "dtype", ["int2", "uint4", "float4_e2m1fn", "float8_e3m4", "float8_e4m3", "float8_e8m0fnu"]
)
def test_dtypes_that_need_a_note_go_round(path, dtype):
    w = cx.State(np.zeros(3, dtype))
    cx.save(path, cx.State(np.ones(3, dtype))), cx.load(path, w)
    assert np.asarray(w).astype("f4").tolist() == [1, 1, 1]


@pytest.mark.parametrize(("code", "size"), [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6)])
def test_packed_dtypes_are_refused_and_can_be_skipped(path, code, size):
    by_hand(path, {"a": ONE, "w": (code, [2, 4], bytes(size))})
    a = cx.Param(0.0)
    for w in cx.Param(jnp.ones((2, 4))), [cx.Param(jnp.ones(4)) for _ in range(2)]:
        with pytest.raises(ValueError, match=f"'w' has the dtype {code}, packed.*convert it"):
            cx.load(path, {"a": a, "w": w}, cast=True)
    assert cx.load(path, {"a": a}, strict=False) == ([], ["w"]) and a[...] == 1


@pytest.mark.parametrize(
    "metadata",
    [
        *({"cellax.format": text} for text in ("", "one", "0", "-1", "1.0", "²", 1)),
        *({"cellax.dtypes": text} for text in ("", "{", "[1]", "null", "[" * 10**5, {})),
        *({"cellax.dtypes": json.dumps({"w": note})} for note in (1, None, "", ["int4"])),
    ],
)
def test_damaged_metadata(path, metadata):
    with pytest.raises(ValueError, match=r"model\.safetensors is.* damaged"):
        cx.load(by_hand(path, {"w": ONE}, metadata), {"w": cx.Param(0.0)})


@pytest.mark.parametrize(
    ("note", "array"),
    [
        ("key:threefry2x32", ("U32", [3], bytes(12))),
        ("key:threefry2x32", ("F32", [2], bytes(8))),
        ("key:threefry2x32", ("U32", [], bytes(4))),
        ("key:rbg", ("U32", [2], bytes(8))),
        ("key:", ("U32", [2], bytes(8))),
        ("key:unheard_of", ("U32", [2], bytes(8))),
        ("float32", ("U8", [3], bytes(3))),
        ("float32", ("U8", [8], bytes(8))),
        ("float32", ("U8", [0], b"")),
        ("float32", ("I32", [4], bytes(16))),
        ("int4", ("U8", [], bytes(1))),
        *((note, ("U8", [8], bytes(8))) for note in ("object", ">f8", "f4,f4", "U2", "pi", "?!")),
    ],
)
def test_a_damaged_note_is_found_before_anything_is_written(path, note, array):
    by_hand(path, {"a": ONE, "b": array, "c": ONE}, {"cellax.dtypes": json.dumps({"b": note})})
    b = cx.Rng(0) if note.startswith("key:") else cx.Param(0.0)
    tree = {"a": cx.Param(0.0), "b": b, "c": cx.Param(0.0)}
    before = bytes_of(tree)
    with pytest.raises(ValueError, match=r"(?s)nothing was written.*'b' .*damaged"):
        cx.load(path, tree, cast=True)
    assert bytes_of(tree) == before


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_cast_that_overflows_warns_before_anything_is_written(path, dtype):
    foreign(path, {"a": np.float32(1), "b": np.float32(1e6)})
    tree = {"a": cx.Param(0.0), "b": cx.Param(np.zeros((), dtype))}
    with pytest.raises(cx.CellWarning, match="'b' holds values that overflow"):
        cx.load(path, tree, cast=True)
    assert tree["a"][...] == 0
    with pytest.warns(cx.CellWarning, match="overflow"):
        cx.load(path, tree, cast=True)
    assert tree["a"][...] == 1


def test_cells_load_in_order_and_a_failing_device_is_told_of(path, monkeypatch):
    tree, device_put = [cx.Param(0.0) for _ in range(20)], jax.device_put
    cx.save(path, [cx.Param(i + 1.0) for i in range(20)])

    def full_at_ten(value, *args):
        if value == 10:
            raise MemoryError
        return device_put(value, *args)

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="after 9 of 20 cells"):
        patch.setattr(jax, "device_put", full_at_ten)
        cx.load(path, tree)
    assert cx.read(tree) == [*range(1, 10), *[0] * 11]


@pytest.mark.long
def test_every_transfer_is_explicit(path):
    def tree():
        mesh = jax.make_mesh((8,), ("d",), (jax.sharding.AxisType.Auto,))
        with jax.set_mesh(mesh):
            spread = [cx.Stack(lambda: cx.Rng(0), 8), cx.Param(jnp.zeros(8))]
            cx.shard(spread, lambda *_: jax.P("d"))
        return [Everything(), spread]

    source, target = filled(tree()), tree()
    with jax.transfer_guard("disallow"):
        cx.save(path, source), cx.load(path, target)
    assert bytes_of(target) == bytes_of(source)


WIDE = [np.int64(2**40), np.uint64(2**63), np.float64(1 + 2**-40), np.complex128(1j + 2**-40 * 1j)]


def test_wide_cells_are_saved_whole_outside_x64(path):
    with jax.enable_x64(True):
        source, target = cx.wrap(WIDE), cx.wrap([0 * value for value in WIDE])
    cx.save(path, source)
    with jax.enable_x64(True):
        cx.load(path, target)
        assert list(bytes_of(target).values()) == [value.tobytes() for value in WIDE]


def test_wide_cells_are_loaded_whole_outside_x64(path):
    with jax.enable_x64(True):
        target = cx.wrap([0 * value for value in WIDE])
        cx.save(path, cx.wrap(WIDE))
    cx.load(path, target)
    with jax.enable_x64(True):
        assert list(bytes_of(target).values()) == [value.tobytes() for value in WIDE]


def test_a_set_of_more_files_than_may_be_open(tmp_path):
    resource = pytest.importorskip("resource")
    index, w = set_of_files(tmp_path, 1100), cx.Param(jnp.zeros(1100))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        cx.load(index, {"w": w})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert w[...].tolist() == list(range(1100))


def load_with_a_change(index, tree, change):
    """Makes the change once the headers are read, which is when `rename` runs."""

    def rename(name):
        if name == "w.0":
            change()
        return name

    cx.load(index, tree, rename=rename)


def test_an_open_file_that_is_replaced_is_read_as_it_was(tmp_path):
    index, w = set_of_files(tmp_path, 2), cx.Param(jnp.zeros(2))
    load_with_a_change(index, {"w": w}, lambda: cx.save(tmp_path / "1", {"w.1": cx.Param(7.0)}))
    assert w[...].tolist() == [0, 1]


@pytest.mark.parametrize("how", ["replaced", "overwritten", "deleted"])
def test_a_file_that_changes_during_a_load_is_not_mixed_in(tmp_path, how):
    last = 1 if how == "overwritten" else MOST_KEPT_OPEN
    index, file = set_of_files(tmp_path, last + 1), tmp_path / str(last)
    tree, other = {"w": [cx.Param(-1.0) for _ in range(last + 1)]}, tmp_path / "other"
    foreign(other, {f"w.{last}": np.float32(7)})
    os.utime(file, (0, 0)), os.utime(other, (0, 0))
    change = {
        "replaced": lambda: other.replace(file),
        "overwritten": lambda: file.write_bytes(other.read_bytes()),
        "deleted": file.unlink,
    }[how]
    with pytest.raises((ValueError, FileNotFoundError), match=r"changed while|No such file"):
        load_with_a_change(index, tree, change)
    assert cx.read(tree["w"]) == [-1] * (last + 1)


def test_a_save_makes_folders_follows_links_and_keeps_the_mode(tmp_path):
    real, link, w = tmp_path / "new/folder/file", tmp_path / "latest", cx.Param(1.0)
    cx.save(real, w)
    real.chmod(0o600), link.symlink_to(real)
    cx.save(link, cx.Param(2.0)), cx.load(real, w)
    assert w[...] == 2 and link.is_symlink() and real.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_leaves_the_old_file(path):
    resource = pytest.importorskip("resource")
    cx.save(path, cx.Param(1.0))
    old, limits, large = (
        path.read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
        cx.Param(jnp.ones(2**22)),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(OSError, match="as it was"):
            cx.save(path, large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old and os.listdir(path.parent) == [path.name]


SAVER = """
import os, sys, numpy as np, cellax as cx
# No backend runs yet, so this process can fork.
while sys.stdin.readline():
    if os.fork() == 0:
        tree = [cx.State(np.zeros(2**17, "int32")) for _ in range(4)]
        for count in range(10**9):
            cx.write(tree, [count] * 4)
            cx.save(sys.argv[1], tree)
            if count == 0:
                print(os.getpid(), flush=True)
    os.wait()
"""


@pytest.mark.long
def test_fifty_kills_leave_fifty_files_that_load(path):
    tree, delays = [cx.State(jnp.zeros(2**17, int)) for _ in range(4)], random.Random(0)
    with subprocess.Popen(
        [sys.executable, "-c", SAVER, path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as parent:
        for _ in range(50):
            print(file=parent.stdin, flush=True)
            saver = int(parent.stdout.readline())
            time.sleep(delays.uniform(0, 0.02))
            os.kill(saver, 9)
            cx.load(path, tree)
            assert len(np.unique(cx.read(tree))) == 1
    assert len(os.listdir(path.parent)) > 1  # Some kills did land in the middle of a save.


def test_host_memory_stays_near_the_largest_array(path):
    tree = [cx.State(jnp.zeros(2**20)) for _ in range(16)]
    cx.save(path, tree), cx.load(path, tree)
    tracemalloc.start()
    cx.save(path, tree), cx.load(path, tree)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.5 * 2**22


@pytest.mark.parametrize(
    ("name", "near"),
    [
        (lambda n: ".".join(["0"] * n), lambda n: "w"),
        (lambda n: ".".join(["0"] * n) + ".w", lambda n: "0.w"),
        (lambda n: ".".join(["0"] * n), lambda n: ".".join(["0"] * (n - 4))),
        (lambda n: "1" * 100 * n + ".w", lambda n: "w"),
    ],
)
def test_the_work_of_a_load_is_in_proportion_to_the_names(path, name, near):
    def calls(length):
        foreign(path, {name(length): np.float32(0)})
        tree, profile = {near(length): cx.Param(0.0)}, cProfile.Profile()
        with pytest.raises(ValueError, match="does not fit"), profile:
            cx.load(path, tree)
        return pstats.Stats(profile).total_calls

    assert calls(20) * 3 > calls(60)


def test_an_empty_array_with_a_long_axis_is_refused_at_once(path):
    by_hand(path, {"w": ("F32", [0, 10**12], b"")})
    with pytest.raises(ValueError, match="do not make up the stack"):
        cx.load(path, [[{"w": cx.Param(0.0)}]])
