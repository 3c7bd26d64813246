"""Settings for all tests, the examples in docstrings included."""

import collections
import gc
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cellax as cx

pytest_plugins = ["hardware"]

# Tests compile much and run little. The variables also reach the processes that tests start.
if os.environ.get("JAX_PLATFORMS", "").startswith("cuda"):  # As `make gpu` sets it.
    flags = "--xla_gpu_autotune_level=0"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the GPU.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # TF32 keeps only three digits.
    jax.config.update("jax_default_matmul_precision", "highest")
else:
    flags = "--xla_backend_optimization_level=0"  # XLA's passes and memory figures stay the same.
    if jax.__version_info__ < (0, 11):  # The older code generator is quicker; later ones lack it.
        flags += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"
jax.config.update("jax_traceback_in_locations_limit", 1)
gc.set_threshold(50_000)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
collect_ignore = ["tests/gpu"]  # It needs the CUDA plugin, so it runs only where it is named.


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace, request, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
    doctest_namespace.update(cx=cx, jax=jax, jnp=jnp, np=np, optax=optax)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Has `atomic` trace what it would for a GPU, which any device can run."""
    monkeypatch.setattr("cellax.transforms.atomic.commit.runs_on_cpu", lambda _: False)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """JAX's caches grow large, and the collector need not walk them again and again."""
    gc.collect()
    gc.freeze()


def _sample(cases, count):
    """Picks cases that between them hold as many values of each parameter as they can.

    The seed holds the version of JAX, so each version runs other cases.
    """
    rest, picked, uses = list(cases), [], collections.Counter()
    random.Random(f"{cases[0].originalname} on JAX {jax.__version__}").shuffle(rest)
    for _ in range(count):
        case = min(rest, key=lambda case: sum(uses[value] for value in _values(case)))
        rest.remove(case)
        picked.append(case)
        uses.update(_values(case))
    return picked


def _values(case):
    return [(name, repr(value)) for name, value in case.callspec.params.items()]


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks as `long` those cases of a `sampled` test that are not in its sample."""
    cases = yield
    if isinstance(cases, list) and cases and (marker := cases[0].get_closest_marker("sampled")):
        (count,) = marker.args
        if count >= len(cases):
            raise ValueError(f"{cases[0].nodeid}: a sample of {count} leaves out no case.")
        picked = _sample(cases, count)
        for case in cases:
            if case not in picked:
                case.add_marker(pytest.mark.long)
    return cases


def pytest_terminal_summary(terminalreporter):
    """Counts the different random programs that passed, over all workers."""
    digests = collections.defaultdict(set)
    for report in terminalreporter.getreports("passed"):
        for outcome, programs in dict(report.user_properties).get("programs", {}).items():
            digests[outcome].update(programs)
    if digests:
        total = len(set().union(*digests.values()))
        counts = ", ".join(f"{len(digests[outcome]):,} {outcome}" for outcome in sorted(digests))
        terminalreporter.write_line(
            f"Random programs on JAX {jax.__version__}: {total:,} different ones ({counts})"
        )
