"""Under `jax.disable_jit()`, a transform's writes wait in a journal until its function returns."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import jax

from cellax.base.numerics import is_traced
from cellax.core import refs, scope
from cellax.core.protocol import cell_of
from cellax.private_jax import internals

# A journal holds no lock on its cells, so only one thread may have one open.
_one_thread = threading.RLock()


class NeedsTrace(BaseException):
    """The function must be traced after all. A user's `except Exception` must not catch this."""


class Journal(refs.Mode):
    """The values that stand for the cells' own, by the id of their refs. They may be tracers."""

    def __init__(self, initial: Iterable[tuple[jax.Ref, jax.Array]] = ()) -> None:
        self._outer: Journal | None = scope.current.mode
        self._trace = internals.current_trace()
        self._began_eagerly: bool = (
            self._outer._began_eagerly if self._outer else internals.is_eager()
        )
        self.values = {id(ref): value for ref, value in initial}
        self.accessed: dict[int, jax.Ref] = {}  # In the order of their first use.
        self.read_ids: set[int] = set()
        self.written_ids: set[int] = set()
        self.made: dict[int, jax.Ref] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator["Journal"]:
        with _one_thread, scope.in_mode(self):
            yield self

    def create(self, value: jax.Array, kind: str | None, stay: bool) -> jax.Ref:
        if not internals.has_values():
            raise NeedsTrace
        with internals.outside_maps(), scope.in_mode(None):
            ref = refs.create(internals.primal_outside(None, value), kind, stay=stay)
        self.add_new(ref, value, has_gradient=kind != refs.NO_GRADIENT)
        return ref

    def add_new(self, ref: jax.Ref, value: jax.Array, *, has_gradient: bool) -> None:
        self.made[id(ref)], self.values[id(ref)] = ref, self._own(value, has_gradient)

    def load(self, ref: jax.Ref) -> jax.Array:
        if cell_of(ref) is None:
            return super().load(ref)
        # A jaxpr that is being traced would hold the value as a constant, and JAX may cache it.
        if internals.traces_since(self._trace, maps=True) is None:
            raise NeedsTrace
        journal: Journal | None = self
        while journal is not None:
            journal.accessed[id(ref)] = ref
            journal.read_ids.add(id(ref))
            if id(ref) in journal.values:
                return journal.values[id(ref)]
            journal = journal._outer
        if is_traced(ref) or not self._began_eagerly:
            return super().load(ref)
        with internals.outside_maps(), scope.in_mode(None):
            return refs.load(ref)

    def store(self, ref: jax.Ref, value: jax.Array) -> None:
        if cell_of(ref) is None:
            return super().store(ref, value)
        if is_traced(ref) or is_traced(value):
            value = refs.as_stored(ref, value)
        elif not refs.is_on_host(ref):
            with internals.outside_maps():
                value = refs.copy_for(ref, value)
        self.accessed[id(ref)], self.values[id(ref)] = ref, self._own(value, refs.has_gradient(ref))
        self.written_ids.add(id(ref))

    def before_buffer_use(self) -> None:
        raise NeedsTrace

    def _own(self, value: jax.Array, has_gradient: bool) -> jax.Array:
        """Strips the tracers of JAX's inner transforms, which end before this journal does."""
        inner = internals.traces_since(self._trace, maps=False)
        if inner is None:
            raise NeedsTrace
        primal = internals.primal_outside(inner, value)
        if has_gradient and primal is not value:
            raise NeedsTrace
        return primal
