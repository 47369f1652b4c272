"""A cache that forgets what was used longest ago."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    def __init__(self, most: int) -> None:
        self.entries: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._most, self._lock = most, threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the entry for a key. ``make`` runs under the lock, so each entry is made once."""
        with self._lock:
            entry = self.entries[key] = self.entries.pop(key) if key in self.entries else make()
            if len(self.entries) > self._most:
                self.entries.popitem(last=False)
        return entry
