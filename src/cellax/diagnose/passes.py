"""Tells whether a fault belongs to a function or to its derivative.

JAX computes the slopes, such as 0.5 / sqrt(x), in the forward pass and under the same names as the
function itself. What sets them apart is that only the backward pass uses them. So each value of a
forward pass has a trail of the origins that led to it, and we see where the trails end.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence

from cellax.diagnose.sites import Site
from cellax.diagnose.values import Origin, Value

# Their slopes read their results, so a loss that ends in one is used by its own slope alone.
_SLOPE_READS_RESULT = frozenset(
    ["sqrt", "exp", "expm1", "tanh", "logistic", "max", "min", "reduce_max", "reduce_min"]
)


@dataclasses.dataclass(eq=False)
class Trail:
    origins: int  # A bit for each.
    site: Site | None = None


class Passes:
    def __init__(self) -> None:
        self._bits: dict[Origin, int] = {}
        self._unused: set[Trail] = set()
        self._forward = 0  # The origins that led to a result of the function.

    def follow(
        self, site: Site, operands: Sequence[Value], made: list[Origin], results: list[Value]
    ) -> None:
        trails = [value.trail for value in operands if value.trail is not None]
        if not (trails or made):
            return
        self._unused -= {trail for trail in trails if not _is_own_slope(trail, site)}
        bits = [trail.origins for trail in trails]
        if site.is_linearized:
            bits += [self._bits.setdefault(origin, 1 << len(self._bits)) for origin in made]
        for result in results if bits and not site.is_transposed else ():
            result.trail = self._trail(bits, site)

    def joined(self, trails: Iterable[Trail | None]) -> Trail | None:
        """For values that a loop stacks."""
        found = set(filter(None, trails))
        self._unused -= found
        return self._trail([trail.origins for trail in found], None) if found else None

    def reach_result(self, values: Iterable[Value]) -> None:
        for value in values:
            self._forward |= value.trail.origins if value.trail else 0

    def reach_tangent(self, values: Iterable[Value]) -> None:
        for value in values:
            self._unused.discard(value.trail)
            value.trail = None

    def is_backward(self, origin: Origin) -> bool:
        if origin not in self._bits:
            return not origin.is_input and origin.site is not None and origin.site.is_transposed
        # `grad` throws the loss away, so what nothing uses is a result too.
        ends = [self._forward, *(trail.origins for trail in self._unused)]
        return not any(end & self._bits[origin] for end in ends)

    def _trail(self, origins: list[int], site: Site | None) -> Trail:
        trail = Trail(functools.reduce(operator.or_, origins), site)
        self._unused.add(trail)
        return trail


def _is_own_slope(trail: Trail, user: Site) -> bool:
    maker = trail.site
    is_read = maker is not None and maker.operation in _SLOPE_READS_RESULT
    return is_read and maker is not None and maker.frames == user.frames
