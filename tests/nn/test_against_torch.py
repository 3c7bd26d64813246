import jax
import jax.numpy as jnp
import pytest
from layer_cases import CASES, LARGE, NUMBERS, summary
from safetensors.numpy import load_file
from support import assert_close

import cellax as cx

ARRAYS = load_file(NUMBERS)


def stored(name, group):
    prefix = f"{name}/{group}/"
    return {k.removeprefix(prefix): ARRAYS[k] for k in sorted(ARRAYS) if k.startswith(prefix)}


def listed(name, group):
    return list(stored(name, group).values())


@pytest.mark.parametrize("name", CASES)
def test_outputs_gradients_and_statistics(name):
    case, before = CASES[name], stored(name, "before")

    @jax.jit
    def step(before, inputs):
        layer = case.build()
        cells = {path: cell for path, cell in cx.cells(layer).items() if path != "rng"}
        assert {p: c.shape for p, c in cells.items()} == {p: v.shape for p, v in before.items()}
        cx.write(cells, before)

        def loss(inputs):
            outputs = list(case.run(layer, inputs))
            pairs = zip(outputs, listed(name, "cotangents"), strict=True)
            return sum(jnp.vdot(*pair) for pair in pairs), outputs

        params = {path: cell for path, cell in cells.items() if isinstance(cell, cx.Param)}
        arguments = {str(i): cx.Param(x) for i, x in enumerate(inputs)}
        grads, outputs = cx.grad(
            lambda: loss([cell[...] for cell in arguments.values()]),
            wrt=params | arguments,
            has_aux=True,
        )()
        return outputs, dict(grads), {p: c[...] for p, c in cells.items() if p not in params}

    with jax.numpy_dtype_promotion("strict"), jax.default_prng_impl("rbg"):
        results = step(before, listed(name, "inputs"))
    grads = stored(name, "grads") | stored(name, "input_grads")
    assert_close(results, (listed(name, "outputs"), grads, stored(name, "after")))


@pytest.mark.parametrize("name", LARGE)
def test_first_values_are_distributed_alike(name):
    expected = stored(name, "initial")
    with jax.default_prng_impl("rbg"):  # It compiles sooner.
        cells = jax.jit(lambda: cx.read(cx.cells(LARGE[name].build())))()
    assert cells.keys() == expected.keys()
    for path in cells:
        mean, spread = expected[path].tolist()
        assert summary(cells[path][...]) == pytest.approx([mean, spread], abs=0.2 * spread), path
        assert summary(cells[path][...])[1] == pytest.approx(spread, rel=0.08), path


def products_in(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield from (var.aval.dtype for var in (*equation.invars, *equation.outvars))
        if "jaxpr" in equation.params:
            yield from products_in(equation.params["jaxpr"])


@pytest.mark.parametrize("name", CASES)
def test_dtypes_of_live_layers_and_snapshots(name):
    case = CASES[name]

    def call(input_dtype, weight_dtype, snapshot=False):
        layer = case.build(dtype=weight_dtype)
        inputs = [jnp.ones(shape, input_dtype) for shape in case.shapes]
        return case.run(cx.read(layer) if snapshot else layer, inputs)

    with jax.numpy_dtype_promotion("strict"):
        narrow = jax.make_jaxpr(
            lambda: call(jnp.bfloat16, jnp.bfloat16, not case.call.get("train"))
        )()
    assert {aval.dtype for aval in narrow.out_avals} == {jnp.dtype(jnp.bfloat16)}
    if "SpectralNorm" not in case.weight:  # Its power iteration is in float32.
        assert set(products_in(narrow)) <= {jnp.dtype(jnp.bfloat16)}
    follows_input = case.layer.endswith(("Norm", "pool", "Dropout"))
    for y in jax.eval_shape(lambda: call(jnp.bfloat16, jnp.float32)):
        assert y.dtype == (jnp.bfloat16 if follows_input else jnp.float32)
