"""Caches for what equal programs share."""

import collections
import hashlib
from collections.abc import Callable, Hashable
from typing import Generic

import jax

from cellax.base.types import T
from cellax.private_jax import internals

_LONGEST_TEXT = 2**24  # Longer means large constants, which an entry might keep alive.


class RecentCache(Generic[T]):
    """Drops the entry that was used longest ago."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        internals.on_clear_caches(self)

    def cache_clear(self) -> None:
        self._entries.clear()

    def find(self, key: Hashable) -> T | None:
        if (value := self._entries.pop(key, None)) is not None:
            self._entries[key] = value
        return value

    def keep(self, key: Hashable, value: T) -> None:
        self._entries[key] = value
        if len(self._entries) > self._size:
            self._entries.popitem(last=False)


class ProgramCache(RecentCache[T]):
    """Keyed by a hash of the program's text."""

    def get(self, lowered: jax.stages.Lowered, extra_key: Hashable, make: Callable[[], T]) -> T:
        """The cached value, or `make()`. `extra_key` holds what the program's text leaves out."""
        text = lowered.as_text()
        key = hashlib.sha256(text.encode()).digest(), extra_key
        if (value := self.find(key)) is None:
            value = make()
            if len(text) < _LONGEST_TEXT:
                self.keep(key, value)
        return value
