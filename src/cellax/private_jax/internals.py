"""The private names of JAX that cellax uses, each behind a function of ours."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend.random
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

TESTED_VERSIONS = ("0.10.2", "0.11.2", "0.12.2")


def unsupported(part: str) -> str:
    return (
        f"cellax relies on {part}, which differs in JAX {jax.__version__}. Upgrade cellax, or "
        f"install a JAX that it is tested with: {', '.join(TESTED_VERSIONS)}."
    )


try:
    from jax._src import callback, config, core, effects, mesh, source_info_util, util
    from jax._src.array import ArrayImpl
    from jax._src.interpreters import ad, batching, pxla
    from jax._src.state import types

    ConcreteArray: Any = ArrayImpl
    KeyArray: Any = jax.extend.random.random_seed.__globals__["PRNGKeyArray"]
    ConcreteRef: Any = core.Ref
    is_eager: Callable[[], bool] = core.trace_state_clean
    trace_settings: Callable[[], Hashable] = config.trace_context
    outside_traces: Callable[[], contextlib.AbstractContextManager[None]] = core.eval_context
    _mesh_setting: Any = (mesh if hasattr(mesh, "device_context") else config).device_context
    _DERIVATIVES = (ad.JVPTrace, ad.LinearizeTrace)
    _REF_EFFECTS = (types.RefEffect, core.InternalMutableArrayEffect)

    class NoteEffect(effects.Effect):
        """It keeps an equation in the program through every transform, and does nothing."""

    for _use in "lowerable", "control_flow_allowed", "remat_allowed", "custom_derivatives_allowed":
        getattr(effects, f"{_use}_effects").add_type(NoteEffect)
    effects.partial_eval_kept_effects.add_type(NoteEffect)  # Or a checkpoint would drop it.
except (ImportError, AttributeError) as error:
    raise ImportError(unsupported(f"a private name ({error})")) from error


def jit_is_disabled() -> bool:
    return config.disable_jit.value


def has_host_refs() -> bool:
    return jax.__version_info__ >= (0, 12)


def only_compiles(sharding: jax.sharding.Sharding) -> bool:
    """Whether its devices come from a description of a machine, and so can hold and run nothing."""
    device: Any = next(iter(sharding.device_set))
    return device.client.runtime_type == "compile_only_runtime"


def checks_values() -> bool:
    """Whether JAX may raise on a NaN after a call, when donated buffers are already gone."""
    return config.debug_nans.value or config.debug_infs.value


def call_settings() -> Hashable:
    """All the settings that an executable depends on. Inlined, since every call reads them."""
    return (
        trace_settings(),
        config.debug_nans.value or config.debug_infs.value,
        config.optimization_level.value,
        config.memory_fitting_level.value,
        _mesh_setting.value,  # `trace_settings` has the mesh's shape, but not its devices.
    )


def in_callback() -> bool:
    """Whether a compiled program has called the code that runs now."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals is vars(callback) for frame, _ in frames)


def on_clear_caches(cache: object) -> None:
    """Has `jax.clear_caches()` call `cache.cache_clear()`, for as long as `cache` lives."""
    util.register_cache(cache, "cellax")


def checks_varying_axes() -> bool:
    """The `check_vma` of the enclosing `shard_map`."""
    return config._check_vma.value


def named_axes() -> dict[Hashable, int]:
    """The size of each axis that an enclosing `vmap` or `shard_map` has named."""
    return dict(core.get_axis_env().axis_sizes)


@contextlib.contextmanager
def outside_maps() -> Iterator[None]:
    """Like `outside_traces`, but also forgets the axis names of enclosing maps."""
    inside = core.get_axis_env()
    core.trace_ctx.set_axis_env(core.top_axis_env)
    try:
        with outside_traces():
            yield
    finally:
        core.trace_ctx.set_axis_env(inside)


def held_array(ref: Any) -> jax.Array:
    """The array inside a concrete ref. It goes stale at the next donation: never hand it out."""
    return ref._refs._buf


def hold(ref: Any, value: object) -> None:
    """Puts `value` where `held_array` finds it."""
    ref._refs._buf = value


def buffer_slot(ref: Any) -> tuple[object, str]:
    """The object and attribute that hold a concrete ref's bits, for `getattr` and `setattr`."""
    held = held_array(ref)
    return (held, "_base_array") if hasattr(held, "_base_array") else (ref._refs, "_buf")


def buffer_of(value: jax.Array) -> jax.Array:
    """The plain array that holds a concrete value's bits, which for a PRNG key is another."""
    return getattr(value, "_base_array", value)


def key_bits(value: object) -> Any:
    """The array that holds the bits of a concrete PRNG key, and None for anything else."""
    bits = value._base_array if type(value) is KeyArray else None  # type: ignore[attr-defined]
    return bits if type(bits) is ConcreteArray else None


def key_kind(key: Any) -> Hashable:
    """The generator of a concrete key, which is quicker to get and to hash than its dtype."""
    return key._impl


def placeholder_ref(aval: jax.ref.AbstractRef) -> jax.Ref:
    """A ref of any type that can be traced as a constant, and has no value."""
    with outside_traces():
        nothing = jax.device_put(np.zeros((), bool), jax.local_devices()[0])
    return core.Ref(aval, core.ArrayRefImpl(aval, nothing))


def is_from_current_trace(tracer: jax.core.Tracer) -> bool:
    return tracer._trace is core.trace_ctx.trace


def current_trace() -> object:
    return core.trace_ctx.trace


def traces_since(outer: object, *, maps: bool) -> list[object] | None:
    """JAX's traces between here and `outer`, if all are of differentiation or, with `maps`, of
    `vmap`. Otherwise None."""
    kinds = (*_DERIVATIVES, batching.BatchTrace) if maps else _DERIVATIVES
    found, trace = list[object](), core.trace_ctx.trace
    while trace is not outer:
        if not isinstance(trace, kinds):
            return None
        found.append(trace)
        trace = trace.parent_trace
    return found


def has_values() -> bool:
    """Whether only derivatives enclose this code, so that each operation is computed at once."""
    return traces_since(core.eval_trace, maps=False) is not None


def primal_outside(derivatives: Sequence[object] | None, value: Any) -> jax.Array:
    """`value` without its tangents for these derivatives, or for all."""
    while isinstance(value, core.Tracer) and (derivatives is None or value._trace in derivatives):
        value = value.primal  # type: ignore[attr-defined]
    return value


def has_ref_effects(eqn: JaxprEqn) -> bool:
    """Whether JAX knows that `eqn` makes or touches a ref, at any depth."""
    return any(isinstance(effect, _REF_EFFECTS) for effect in eqn.effects)


def has_side_effects(eqn: JaxprEqn) -> bool:
    """Collectives do not count: JAX gives them an effect, but repeating one does no harm."""
    return any(not isinstance(effect, core.NamedAxisEffect | NoteEffect) for effect in eqn.effects)


def written_refs(eqn: JaxprEqn) -> set[Var]:
    kinds = (types.WriteEffect, types.AccumEffect)
    return {effect.input for effect in eqn.effects if isinstance(effect, kinds)}


def primitive_name(eqn: JaxprEqn) -> str:
    """The primitives that JAX writes as classes share one name, so they go by their class's."""
    name = eqn.primitive.name
    return type(eqn.params["_prim"]).__name__ if name == "call_hi_primitive" else name


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    """`eqn.params`, also for a primitive that is written as a class."""
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


class _HiddenScope(source_info_util.Scope):
    def wrap(self, stack: list[str]) -> None:
        pass


def unseen_scope(name: str) -> source_info_util.NameStack:
    """A name stack of one scope that does not show in the names of operations."""
    return source_info_util.NameStack((_HiddenScope(name),))


def scopes_of(eqn: JaxprEqn) -> list[tuple[str, bool]]:
    """The names in the equation's name stack, and for each whether it is that of a transform."""
    # JAX may give the backward pass of a checkpoint the same entries twice.
    stack = {id(scope): scope for scope in eqn.source_info.name_stack.stack}.values()
    return [(scope.name, isinstance(scope, source_info_util.Transform)) for scope in stack]


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Applies the equation's operation to other operands."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def bind_checkpoint(eqn: JaxprEqn, body: ClosedJaxpr, operands: Sequence[Any]) -> Sequence[Any]:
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


def with_inputs(closed: ClosedJaxpr, inputs: Sequence[Var]) -> ClosedJaxpr:
    """`closed` with no constants, taking `inputs`: its constants and inputs in any order."""
    jaxpr = closed.jaxpr
    names = jaxpr.debug_info.with_unknown_names()
    opened = core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names, jaxpr.is_high)
    return ClosedJaxpr(opened, ())


def with_equations(
    jaxpr: Jaxpr, consts: Mapping[Var, Any], eqns: Sequence[JaxprEqn], outputs: Sequence[Any]
) -> ClosedJaxpr:
    """A program with the inputs and effects of `jaxpr`, and all else new."""
    names = jaxpr.debug_info.with_unknown_names()
    new = core.Jaxpr(list(consts), jaxpr.invars, outputs, eqns, jaxpr.effects, names, jaxpr.is_high)
    return ClosedJaxpr(new, list(consts.values()))


def lower(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """`traced.lower()`, without the cache entry that would keep the program alive for good."""
    lowered = traced.lower()
    # With `keep_unused`, the value in this weak cache is its own key.
    with contextlib.suppress(AttributeError):
        pxla._dce_jaxpr.evict_weakref(traced.jaxpr)
    return lowered


def has_callbacks(lowered: Any) -> bool:
    return bool(lowered._lowering.compile_args["host_callbacks"])


def text_tells_all(lowered: Any) -> bool:
    """Whether a lowered program has no callbacks or constants that its text leaves out."""
    return not (has_callbacks(lowered) or lowered._lowering.const_args)


def inner_shardings(traced: jax.stages.Traced, lowered: Any) -> tuple[Hashable, ...]:
    """The shardings and memory kinds that a program's own operations ask for."""
    shardings = lowered._lowering.compile_args["intermediate_shardings"]
    return *shardings, *pxla.jaxpr_transfer_mem_kinds(traced.jaxpr.jaxpr)


def compiler_options(lowered: Any) -> Hashable:
    return tuple(lowered._lowering._compiler_options_kvs)
