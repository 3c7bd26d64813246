import json
import os
import random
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


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def foreign(path, arrays, **metadata):
    safetensors.numpy.save_file(
        {n: np.asarray(x) for n, x in arrays.items()}, path, metadata or None
    )
    return path


def test_format_1_opens_for_good():
    tree = Everything()
    assert cx.load(Path(__file__).parent / "release/format_1.safetensors", tree) == ([], [])
    assert bytes_of(tree) == bytes_of(filled(Everything()))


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
