"""Every use of a private part of JAX, and a check that each behaves as we expect."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, new_jaxpr_eqn

TESTED_VERSIONS = ("0.10.2", "0.11.2", "0.12.1")


def _unsupported(part: str) -> str:
    return (
        f"cellax relies on {part}, which differs in JAX {jax.__version__}. Upgrade cellax, or "
        f"install a JAX that it is tested with: {', '.join(TESTED_VERSIONS)}."
    )


try:
    from jax._src import array, config, core
    from jax._src.state import discharge, primitives, types

    ConcreteArray: Any = array.ArrayImpl
    is_eager: Callable[[], bool] = core.trace_state_clean
    trace_settings: Callable[[], Any] = config.trace_context
    # A C function, so that mapping it over many buffers runs no Python in between.
    replace_buffer: Callable[[jax.Array, jax.Array], None] = ConcreteArray._replace_with
    _REF_EFFECTS = (types.RefEffect, core.InternalMutableArrayEffect)
except (ImportError, AttributeError) as error:
    raise ImportError(_unsupported(f"a private name ({error})")) from error

WHILE_CONDITION_SEES_WRITES = jax.__version_info__ >= (0, 12)


def checks_values() -> bool:
    """Whether JAX may raise on a NaN after a call, by when a donated buffer is gone."""
    return config.debug_nans.value or config.debug_infs.value


def held_array(ref: Any) -> jax.Array:
    """The array inside a concrete ref. It goes stale at the next donation: never hand it out."""
    return ref._refs._buf


def buffer_of(value: jax.Array) -> jax.Array:
    """The plain array that holds a concrete value's bits, which for a PRNG key is another."""
    return getattr(value, "_base_array", value)


def is_from_current_trace(tracer: Any) -> bool:
    return tracer._trace is core.trace_ctx.trace


def is_stateful(eqn: JaxprEqn) -> bool:
    """Whether `eqn` makes or touches a ref, at any depth."""
    return any(isinstance(effect, _REF_EFFECTS) for effect in eqn.effects)


def written_refs(eqn: JaxprEqn) -> set[Var]:
    kinds = (types.WriteEffect, types.AccumEffect)
    return {effect.input for effect in eqn.effects if isinstance(effect, kinds)}


def read_equation(ref: Any) -> JaxprEqn:
    """A new equation that reads the whole of the variable `ref`."""
    params = {"tree": jax.tree.structure(())}
    value = Var(ref.aval.inner_aval)
    return new_jaxpr_eqn([ref], [value], primitives.get_p, params, {types.ReadEffect(ref)})


def discharge_refs(jaxpr: Any, which: bool | Sequence[bool] = True) -> Any:
    """`jaxpr` with values in place of its ref inputs, and their last values as extra outputs."""
    return discharge.discharge_state(jaxpr, should_discharge=which)


def with_inputs(closed: Any, inputs: Sequence[Var]) -> Any:
    """`closed` with no constants, taking `inputs`: its constants and inputs in any order."""
    jaxpr: Any = closed.jaxpr
    names = jaxpr.debug_info.with_unknown_names()
    opened = core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names, jaxpr.is_high)
    return ClosedJaxpr(opened, ())


def text_tells_all(lowered: Any) -> bool:
    """Whether a lowered program has no callbacks or constants that its text leaves out."""
    lowering = lowered._lowering
    return not (lowering.compile_args["host_callbacks"] or lowering.const_args)


@functools.cache
def verify() -> None:
    """Raises unless the private parts work as in the tested versions. Compiles nothing."""
    checks = {
        "the trace state": _trace_state_works,
        "swapping an array's buffer": _replacing_works,
        "discharging refs": _discharge_works,
        "the fields of a lowered program": _lowering_works,
    }
    for part, works in checks.items():
        try:
            with core.eval_context():
                passed = works()
        except Exception as error:
            raise RuntimeError(_unsupported(part)) from error
        if not passed:
            raise RuntimeError(_unsupported(part))


def _trace_state_works() -> bool:
    seen = []
    jax.make_jaxpr(lambda x: seen.append(is_from_current_trace(x) and not is_eager()))(0)
    with jax.enable_x64(True):
        wide = trace_settings()
    with jax.enable_x64(False):
        return seen == [True] and trace_settings() != wide


def _replacing_works() -> bool:
    old, new = jax.device_put([np.int32(0), np.int32(1)], jax.local_devices()[0])
    aval = types.AbstractRef(jax.typeof(old))
    ref = core.Ref(aval, core.ArrayRefImpl(aval, old))
    replace_buffer(held_array(ref), new)
    return held_array(ref) is old and int(np.asarray(old)) == 1


def _discharge_works() -> bool:
    value = jax.typeof(np.int32(0))
    traced = jax.make_jaxpr(lambda ref, x: jax.ref.set(ref, ..., x))(
        types.AbstractRef(value), value
    )
    pure = discharge_refs(with_inputs(traced, traced.jaxpr.invars)).jaxpr
    writes = set().union(*map(written_refs, traced.eqns))
    return writes == {traced.jaxpr.invars[0]} and len(pure.outvars) == 1 and not pure.effects


def _lowering_works() -> bool:
    return text_tells_all(jax.jit(lambda: None).lower())
