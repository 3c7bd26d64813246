"""Exclusive use of some refs: other threads wait their turn, and Ctrl-C waits for the end."""

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on enums.
import collections
import threading
from collections.abc import Iterable
from typing import Any

exhaust = collections.deque[Any](maxlen=0).extend
_RLock: Any = type(threading.RLock())


def locks_of(refs: Iterable[Any]) -> list[Any]:
    """The locks of concrete refs, in the one order that rules out a deadlock."""
    locks = {
        vars(ref).get("_cx_lock") or vars(ref).setdefault("_cx_lock", _RLock()) for ref in refs
    }
    return sorted(locks, key=id)


class Turn:
    """Holds `locks`, and puts off the handling of SIGINT until it has let go of them."""

    __slots__ = ("_handler", "_interrupt", "_locks")

    def __init__(self, locks: list[Any]) -> None:
        self._locks = locks
        self._interrupt: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        self._handler = _signal.getsignal(_signal.SIGINT)
        if callable(self._handler):
            try:
                _signal.signal(_signal.SIGINT, self._note)
            except ValueError:  # Not the main thread, and only that one is interrupted.
                self._handler = None
        try:
            exhaust(map(_RLock.acquire, self._locks))
        except BaseException:  # The handler of another signal has raised while we waited.
            self._locks = [lock for lock in self._locks if lock._is_owned()]
            self.__exit__()
            raise

    def __exit__(self, *_: Any) -> None:
        try:
            exhaust(map(_RLock.release, self._locks))
        finally:
            if callable(self._handler):
                _signal.signal(_signal.SIGINT, self._handler)
        if self._interrupt:
            self._handler(*self._interrupt)

    def _note(self, *signal_and_frame: Any) -> None:
        self._interrupt = signal_and_frame
