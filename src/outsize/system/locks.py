"""Keeping other processes and threads away from a folder or a file."""

import contextlib
import errno
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from outsize.system.libc import UNSUPPORTED

if TYPE_CHECKING:
    from filelock import BaseFileLock

_MOST_BARS = 64


def try_lock(path: Path) -> "BaseFileLock | None":
    """Take a lock that ends with this process at the latest. None if someone has it.

    Where the file system has no locks, this raises an OSError with one of the `UNSUPPORTED` codes.
    """
    import filelock

    lock = filelock.FileLock(path, thread_local=False, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


@contextlib.contextmanager
def locked(descriptor: int, *, is_exclusive: bool) -> Iterator[bool]:
    """Wait for an advisory lock on an open file. Give False where there are none."""
    if sys.platform == "win32":  # whose locks would make the others' reads and writes fail
        yield False
        return
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)
        is_held = True
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        is_held = False
    try:
        yield is_held
    finally:
        if is_held:  # closing would not do, if a child was forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)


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
