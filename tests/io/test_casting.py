"""Casts while loading, against NumPy's, and the memory that a load takes."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import compiles

import cellax as cx


def lazy_zeros(shape, dtype):
    return cx.lazy(lambda: {"w": cx.Param(jnp.zeros(shape, dtype))})


@pytest.mark.parametrize("convert", [None, lambda _, array: array[..., ::-1]])
@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_every_narrow_float_keeps_its_value(tmp_path, stored, convert):
    # Rows that are longer than what is cast at once, and no multiple of it.
    rows = np.arange(300_002).astype("uint16").view(jnp.dtype(stored)).reshape(2, -1)
    save_file({f"{i}.w": row for i, row in enumerate(rows)}, tmp_path / "file")
    stack = cx.lazy(lambda: cx.Stack(lambda: {"w": cx.Param(jnp.zeros(150_001))}, 2))
    cx.load(tmp_path / "file", stack, cast=True, convert=convert)
    with np.errstate(invalid="ignore"):
        expected = (convert("", rows) if convert else rows).astype("float32")
    np.testing.assert_array_equal(np.asarray(stack.w[...]), expected)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_a_loaded_cell_can_be_updated_and_is_read_apart(tmp_path, shape):
    save_file({"w": np.full(shape, 2, jnp.bfloat16)}, tmp_path / "file")
    tree = lazy_zeros(shape, "float32")
    cx.load(tmp_path / "file", tree, cast=True)
    before, step = tree["w"][...], cx.jit(lambda: tree["w"].addupdate(1), max_traces=1)
    step(), step()
    assert (before == 2).all() and (tree["w"][...] == 4).all() and tree["w"].shape == shape


def test_a_wide_lazy_cell_stays_wide_outside_x64(tmp_path):
    save_file({"w": np.full(2, 0.1)}, tmp_path / "file")
    with jax.enable_x64(True):
        tree = lazy_zeros(2, "float64")
    cx.load(tmp_path / "file", tree)
    with jax.enable_x64(True):
        assert tree["w"][...].tolist() == [0.1, 0.1]


def test_a_lazy_cell_is_loaded_with_no_second_copy_and_no_compilation(tmp_path):
    save_file({"w": np.ones(4_000_001, jnp.bfloat16)}, tmp_path / "file")
    tree = lazy_zeros(4_000_001, "float32")
    with compiles() as seen:
        tracemalloc.start()
        cx.load(tmp_path / "file", tree, cast=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert not seen and peak < 1.2 * 16e6
