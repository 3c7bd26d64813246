"""The recipes of docs/interop.md, against training under each model's own library."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, bytes_of, need_flax, run_page

import cellax as cx

nnx = need_flax()


@pytest.fixture(scope="module")
def page():
    return run_page("docs/interop.md")


def equinox_loop(page, keys):
    (model, state), x = page["equinox_model"], page["X"]
    moments = page["TX"].init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    @eqx.filter_value_and_grad(has_aux=True)
    def loss(model, state, key):
        y, state = jax.vmap(
            lambda x, k: model(x, state, key=k), out_axes=(0, None), axis_name="batch"
        )(x, jax.random.split(key, 8))
        return jnp.mean((y - x) ** 2), state

    for key in keys:
        (value, state), grads = loss(model, state, key)
        updates, moments = page["TX"].update(
            grads, moments, eqx.filter(model, eqx.is_inexact_array)
        )
        model = eqx.apply_updates(model, updates)
        yield value, (model, state)


def nnx_loop(page, keys):
    model, x = nnx.clone(page["nnx_model"]), page["X"]
    opt = nnx.Optimizer(model, page["TX"], wrt=nnx.Param)
    for _ in keys:
        value, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
        opt.update(model, grads)
        yield value, nnx.clone(model)


def linen_loop(page, keys):
    variables, x = page["variables"], page["X"]
    moments = page["TX"].init(variables["params"])

    def loss(params, variables, key):
        y, new = page["net"].apply(
            {**variables, "params": params}, x, rngs={"dropout": key}, mutable="batch_stats"
        )
        return jnp.mean((y - x) ** 2), new

    for key in keys:
        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(
            variables["params"], variables, key
        )
        updates, moments = page["TX"].update(grads, moments, variables["params"])
        variables = {**new, "params": optax.apply_updates(variables["params"], updates)}
        yield value, variables


def arrays(model):
    return jax.tree.leaves(eqx.filter(model, eqx.is_array))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "loop"),
    [("equinox", equinox_loop), ("flax_nnx", nnx_loop), ("flax_linen", linen_loop)],
)
def test_the_numbers_are_those_of_its_own_library(page, name, loop, tmp_path):
    trainer, rng, x = page[name], cx.Rng(0), page["X"]
    average = arrays(cx.read(trainer.model))
    with jax.numpy_rank_promotion("allow"):
        for value, model in loop(page, [rng() for _ in range(3)]):
            assert_close(
                (trainer.step(x)[0], arrays(cx.read(trainer.model))), (value, arrays(model)), 1e-4
            )
            average = [
                (a + b) / 2 if eqx.is_inexact_array(b) else b
                for a, b in zip(average, arrays(model), strict=True)
            ]
        assert_close(arrays(cx.read(trainer.average)), average, 1e-4)
        cx.save(tmp_path / "file", trainer)
        saved, model_bytes = bytes_of(trainer), bytes_of(trainer.model)
        assert not trainer.step(x * np.nan)[1].ok and bytes_of(trainer.model) == model_bytes
        trainer.step(x), cx.load(tmp_path / "file", trainer)
    assert bytes_of(trainer) == saved


RUNNER = """
import sys, jax, numpy as np
step = jax.export.deserialize(bytearray(open("step", "rb").read()))
values = dict(np.load("values.npz"))
x = values.pop("x")
for _ in range(2):
    loss, values = step.call(values, x)
print(loss, "cellax" in sys.modules)
"""


@pytest.mark.long
def test_an_exported_step_runs_without_cellax(page, tmp_path):
    tree, x = page["tree"], page["X"]
    (tmp_path / "step").write_bytes(page["exported"].serialize())
    np.savez(tmp_path / "values.npz", x=x, **cx.read(cx.cells(tree)))
    loss, imported = subprocess.check_output(
        [sys.executable, "-c", RUNNER], cwd=tmp_path, text=True
    ).split()
    expected = [tree["opt"].minimize(lambda: jnp.mean(tree["layer"](x) ** 2)) for _ in range(2)]
    assert (float(loss), imported) == (pytest.approx(float(expected[1]), rel=1e-5), "False")
