"""Exclusive use of some refs: other threads wait their turn, and Ctrl-C waits for the end."""

import collections
import threading
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]  # No slow enums.
from typing import Any

exhaust = collections.deque[Any](maxlen=0).extend

# The turns that run or wait, oldest first. One queue costs far less than a lock for each cell.
_queue: dict["Turn", None] = {}


class Turn:
    """Waits for each older turn that shares a ref, and puts off SIGINT until it has ended."""

    __slots__ = ("_handler", "_ids", "_interrupt", "_thread", "_unfinished")

    def __init__(self, ids: frozenset[int]) -> None:
        self._ids, self._thread, self._unfinished = ids, threading.get_ident(), threading.Lock()
        self._interrupt: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        self._handler = getsignal(SIGINT)
        if callable(self._handler):
            try:
                signal(SIGINT, self._note)
            except ValueError:  # Not the main thread, and only that one is interrupted.
                self._handler = None
        self._unfinished.acquire()
        try:
            _queue[self] = None
            if len(_queue) > 1:
                self._wait()
        except BaseException:  # The handler of another signal has raised.
            self.__exit__()
            raise

    def _wait(self) -> None:
        held: set[int] = set()
        for older in list(_queue):
            if older is self:
                return
            if older._thread == self._thread:
                held |= older._ids
            # One that is itself waiting for an enclosing turn of ours cannot be running.
            elif held.isdisjoint(older._ids) and not self._ids.isdisjoint(older._ids):
                with older._unfinished:
                    pass

    def __exit__(self, *_: Any) -> None:
        try:
            _queue.pop(self, None)
        finally:
            self._unfinished.release()
            if callable(self._handler):
                signal(SIGINT, self._handler)
        if self._interrupt:
            self._handler(*self._interrupt)

    def _note(self, *signal_and_frame: Any) -> None:
        self._interrupt = signal_and_frame
