"""The tap: an equation with no result, which marks a value wherever JAX's transforms take it."""

import dataclasses
import enum
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from cellax.base.numerics import zeros_of
from cellax.base.types import Arrays
from cellax.private_jax import hoisting, internals
from cellax.program.annotations import Loop
from cellax.program.primitives import inner_programs
from cellax.program.skeleton import Skeleton

Chain = tuple[JaxprEqn, ...]  # The equations around a tap, outermost first, and last the tap.
Rows = tuple[int, ...]  # A row of each of a site's loops.


class Holds(enum.Enum):
    NOTHING = enum.auto()  # It shows only that the call took place.
    VALUE = enum.auto()
    GRADIENT = enum.auto()
    LOSS_SCALE = enum.auto()  # Of the backward pass that follows.


@dataclasses.dataclass(eq=False)
class CallSite:
    """One traced call of a module. JAX's caches keep it, so it holds no module or function."""

    root: tuple[object, str]  # A token for the module at which the paths start, and its class.
    loops: list[Loop]  # Those over the stacks that the module lies in.
    paths: dict[Rows, str]  # Only those that a pattern matches.
    is_snapshot: bool
    skeleton: Skeleton | None = None  # Of what is captured.

    @property
    def name(self) -> str:
        return next(iter(self.paths.values()))

    @property
    def counts(self) -> list[int]:
        return [loop.count or 0 for loop in self.loops]

    def is_every_row(self, rows: Collection[Rows]) -> bool:
        return len(rows) == math.prod(self.counts)


_tap = Primitive("tap")
_tap.multiple_results = True
_spread = Primitive("spread")  # The identity, but under `vmap` each member gets its own copy.


def tap(key: object, holds: Holds, site: CallSite | None, arrays: Arrays = ()) -> None:
    """Each `vmap` puts an axis in front of all operands, so the first has those axes alone."""
    _tap.bind(np.False_, *arrays, key=key, holds=holds, site=site)


def taps_in(jaxpr: Jaxpr, key: object, around: Chain = ()) -> Iterator[Chain]:
    for eqn in jaxpr.eqns:
        if eqn.primitive is _tap and eqn.params["key"] is key:
            yield (*around, eqn)
        for inner in inner_programs(eqn):
            yield from taps_in(inner, key, (*around, eqn))


def with_gradient_tapped(key: object, site: CallSite, arrays: Arrays) -> Arrays:
    """The same arrays. The backward pass taps their gradient."""

    def forward(*given: Any) -> tuple[Any, None]:
        return identity.fun(*(x.value for x in given)), None

    def backward(_: None, gradients: Sequence[Any]) -> tuple[Any, ...]:
        is_zero = [isinstance(g, jax.custom_derivatives.SymbolicZero) for g in gradients]
        pairs = zip(gradients, is_zero, strict=True)
        filled = [zeros_of(g.aval) if zero else g for g, zero in pairs]
        if not all(is_zero):
            tap(key, Holds.GRADIENT, site, filled)
        return tuple(filled)

    # A value that the members of a map share would get only the sum of their gradients.
    identity = jax.custom_vjp(lambda *given: [_spread.bind(x) for x in given])
    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(*arrays)


def _in_front(axis: Any, arrays: Arrays, dims: Sequence[int | None]) -> list[jax.Array]:
    move = functools.partial(
        batching.bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis
    )
    return list(map(move, arrays, dims))


_EFFECT = internals.NoteEffect()
_tap.def_effectful_abstract_eval(lambda *_, **__: ([], {_EFFECT}))
ad.primitive_jvps[_tap] = lambda primals, _, **params: (_tap.bind(*primals, **params), [])
hoisting.keep_in_scans(_tap)  # Or a constant would not get the axis of its scan.
batching.fancy_primitive_batchers[_tap] = lambda axis, arrays, dims, **params: (
    _tap.bind(*_in_front(axis, arrays, dims), **params),
    [],
)
mlir.register_lowering(_tap, lambda *_, **__: [])  # A search for a budget compiles inner programs.

_spread.def_abstract_eval(lambda aval: aval)
_spread.def_impl(lambda x: x)
ad.deflinear2(_spread, lambda gradient, _: [gradient])
batching.fancy_primitive_batchers[_spread] = lambda axis, arrays, dims: (
    _spread.bind(*_in_front(axis, arrays, dims)),
    0,
)
mlir.register_lowering(_spread, lambda _, x: [x])
