"""Checks, at first use, that the private parts of JAX work as in the tested versions."""

import functools

import jax
import numpy as np

from cellax.private_jax import internals


def verify() -> None:
    """Raises on a JAX, or a setting of it, that cellax cannot work with. Compiles nothing."""
    if getattr(jax.config, "jax_scan3", False):
        raise RuntimeError(
            "cellax cannot run under JAX's experimental flag jax_scan3. Unset JAX_SCAN3, or call "
            "jax.config.update('jax_scan3', False)."
        )
    _verify_parts()


@functools.cache
def _verify_parts() -> None:
    checks = {
        "the trace state": _trace_state_works,
        "swapping an array's buffer": _swapping_works,
        "the equations of a traced program": _equations_work,
        "the fields of a lowered program": _lowering_works,
    }
    for part, works in checks.items():
        try:
            with internals.outside_traces(), jax.disable_jit(False), jax.transfer_guard("allow"):
                passed = works()
        except Exception as error:
            raise RuntimeError(internals.unsupported(part)) from error
        if not passed:
            raise RuntimeError(internals.unsupported(part))


def _trace_state_works() -> bool:
    seen = []

    def look(x: jax.core.Tracer) -> None:
        seen.append(internals.is_from_current_trace(x) and not internals.is_eager())

    jax.make_jaxpr(look)(0)
    with jax.enable_x64(True):
        wide = internals.trace_settings()
    with jax.enable_x64(False):
        return seen == [True] and internals.trace_settings() != wide


def _swapping_works() -> bool:
    new = jax.device_put(np.True_, jax.local_devices()[0])
    ref = internals.placeholder_ref(jax.ref.AbstractRef(jax.typeof(new)))
    setattr(*internals.buffer_slot(ref), new)
    is_seen_by_jax = ref.unsafe_buffer_pointer() == new.unsafe_buffer_pointer()
    return internals.held_array(ref) is new and is_seen_by_jax


def _equations_work() -> bool:
    def loop(ref: jax.Ref, x: jax.Array) -> None:
        jax.lax.scan(lambda c, _: (-c, jax.ref.set(ref, ..., c)), x, length=2)

    value = jax.typeof(np.int32(0))
    traced = jax.make_jaxpr(loop)(jax.ref.AbstractRef(value), value)
    (scan,) = internals.with_inputs(traced, traced.jaxpr.invars).jaxpr.eqns
    again = jax.make_jaxpr(lambda *operands: internals.bind(scan, operands))(*traced.in_avals)
    (scan,) = again.eqns
    is_written = internals.written_refs(scan) == {again.jaxpr.invars[0]}
    return is_written and internals.has_ref_effects(scan) and internals.scan_counts(scan) == (1, 1)


def _lowering_works() -> bool:
    traced = jax.jit(lambda: None).trace()
    lowered = traced.lower()
    extras = internals.inner_shardings(traced, lowered), internals.compiler_options(lowered)
    return internals.text_tells_all(lowered) and extras == ((), ())
