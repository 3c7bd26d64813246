"""What a traced program does to its refs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from cellax.core import private_jax
from cellax.core.cell import CUSTOM_RULE_REMEDY
from cellax.core.refs import Use, mark_of

_ACCESSES = {"get": Use.READ, "swap": Use.WRITE, "addupdate": Use.ADD}
_CONTROL_FLOW = ("scan", "while", "cond")
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
_CALLS = (*_CONTROL_FLOW, "jit", "remat2")


def is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def bodies(eqn: JaxprEqn) -> Iterator[tuple[Any, Sequence[Any]]]:
    """The programs that `eqn` calls, each with the operands that its last inputs receive."""
    if eqn.primitive.name == "while":
        split = eqn.params["cond_nconsts"]
        carry = eqn.invars[split + eqn.params["body_nconsts"] :]
        yield opened(eqn.params["cond_jaxpr"]), [*eqn.invars[:split], *carry]
        yield opened(eqn.params["body_jaxpr"]), eqn.invars
    else:
        for body in jaxprs_in_params(eqn.params):
            yield body, eqn.invars


def passed_on(known: Mapping[Var, Any], body: Any, operands: Sequence[Any]) -> dict[Var, Any]:
    """What is `known` of the refs among `operands`, keyed by the body's own variables."""
    pairs = zip(reversed(body.invars), reversed(operands), strict=False)
    return {inner: known[outer] for inner, outer in pairs if is_ref(outer) and outer in known}


class Accesses:
    """How a program uses each ref input. Refuses a custom rule that would miss one."""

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
                for var in filter(is_ref, eqn.invars):
                    culprit = self._describe(numbers[var]) if var in numbers else "a cell"
                    rule = name.removesuffix("_call")
                    raise TypeError(f"A {rule} function uses {culprit}. {CUSTOM_RULE_REMEDY}")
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


def has_control_flow(jaxpr: Any) -> bool:
    """Whether running `jaxpr` one operation at a time would compile a loop or branch anew."""
    return any(
        eqn.primitive.name in _CONTROL_FLOW
        or (
            (eqn.primitive.name == "remat2" or (eqn.primitive.name == "jit" and bool(eqn.effects)))
            and has_control_flow(eqn.params["jaxpr"])
        )
        for eqn in opened(jaxpr).eqns
    )
