"""Runs a pure program one operation at a time, through all its loops, branches and calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from cellax.base.annotate import annotations_of
from cellax.diagnose.blaming import Known, Operation, padded
from cellax.diagnose.devices import Devices
from cellax.diagnose.passes import Passes
from cellax.diagnose.stacking import StackedOutput, row_of
from cellax.diagnose.tracking import Value, given
from cellax.private_jax import internals
from cellax.program.annotations import Checked, OldKey, Tangents
from cellax.program.evaluate import evaluate
from cellax.program.primitives import (
    AnyJaxpr,
    Role,
    equations_in,
    lookup,
    opened,
)
from cellax.program.rules import Function
from cellax.trees.sites import Site

ValueList = list[Value]
_DEBUG_CALLBACKS = ("debug_callback", "debug_print")


class Interpreter:
    """Calls `on_annotation` for each verdict and old key, with operands that it may change."""

    def __init__(self, on_annotation: Callable[[Checked | OldKey, ValueList, Site], None]) -> None:
        self.passes, self._on_annotation = Passes(), on_annotation
        self._known: Known = {}
        self._devices: Devices | None = None

    def run(self, program: AnyJaxpr, inputs: ValueList, outer: Site | None) -> ValueList:
        def hook(eqn: JaxprEqn, operands: Sequence[Value]) -> ValueList:
            return self._equation(Site(outer, eqn), list(operands))

        return list(evaluate(program, inputs, hook, self._constant))

    @property
    def _lead(self) -> int:
        return len(self._devices.axes) if self._devices else 0

    def _constant(self, array: Any) -> Value:
        value = given(array, "constant")
        if self._devices:
            (value.array,) = self._devices.enter(jax.P(), [array])
        return value

    def _equation(self, site: Site, operands: ValueList) -> ValueList:
        eqn, name, primitive = site.eqn, site.operation, lookup(site.eqn)
        if name in ("optimization_barrier", "random_unwrap"):
            self._read_annotations(site, operands)
        if name == "optimization_barrier":
            is_ours = any(isinstance(x, Checked | Tangents) for x in annotations_of(eqn))
            return [Value(x.array) for x in operands] if is_ours else operands
        if primitive.role is Role.CALLBACK and not eqn.outvars:
            return []
        if primitive.role is Role.CONTROL_FLOW:
            rule: Any = {"scan": self._scan, "cond": self._cond, "while": self._while}[name]
            return rule(site, operands, *(body.program for body in primitive.bodies(eqn)))
        if name == "shard_map" and not self._devices:
            return self._shard_map(site, operands)
        if name != "shard_map" and (call := _as_call(eqn, operands)):
            return self.run(*call, site)
        if primitive.role is Role.NEW_REF or name == "freeze":  # A bare ref is a mutable Value.
            return [Value(**vars(operands[0]))]
        _refuse_debug_callbacks(site)
        fn: Function = functools.partial(_access if primitive.role is Role.ACCESS else _bind, eqn)
        if self._devices:
            fn = functools.partial(self._devices.run, eqn, fn)
        results = self._apply(fn, operands, site)
        if primitive.role is Role.ACCESS:
            vars(operands[0]).update(vars(results.pop()))
        return results

    def _apply(self, fn: Function, operands: ValueList, site: Site) -> ValueList:
        operation = Operation(fn, operands, site, self._lead, self._known)
        for fault in operation.sources:
            if fault.site is None:
                fault.site, fault.rows = site, site.rows(np.asarray(True), (), 0)
        results = operation.results()
        self.passes.follow(site, operands, operation.made, results)
        return results

    def _read_annotations(self, site: Site, operands: ValueList) -> None:
        for annotation in annotations_of(site.eqn):
            if isinstance(annotation, Checked | OldKey):
                self._on_annotation(annotation, operands, site)
            elif isinstance(annotation, Tangents):
                self.passes.reach_tangent(operands)

    def _scan(self, site: Site, operands: ValueList, body: Jaxpr) -> ValueList:
        eqn, (const_count, carry_count) = site.eqn, internals.scan_counts(site.eqn)
        consts, xs = operands[:const_count], operands[const_count + carry_count :]
        carry, length = operands[const_count : const_count + carry_count], eqn.params["length"]
        if not length:
            types: list[Any] = [var.aval for var in eqn.outvars[carry_count:]]
            return [*carry, *(self._constant(jnp.zeros(t.shape, t.dtype)) for t in types)]
        ys = [StackedOutput(length, self._lead) for _ in eqn.outvars[carry_count:]]
        for index in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            inputs = [*consts, *carry, *(row_of(x, index, self._lead) for x in xs)]
            results = self.run(body, inputs, Site(site.outer, eqn, index))
            carry = results[:carry_count]
            for y, row in zip(ys, results[carry_count:], strict=True):
                y.put(index, row)
        return [*carry, *(y.value(self.passes.joined(y.upstreams)) for y in ys)]

    def _cond(self, site: Site, operands: ValueList, *branches: Jaxpr) -> ValueList:
        chosen = np.clip(np.asarray(operands[0].array), 0, len(branches) - 1)
        results = None
        for index in np.unique(chosen):  # The devices of a `shard_map` may differ.
            taken = self.run(branches[index], operands[1:], site.only_on(chosen == index))
            results = self._merged(chosen == index, taken, results, site) if results else taken
        return results or []

    def _while(self, site: Site, operands: ValueList, condition: Jaxpr, body: Jaxpr) -> ValueList:
        split = site.eqn.params["cond_nconsts"]
        end = split + site.eqn.params["body_nconsts"]
        carry, count = operands[end:], 0
        while True:
            inside = Site(site.outer, site.eqn, count)
            goes_on = np.asarray(self.run(condition, [*operands[:split], *carry], inside)[0].array)
            if not goes_on.any():
                return carry
            inside = inside.only_on(np.asarray(goes_on.any(tuple(range(self._lead, goes_on.ndim)))))
            new = self.run(body, [*operands[split:end], *carry], inside)
            carry = new if goes_on.all() else self._merged(goes_on, new, carry, site)
            count += 1

    def _merged(self, mask: np.ndarray, new: ValueList, old: ValueList, site: Site) -> ValueList:
        """`mask` says which members or devices, along the first axes, take the new values."""

        def select(pair: Sequence[Any]) -> list[jax.Array]:
            return [jnp.where(padded(mask, pair[0].ndim), pair[0], pair[1])]

        return [self._apply(select, list(pair), site)[0] for pair in zip(new, old, strict=True)]

    def _shard_map(self, site: Site, operands: ValueList) -> ValueList:
        params = site.eqn.params
        devices = Devices(site.eqn)

        def moved(move: Callable[..., Any], specs: Sequence[jax.P], values: ValueList) -> ValueList:
            pairs = zip(specs, values, strict=True)
            return [self._apply(functools.partial(move, spec), [x], site)[0] for spec, x in pairs]

        blocks = moved(devices.enter, params["in_specs"], operands)
        self._devices = devices
        results = self.run(params["jaxpr"], blocks, site)
        self._devices = None
        return moved(devices.leave, params["out_specs"], results)


def _as_call(eqn: JaxprEqn, operands: ValueList) -> tuple[AnyJaxpr, ValueList] | None:
    """The program that computes the equation's results, and its inputs, if there is one."""
    primitive, params = lookup(eqn), internals.params_of(eqn)
    if bodies := primitive.bodies(eqn):
        return bodies[0].program, operands
    if internals.primitive_name(eqn) == "custom_linear_solve":
        lengths = params["const_lengths"]
        consts = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
        return params["jaxprs"].solve, [*consts, *operands[sum(lengths) :]]
    if primitive.role is Role.CUSTOM_RULE:
        program = params.get("call_jaxpr") or params.get("call") or params["traced"].jaxpr
        return (program, operands) if len(opened(program).invars) == len(operands) else None
    return None


def _refuse_debug_callbacks(site: Site) -> None:
    inner = equations_in(site.eqn)[1:]
    if site.eqn.effects and any(internals.primitive_name(e) in _DEBUG_CALLBACKS for e in inner):
        raise TypeError(
            f"explain cannot step into JAX's {site.operation} at {site.frames[0]}, so the debug "
            "callback in it would fire. Take that out."
        )


def _bind(eqn: JaxprEqn, arrays: Sequence[Any]) -> Sequence[Any]:
    if not internals.is_eager():  # Inside `Devices.run`, the equation's own mesh must not apply.
        return internals.bind(eqn, arrays)
    with eqn.ctx.manager:
        return internals.bind(eqn, arrays)


def _access(eqn: JaxprEqn, arrays: Sequence[Any]) -> Sequence[Any]:
    """The results of an indexed access to a bare ref, and then the ref's new value."""
    ref = jax.new_ref(arrays[0])
    return [*_bind(eqn, [ref, *arrays[1:]]), jax.freeze(ref)]
