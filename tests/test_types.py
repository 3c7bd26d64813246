"""What an editor knows: mypy reads a user's program, and must find these types and errors."""

import subprocess
import sys

import pytest

PROGRAM = """
from typing import assert_type

import jax
import optax

import cellax as cx

Grads = dict[str, jax.Array]

def loss(x: jax.Array, *, train: bool) -> jax.Array: ...
def with_aux(x: jax.Array) -> tuple[jax.Array, list[int]]: ...

def use(x: jax.Array, layer: cx.nn.Linear, values: Grads) -> None:
    assert_type(cx.jit(loss)(x, train=True), jax.Array)
    assert_type(cx.grad(loss, wrt=layer)(x, train=True), Grads)
    assert_type(cx.grad(with_aux, wrt=layer, has_aux=True)(x), tuple[Grads, list[int]])
    assert_type(cx.value_and_grad(loss, wrt=layer)(x, train=True), tuple[jax.Array, Grads])
    assert_type(cx.vmap(with_aux)(x), tuple[jax.Array, list[int]])
    assert_type(cx.smap(with_aux)(x), tuple[jax.Array, list[int]])
    assert_type(cx.lmap(with_aux)(x), tuple[jax.Array, list[int]])
    assert_type(cx.shard_map(loss, in_specs=None, out_specs=None)(x, train=True), jax.Array)
    assert_type(cx.pure(loss, layer)(values, x, train=True), tuple[jax.Array, Grads])
    assert_type(cx.read(layer), cx.nn.Linear)
    assert_type(cx.read(layer.weight), jax.Array)
    assert_type(cx.read(cx.cells(layer)), Grads)
    assert_type(cx.cells(layer, cx.Param), dict[str, cx.Param])
    assert_type(cx.replace(layer, "bias", lambda _: None), cx.nn.Linear)
    assert_type(cx.scan(lambda c, _: (c, "y"), x, length=2), tuple[jax.Array, str])
    opt = cx.Optimizer(layer, optax.sgd(0.1))
    assert_type(opt.minimize(with_aux, x, has_aux=True), tuple[jax.Array, list[int]])

    # Each of these is an error, or else its comment would be reported as unused.
    cx.grad(loss)(x, trian=True)  # type: ignore[call-arg]
    cx.value_and_grad(loss)(x)  # type: ignore[call-arg]
    cx.hessian(loss)(x, train="yes")  # type: ignore[arg-type]
    cx.vmap(loss)(x)  # type: ignore[call-arg]
    cx.smap(loss)(x)  # type: ignore[call-arg]
    cx.lmap(loss)(x)  # type: ignore[call-arg]
    cx.pure(loss, layer)(values, x)  # type: ignore[call-arg]
    cx.read(layer).wieght  # type: ignore[attr-defined]
"""


@pytest.mark.long
def test_transforms_keep_signatures_and_results(tmp_path, pytestconfig):
    pytest.importorskip("mypy", reason="Only the dev extra has it.")
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--warn-unused-ignores", "--disable-error-code=empty-body"]
    command = [sys.executable, "-m", "mypy", *options, tmp_path / "program.py"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
