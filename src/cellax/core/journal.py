"""Under `jax.disable_jit()`, a transform's writes wait in a journal until its function returns."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import jax

from cellax.core import scope
from cellax.private_jax import internals

# A journal holds no lock on its cells, so only one thread may have one open.
_one_thread = threading.RLock()


class NeedsTrace(BaseException):
    """The function cannot go on as plain Python. No `except Exception` of the user's may see it."""


class Journal:
    """The values that stand for the cells' own, by the id of their refs. They may be tracers."""

    def __init__(self, first: Iterable[tuple[jax.Ref, jax.Array]] = ()) -> None:
        self._outer: Journal | None = scope.current.journal
        self._trace = internals.current_trace()
        self.began_eagerly: bool = (
            self._outer.began_eagerly if self._outer else internals.is_eager()
        )
        self.values = {id(ref): value for ref, value in first}
        self.accessed: dict[int, jax.Ref] = {}  # In the order of their first use.
        self.read_ids: set[int] = set()
        self.written_ids: set[int] = set()
        self.made: dict[int, jax.Ref] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator["Journal"]:
        with _one_thread, scope.journaling(self):
            yield self

    def read(self, ref: jax.Ref) -> jax.Array | None:
        """None if the ref's own value holds."""
        # A trace that stages would keep the value, and JAX may use that trace again.
        if internals.traces_since(self._trace, maps=True) is None:
            raise NeedsTrace
        journal: Journal | None = self
        while journal is not None:
            journal.accessed[id(ref)] = ref
            journal.read_ids.add(id(ref))
            if id(ref) in journal.values:
                return journal.values[id(ref)]
            journal = journal._outer
        return None

    def write(self, ref: jax.Ref, value: jax.Array, *, has_gradient: bool) -> None:
        self.accessed[id(ref)], self.values[id(ref)] = ref, self._own(value, has_gradient)
        self.written_ids.add(id(ref))

    def note_new(self, ref: jax.Ref, value: jax.Array, *, has_gradient: bool) -> None:
        self.made[id(ref)], self.values[id(ref)] = ref, self._own(value, has_gradient)

    def _own(self, value: jax.Array, has_gradient: bool) -> jax.Array:
        """`value`, which must outlive the transforms of JAX's that began after this journal."""
        inner = internals.traces_since(self._trace, maps=False)
        if inner is None:
            raise NeedsTrace
        primal = internals.primal_outside(inner, value)
        if has_gradient and primal is not value:
            raise NeedsTrace
        return primal
