"""Helpers that the tests share."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cellax as cx
from cellax.private_jax.direct_call import direct_calls_work

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GPU_PAGE = ROOT / "docs/cluster.md"  # Its code needs the CUDA plugin, so `tests/gpu/` runs it.

_compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _compiles.append(event) if "backend_compile" in event else None
)


@contextlib.contextmanager
def compiles():
    """Yields a list that ends up with one entry for each XLA compilation in the block."""
    direct_calls_work()  # This check compiles, once in a process.
    start, seen = len(_compiles), []
    yield seen
    seen.extend(_compiles[start:])


def to_numpy(value):
    if hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    value = np.asarray(value)
    return value.astype(np.float32) if value.dtype == jnp.bfloat16 else value


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    leaves = jax.tree.leaves_with_path(actual)
    for (path, a), b in zip(leaves, jax.tree.leaves(expected), strict=True):
        a, b, where = to_numpy(a), to_numpy(b), jax.tree_util.keystr(path)
        assert a.shape == b.shape, where
        if np.issubdtype(a.dtype, np.inexact):
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=where)
        else:
            np.testing.assert_array_equal(a, b, err_msg=where)


def state_of(tree):
    return cx.read(cx.cells(tree))


def bytes_of(tree):
    return {path: to_numpy(value).tobytes() for path, value in state_of(tree).items()}


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def temp_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


class Bag(cx.Module):
    training = None

    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def blocks_of(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands_in(page):
    lines = [line for block in blocks_of(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


def documented(script):
    """The arguments of each call of an example that the docs show. Its test runs them all."""
    commands = [words for page in PAGES for words in commands_in(page)]
    return [words[2:] for words in commands if words[:2] == ["python", f"examples/{script}"]]


def run_example(script, folder, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


def in_new_process(code, **environment):
    """For what happens at first use, or would spoil this process. Fails if the code does."""
    code = "import jax, jax.numpy as jnp, optax, cellax as cx\n" + textwrap.dedent(code)
    options = {"env": os.environ | environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", code], timeout=500, **options)
    assert done.returncode == 0, done.stderr[-2000:]


def run_page(name):
    """Runs the Python blocks of a page of the docs, in order, and returns their variables."""
    variables = {"__name__": "__main__"}
    for block in blocks_of(name, "python"):
        if "from flax" in block:
            need_flax()
        exec(compile(block, str(name), "exec", dont_inherit=True), variables)
    return variables


# From 0.12.2, `jax.grad` refuses a `jax.checkpoint` that reads a `Param`, unless this flag is on.
JAX_DIFFERENTIATES_ITS_CHECKPOINT = jax.__version_info__ < (0, 12, 2) or jax.config.jax_remat3


def need_flax():
    """Flax uses private parts of JAX, and may not import until it has caught up with a release."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
