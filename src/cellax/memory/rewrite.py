"""Runs a pure function under the plan that the step's budget asks for."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from cellax.base.annotate import annotated, annotations_of
from cellax.base.types import Arrays, PyTree
from cellax.memory.attempt import Estimate, current_attempt
from cellax.memory.blocks import scan_in_blocks
from cellax.memory.footprint import must_run_once, variables
from cellax.memory.plans import Inside, Plan, Planner, Segment, cheapest_within
from cellax.private_jax import internals
from cellax.program import primitives
from cellax.program.annotations import Loop, Rounds
from cellax.program.evaluate import Environment, bind, context_of, evaluate, last_uses, step_into
from cellax.program.inline import inline
from cellax.program.primitives import AnyJaxpr, Role, is_kernel, is_scan, lookup
from cellax.program.rules import Function, Values
from cellax.runtime.compiler_options import KEEP_NAMED, KEPT, keep_kernels_too

Loss = TypeVar("Loss", bound=Callable[[Any], tuple[PyTree, PyTree]])


def within_budget(loss: Loss) -> Loss:
    """For a pure `loss(points) -> (value, aux)`, whose value is about to be differentiated."""
    attempt = current_attempt()
    if attempt is None:
        return loss
    attempt.gradients += 1
    target = attempt.target
    if target is None:
        return loss

    def planned(points: PyTree) -> tuple[PyTree, PyTree]:
        arrays = jax.tree.leaves(points)
        traced, shapes = jax.make_jaxpr(loss, return_shape=True)(points)
        flat = jax.make_jaxpr(functools.partial(_inlined, traced))(arrays)
        count = len(jax.tree.leaves(shapes[0]))
        outline = [
            (e.primitive, *(x.aval for x in e.outvars))
            for e in primitives.all_equations(flat.jaxpr)
        ]
        if (key := (len(attempt.needs), attempt.smallest_cut, *outline)) not in attempt.plans:
            planner = Planner(_must_run_once_in(flat, arrays, count), attempt.smallest_cut)
            wanted = flat.jaxpr.outvars[:count]
            attempt.plans[key] = planner.plans(flat.jaxpr, flat.jaxpr.invars, wanted)
        plans = attempt.plans[key]
        plan = cheapest_within([p for p in plans if attempt.may_nest or not p.nests()], target)
        attempt.needs.append([Estimate(each.need.peak, each.need.cost) for each in plans])
        attempt.chosen.append(Estimate(plan.need.peak, plan.need.cost))
        attempt.notes.append("; ".join(_phrases(plan, flat.jaxpr)) or "nothing is recomputed")
        return jax.tree.unflatten(jax.tree.structure(shapes), _run(flat, plan, arrays))

    return planned  # type: ignore[return-value]


def _must_run_once_in(flat: ClosedJaxpr, arrays: Arrays, count: int) -> Callable[[JaxprEqn], bool]:
    """Extends `must_run_once` to all custom rules if the forward rule of any has a callback."""

    def has_rule(eqn: JaxprEqn) -> bool:
        return primitives.holds(eqn, Role.CUSTOM_RULE)

    def callbacks(program: ClosedJaxpr) -> int:
        found = (e for eqn in program.jaxpr.eqns for e in primitives.equations_in(eqn))
        return sum(lookup(eqn).role is Role.CALLBACK for eqn in found)

    def forward(arrays: Arrays) -> Values:
        return jax.vjp(lambda xs: _inlined(flat, xs)[:count], arrays)[0]

    has_rules = any(map(has_rule, flat.jaxpr.eqns))
    if has_rules and callbacks(jax.make_jaxpr(forward)(arrays)) > callbacks(flat):
        return lambda eqn: must_run_once(eqn) or has_rule(eqn)
    return must_run_once


def _inlined(program: AnyJaxpr, inputs: Values) -> Values:
    """Runs the program with its calls inlined, in loops too, so that cuts can fall there."""

    def hook(eqn: JaxprEqn, operands: Values) -> Values:
        return (
            step_into(eqn, operands, _inlined) if primitives.can_open(eqn) else bind(eqn, operands)
        )

    return evaluate(inline(program), inputs, hook)


def _run(program: AnyJaxpr, plan: Plan, inputs: Values, in_loop: bool = False) -> Values:
    jaxpr, values = primitives.opened(program), Environment(program, inputs)
    # An equation that is there only for its effect runs after the checkpoint.
    after = {eqn for eqn in jaxpr.eqns if not eqn.outvars and must_run_once(eqn)}
    effects = [x for eqn in after for x in variables(eqn.invars)]
    last_use = last_uses(jaxpr) | dict.fromkeys(effects, len(jaxpr.eqns))
    for segment in plan.segments():
        eqns = [jaxpr.eqns[i] for i in segment.span]
        kept = {jaxpr.eqns[i] for i in segment.kept or ()}
        kernels = set(filter(is_kernel, kept))
        hook = functools.partial(_run_equation, segment, kept - kernels)
        if segment.kept is not None:
            inside = [eqn for eqn in eqns if eqn not in after]
            made = (var for eqn in inside for var in eqn.outvars)
            handed_on = [var for var in made if last_use.get(var, 0) >= segment.span.stop]
            part = functools.partial(_run_part, values, inside, hook, handed_on)
            # A whole step of a scan needs no barrier, since its two runs are in different loops.
            is_step = in_loop and len(eqns) == len(jaxpr.eqns)
            policy = keep_kernels_too if kernels else KEEP_NAMED
            results = jax.checkpoint(part, policy=policy, prevent_cse=not is_step)()
            values.known.update(zip(handed_on, results, strict=True))
            eqns = [eqn for eqn in eqns if eqn in after]
        values.run(eqns, hook)
    return values.outputs()


def _run_part(values: Environment, eqns: list[JaxprEqn], hook: Any, wanted: list[Var]) -> Values:
    return values.fork().run(eqns, hook).read(wanted)


def _run_equation(segment: Segment, kept: set[JaxprEqn], eqn: JaxprEqn, operands: Values) -> Values:
    if segment.inside and segment.inside.need.cost:
        return _run_inside(eqn, segment.inside, operands)
    with context_of(eqn):
        results = internals.bind(eqn, operands)
        return [checkpoint_name(x, KEPT) for x in results] if eqn in kept else results


def _run_inside(eqn: JaxprEqn, inside: Inside, operands: Values) -> Values:
    primitive = lookup(eqn)
    pairs = zip(primitive.bodies(eqn), inside.plans, strict=True)
    in_loop = is_scan(eqn) and eqn.params["length"] > 1 and eqn.params["unroll"] == 1
    bodies = [functools.partial(_run, body.program, plan, in_loop=in_loop) for body, plan in pairs]
    if inside.blocks:
        eqn, loop = _without_its_annotation(eqn)
    with context_of(eqn):
        if inside.blocks:
            return _scan_in_blocks(eqn, operands, bodies[0], inside.blocks, loop)
        return primitive.rule(eqn, operands, *bodies)


def _without_its_annotation(eqn: JaxprEqn) -> tuple[JaxprEqn, Loop]:
    """The blocks of a scan get annotations of their own, from which `explain` adds up the row."""
    source = eqn.source_info
    bare = eqn.replace(source_info=source.replace(name_stack=source.name_stack[:-1]))
    match annotations_of(eqn)[len(annotations_of(bare)) :]:
        case [Rounds(loop, 0, 1, length)] if length == eqn.params["length"]:
            return bare, loop
    return eqn, Loop("step {} of a scan", eqn.params["length"])


def _scan_in_blocks(
    eqn: JaxprEqn, operands: Values, body: Function, blocks: tuple[int, ...], loop: Loop
) -> Values:
    const_count, carry_count = internals.scan_counts(eqn)
    consts, first_row = operands[:const_count], const_count + carry_count
    reverse, unroll = eqn.params["reverse"], eqn.params["unroll"]
    y_types: list[Any] = [y.aval for y in lookup(eqn).bodies(eqn)[0].jaxpr.outvars[carry_count:]]

    def step(carry: Values, row: Values) -> tuple[Values, Values]:
        results = list(body([*consts, *carry, *row]))
        return results[:carry_count], results[carry_count:]

    def flat(carry: Values, length: int, xs: Values, _: Values) -> tuple[Values, Values]:
        with annotated(Rounds(loop, length=length)):
            return jax.lax.scan(step, carry, list(xs), length, reverse, unroll)

    carry, xs = list(operands[const_count:first_row]), operands[first_row:]
    nested = scan_in_blocks(flat, blocks, y_types, loop, reverse)
    carry, ys = nested(carry, eqn.params["length"], xs, [])
    return [*carry, *ys]


def _phrases(plan: Plan, jaxpr: Jaxpr) -> Iterator[str]:
    if recomputed := [segment for segment in plan.segments() if segment.kept is not None]:
        steps = [jaxpr.eqns[i] for segment in recomputed for i in segment.span]
        kernels = sum(map(is_kernel, steps))
        costly = kernels + sum(lookup(eqn).role is Role.PRODUCT for eqn in steps)
        kept = sum(len(segment.kept or ()) for segment in recomputed)
        checkpoints = f"{len(recomputed)} checkpoint{'s' * (len(recomputed) > 1)}"
        keeping = (
            f", keeping {kept} of {costly} products{' and kernels' * bool(kernels)}" if kept else ""
        )
        yield f"{checkpoints} around {len(steps)} of {len(jaxpr.eqns)} operations{keeping}"
    for _, span, _, inside in plan.segments():
        if inside and inside.need.cost:
            eqn = jaxpr.eqns[span.start]
            name = f"a scan of {eqn.params['length']}" if is_scan(eqn) else f"a {_kind(eqn)}"
            if inside.blocks:
                yield f"{name} in blocks of {' and '.join(map(str, inside.blocks))}"
            for body, inner in zip(lookup(eqn).bodies(eqn), inside.plans, strict=True):
                yield from (f"in {name}, {phrase}" for phrase in _phrases(inner, body.jaxpr))


def _kind(eqn: JaxprEqn) -> str:
    return "checkpoint" if "policy" in internals.params_of(eqn) else internals.primitive_name(eqn)
