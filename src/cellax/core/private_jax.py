"""Every use of a private part of JAX, and a check that each behaves as we expect."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

TESTED_VERSIONS = ("0.10.2", "0.11.2", "0.12.1")


def _unsupported(part: str) -> str:
    return (
        f"cellax relies on {part}, which differs in JAX {jax.__version__}. Upgrade cellax, or "
        f"install a JAX that it is tested with: {', '.join(TESTED_VERSIONS)}."
    )


try:
    from jax._src import config, core, source_info_util
    from jax._src.array import ArrayImpl
    from jax._src.interpreters import pxla
    from jax._src.state import types

    ConcreteArray: Any = ArrayImpl
    is_eager: Callable[[], bool] = core.trace_state_clean
    trace_settings: Callable[[], Any] = config.trace_context
    _REF_EFFECTS = (types.RefEffect, core.InternalMutableArrayEffect)
except (ImportError, AttributeError) as error:
    raise ImportError(_unsupported(f"a private name ({error})")) from error


def jit_is_disabled() -> bool:
    return config.disable_jit.value


def checks_values() -> bool:
    """Whether JAX may raise on a NaN after a call, by when a donated buffer is gone."""
    return config.debug_nans.value or config.debug_infs.value


def held_array(ref: Any) -> jax.Array:
    """The array inside a concrete ref. It goes stale at the next donation: never hand it out."""
    return ref._refs._buf


def buffer_slot(ref: Any) -> tuple[Any, str]:
    """The object and attribute that hold a concrete ref's bits, for `getattr` and `setattr`."""
    held = held_array(ref)
    return (held, "_base_array") if hasattr(held, "_base_array") else (ref._refs, "_buf")


def buffer_of(value: jax.Array) -> jax.Array:
    """The plain array that holds a concrete value's bits, which for a PRNG key is another."""
    return getattr(value, "_base_array", value)


def placeholder_ref(aval: Any) -> Any:
    """A ref of any type that can be traced as a constant, and has no value."""
    with core.eval_context():
        nothing = jax.device_put(np.zeros((), bool), jax.local_devices()[0])
    return core.Ref(aval, core.ArrayRefImpl(aval, nothing))


def is_from_current_trace(tracer: Any) -> bool:
    return tracer._trace is core.trace_ctx.trace


def is_stateful(eqn: JaxprEqn) -> bool:
    """Whether `eqn` makes or touches a ref, at any depth."""
    return any(isinstance(effect, _REF_EFFECTS) for effect in eqn.effects)


def written_refs(eqn: JaxprEqn) -> set[Var]:
    kinds = (types.WriteEffect, types.AccumEffect)
    return {effect.input for effect in eqn.effects if isinstance(effect, kinds)}


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Applies the equation's operation to other operands."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """The source line, names and settings under which the equation was traced."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield


def bind_checkpoint(eqn: JaxprEqn, body: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """The checkpoint `eqn` around another body. `jax.checkpoint` cannot make a backward one."""
    jaxpr = with_inputs(body, [*body.jaxpr.constvars, *body.jaxpr.invars]).jaxpr
    barriers = eqn.params["prevent_cse"]
    if isinstance(barriers, tuple):
        barriers = (False,) * len(body.consts) + barriers
    params = {**eqn.params, "jaxpr": jaxpr, "prevent_cse": barriers}
    return eqn.primitive.bind(*body.consts, *operands, **params)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are the carry."""
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def with_inputs(closed: Any, inputs: Sequence[Var]) -> Any:
    """`closed` with no constants, taking `inputs`: its constants and inputs in any order."""
    jaxpr: Any = closed.jaxpr
    names = jaxpr.debug_info.with_unknown_names()
    opened = core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names, jaxpr.is_high)
    return ClosedJaxpr(opened, ())


def lower(traced: Any) -> Any:
    """`traced.lower()`, without the cache entry that would keep the program alive for good."""
    lowered = traced.lower()
    # With `keep_unused`, the value in this weak cache is its own key.
    with contextlib.suppress(AttributeError):
        pxla._dce_jaxpr.evict_weakref(traced.jaxpr)
    return lowered


def text_tells_all(lowered: Any) -> bool:
    """Whether a lowered program has no callbacks or constants that its text leaves out."""
    lowering = lowered._lowering
    return not (lowering.compile_args["host_callbacks"] or lowering.const_args)


class DirectCall:
    """A compiled program for one device, called without `jit`'s look at each argument.

    `finish(start(inputs))` gives its results, and runs no Python. Each input must `fit`.
    """

    def __init__(self, compiled: Any) -> None:
        call = compiled._executable.unsafe_call
        self.start = call.xla_executable.execute_sharded
        self.finish = operator.methodcaller("consume_with_handlers", call.out_handler.handlers)
        self._layouts = call.xla_executable.get_parameter_layouts()
        self._shardings = list(call.in_handler.in_shardings)

    def fits(self, arrays: Sequence[Any], first: int) -> bool:
        """Whether arrays of the right types lie as the inputs from `first` on must."""
        for i, array in enumerate(arrays, first):
            # Deletion comes first: to ask a deleted array for its layout crashes JAX 0.10.
            if type(array) is not ConcreteArray or array.is_deleted():
                return False
            if array._sharding is not self._shardings[i]:
                if array._sharding != self._shardings[i]:
                    return False
                self._shardings[i] = array._sharding  # The next one is likely to have this too.
            if array._pjrt_layout != self._layouts[i]:
                return False
        return True

    @classmethod
    def of(cls, traced: Any, compiled: Any) -> "DirectCall | None":
        """None for a program, a setting or a JAX that needs more of `jit`, which then serves."""
        modes = (config.enable_pgle.value, config.no_execution.value, checks_values())
        avals = [*traced.jaxpr.in_avals, *traced.jaxpr.out_avals]
        is_plain = all(isinstance(a.dtype, np.dtype) and a.dtype != jax.float0 for a in avals)
        if any(modes) or traced.jaxpr.effects or not is_plain or not _direct_calls_work():
            return None
        return cls(compiled)


@functools.cache
def _direct_calls_work() -> bool:
    try:
        with core.eval_context(), jax.set_mesh(None):
            value = jax.device_put(np.int32(3), jax.local_devices()[0])
            direct = DirectCall(jax.jit(operator.neg).lower(value).compile())
            (result,) = direct.finish(direct.start([value]))
            return direct.fits([value], 0) and np.asarray(result) == -3
    except Exception:
        return False


@functools.cache
def verify() -> None:
    """Raises unless the private parts work as in the tested versions. Compiles nothing."""
    checks = {
        "the trace state": _trace_state_works,
        "swapping an array's buffer": _replacing_works,
        "the equations of a traced program": _equations_work,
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
    setattr(*buffer_slot(ref), new)
    return held_array(ref) is new and ref.unsafe_buffer_pointer() == new.unsafe_buffer_pointer()


def _equations_work() -> bool:
    def loop(ref: Any, x: Any) -> None:
        jax.lax.scan(lambda c, _: (-c, jax.ref.set(ref, ..., c)), x, length=2)

    value = jax.typeof(np.int32(0))
    traced = jax.make_jaxpr(loop)(types.AbstractRef(value), value)
    (scan,) = with_inputs(traced, traced.jaxpr.invars).jaxpr.eqns
    with context_of(scan):
        again = jax.make_jaxpr(lambda *operands: bind(scan, operands))(*traced.in_avals)
    (scan,) = again.eqns
    return written_refs(scan) == {again.jaxpr.invars[0]} and scan_counts(scan) == (1, 1)


def _lowering_works() -> bool:
    return text_tells_all(jax.jit(lambda: None).lower())
