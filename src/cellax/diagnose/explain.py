"""`explain`: runs a call again, one operation at a time, and says where a NaN or inf began."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cellax.arguments.checks import check_function
from cellax.base.annotate import annotations_of
from cellax.base.numerics import is_array
from cellax.base.types import Args, Kwargs
from cellax.core import refs
from cellax.core.protocol import cell_of, describe, traits
from cellax.diagnose.entries import bad_entries, is_float
from cellax.diagnose.explanation import Explanation, of_check, of_fault, of_nothing
from cellax.diagnose.interpreter import Interpreter
from cellax.diagnose.replay import Replay, along_names, drawn_from, old_key_annotations
from cellax.diagnose.tracking import Fault, Value, given, root_cause
from cellax.private_jax import internals
from cellax.program.annotations import Checked, OldKey
from cellax.program.primitives import all_equations
from cellax.program.trace import trace_call
from cellax.runtime.signature import Parameters
from cellax.runtime.traces import budgets_bind
from cellax.trees.naming import paths_in_call
from cellax.trees.sites import Site

_MASKED = (
    "A where hides it from the result, but not from the gradient, as 0 * NaN is NaN. Mask the "
    "operand too."
)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation | None:
    """Says where the first NaN or inf in the results or written cells of a call began.

    It runs `fn(*args, **kwargs)` one operation at a time, changes no cell and fires no debug
    callback. A refused `atomic` call counts as bad. Values that are masked away do not. The answer
    has `operation`, `source`, `path` and `backward`, or is None if all is finite.

    >>> found = cx.explain(cx.grad(lambda x: jnp.sqrt(x).sum()), jnp.array([4.0, 0.0]))
    >>> found.operation, found.backward
    ('div', True)
    >>> print(cx.explain(lambda x: jnp.where(x > 0, jnp.log(x), 0), jnp.array([4.0, -1.0])))
    None
    """
    return explain_again(None, fn, args, kwargs)


def explain_again(
    replay: Replay | None, fn: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Explanation | None:
    check_function(fn)
    if not internals.is_eager():
        raise RuntimeError("explain needs values, so call it outside every transform.")
    with contextlib.ExitStack() as settings:
        # Only where needed, since a step is traced anew for other settings.
        if internals.jit_is_disabled() or internals.checks_values():
            for setting in jax.disable_jit, jax.debug_nans, jax.debug_infs:
                settings.enter_context(setting(False))
        settings.callback(budgets_bind.reset, budgets_bind.set(False))
        run = _Run(replay, fn, args, kwargs)
        with refs.locked(run.program.refs):
            found = run.explanation()
    return found or (of_nothing(run.program.name) if replay and replay.is_refused else None)


class _Refusal(NamedTuple):
    names: tuple[str, ...]
    fault: Fault | None
    consequence: str
    site: Site


class _Run:
    def __init__(
        self, replay: Replay | None, fn: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> None:
        self.program, self._arrays = trace_call(fn, args, kwargs, _is_input)
        self._paths = paths_in_call(fn, args, kwargs, map(cell_of, self.program.refs))
        leaves = Parameters(fn, (), ()).named_leaves(args, kwargs, lambda _: False)
        self._names = {id(leaf): name for name, leaf in reversed(leaves.items())}
        self._replay, self._restored = replay, set[range]()
        self._refusals: list[_Refusal] = []
        self._interpreter = Interpreter(self._visit)

    def explanation(self) -> Explanation | None:
        program = self.program
        state = [given(_value_of(ref), "cell", ref) for ref in program.refs]
        arrays = [
            given(_addressable(jnp.asarray(x)), "argument", self._names.get(id(x), "?"))
            for x in self._arrays
        ]
        types = [jax.typeof(value.array) for value in state], [jax.typeof(x.array) for x in arrays]
        pure = jax.make_jaxpr(program.__call__)(*types)
        annotations = (x for eqn in all_equations(pure.jaxpr) for x in annotations_of(eqn))
        if not any(isinstance(x, OldKey) and self._is_replayed(x) for x in annotations):
            self._restore_all_keys(state)
        results = self._interpreter.run(pure, [*state, *arrays], None)
        self._interpreter.passes.reach_result(results)
        outputs, new = results[: len(program.output_types)], results[len(program.output_types) :]

        for refusal in sorted(self._refusals, key=lambda refusal: not self._is_replayed(refusal)):
            if refusal.fault is None:
                return of_check(refusal.site)
            return self._in_words(refusal.fault, refusal.consequence, outputs)
        for fault, name in self._non_finite(state, outputs, new):
            if fault is not None:
                return self._in_words(fault, f"It reaches {name}.", outputs)
        return None

    def _non_finite(
        self, state: list[Value], outputs: list[Value], new: list[Value]
    ) -> Iterator[tuple[Fault | None, str]]:
        for path, value in zip(self.program.outputs.array_paths(), outputs, strict=True):
            yield root_cause(value.blame.faults), f"the result{path} of {self.program.name}"
        for i, value in zip(self.program.written, new, strict=True):
            cell = cell_of(ref := self.program.refs[i])
            if value.blame.faults and (cell is None or traits(cell).checked):
                was_finite = ~bad_entries(state[i].array)
                found = (f for f in value.blame.faults if (value.entries_of(f) & was_finite).any())
                name = " at ".join(filter(None, [describe(ref), self._paths.get(cell)]))
                yield root_cause(found), name

    def _in_words(self, found: Fault, consequence: str, outputs: list[Value]) -> Explanation:
        fault = found.cause or found
        is_backward = self._interpreter.passes.is_backward(fault)
        floats = [value for value in outputs if is_float(value.array)]
        is_hidden = fault.was_masked and not all(value.blame.faults for value in floats)
        is_derived = not is_backward and fault.site is not None and fault.site.is_linearized
        hints = [_MASKED] if is_hidden and is_derived and not fault.is_input else []
        return of_fault(found, is_backward, self._paths, *hints, consequence)

    def _is_replayed(self, call: OldKey | _Refusal) -> bool:
        """Whether this may be the atomic call that gave the verdict."""
        replay = self._replay
        return replay is not None and _without_paths(call.names) == _without_paths(replay.names)

    def _visit(self, annotation: Checked | OldKey, operands: list[Value], site: Site) -> None:
        if isinstance(annotation, OldKey):
            if self._is_replayed(annotation):
                self._restore(annotation, operands[0])
        elif not np.all(operands[0].array):
            self._refusals.append(_refusal(annotation, operands, site))

    def _restore(self, annotation: OldKey, key: Value) -> None:
        """Puts an old key back, once: in a loop, the later keys follow from the first."""
        if self._replay is not None and annotation.bits not in self._restored:
            old = self._replay.key_for(annotation, key.array)
            if old is not None:
                key.array = old
                self._restored.add(annotation.bits)

    def _restore_all_keys(self, state: list[Value]) -> None:
        """Puts the old keys back at the start, if `fn` is the function inside the atomic call."""
        keys = [state[i] for i in drawn_from(self.program)]
        if self._replay is None or self._replay.bits is None or not keys:
            return
        annotations = old_key_annotations([key.array for key in keys], ())
        if annotations[0].total != self._replay.bits.size:
            raise ValueError(
                f"{self.program.name} draws from other keys than the call that gave this verdict. "
                "Pass the function of that call, or use cx.explain."
            )
        self._replay = self._replay._replace(bits=self._replay.bits.ravel())
        for annotation, key in zip(annotations, keys, strict=True):
            self._restore(annotation, key)


def _refusal(annotation: Checked, operands: list[Value], site: Site) -> _Refusal:
    ok, non_finite, where, *new = operands
    flags = along_names(non_finite.array, where.array)
    for i, (name, value) in enumerate(zip(annotation.names, new, strict=True)):
        if flags[..., i].any():
            # What the cell held before is no reason to refuse, unless it has spread.
            others = (f for f in value.blame.faults if not _is_held_by(f.cause or f, name))
            fault = root_cause(others) or root_cause(value.blame.faults)
            return _Refusal(annotation.names, fault, f"It would make {name} non-finite.", site)
    return _Refusal(annotation.names, ok.tested, "It fails the check of an atomic call.", site)


def _is_held_by(fault: Fault, name: str) -> bool:
    return fault.operation == "cell" and name.startswith(describe(fault.holder))  # type: ignore[arg-type]


def _without_paths(names: tuple[str, ...]) -> list[str]:
    """A cell's path depends on the caller, so it is left out when names are compared."""
    return [name.partition(") at ")[0].removesuffix(")") for name in names]


def _is_input(leaf: object) -> bool:
    return is_array(leaf) or (isinstance(leaf, float) and math.isnan(leaf))


def _value_of(ref: jax.Ref) -> jax.Array:
    """The ref's own array if possible, since there may be no memory for a copy of every cell."""
    is_plain = refs.is_direct(ref) and not refs.is_on_host(ref)
    return _addressable(refs.held(ref) if is_plain else refs.load(ref))


def _addressable(array: jax.Array) -> jax.Array:
    if not array.is_fully_addressable:
        raise ValueError(
            "explain looks at each value, so it needs all devices in this process. Save the state "
            "and the batch, and load them in one."
        )
    return array
