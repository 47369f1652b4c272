"""Keeping many requests in flight, in memory that the threads of a call share."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_IN_FLIGHT = 32  # for one read or write


class _Room:
    def __init__(self, nbytes: int) -> None:
        self._free, self._lock = nbytes, threading.Lock()

    @contextlib.contextmanager
    def taken(self, wanted: int, each: int) -> Iterator[int]:
        """Give as many of the ``wanted`` places as are free now."""
        with self._lock:
            count = min(wanted, self._free // max(each, 1))
            self._free -= count * each
        try:
            yield count
        finally:
            with self._lock:
                self._free += count * each


_room = contextvars.ContextVar("room", default=_Room(2**26))  # noqa: B039  All reads outside a call share it.


@contextlib.contextmanager
def holding(nbytes: int) -> Iterator[None]:
    """Let the requests of a block hold so much, besides one request for each read or write."""
    token = _room.set(_Room(nbytes))
    try:
        yield
    finally:
        _room.reset(token)


def overlapped(request: Callable[[T], R], items: Iterable[T], nbytes: int = 0) -> Sequence[R]:
    """Return ``request`` of each item, with as many under way as there is room for at ``nbytes`` each."""
    pending = list(items)
    with _room.get().taken(max(min(len(pending), MOST_IN_FLIGHT) - 1, 0), nbytes) as more:
        if not more:
            return list(map(request, pending))
        context = contextvars.copy_context()
        with ThreadPoolExecutor(1 + more, "outsize-request") as pool:  # a failure cancels what has not begun
            return list(pool.map(lambda item: context.copy().run(request, item), pending))
