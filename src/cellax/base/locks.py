"""Sole use of some refs. Locks are granted in the order of asking, so none waits for ever."""

import collections
import contextlib
import threading
import time
from _thread import LockType
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from cellax.base import signals
from cellax.private_jax import internals

A = TypeVar("A")
R = TypeVar("R")

exhaust = collections.deque[Any](maxlen=0).extend

# All requests, oldest first; one queue costs far less than a lock for each cell. The key is held
# until the request ends. The value has the ids of its refs, its thread, and whether it is granted:
# None if it has not looked at the others, which one that is alone never does.
_queue: dict[LockType, tuple[frozenset[int], int, bool | None]] = {}
_deciding = threading.RLock()


def call_locked(ids: frozenset[int], action: Callable[[A], R], argument: A) -> R:
    """`action(argument)`, for an action that a signal cannot leave half done."""
    # With no Python `__exit__` for a signal's handler to fall into, the lock is released for sure.
    with (request := threading.Lock()):
        try:
            _queue[request] = ids, threading.get_ident(), None
            if len(_queue) > 1:
                _wait(request)
            return action(argument)
        finally:
            _queue.pop(request, None)


@contextlib.contextmanager
def lock(ids: frozenset[int]) -> Iterator[None]:
    """For a block of any code. Signal handlers wait until it has ended."""
    with signals.deferred(), (request := threading.Lock()):
        try:
            _queue[request] = ids, threading.get_ident(), None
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
    with _deciding:
        queue = _queue.copy()
        ids, thread, _ = queue[own]
        _queue[own] = ids, thread, False
        # Those that wait may be waiting for us: for our enclosing lock, or our callback's step.
        is_nested = sum(its_thread == thread for _, its_thread, _ in queue.values()) > 1
        is_older = True
        for place, (other, (its_ids, its_thread, is_granted)) in enumerate(queue.items()):
            is_older = is_older and other is not own
            if its_thread == thread or ids.isdisjoint(its_ids):
                continue
            if is_granted or (is_granted is None and place == 0):
                return other
            if is_older and not (is_nested or internals.in_callback()):
                return other
            if is_older and is_granted is None:  # It is about to say whether it runs or waits.
                return contextlib.nullcontext()
        _queue[own] = ids, thread, True
        return None
