"""Counting what a run really does, for `profile`, and the effort of planning.

With no meter running, a count costs one lookup.
"""

import contextlib
import contextvars
import threading
from collections import Counter
from collections.abc import Iterator

_current: contextvars.ContextVar[Counter[str] | None] = contextvars.ContextVar("meter", default=None)
_lock = threading.Lock()


def count(**amounts: int) -> None:
    """Add to counts such as ``bytes_read``. Threads must run in the caller's context."""
    if (counts := _current.get()) is not None:
        with _lock:
            counts.update(amounts)


@contextlib.contextmanager
def metering() -> Iterator[Counter[str]]:
    """Yield the counts of a block, which an outer meter does not see."""
    token = _current.set(counts := Counter[str]())
    try:
        yield counts
    finally:
        _current.reset(token)
