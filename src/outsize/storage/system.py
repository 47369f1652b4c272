"""System calls that Python lacks, or makes while holding the GIL, with stand-ins off Linux."""

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

LINUX = sys.platform == "linux"
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK)

_SYNC_WAIT, _SYNC_WRITE = 1, 2
_AT_FDCWD = -100
_MOST_BARS = 64

libc = ctypes.CDLL(None, use_errno=True)
_long = ctypes.c_int64


def call(name: str, *arguments: object) -> bool:
    """Call a function of the C library. False if this system or file system lacks it."""
    while hasattr(libc, name):
        if getattr(libc, name)(*arguments) == 0:
            return True
        code = ctypes.get_errno()
        if code in UNSUPPORTED:
            break
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return False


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
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where SIGIO would kill
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            self.is_too_late = error.errno == errno.EAGAIN
            return
        self._held.add(own := os.dup(descriptor))
        self.lift = weakref.finalize(self, self._unlock, own)

    @classmethod
    def is_scarce(cls) -> bool:
        """Each holds a file descriptor, and a process may have few."""
        return len(cls._held) >= _MOST_BARS

    @classmethod
    def _unlock(cls, descriptor: int) -> None:
        cls._held.discard(descriptor)
        with contextlib.suppress(OSError):  # the kernel ends a lease that a writer has long waited for
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        os.close(descriptor)


def allocate(descriptor: int, size: int) -> None:
    """Extend a file, reserving its blocks where that is instant, so that a full disk shows now."""
    if size and not call("fallocate", descriptor, 0, _long(0), _long(size)):
        os.ftruncate(descriptor, size)


def write_behind(descriptor: int) -> None:
    """Wait for the pages that are on their way to the disk, and send off those dirtied since."""
    if not call("sync_file_range", descriptor, _long(0), _long(0), _SYNC_WAIT | _SYNC_WRITE):
        os.fsync(descriptor)


def rename(source: Path, target: Path, *, swap: bool) -> bool:
    """In one step, swap two paths or else move to a name that must be free. False if unsupported."""
    old, new = os.fsencode(source), os.fsencode(target)
    if LINUX:
        return call("renameat2", _AT_FDCWD, old, _AT_FDCWD, new, 2 if swap else 1)
    return call("renamex_np", old, new, 2 if swap else 4)


def is_in_memory(folder: Path) -> bool:
    """Whether the folder is on tmpfs or ramfs."""
    status = (ctypes.c_uint32 * 64)()  # a struct statfs, which starts with the type
    return LINUX and call("statfs", os.fsencode(folder), status) and status[0] in (0x01021994, 0x858458F6)
