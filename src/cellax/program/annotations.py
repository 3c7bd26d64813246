"""The annotations that our transforms put on equations, so that `explain` can follow a program.

They change neither the compiled program nor its profile.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

from cellax.base.annotate import annotated
from cellax.base.numerics import is_traced


class Caller(NamedTuple):
    """The traceback of a call that has been inlined.

    JAX cuts a traceback off where its trace began, so the inlined equations may lack a user's line.
    """

    traceback: Any


class Loop:
    """Identifies one loop or map. In it, a stack's member has this in place of a row number."""

    def __init__(self, wording: str) -> None:
        self.wording = wording  # Such as "step {} of a scan".


class Rounds(NamedTuple):
    """Round i of this scan begins `first + i * stride` rows into the enclosing part of `loop`.

    Without a `length`, it annotates a single block of rows and not a scan.
    """

    loop: Loop
    first: int = 0
    stride: int = 1
    length: int | None = None


class Batch(NamedTuple):
    """`size` members of `loop` run at once, along an axis that only JAX knows."""

    loop: Loop
    size: int


class Tangents(NamedTuple):
    """The operands are the tangents that a forward derivative gives."""


class Checked(NamedTuple):
    """The operands are a verdict's `ok`, flags and empty array, and each named cell's new value."""

    names: tuple[str, ...]


class OldKey(NamedTuple):
    """The operand is a key, of this rank, that an atomic call will draw from."""

    names: tuple[str, ...]  # As in `Checked`.
    ndim: int
    bits: range  # The indices of its bits, among the `total` that the verdict keeps.
    total: int


def called_from_here() -> contextlib.AbstractContextManager[Any]:
    return annotated(Caller(source_info_util.current().traceback))


def annotate_arrays(meaning: object, arrays: Sequence[jax.Array]) -> None:
    """Adds an annotated equation on these arrays. It is unused, so JAX does not lower it."""
    if any(map(is_traced, arrays)):
        with annotated(meaning):
            jax.lax.optimization_barrier(list(arrays))
