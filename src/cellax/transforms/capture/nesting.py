"""Which loops and maps lie around a tap, by the annotations on the equations that hold it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from cellax.private_jax import internals
from cellax.program.annotations import MICROBATCH, Backward, Batch, Directions, Loop, Rounds
from cellax.program.primitives import Role, is_scan, lookup
from cellax.transforms.capture.taps import Chain

_CONTROL_FLOW = {"cond": "a cond", "while": "a while_loop"}


@dataclasses.dataclass
class Level:
    """One loop or map. Where it runs in blocks, this is the part that holds one tap."""

    loop: Loop
    count: int
    first: int = 0
    strides: dict[int, int] = dataclasses.field(default_factory=dict)  # By the depth of a scan.
    batch: int | None = None  # How many rows run at once, along an axis of the tap's operands.
    runs_backward: bool = False

    def start(self, rounds: Sequence[Any]) -> Any:
        """The first row, given the round of each scan around the tap."""
        return self.first + sum(stride * rounds[depth] for depth, stride in self.strides.items())


class Nest:
    """`unnamed(depth, count)` gives a `Loop` for one of JAX's own, which has no annotation."""

    def __init__(self, chain: Chain, unnamed: Callable[[int, int], Loop]) -> None:
        self.backward: Backward | None = None  # The innermost pass that the tap belongs to.
        self.is_recomputed = False  # With `jax_remat3`, a checkpoint runs its taps again.
        self.obstacles: list[str] = []  # The transforms out of which no value can be brought.
        self.directions: list[int] = []  # The axes of the operands that are no map's.
        self._levels: dict[Loop, Level] = {}
        self._unnamed, self._scans, self._axes = unnamed, 0, 0
        self.sizes: tuple[int, ...] = chain[-1].invars[0].aval.shape  # type: ignore[attr-defined]
        self._parts: dict[Loop, tuple[Loop, int]] = {}  # Loops over the rounds of another.
        self._scanned: Rounds | None = None  # JAX may put a call between a scan and its annotation.
        for eqn in chain:
            self._enter(eqn)
        self.obstacles += filter(None, map(_obstacle, chain[:-1]))
        if self._scanned or self._axes != len(self.sizes):
            self.obstacles.append("a loop or map that JAX has rearranged")
        self.levels = list(self._levels.values())

    def _enter(self, eqn: JaxprEqn) -> None:
        mapped: Batch | Directions | None = None
        scanned = self._scanned
        for name, is_transform in internals.scopes_of(eqn):
            match getattr(name, "annotation", None):
                case Backward() as backward:
                    self.backward = backward
                case Batch() | Directions() as mapped:
                    pass
                case Rounds(loop) if loop.wording == MICROBATCH:
                    self.obstacles.append("microbatch=")
                case Rounds(loop, first, _, length) as rounds if loop.count is not None:
                    if scanned:  # A budget has cut that scan into blocks.
                        self._parts[loop] = self._resolved(scanned.loop, scanned.stride)
                    level, stride = self._level(loop)
                    level.first += stride * first
                    scanned = None if length is None else rounds
                case None if is_transform and name == "vmap":
                    self._add_axis(mapped)
                    mapped = None
                case None if name == "rematted_computation":
                    self.is_recomputed = True
        if is_scan(eqn):
            length = eqn.params["length"]
            scanned = scanned or Rounds(self._unnamed(len(self._levels), length))
            level, stride = self._level(scanned.loop)
            level.strides[self._scans] = stride * scanned.stride
            level.runs_backward |= eqn.params["reverse"] or scanned.stride < 0
            self._scans += 1
        self._scanned = None if is_scan(eqn) else scanned

    def _add_axis(self, mapped: Batch | Directions | None) -> None:
        size = self.sizes[self._axes] if self._axes < len(self.sizes) else 0
        if isinstance(mapped, Directions):
            self.directions.append(self._axes)
        else:
            loop = self._unnamed(len(self._levels), size) if mapped is None else mapped.loop
            self._level(loop)[0].batch = size
        self._axes += 1

    def _resolved(self, loop: Loop, stride: int) -> tuple[Loop, int]:
        whole, scale = self._parts.get(loop, (loop, 1))
        return whole, scale * stride

    def _level(self, loop: Loop) -> tuple[Level, int]:
        """The level of which `loop` is a part, and how many of its rows make one of `loop`."""
        loop, stride = self._resolved(loop, 1)
        return self._levels.setdefault(loop, Level(loop, loop.count or 0)), stride


def _obstacle(eqn: JaxprEqn) -> str | None:
    name, role = internals.primitive_name(eqn), lookup(eqn).role
    if role is Role.CUSTOM_RULE:
        return "a custom rule"
    can_enter = lookup(eqn).bodies(eqn) and name != "shard_map"
    return _CONTROL_FLOW.get(name, None if can_enter else name)
