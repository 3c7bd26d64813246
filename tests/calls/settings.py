"""JAX's flags, each as a function that gives a context manager."""

import contextlib

import jax

from calls.arguments import exists, sharding_of


@contextlib.contextmanager
def configured(name, value):
    before = getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def _mesh(place):
    return lambda: jax.set_mesh(sharding_of(place).mesh)


SETTINGS = {
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "disable_jit": jax.disable_jit,
    "checking_leaks": jax.checking_leaks,
    "enable_checks": lambda: jax.enable_checks(True),
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "transfer guard": lambda: jax.transfer_guard("disallow"),
    "x64": lambda: jax.enable_x64(True),
    "default device 3": lambda: jax.default_device(jax.devices()[3]),
    "matmul precision": lambda: jax.default_matmul_precision("BF16_BF16_F32"),
    "optimization level": lambda: configured("jax_optimization_level", "O1"),
    "memory fitting level": lambda: configured("jax_memory_fitting_level", "O3"),
    "mesh of 0": _mesh("split over 0"),
    "mesh of 3": _mesh("split over 3"),
    "mesh of 0 1 2 3": _mesh("split over 0 1 2 3"),
    "mesh of 4 5 6 7": _mesh("split over 4 5 6 7"),
}
SETTINGS = {name: setting for name, setting in SETTINGS.items() if exists(name)}


@contextlib.contextmanager
def applied(names):
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(SETTINGS[name]())
        yield
