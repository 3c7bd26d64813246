"""What a traced program does to its refs, and how it becomes a program without them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxprs_in_params

from cellax.core import private_jax
from cellax.core.cell import CUSTOM_RULE_REMEDY
from cellax.core.refs import Use, mark_of

_ACCESSES = {"get": Use.READ, "swap": Use.WRITE, "addupdate": Use.ADD}
_CONTROL_FLOW = ("scan", "while", "cond")
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
# For each primitive that only calls other programs, the parameters that hold them.
_CALLS = {
    "scan": ("jaxpr",),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}


def is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def bodies(eqn: JaxprEqn) -> Iterator[tuple[Any, Sequence[Any]]]:
    """The programs that `eqn` calls, each with the operands that its last inputs receive."""
    if eqn.primitive.name == "while":
        for name in _CALLS["while"]:
            yield opened(eqn.params[name]), _operands(eqn, name)
    else:
        for body in jaxprs_in_params(eqn.params):
            yield body, eqn.invars


def _operands(eqn: JaxprEqn, parameter: str) -> Sequence[Any]:
    if parameter == "cond_jaxpr":
        count = eqn.params["cond_nconsts"]
        return [*eqn.invars[:count], *eqn.invars[count + eqn.params["body_nconsts"] :]]
    return eqn.invars


def passed_on(known: Mapping[Var, Any], body: Any, operands: Sequence[Any]) -> dict[Var, Any]:
    """What is `known` of the refs among `operands`, keyed by the body's own variables."""
    pairs = zip(reversed(body.invars), reversed(operands), strict=False)
    return {inner: known[outer] for inner, outer in pairs if is_ref(outer) and outer in known}


class Accesses:
    """How a program uses each ref input. Refuses what JAX would get wrong without a word."""

    def __init__(self, jaxpr: Any, ref_inputs: Sequence[Var], describe: Any) -> None:
        self.uses = [Use.NONE] * len(ref_inputs)
        self._describe = describe
        self._visit(jaxpr, {var: i for i, var in enumerate(ref_inputs)})

    def _visit(self, jaxpr: Any, numbers: Mapping[Var, int]) -> None:
        for eqn in filter(private_jax.is_stateful, jaxpr.eqns):
            name = eqn.primitive.name
            if name in _ACCESSES:
                mark = mark_of(eqn)
                self._note(numbers, eqn.invars[0], _ACCESSES[name] if mark is None else mark)
                continue
            if name in _CUSTOM_RULES:
                self._refuse_custom_rule(eqn, numbers)
            if name == "while" and not private_jax.WHILE_CONDITION_SEES_WRITES:
                self._check_condition(eqn, numbers)
            if name in _CALLS:
                for body, operands in bodies(eqn):
                    self._visit(body, passed_on(numbers, body, operands))
            else:
                written = private_jax.written_refs(eqn)
                for var in filter(is_ref, eqn.invars):
                    self._note(numbers, var, Use.READ | Use.WRITE if var in written else Use.READ)

    def _note(self, numbers: Mapping[Var, int], var: Any, use: Use) -> None:
        if var in numbers:
            self.uses[numbers[var]] |= use

    def _name(self, numbers: Mapping[Var, int], var: Any) -> str:
        return self._describe(numbers[var]) if var in numbers else "a cell made in this transform"

    def _refuse_custom_rule(self, eqn: JaxprEqn, numbers: Mapping[Var, int]) -> None:
        culprit = self._name(numbers, next(filter(is_ref, eqn.invars), None))
        rule = eqn.primitive.name.removesuffix("_call")
        raise TypeError(f"A {rule} function uses {culprit}. {CUSTOM_RULE_REMEDY}")

    def _check_condition(self, eqn: JaxprEqn, numbers: Mapping[Var, int]) -> None:
        written = private_jax.written_refs(eqn)
        for var in filter(is_ref, _operands(eqn, "cond_jaxpr")):
            if var in written:
                raise TypeError(
                    f"The condition of a while_loop uses {self._name(numbers, var)}, which the "
                    f"loop writes. JAX {jax.__version__} gets that wrong. Put the value in the "
                    "loop's carry, or upgrade to JAX 0.12."
                )


def has_control_flow(jaxpr: Any) -> bool:
    """Whether running `jaxpr` one operation at a time would compile a loop or branch anew."""
    return any(
        eqn.primitive.name in _CONTROL_FLOW
        or (eqn.primitive.name == "remat2" and has_control_flow(eqn.params["jaxpr"]))
        for eqn in opened(jaxpr).eqns
    )


def discharge(closed: Any, kept_outputs: Sequence[int]) -> Any:
    """The pure form of `closed`, with only some of its outputs and its refs' last values."""
    pure = private_jax.discharge_refs(_read_before_calls(closed, {}))
    return _with_outputs(pure, kept_outputs)


def _with_outputs(closed: Any, kept: Sequence[int]) -> Any:
    outputs = [closed.jaxpr.outvars[i] for i in kept]
    return ClosedJaxpr(closed.jaxpr.replace(outvars=outputs), closed.consts)


def _read_before_calls(closed: Any, done: dict[Any, Any]) -> Any:
    """Hands each loop, branch and call the value of a ref that it only reads.

    JAX would carry that ref through the loop, and a gradient would then save the weights
    once for every step.
    """
    eqns = []
    for eqn in closed.jaxpr.eqns:
        if eqn.primitive.name in _CALLS and private_jax.is_stateful(eqn):
            written = private_jax.written_refs(eqn)
            only_read = [var for var in eqn.invars if is_ref(var) and var not in written]
            reads = {var: private_jax.read_equation(var) for var in only_read}
            params = {
                name: _taking_values(eqn.params[name], _operands(eqn, name), reads, done)
                for name in _CALLS[eqn.primitive.name]
            }
            eqns.extend(reads.values())
            eqn = eqn.replace(
                invars=[reads[v].outvars[0] if is_ref(v) and v in reads else v for v in eqn.invars],
                params={**eqn.params, **params},
                effects={e for e in eqn.effects if getattr(e, "input", None) not in reads},
            )
        eqns.append(eqn)
    return ClosedJaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts)


def _taking_values(body: Any, operands: Sequence[Any], reads: Any, done: dict[Any, Any]) -> Any:
    if isinstance(body, tuple):
        return tuple(_taking_values(branch, operands, reads, done) for branch in body)
    is_closed = hasattr(body, "consts")
    by_value = passed_on(reads, opened(body), operands)
    key = (body, tuple(var in by_value for var in opened(body).invars))
    if key not in done:  # A helper that is called many times stays one program.
        inner = _read_before_calls(body if is_closed else ClosedJaxpr(body, ()), done)
        pure = private_jax.discharge_refs(inner, key[1])
        done[key] = _with_outputs(pure, range(len(opened(body).outvars)))
    return done[key] if is_closed else done[key].jaxpr
