import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import cellax as cx
from cellax.io.reading import Stored


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    "metadata",
    [
        *(None, 0, False, "", [], {}, 2**80, -0.0, 0.1, "12", '{"a": 1}', "null"),
        {"b": [1, 1.0, True, None], "a": {'"\\\n\0': "模😀\udc80"}, "format": "mine"},
        [math.nan, math.inf, -math.inf],
    ],
)
def test_metadata_goes_round_and_no_array_is_read(path, metadata, monkeypatch):
    cx.save(path, cx.Param(1.0), metadata=metadata)
    monkeypatch.delattr(Stored, "read_into")
    assert repr(cx.load_metadata(path)) == repr(metadata)


def test_scalars_become_python_numbers(path):
    scalars = [jnp.int32(7), np.uint64(2**63), np.float32(0.1), jnp.bfloat16(1.5), np.array(True)]
    with jax.transfer_guard("disallow"):
        cx.save(path, {"w": cx.Param(jax.device_put(np.float32(1)))}, metadata=scalars)
    assert repr(cx.load_metadata(path)) == repr([7, 2**63, float(np.float32(0.1)), 1.5, True])


def test_what_would_not_come_back_is_refused(path):
    w, cycle = cx.Param(1.0), []
    cycle.append(cycle), cx.save(path, w)
    old = path.read_bytes()
    for value, message in [
        ({1: "cat"}, r"metadata\['a'\]\[0\] has the key 1.*str\(key\)"),
        ((3, 3), r"metadata\['a'\]\[0\] is \(3, 3\).*Use list"),
        (np.ones(1), "tolist"),
        (np.complex64(1j), "real numbers"),
        (jax.random.key(0), "cx.State"),
        (w, r"cell\[\.\.\.\]"),
        (b"text", "of type bytes"),
        (cycle, "contains itself"),
        ("x" * 10**8, "safetensors allows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cx.save(path, w, metadata={"a": [value]})
        assert path.read_bytes() == old


def test_the_header_as_other_programs_see_it(path):
    always = {"format": "pt", "cellax.format": "1", "cellax.dtypes": "{}"}
    for metadata, more in (None, {}), ({"step": 3}, {"cellax.metadata": '{"step": 3}'}):
        cx.save(path, cx.Param(1.0), metadata=metadata)
        with safetensors.safe_open(path, "numpy") as file:
            assert file.metadata() == always | more


def test_foreign_and_damaged_files(path):
    for metadata in None, {"format": "pt", "step": "3"}:
        safetensors.numpy.save_file({"w": np.ones(1, "f4")}, path, metadata)
        assert cx.load_metadata(path) is None
    safetensors.numpy.save_file({"w": np.ones(1, "f4")}, path, {"cellax.metadata": "{"})
    with pytest.raises(ValueError, match=r"damaged: its metadata 'cellax\.metadata'"):
        cx.load_metadata(path)
    assert cx.load(path, {"w": cx.Param(jnp.zeros(1))}) == ([], [])
    with pytest.raises(TypeError, match="In load_metadata, path must be a str"):
        cx.load_metadata(None)


def test_the_files_of_a_set_must_agree(tmp_path):
    index = tmp_path / "index.json"
    index.write_text(json.dumps({"metadata": {"size": 8}, "weight_map": {"a": "a", "b": "b"}}))

    def of_set(**metadata):
        for name, value in metadata.items():
            cx.save(tmp_path / name, {name: cx.Param(0.0)}, metadata=value)
        return cx.load_metadata(index)

    assert [of_set(a=None, b=None), of_set(a=None, b=3), of_set(a=3, b=3)] == [None, 3, 3]
    with pytest.raises(ValueError, match="whose metadata differ"):
        of_set(a=3, b=4)
