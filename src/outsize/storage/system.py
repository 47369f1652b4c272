"""System calls that Python lacks, or makes while holding the GIL, with stand-ins off Linux."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import signal
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

LINUX = sys.platform == "linux"
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK)

_MADV_POPULATE_READ = 22
_SYNC_WAIT, _SYNC_WRITE = 1, 2
_MREMAP_MAYMOVE = 1
_AT_FDCWD = -100
_MOST_BARS = 64
_WORTH_PROBING = 1024 * 1024

_libc = ctypes.CDLL(None, use_errno=True)
_long, _pointer = ctypes.c_int64, ctypes.c_void_p
_FAILED = _pointer(-1).value
_libc.mmap.restype = _pointer
if LINUX:
    _libc.mremap.restype = _pointer


def _call(name: str, *arguments: object) -> bool:
    """Call a function of the C library. False if this system or file system lacks it."""
    while hasattr(_libc, name):
        if getattr(_libc, name)(*arguments) == 0:
            return True
        code = ctypes.get_errno()
        if code in UNSUPPORTED:
            break
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return False


class _Map:
    """Unlike `mmap.mmap`, this keeps no file descriptor."""

    def __init__(self, address: int, length: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (length,), "typestr": "|u1"}
        unmap = weakref.finalize(self, _libc.munmap, _pointer(address), _long(length))
        unmap.atexit = False  # a kernel may still be reading it


def map_bytes(descriptor: int, offset: int, length: int) -> np.ndarray | None:
    """Part of a file, read-only and mapped until its last view goes. None if it cannot be mapped."""
    lead = offset % mmap.PAGESIZE
    address = _libc.mmap(
        None, _long(lead + length), mmap.PROT_READ, mmap.MAP_SHARED, descriptor, _long(offset - lead)
    )
    if address == _FAILED:
        return None
    return np.asarray(_Map(address, lead + length))[lead:]


def map_again(view: np.ndarray) -> np.ndarray | None:
    """A view of a shared map, through a second map of just its pages. None if there is no such call.

    Touching a byte of the first map may load 2 MiB around it, which then stay; this one goes with the view.
    """
    if not LINUX:
        return None
    low, high = byte_bounds(view)
    low -= low % mmap.PAGESIZE
    address = _libc.mremap(_pointer(low), _long(0), _long(high - low), _MREMAP_MAYMOVE)
    if address == _FAILED:
        return None
    memory = np.asarray(_Map(address, high - low))
    return np.ndarray(view.shape, view.dtype, memory, view.ctypes.data - low, view.strides)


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


def _advise(low: int, high: int, advice: int) -> bool:
    low -= low % mmap.PAGESIZE
    return _call("madvise", _pointer(low), _long(high - low), advice)


def load_pages(low: int, high: int) -> None:
    """Load mapped pages. One that a read would answer with SIGBUS is an OSError here."""
    if not (LINUX and _advise(low, high, _MADV_POPULATE_READ)):
        _advise(low, high, mmap.MADV_WILLNEED)


def drop_pages(low: int, high: int) -> None:
    """Take the pages of a shared map out of resident memory. Their contents stay in the file."""
    _advise(low, high, mmap.MADV_DONTNEED)


def _is_cached(descriptor: int, offset: int, length: int) -> bool:
    """Whether a range seems to be in the page cache, judging by three of its pages."""
    if sys.platform != "linux" or length < _WORTH_PROBING:
        return False
    try:
        probes = offset + length - 1, offset + length // 2, offset
        return all(os.preadv(descriptor, [bytearray(1)], at, os.RWF_NOWAIT) for at in probes)
    except (OSError, AttributeError):  # it would wait for the disk, or this system cannot tell
        return False


def read_ahead(descriptor: int, offset: int, length: int) -> None:
    if sys.platform == "linux" and not _is_cached(descriptor, offset, length):
        # One call reads no more than the device's largest request, which may be this small.
        step = 1024 * 1024
        for first in range(0, length, step):
            os.posix_fadvise(descriptor, offset + first, min(step, length - first), os.POSIX_FADV_WILLNEED)


def allocate(descriptor: int, size: int) -> None:
    """Extend a file, reserving its blocks where that is instant, so that a full disk shows now."""
    if size and not _call("fallocate", descriptor, 0, _long(0), _long(size)):
        os.ftruncate(descriptor, size)


def write_behind(descriptor: int) -> None:
    """Wait for the pages that are on their way to the disk, and send off those dirtied since."""
    if not _call("sync_file_range", descriptor, _long(0), _long(0), _SYNC_WAIT | _SYNC_WRITE):
        os.fsync(descriptor)


def rename(source: Path, target: Path, *, swap: bool) -> bool:
    """In one step, swap two paths or else move to a name that must be free. False if unsupported."""
    old, new = os.fsencode(source), os.fsencode(target)
    if LINUX:
        return _call("renameat2", _AT_FDCWD, old, _AT_FDCWD, new, 2 if swap else 1)
    return _call("renamex_np", old, new, 2 if swap else 4)


def is_in_memory(folder: Path) -> bool:
    """Whether the folder is on tmpfs or ramfs."""
    status = (ctypes.c_uint32 * 64)()  # a struct statfs, which starts with the type
    return LINUX and _call("statfs", os.fsencode(folder), status) and status[0] in (0x01021994, 0x858458F6)
