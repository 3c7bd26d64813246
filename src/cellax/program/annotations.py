"""The annotations that our transforms put on equations, so that a pass can follow a program.

They change neither the compiled program nor its profile.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.typing import ArrayLike

from cellax.base.annotate import annotated
from cellax.base.numerics import is_traced
from cellax.core import scope

MICROBATCH = "microbatch {}"  # The wording of its loop.


class Caller(NamedTuple):
    """The traceback of a call that has been inlined.

    JAX cuts a traceback off where its trace began, so the inlined equations may lack a user's line.
    """

    traceback: Any


class Loop:
    """Identifies one loop or map. In it, a stack's member has this in place of a row number."""

    def __init__(self, wording: str, count: int | None = None) -> None:
        self.wording = wording  # Such as "step {} of a scan".
        self.count = count  # None for a loop in Python.
        self.watchers = [watcher.key for watcher in scope.current.watchers]  # Those around it.
        self.row: Callable[[], Any] = lambda: None  # For them: the traced number of the member.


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


class Directions(NamedTuple):
    """The `vmap` that follows runs over the directions of a Jacobian, and is not the user's."""


class Backward:
    """Identifies the backward pass of one `grad` or `minimize`."""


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


@contextlib.contextmanager
def backward_pass(loss_scale: ArrayLike) -> Iterator[None]:
    with annotated(Backward()):
        for watcher in scope.current.watchers:
            watcher.before_backward(loss_scale)
        yield


def annotate_arrays(meaning: object, arrays: Sequence[jax.Array]) -> None:
    """Adds an annotated equation on these arrays. It is unused, so JAX does not lower it."""
    if any(map(is_traced, arrays)):
        with annotated(meaning):
            jax.lax.optimization_barrier(list(arrays))
