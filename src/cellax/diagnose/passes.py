"""Tells whether a fault belongs to a function or to its derivative.

JAX computes local derivatives, such as 0.5 / sqrt(x), in the forward pass and under the same names
as the function itself. But only the backward pass uses them. So we track which faults each value of
a forward pass depends on, and a fault is the derivative's if no result depends on it.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence

from cellax.diagnose.tracking import Fault, Value
from cellax.trees.sites import Site

# The derivatives of these read their results. If a loss ends in one, that read is not a real use.
_DERIVATIVE_READS_RESULT = frozenset(
    ["sqrt", "exp", "expm1", "tanh", "logistic", "max", "min", "reduce_max", "reduce_min"]
)


@dataclasses.dataclass(eq=False)
class Upstream:
    faults: int  # The faults that a value depends on, as a bit for each.
    site: Site | None = None  # Where the value was computed.


class Passes:
    def __init__(self) -> None:
        self._bits: dict[Fault, int] = {}
        self._unused: set[Upstream] = set()
        self._forward = 0  # The faults that led to a result of the function.

    def follow(
        self, site: Site, operands: Sequence[Value], made: list[Fault], results: list[Value]
    ) -> None:
        upstreams = [value.upstream for value in operands if value.upstream is not None]
        if not (upstreams or made):
            return
        self._unused -= {each for each in upstreams if not _is_own_derivative(each, site)}
        bits = [upstream.faults for upstream in upstreams]
        if site.is_linearized:
            bits += [self._bits.setdefault(fault, 1 << len(self._bits)) for fault in made]
        for result in results if bits and not site.is_transposed else ():
            result.upstream = self._upstream(bits, site)

    def joined(self, upstreams: Iterable[Upstream | None]) -> Upstream | None:
        """For values that a loop stacks."""
        found = set(filter(None, upstreams))
        self._unused -= found
        return self._upstream([upstream.faults for upstream in found], None) if found else None

    def reach_result(self, values: Iterable[Value]) -> None:
        for value in values:
            self._forward |= value.upstream.faults if value.upstream else 0

    def reach_tangent(self, values: Iterable[Value]) -> None:
        for value in values:
            self._unused.discard(value.upstream)
            value.upstream = None

    def is_backward(self, fault: Fault) -> bool:
        if fault not in self._bits:
            return not fault.is_input and fault.site is not None and fault.site.is_transposed
        # `grad` throws the loss away, so what nothing uses is a result too.
        ends = [self._forward, *(upstream.faults for upstream in self._unused)]
        return not any(end & self._bits[fault] for end in ends)

    def _upstream(self, faults: list[int], site: Site | None) -> Upstream:
        upstream = Upstream(functools.reduce(operator.or_, faults), site)
        self._unused.add(upstream)
        return upstream


def _is_own_derivative(upstream: Upstream, user: Site) -> bool:
    maker = upstream.site
    if maker is None or maker.operation not in _DERIVATIVE_READS_RESULT:
        return False
    return maker.frames == user.frames
