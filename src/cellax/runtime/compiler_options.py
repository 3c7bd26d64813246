"""The options that XLA needs to honour the checkpoints that a memory budget has placed."""

import types
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from cellax.private_jax import internals
from cellax.program.primitives import all_equations, is_kernel

KEPT = "cellax.kept"
KEEP_NAMED = jax.checkpoint_policies.save_only_these_names(KEPT)


def keep_kernels_too(primitive: Any, *avals: Any, **params: Any) -> bool:
    """The other policy of planned checkpoints. No name can reach a custom rule's residuals."""
    eqn: Any = types.SimpleNamespace(primitive=primitive, params=params)
    return KEEP_NAMED(primitive, *avals, **params) or is_kernel(eqn)


def options_for(program: ClosedJaxpr, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The compiler's `options`, and any that the program's planned checkpoints need."""
    options = dict(options or {})
    # On CPU before JAX 0.11, XLA drops a checkpoint's barrier early, and undoes the recomputation.
    is_affected = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
    policies = (internals.params_of(eqn).get("policy") for eqn in all_equations(program.jaxpr))
    if is_affected and any(policy in (KEEP_NAMED, keep_kernels_too) for policy in policies):
        # The second pass makes one kernel of a small loop, which fails if a barrier is left in it.
        passes = "cse_barrier_expander,small-while-loop-hoisting"
        theirs = options.get("xla_disable_hlo_passes")
        options["xla_disable_hlo_passes"] = f"{passes},{theirs}" if theirs else passes
    return options
