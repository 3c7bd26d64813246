"""`inspect`: what a function would do to cells, without running it."""

import collections
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax

from cellax.arguments.checks import check_function
from cellax.base.numerics import is_array
from cellax.base.types import Args, Arrays, Kwargs
from cellax.core.cell import Cell
from cellax.core.nodes import variables_of
from cellax.core.protocol import cell_of, traits
from cellax.core.reach import reachable_cells
from cellax.core.refs import Use
from cellax.debug.printing import Printer
from cellax.debug.summary import summary
from cellax.program.flops import count_flops
from cellax.program.trace import Program, trace_call
from cellax.runtime.lowering import temporary_bytes
from cellax.runtime.signature import Parameters
from cellax.runtime.traces import Fit
from cellax.transforms.jit.jit import planned_call
from cellax.trees.module import Module


def inspect(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Inspection":
    """Traces `fn(*args, **kwargs)` and runs nothing. Print the result to see the program.

    Arguments may be `ShapeDtypeStruct`s. The result has `flops`, `summary()`, `reads`, `writes`
    and `accumulates`, of which the last three are lists of cells, and
    `temp_bytes`, which is XLA's figure for the temporary memory of the compiled call.
    For a step with `memory=`, `plan` says in words what it recomputes and cuts.

    >>> calls, gain = cx.State(0), cx.Param(2.0)
    >>> def scale(x):
    ...     calls.addupdate(1)
    ...     return x * gain[...]
    >>> print(cx.inspect(scale, jnp.ones(())))
    scale(a: float32[]):
      calls[...] += 1
      b <- gain[...]
      c: float32[] = mul a b
      return c
    """
    check_function(fn)
    if planned := planned_call(fn, args, kwargs):
        cached, arrays = planned
        return Inspection(cached.program, arrays, _variables(fn, args, kwargs), cached.fit)
    program, arrays = trace_call(fn, args, kwargs, _stands_for_array)
    return Inspection(program, arrays, _variables(fn, args, kwargs))


def _stands_for_array(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class Inspection:
    def __init__(
        self, program: Program, arrays: Arrays, variables: Mapping[str, Any], fit: Fit | None = None
    ) -> None:
        self._program, self._arrays, self._variables = program, arrays, variables
        self._fit, self.plan = fit, fit.description if fit else None
        names = {cell: path for path, cell in reachable_cells(variables)}
        owners = [cell_of(ref) for ref in program.refs]
        self._names: list[str] = []
        counts = collections.Counter[str]()
        for c in owners:
            name = "ref" if c is None else traits(c).name or names.get(c) or type(c).__name__
            counts[name] += 1
            self._names.append(f"{name}#{counts[name]}" if counts[name] > 1 else name)

        def used(how: Use) -> list[Cell]:
            pairs = zip(owners, program.uses, strict=True)
            return [cell for cell, use in pairs if cell is not None and use & how]

        self.reads, self.accumulates = used(Use.READ), used(Use.ADD)
        self.writes = used(Use.CHANGE & ~Use.ADD)

    @functools.cached_property
    def temp_bytes(self) -> int:
        return self._fit.temp_bytes if self._fit else temporary_bytes(self._program, self._arrays)

    @functools.cached_property
    def flops(self) -> int:
        """Of products, convolutions and kernels: two for each multiply-add, in every round."""
        return self._fit.flops if self._fit else count_flops(self._program.jaxpr)

    def summary(self) -> str:
        """A table with a row for each module: path, class, parameters, bytes and FLOPs."""
        return summary(self._program.jaxpr, self._variables)

    def __repr__(self) -> str:
        jaxpr, count = self._program.jaxpr.jaxpr, len(self._names)
        names = dict(zip(jaxpr.invars[:count], self._names, strict=True))
        plan = [f"# {line}" for line in (self.plan or "").splitlines()]
        return "\n".join([*plan, *Printer().block(self._program.name, jaxpr, names)])


def _variables(fn: Any, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """The arguments and variables of `fn`, whose names serve for cells that are in no module."""
    variables = Parameters(fn, (), ()).named_leaves(args, kwargs)
    if isinstance(owner := getattr(fn, "__self__", fn), Module):
        variables["self"] = owner
    while hasattr(fn, "__wrapped__"):
        fn = fn.__wrapped__
    if isinstance(function := getattr(fn, "__func__", fn), types.FunctionType):
        variables |= variables_of(function)
    return variables
