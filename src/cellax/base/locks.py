"""Locks on sets of refs. They are granted in the order of the requests, so none can deadlock."""

import collections
import contextlib
import threading
import time
from _thread import LockType
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from cellax.base import signals
from cellax.base.types import R
from cellax.private_jax import internals

A = TypeVar("A")

exhaust = collections.deque[Any](maxlen=0).extend  # Runs an iterator to its end, in one C call.

# The states of a request. One that is alone in the queue runs at once, and so stays `_UNCHECKED`.
_UNCHECKED, _WAITING, _GRANTED = range(3)
# All requests, oldest first: one queue costs far less than a lock for each cell. The key is a lock
# that is held until the request ends. The value has the ids of its refs, its thread and its state.
_queue: dict[LockType, tuple[frozenset[int], int, int]] = {}
_deciding = threading.RLock()


def call_locked(ids: frozenset[int], action: Callable[[A], R], argument: A) -> R:
    """`action(argument)` under the lock. The action must be one that a signal cannot interrupt."""
    # This `__exit__` is in C, so a signal handler that raises cannot prevent the release.
    with (request := threading.Lock()):
        try:
            _queue[request] = ids, threading.get_ident(), _UNCHECKED
            if len(_queue) > 1:
                _wait(request)
            return action(argument)
        finally:
            _queue.pop(request, None)


@contextlib.contextmanager
def lock(ids: frozenset[int]) -> Iterator[None]:
    """Holds the lock for a block of any code. Signal handlers wait until it has ended."""
    with signals.deferred(), (request := threading.Lock()):
        try:
            _queue[request] = ids, threading.get_ident(), _UNCHECKED
            if len(_queue) > 1:
                _wait(request)
            yield
        finally:
            _queue.pop(request, None)


def _wait(request: LockType) -> None:
    while (obstacle := _grant_or_obstacle(request)) is not None:
        with obstacle:
            time.sleep(0)


def _grant_or_obstacle(own: LockType) -> contextlib.AbstractContextManager[object] | None:
    """Grants the request and returns None, or returns what it must wait for."""
    with _deciding:
        queue = _queue.copy()
        ids, thread, _ = queue[own]
        _queue[own] = ids, thread, _WAITING
        is_nested = sum(its_thread == thread for _, its_thread, _ in queue.values()) > 1
        is_older = True
        for index, (other, (its_ids, its_thread, state)) in enumerate(queue.items()):
            is_older = is_older and other is not own
            if its_thread == thread or ids.isdisjoint(its_ids):
                continue
            is_running = state == _GRANTED or (state == _UNCHECKED and index == 0)
            # A nested request or a callback skips the line: the older ones may be waiting for it.
            if is_running or (is_older and not (is_nested or internals.in_callback())):
                return other
            if is_older and state == _UNCHECKED:  # It is about to run or wait, so look again.
                return contextlib.nullcontext()
        _queue[own] = ids, thread, _GRANTED
        return None
