"""The table of primitives, which is all that any walker of programs knows about them."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

from cellax.base.types import T
from cellax.core.refs import Use
from cellax.private_jax import internals
from cellax.program import rules

Atom = Var | Literal
AnyJaxpr = Jaxpr | ClosedJaxpr


class Body(NamedTuple):
    """A program that an equation calls, and the operands that its inputs receive."""

    program: AnyJaxpr
    operands: Sequence[Atom]

    @property
    def jaxpr(self) -> Jaxpr:
        return opened(self.program)

    def inputs_of(self, known: Mapping[Var, T]) -> dict[Var, T]:
        """What is `known` of the refs among the operands, keyed by the body's own variables."""
        pairs = zip(self.jaxpr.invars, self.operands, strict=True)
        return {inner: known[x] for inner, x in pairs if isinstance(x, Var) and x in known}


class Role(enum.Enum):
    UNKNOWN = enum.auto()  # It may be handed a bare ref, but no cell's.
    NEW_REF = enum.auto()
    ACCESS = enum.auto()  # Its first operand is the ref.
    PASSIVE = enum.auto()  # It takes refs, and changes none.
    CALL = enum.auto()  # Its body could stand in its place.
    WRAPPER = enum.auto()  # It runs its body once, in a way of its own.
    CONTROL_FLOW = enum.auto()
    CUSTOM_RULE = enum.auto()  # The rule would miss a ref, so it may be handed none.
    CALLBACK = enum.auto()
    PRODUCT = enum.auto()  # A matrix product or a convolution.
    KERNEL = enum.auto()  # Code that XLA calls and cannot look into, from Pallas, cuDNN or the FFI.
    ELEMENTWISE = enum.auto()  # XLA fuses it into its user, so to repeat it takes no memory.


class Saves(enum.Enum):
    """What the backward pass needs of an operation. This shapes estimates, and never results."""

    OPERANDS = enum.auto()
    RESULTS = enum.auto()
    OTHER_FACTOR = enum.auto()
    INDICES = enum.auto()  # It is linear in its floats.
    ROW_INDICES = enum.auto()  # The same, and it takes a part out of its first operand.
    NO_GRADIENT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Primitive:
    role: Role
    rule: Callable[..., rules.Values] = rules.with_real_refs  # Runs it with values for its refs.
    bodies: Callable[[JaxprEqn], list[Body]] = lambda _: []
    use: Use = Use.NONE  # What an access does.
    multiply_adds: Callable[[JaxprEqn], int] | None = None  # Of a product, or a known kernel.
    update_at: int = 0  # If it changes a part of its first operand: which operand holds the part.
    saves: Saves = Saves.OPERANDS
    is_pointwise: bool = False  # Each entry of its result comes from that entry of its operands.


def _body(name: str) -> Callable[[JaxprEqn], list[Body]]:
    """For a primitive that passes all its operands to the program under this name."""
    return lambda eqn: [Body(internals.params_of(eqn)[name], eqn.invars)]


def _branches(eqn: JaxprEqn) -> list[Body]:
    return [Body(branch, eqn.invars[1:]) for branch in eqn.params["branches"]]


def _condition_and_body(eqn: JaxprEqn) -> list[Body]:
    split = eqn.params["cond_nconsts"]
    carry = eqn.invars[split + eqn.params["body_nconsts"] :]
    return [
        Body(eqn.params["cond_jaxpr"], [*eqn.invars[:split], *carry]),
        Body(eqn.params["body_jaxpr"], eqn.invars[split:]),
    ]


def _dot(eqn: JaxprEqn) -> int:
    left, out = _shapes(eqn.invars[0], eqn.outvars[0])
    (summed, _), _ = eqn.params["dimension_numbers"]
    return math.prod(out) * math.prod(left[axis] for axis in summed)


def _ragged_dot(eqn: JaxprEqn) -> int:
    """Each entry on the left meets one group's columns on the right."""
    left, right = _shapes(*eqn.invars[:2])
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (_, summed), (_, batch) = numbers.dot_dimension_numbers
    paired = {*summed, *batch, *numbers.rhs_group_dimensions}
    return math.prod(left) * math.prod(n for axis, n in enumerate(right) if axis not in paired)


def _convolution(eqn: JaxprEqn) -> int:
    """The zeros that a transposed convolution puts between its inputs do not count."""
    kernel, out = _shapes(eqn.invars[1], eqn.outvars[0])
    taps = math.prod(kernel[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
    return math.prod(out) * taps // math.prod(eqn.params["lhs_dilation"])


def _attention(key_products: int, value_products: int, eqn: JaxprEqn) -> int:
    """cuDNN skips the pairs of a query and a key that a causal mask or a window hides."""
    query, key, value = _shapes(*eqn.invars[:3])
    axis = 1 + eqn.params["layout"]  # Of the positions. It is 1 in "BTNH", and 2 in "BNTH".
    queries, keys, window = query[axis], key[axis], eqn.params["sliding_window_length"]
    pairs = queries * keys
    if window or "CAUSAL" in eqn.params["mask_type"].name:
        pairs = sum(min(row + 1, keys, window or keys) for row in range(queries))
    widths = key_products * key[-1] + value_products * value[-1]
    return query[0] * query[3 - axis] * pairs * widths


def _shapes(*atoms: Any) -> list[tuple[int, ...]]:
    return [atom.aval.shape for atom in atoms]


_MOVES = "broadcast_in_dim reshape squeeze"
_ARITHMETIC = """abs add add_any and clamp convert_element_type copy div eq ge gt integer_pow
    is_finite le lt max min mul ne neg not or pow rsqrt select_n sign sqrt square stop_gradient
    sub"""
_FUNCTIONS = """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil complex conj
    cos cosh digamma erf erf_inv erfc exp exp2 expm1 floor igamma igamma_grad_a igammac imag lgamma
    log log1p log2 logistic nextafter polygamma real reduce_precision regularized_incomplete_beta
    rem round sin sinh tan tanh zeta clz mulhi one_minus_square population_count shift_left
    shift_right_arithmetic shift_right_logical xor eq_to le_to lt_to"""
_SCATTERS = "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max"
_CALLBACKS = "debug_callback debug_print io_callback pure_callback"
_KERNELS = """dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd_wrapper ffi_call
    mosaic_gpu_p pallas_call scaled_matmul_wrapper triton_kernel_call"""
_PLAIN_CALL = Primitive(Role.CALL, rules.call, _body("call_jaxpr"))
_CUSTOM_RULE = Primitive(Role.CUSTOM_RULE)
_UNKNOWN = Primitive(Role.UNKNOWN)

# By name, since JAX exports only some of them, and not every version has all.
TABLE: dict[str, Primitive] = {
    "new_ref": Primitive(Role.NEW_REF, rules.new_ref),
    "empty_ref": Primitive(Role.NEW_REF, rules.empty_ref),
    "freeze": Primitive(Role.PASSIVE, rules.freeze),
    "free_ref": Primitive(Role.PASSIVE, rules.free_ref),
    jax.lax.optimization_barrier_p.name: Primitive(Role.PASSIVE, rules.barrier),
    primitives.get_p.name: Primitive(Role.ACCESS, rules.get, use=Use.READ),
    primitives.swap_p.name: Primitive(Role.ACCESS, rules.swap, use=Use.WRITE),
    "addupdate": Primitive(Role.ACCESS, rules.addupdate, use=Use.ADD),
    primitives.jit_p.name: Primitive(Role.CALL, rules.jit, _body("jaxpr")),
    primitives.closed_call_p.name: _PLAIN_CALL,
    "eval_jaxpr": _PLAIN_CALL,
    primitives.cond_p.name: Primitive(Role.CONTROL_FLOW, rules.cond, _branches),
    primitives.while_p.name: Primitive(Role.CONTROL_FLOW, rules.while_loop, _condition_and_body),
    primitives.scan_p.name: Primitive(Role.CONTROL_FLOW, rules.scan, _body("jaxpr")),
    primitives.remat_p.name: Primitive(Role.WRAPPER, rules.checkpoint, _body("jaxpr")),
    "RematTraced": Primitive(Role.WRAPPER, rules.checkpoint_anew, _body("jaxpr")),  # jax_remat3
    "shard_map": Primitive(Role.WRAPPER, rules.shard_map, _body("jaxpr")),
    primitives.custom_jvp_call_p.name: _CUSTOM_RULE,
    primitives.custom_vjp_call_p.name: _CUSTOM_RULE,
    "custom_vmap_call": _CUSTOM_RULE,
    "CustomJVPTraced": _CUSTOM_RULE,  # jax_custom_jvp3
    "CustomVJPTraced": _CUSTOM_RULE,  # jax_custom_vjp3
    primitives.dot_general_p.name: Primitive(Role.PRODUCT, multiply_adds=_dot),
    "ragged_dot_general": Primitive(Role.PRODUCT, multiply_adds=_ragged_dot),
    primitives.conv_general_dilated_p.name: Primitive(Role.PRODUCT, multiply_adds=_convolution),
    "dot_product_attention_fwd_wrapper": Primitive(
        Role.KERNEL, multiply_adds=functools.partial(_attention, 1, 1)
    ),
    # It computes the scores again, and two gradients for each product of the forward pass.
    "dot_product_attention_bwd_wrapper": Primitive(
        Role.KERNEL, multiply_adds=functools.partial(_attention, 3, 2)
    ),
    **dict.fromkeys(_KERNELS.split(), Primitive(Role.KERNEL)),
    **dict.fromkeys(_CALLBACKS.split(), Primitive(Role.CALLBACK)),
    **dict.fromkeys(_MOVES.split(), Primitive(Role.ELEMENTWISE)),
    **dict.fromkeys(_SCATTERS.split(), Primitive(Role.UNKNOWN, update_at=2)),
    primitives.dynamic_update_slice_p.name: Primitive(Role.ELEMENTWISE, update_at=1),
    **dict.fromkeys(_ARITHMETIC.split(), Primitive(Role.ELEMENTWISE, is_pointwise=True)),
    **dict.fromkeys(_FUNCTIONS.split(), Primitive(Role.UNKNOWN, is_pointwise=True)),
}
_SAVED = {
    Saves.RESULTS: "exp exp2 expm1 logistic rsqrt sqrt tan tanh",
    Saves.OTHER_FACTOR: "conv_general_dilated dot_general mul ragged_dot_general",
    Saves.INDICES: """add add_any all_gather broadcast_in_dim concatenate convert_element_type copy
        cumsum dynamic_update_slice fft name neg pad psum psum_invariant pvary reduce_precision
        reduce_sum reduce_window_sum reshape reshard rev scatter-add select_n sharding_constraint
        slice split squeeze stack sub transpose unstack""",
    Saves.ROW_INDICES: "dynamic_slice gather",
    Saves.NO_GRADIENT: "stop_gradient",
}
TABLE |= {
    name: dataclasses.replace(TABLE.get(name, _UNKNOWN), saves=saves)
    for saves, names in _SAVED.items()
    for name in names.split()
}


def lookup(eqn: JaxprEqn) -> Primitive:
    return TABLE.get(internals.primitive_name(eqn), _UNKNOWN)


def opened(program: AnyJaxpr) -> Jaxpr:
    return getattr(program, "jaxpr", program)  # type: ignore[arg-type]


def is_ref(atom: Atom) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def touches_refs(eqn: JaxprEqn) -> bool:
    """Not every primitive tells JAX what it does to the refs that it is handed."""
    return internals.has_ref_effects(eqn) or any(map(is_ref, eqn.invars))


def shardings_of(eqn: JaxprEqn) -> list[jax.sharding.Sharding]:
    """The `in_shardings` and `out_shardings` of a `jit` equation."""
    given = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return [sharding for sharding in given if isinstance(sharding, jax.sharding.Sharding)]


def is_scan(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.scan_p


def can_open(eqn: JaxprEqn) -> bool:
    """Whether a gradient can pass through it when its rule runs it with other bodies."""
    if eqn.primitive is primitives.while_p or touches_refs(eqn):
        return False
    # On explicit axes a `jit` moves values to its shardings, which its rule would only check.
    meshes = (getattr(sharding, "mesh", None) for sharding in shardings_of(eqn))
    return bool(lookup(eqn).bodies(eqn)) and not any(m and m.explicit_axes for m in meshes)


def inner_programs(eqn: JaxprEqn) -> list[Jaxpr]:
    """The programs that the equation runs, even under a primitive that we do not know."""
    params = internals.params_of(eqn)
    if internals.primitive_name(eqn) == "custom_linear_solve":  # The others are for derivatives.
        return [opened(params["jaxprs"].solve)]
    if isinstance(traced := params.get("traced"), jax.stages.Traced):  # A custom rule as a class.
        return [opened(traced.jaxpr)]
    return list(jaxprs_in_params(params))


def all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of `jaxpr` and of every program inside, even under an unknown primitive."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(internals.params_of(eqn)):
            yield from all_equations(inner)


def equations_in(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equation, and those of its inner programs at any depth."""
    return [eqn, *(inner for body in inner_programs(eqn) for inner in all_equations(body))]


def holds(eqn: JaxprEqn, role: Role) -> bool:
    """Whether the equation has this role, or any inside it."""
    return any(lookup(each).role is role for each in equations_in(eqn))


def is_kernel(eqn: JaxprEqn) -> bool:
    """Also if it wraps one in a way that no plan can cut through, as a custom rule does."""
    is_closed = lookup(eqn).role in (Role.KERNEL, Role.CUSTOM_RULE, Role.UNKNOWN)
    return is_closed and holds(eqn, Role.KERNEL)


def has_control_flow(program: AnyJaxpr) -> bool:
    """Whether running it one operation at a time would compile a loop or branch anew."""
    for eqn in opened(program).eqns:
        primitive = lookup(eqn)
        is_cached_by_jax = primitive.role is Role.CALL and not eqn.effects
        bodies = [] if is_cached_by_jax else primitive.bodies(eqn)
        if primitive.role is Role.CONTROL_FLOW or any(has_control_flow(b.program) for b in bodies):
            return True
    return False
