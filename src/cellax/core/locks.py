"""Exclusive use of some refs: a lock waits for each older one that shares a ref with it."""

import collections
import contextlib
import threading
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]  # No slow enums.
from collections.abc import Callable, Iterator
from typing import Any

exhaust = collections.deque[Any](maxlen=0).extend

# The locks that run or wait, oldest first: a lock that each holds until it ends, its refs' ids
# and its thread. One queue costs far less than a lock for each cell.
_queue: dict[Any, tuple[frozenset[int], int]] = {}


def call_locked(ids: frozenset[int], action: Callable[[Any], Any], argument: Any) -> Any:
    """`action(argument)`, for an action that Ctrl-C cannot leave half done."""
    # With no Python `__exit__` for an interrupt to fall into, the lock is released for sure.
    with (unfinished := threading.Lock()):
        try:
            _queue[unfinished] = ids, threading.get_ident()
            if len(_queue) > 1:
                _wait(unfinished)
            return action(argument)
        finally:
            _queue.pop(unfinished, None)


@contextlib.contextmanager
def lock(ids: frozenset[int]) -> Iterator[None]:
    """A lock for a block of any code. Ctrl-C is put off until it has ended."""
    handler, interrupts = getsignal(SIGINT), []
    try:
        if callable(handler):
            signal(SIGINT, lambda *signal_and_frame: interrupts.append(signal_and_frame))
    except ValueError:  # Not the main thread, and only that one is interrupted.
        handler = None
    unfinished = threading.Lock()
    try:
        with unfinished:
            _queue[unfinished] = ids, threading.get_ident()
            if len(_queue) > 1:
                _wait(unfinished)
            yield
    finally:
        _queue.pop(unfinished, None)
        if callable(handler):
            signal(SIGINT, handler)
        if interrupts:
            handler(*interrupts[0])


def _wait(own: Any) -> None:
    (ids, thread), held = _queue[own], set[int]()
    for older, (its_ids, its_thread) in _queue.copy().items():
        if older is own:
            return
        if its_thread == thread:
            held |= its_ids
        # One that is itself waiting for an enclosing lock of ours cannot be running.
        elif held.isdisjoint(its_ids) and not ids.isdisjoint(its_ids):
            with older:
                pass
