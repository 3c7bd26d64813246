"""Runs a pure function under the plan that the step's budget asks for."""

import collections
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from cellax.base import numerics
from cellax.base.annotate import annotated, annotations_of
from cellax.base.types import Arrays, PyTree
from cellax.memory.attempt import Estimate, current_attempt
from cellax.memory.blocks import Sliced, run_in_blocks
from cellax.memory.footprint import equations_in, must_run_once, variables
from cellax.memory.plans import Inside, Plan, Planner, Segment, can_open, cheapest_within, is_scan
from cellax.private_jax import internals
from cellax.program.annotations import Loop, Rounds
from cellax.program.discharge import as_array, context_of
from cellax.program.primitives import Role, all_equations, lookup, opened
from cellax.program.rules import Function, Values
from cellax.runtime.compiler_options import KEEP_NAMED, KEPT

Loss = TypeVar("Loss", bound=Callable[[Any], tuple[PyTree, PyTree]])
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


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
        outline = [(e.primitive, *(x.aval for x in e.outvars)) for e in all_equations(flat.jaxpr)]
        if (key := (len(attempt.needs), *outline)) not in attempt.plans:
            planner = Planner(_rule_for_repeats(flat, arrays, count))
            wanted = flat.jaxpr.outvars[:count]
            attempt.plans[key] = planner.plans(flat.jaxpr, flat.jaxpr.invars, wanted)
        plans = attempt.plans[key]
        plan = cheapest_within([p for p in plans if attempt.may_nest or not p.nests()], target)
        attempt.needs.append([Estimate(each.need.peak, each.need.cost) for each in plans])
        attempt.chosen.append(Estimate(plan.need.peak, plan.need.cost))
        attempt.notes.append(_in_words(plan, flat.jaxpr))
        return jax.tree.unflatten(jax.tree.structure(shapes), _run(flat, plan, arrays))

    return planned  # type: ignore[return-value]


def _rule_for_repeats(flat: ClosedJaxpr, arrays: Arrays, count: int) -> Callable[[JaxprEqn], bool]:
    """Tells what must run once: also every custom rule, if the forward pass of one calls back."""

    def has_rule(eqn: JaxprEqn) -> bool:
        return any(lookup(inner).role is Role.CUSTOM_RULE for inner in equations_in(eqn))

    def callbacks(program: ClosedJaxpr) -> int:
        found = (e for eqn in program.jaxpr.eqns for e in equations_in(eqn))
        return sum(lookup(eqn).role is Role.CALLBACK for eqn in found)

    def forward(arrays: Arrays) -> Values:
        return jax.vjp(lambda xs: _inlined(flat, xs)[:count], arrays)[0]

    has_rules = any(map(has_rule, flat.jaxpr.eqns))
    if has_rules and callbacks(jax.make_jaxpr(forward)(arrays)) > callbacks(flat):
        return lambda eqn: must_run_once(eqn) or has_rule(eqn)
    return must_run_once


class _Values(collections.ChainMap[Var, Any]):
    def of(self, eqn: JaxprEqn) -> Values:
        return [x.val if isinstance(x, Literal) else self[x] for x in eqn.invars]

    def results(self, jaxpr: Jaxpr) -> Values:
        return [as_array(x) if isinstance(x, Literal) else self[x] for x in jaxpr.outvars]


def _given(program: Jaxpr | ClosedJaxpr, inputs: Values) -> _Values:
    jaxpr, values = opened(program), [*getattr(program, "consts", ()), *inputs]
    return _Values(dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True)))


def _inlined(
    program: Jaxpr | ClosedJaxpr, inputs: Values, caller: JaxprEqn | None = None
) -> Values:
    """Runs the program with the bodies of its calls in their place, so that cuts can fall there."""
    jaxpr, known = opened(program), _given(program, inputs)
    # JAX traces its own functions once, so their lines are those of the first call anywhere.
    is_from_jax = (jaxpr.debug_info.func_filename or "").startswith(_JAX_FOLDER)
    for eqn in jaxpr.eqns:
        if caller and is_from_jax and lookup(caller).role is Role.CALL:
            source = eqn.source_info.replace(traceback=caller.source_info.traceback)
            eqn = eqn.replace(source_info=source)
        primitive = lookup(eqn)
        with context_of(eqn):
            if can_open(eqn):
                bodies = [
                    functools.partial(_inlined, body.program, caller=eqn)
                    for body in primitive.bodies(eqn)
                ]
                results = primitive.rule(eqn, known.of(eqn), *bodies)
            else:
                results = internals.bind(eqn, known.of(eqn))
        known.update(zip(eqn.outvars, results, strict=True))
    return known.results(jaxpr)


def _run(program: Jaxpr | ClosedJaxpr, plan: Plan, inputs: Values, in_loop: bool = False) -> Values:
    jaxpr, known = opened(program), _given(program, inputs)
    # An equation with no results is there for its effect, so it runs after the checkpoint.
    last_use = {
        var: i for i, eqn in enumerate(jaxpr.eqns) for var in variables(eqn.invars)
    } | dict.fromkeys(
        variables([*jaxpr.outvars, *(x for e in jaxpr.eqns if not e.outvars for x in e.invars)]),
        len(jaxpr.eqns),
    )
    for segment in plan.segments():
        steps = list(segment.span)
        if segment.kept is not None:
            inside = [i for i in steps if jaxpr.eqns[i].outvars]
            made = (var for i in inside for var in jaxpr.eqns[i].outvars)
            handed_on = [var for var in made if last_use.get(var, 0) >= segment.span.stop]
            part = functools.partial(
                _run_steps, jaxpr, segment, inside, known.new_child(), handed_on
            )
            # A whole step of a scan needs no barrier, since its two runs are in different loops.
            is_step = in_loop and len(steps) == len(jaxpr.eqns)
            results = jax.checkpoint(part, policy=KEEP_NAMED, prevent_cse=not is_step)()
            known.update(zip(handed_on, results, strict=True))
            steps = [i for i in steps if not jaxpr.eqns[i].outvars]
        _run_steps(jaxpr, segment, steps, known, [])
    return known.results(jaxpr)


def _run_steps(
    jaxpr: Jaxpr, segment: Segment, steps: list[int], known: _Values, wanted: list[Var]
) -> Values:
    for i in steps:
        eqn = jaxpr.eqns[i]
        if segment.inside and segment.inside.need.cost:
            results = _run_inside(eqn, segment.inside, known.of(eqn))
        else:
            with context_of(eqn):
                results = internals.bind(eqn, known.of(eqn))
                if segment.kept and i in segment.kept:
                    results = [checkpoint_name(x, KEPT) for x in results]
        known.update(zip(eqn.outvars, results, strict=True))
    return [known[var] for var in wanted]


def _run_inside(eqn: JaxprEqn, inside: Inside, operands: Values) -> Values:
    primitive = lookup(eqn)
    pairs = zip(primitive.bodies(eqn), inside.plans, strict=True)
    in_loop = is_scan(eqn) and eqn.params["length"] > 1 and eqn.params["unroll"] == 1
    bodies = [functools.partial(_run, body.program, plan, in_loop=in_loop) for body, plan in pairs]
    if inside.blocks:
        eqn, loop = _without_its_mark(eqn)
        with context_of(eqn):
            return _scan_in_blocks(eqn, operands, bodies[0], inside.blocks, loop)
    with context_of(eqn):
        return primitive.rule(eqn, operands, *bodies)


def _without_its_mark(eqn: JaxprEqn) -> tuple[JaxprEqn, Loop]:
    """The blocks of a scan get marks of their own, from which `explain` adds up the row."""
    source = eqn.source_info
    bare = eqn.replace(source_info=source.replace(name_stack=source.name_stack[:-1]))
    match annotations_of(eqn)[len(annotations_of(bare)) :]:
        case [Rounds(loop, 0, 1, length)] if length == eqn.params["length"]:
            return bare, loop
    return eqn, Loop("step {} of a scan")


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

    def nest(blocks: tuple[int, ...], carry: Values, length: int, xs: Values) -> tuple[Any, Any]:
        if not blocks or length <= blocks[0]:
            with annotated(Rounds(loop, length=length)):
                return jax.lax.scan(step, list(carry), list(xs), length, reverse, unroll)
        blank = [numerics.zeros_of(numerics.with_axis(t, 0, length)) for t in y_types]
        carry, _, ys = run_in_blocks(
            lambda carry, _, size, rows, __: nest(blocks[1:], carry, size, rows),
            list(carry),
            *(Sliced(part, [0] * len(part)) for part in (xs, [], blank)),
            loop=loop,
            count=length,
            size=blocks[0],
            rest_first=False,
            remat=True,
            reverse=reverse,
        )
        return carry, ys

    carry, ys = nest(
        blocks, operands[const_count:first_row], eqn.params["length"], operands[first_row:]
    )
    return [*carry, *ys]


def _in_words(plan: Plan, jaxpr: Jaxpr) -> str:
    return "; ".join(_phrases(plan, jaxpr)) or "nothing is recomputed"


def _phrases(plan: Plan, jaxpr: Jaxpr) -> Iterator[str]:
    if checked := [segment for segment in plan.segments() if segment.kept is not None]:
        steps = [jaxpr.eqns[i] for segment in checked for i in segment.span]
        products = sum(lookup(eqn).role is Role.PRODUCT for eqn in steps)
        kept = sum(len(segment.kept or ()) for segment in checked)
        yield (
            f"{len(checked)} checkpoint{'s' * (len(checked) > 1)} around {len(steps)} of "
            f"{len(jaxpr.eqns)} operations"
            + f", keeping {kept} of {products} products"
            * bool(kept)
        )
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
