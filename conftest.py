"""Settings for all tests, the examples in docstrings included."""

import collections
import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cellax as cx

# Tests compile much and run little. This leaves XLA's own passes and memory figures as they are.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # The older code generator is quicker; later ones lack it.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_traceback_in_locations_limit", 1)
gc.set_threshold(50_000)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace, request, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
    doctest_namespace.update(cx=cx, jax=jax, jnp=jnp, np=np, optax=optax)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """JAX's caches grow large, and the collector need not walk them again and again."""
    gc.collect()
    gc.freeze()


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
