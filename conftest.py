"""Settings for all tests, the examples in docstrings included."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cellax as cx

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update(cx=cx, jax=jax, jnp=jnp, np=np, optax=optax)
