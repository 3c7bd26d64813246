"""Through a 16-bit view, a layer's gradient over many rows is that of the float32 layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_cases import Case
from support import assert_close, normal, temp_bytes

import cellax as cx

ROWS = 6001  # No 16-bit float holds this number, and both stop counting long before it.
NARROW = ["bfloat16", "float16"]
CASES = {
    "linear": Case("Linear", (4, 4), [(ROWS, 4)]),
    "embed": Case("Embed", (3, 4), [], call={"ids": np.ones(ROWS, int)}),
    "conv": Case("Conv", (4, 4, (1,)), [(ROWS, 1, 4)]),
    "transpose": Case("ConvTranspose", (4, 4, (2,)), [(ROWS, 4)]),
    "layer-norm": Case("LayerNorm", (4,), [(ROWS, 4)]),
    "rms-norm": Case("RMSNorm", (4,), [(ROWS, 4)]),
    "group-norm": Case("GroupNorm", (2, 4), [(ROWS, 2, 4)], {"rank": 1}),
    "batch-norm": Case("BatchNorm", (4,), [(ROWS, 4)], call={"train": False}),
    "gru": Case("GRUCell", (4, 4), [(ROWS, 4), (ROWS, 4)]),
    "lstm": Case("LSTMCell", (4, 4), [(ROWS, 4), (ROWS, 4), (ROWS, 4)]),
    "attention": Case("MultiheadAttention", (4, 2), [(ROWS, 2, 4)]),
    "attention-shared": Case("MultiheadAttention", (4, 2), [(ROWS, 1, 4), (2, 4)]),
}


def gradients(case, layer, dtype, seen_as=None):
    # Rows that are alike add up, where random ones would cancel.
    inputs = [(normal(*s) / 4 + jnp.broadcast_to(jnp.arange(4) / 3, s)) for s in case.shapes]

    def loss(inputs):
        used = seen_as(layer) if seen_as else cx.view(layer, dtype=dtype)
        outputs = case.run(used, [x.astype(dtype) for x in inputs])
        assert outputs[0].dtype == dtype
        return outputs[0].astype(jnp.float32).sum()

    with jax.numpy_dtype_promotion("strict"):
        return dict(cx.jit(cx.grad(loss, wrt=layer))(inputs))


def assert_alike(actual, expected, tolerance=0.02):
    for path, wanted in expected.items():
        scale = np.abs(wanted).max()
        assert_close({path: actual[path] / scale}, {path: wanted / scale}, tolerance)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", CASES)
def test_every_gradient_is_that_of_float32(name, dtype):
    case, layer = CASES[name], CASES[name].build()
    assert_alike(gradients(case, layer, dtype), gradients(case, layer, "float32"))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", ["linear", "embed", "conv", "layer-norm"])
def test_a_count_of_rows_is_exact(name, dtype):
    grads = gradients(CASES[name], CASES[name].build(), dtype)
    assert ((grads["weight"][1] if name == "embed" else grads["bias"]) == ROWS).all()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["linear", "embed", "layer-norm"])
def test_a_snapshot_in_16_bits_rounds_only_the_total(name):
    case, layer = CASES[name], CASES[name].build()
    grads = gradients(case, layer, "bfloat16", lambda m: cx.read(cx.view(m, dtype="bfloat16")))
    total = grads["weight"][1] if name == "embed" else grads["bias"]
    assert (total == np.float32(jnp.bfloat16(ROWS))).all()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["linear", "embed", "layer-norm"])
def test_values_are_those_of_weights_stored_in_16_bits_and_a_stop_stays(name):
    case, layer = CASES[name], CASES[name].build()
    for seed, param in enumerate(cx.cells(layer, cx.Param).values()):
        param[...] = normal(*param.shape, seed=seed)
    inputs = [normal(*shape) for shape in case.shapes]
    narrow = cx.view(cx.view(layer, stop_gradient=True), dtype="bfloat16")
    assert_close(case.run(narrow, inputs), case.run(cx.astype(layer, "bfloat16"), inputs), 0)
    assert not any(g.any() for g in gradients(case, layer, "bfloat16", lambda _: narrow).values())


def test_a_bias_under_vmap_and_in_a_layer_scan():
    layers = cx.LayerScan(lambda: cx.nn.Linear(4, 4, rng=cx.Rng(0)), 2)
    narrow = cx.view(layers, dtype="bfloat16")
    grads = cx.grad(lambda x: cx.vmap(narrow)(x).astype("float32").sum(), wrt=layers)
    assert (cx.jit(grads)(jnp.ones((ROWS, 4), "bfloat16"))["bias"][1] == ROWS).all()


def test_second_derivatives_of_a_narrow_bias():
    layer = cx.nn.Linear(1, 1, rng=cx.Rng(0), dtype="bfloat16")
    structure = jax.tree.structure(cx.read(layer))

    def loss(bias):
        snapshot = structure.unflatten([jnp.zeros((1, 1), "bfloat16"), bias])
        return (snapshot(jnp.ones((4, 1), "bfloat16")) ** 3).sum()

    assert jax.jit(jax.hessian(loss))(jnp.full(1, 2, "bfloat16")) == 4 * 6 * 2


def test_a_lookup_makes_no_float32_copy_of_the_table():
    embed, ids = cx.nn.Embed(4096, 64, rng=cx.Rng(0), dtype="bfloat16"), jnp.arange(8)
    by_hand = temp_bytes(lambda table: table.at[ids].get(mode="fill"), embed.weight[...])
    assert temp_bytes(lambda embed: embed(ids), cx.read(embed)) <= by_hand + 1024
