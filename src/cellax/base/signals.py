"""Defers Python's signal handlers until a write has committed, since any of them may raise."""

import contextlib
import threading
from _signal import getsignal, signal, valid_signals  # type: ignore[import-not-found]  # No enums.
from collections.abc import Callable, Iterator
from itertools import compress
from types import FrameType

_NUMBERS = sorted(valid_signals())
_Handler = Callable[[int, FrameType | None], object]


class _Deferral:
    """A handler that collects signals for the real ones. After `end`, it forwards them at once."""

    def __init__(self, handlers: dict[int, _Handler]) -> None:
        self.handlers, self.has_ended = handlers, False
        self.pending: dict[int, FrameType | None] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.has_ended:  # Another handler raised before this one was put back.
            signal(number, self.handlers[number])
            self.handlers[number](number, frame)
        else:
            self.pending[number] = frame

    def end(self) -> None:
        self.has_ended = True
        try:
            for number, handler in self.handlers.items():
                if (replaced := signal(number, handler)) is not self:
                    signal(number, replaced)  # Keep the handler that the block has installed.
        finally:
            self._deliver()

    def _deliver(self) -> None:
        """Handles each pending signal in order of arrival, even if an earlier handler raises."""
        if self.pending:
            number = next(iter(self.pending))
            try:
                self.handlers[number](number, self.pending.pop(number))
            finally:
                self._deliver()


_current = _Deferral({})
_current.end()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    global _current
    # Only the main thread runs handlers, and an enclosing block has deferred them already.
    if threading.get_ident() != threading.main_thread().ident or not _current.has_ended:
        yield
        return
    found = list(map(getsignal, _NUMBERS))
    deferral = _Deferral(dict(compress(zip(_NUMBERS, found, strict=True), map(callable, found))))
    try:
        _current = deferral
        for number in deferral.handlers:
            signal(number, deferral)
        yield
    finally:
        deferral.end()
