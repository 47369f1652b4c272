"""Keeping other processes and threads away from a folder or a file."""

import contextlib
import errno
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from filelock import BaseFileLock

_MOST_BARS = 64


def try_lock(path: Path) -> "BaseFileLock | None":
    """Take a lock that ends with this process at the latest. None if someone has it.

    Where the file system has no locks, this raises an OSError with a code of `libc.UNSUPPORTED`.
    """
    import filelock

    lock = filelock.FileLock(path, thread_local=False, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


class SharedLock:
    """Many threads may hold it together, or one alone.

    >>> lock = SharedLock()
    >>> with lock.held(alone=False), lock.held(alone=False):
    ...     pass
    """

    def __init__(self) -> None:
        self._entry, self._left = threading.Lock(), threading.Condition()
        self._sharers = 0

    @contextlib.contextmanager
    def held(self, *, alone: bool) -> Iterator[None]:
        with self._entry:
            if alone:
                with self._left:
                    self._left.wait_for(lambda: not self._sharers)
                yield
                return
            with self._left:
                self._sharers += 1
        try:
            yield
        finally:
            with self._left:
                self._sharers -= 1
                self._left.notify()


_of_files: weakref.WeakValueDictionary[tuple[int, Path], SharedLock] = weakref.WeakValueDictionary()
_looking_up = threading.Lock()


def lock_among_threads(path: Path) -> SharedLock:
    """Return this process's lock for a file. It asks nothing of the file system, which may have no locks."""
    with _looking_up:
        return _of_files.setdefault((os.getpid(), path), SharedLock())  # a forked child starts afresh


class WriterBar:
    """Makes whoever would truncate a mapped file wait, since reading past its end is a SIGBUS.

    It is a Linux read lease, which only a file's owner may take, and only on a local file system.
    """

    _held: ClassVar[set[int]] = set()

    def __init__(self, descriptor: int) -> None:
        self.is_too_late = False  # someone has the file open for writing
        self.lift: Callable[[], object] = lambda: None
        if sys.platform != "linux":
            return
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where SIGIO would kill
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            self.is_too_late = error.errno == errno.EAGAIN
            return
        held = self._held

        def unlock(own: int) -> None:
            held.discard(own)
            with contextlib.suppress(OSError):  # the kernel ends a lease that a writer has long waited for
                fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.close(own)

        held.add(own := os.dup(descriptor))
        self.lift = weakref.finalize(self, unlock, own)

    @classmethod
    def is_scarce(cls) -> bool:
        """Each holds a file descriptor, and a process may have few."""
        return len(cls._held) >= _MOST_BARS
