"""Kernels that XLA cannot look into, for the tests of FLOPs and of budgets."""

from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import pallas as pl

ROWS = 16  # Of each block.


def without_cudnn():
    """To trace its attention, JAX needs nothing of the cuDNN library but its version."""
    return mock.patch.object(fused_attention_stablehlo, "check_cudnn_version", lambda: 91300)


def by_blocks(fn, x, w, outputs=1, **options):
    """`fn(x, w)` as a Pallas kernel on blocks of rows. It returns a list of arrays like `x`."""

    def kernel(x, w, *results):
        for ref, value in zip(results, fn(x[...], w[...]), strict=True):
            ref[...] = value

    rows = pl.BlockSpec((ROWS, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype)] * outputs,
        grid=(options.pop("blocks", len(x) // ROWS),),
        in_specs=[rows, pl.BlockSpec(w.shape, lambda i: (0, 0))],
        out_specs=[rows] * outputs,
        **options,
    )(x, w)


def product(x, w):
    return [jnp.dot(x, w)]


def foreign(x, w, outputs=1):
    """A kernel that can be traced, and has no code."""
    return jax.ffi.ffi_call("foreign", [jax.ShapeDtypeStruct(x.shape, x.dtype)] * outputs)(x, w)
