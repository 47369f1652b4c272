"""Mapping files, and loading and dropping their pages."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import struct
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from outsize.system.files import control
from outsize.system.libc import LINUX, MACOS, WINDOWS, Long, Pointer, call, libc

_MADV_HUGEPAGE, _MADV_POPULATE_READ = 14, 22
_MREMAP_MAYMOVE = 1
_F_RDADVISE = 44
_WORTH_PROBING = 1024 * 1024
HUGE_PAGE = 2 * 1024 * 1024
CAN_DROP = not MACOS  # which takes that for a hint, so that only unmapping frees pages

_FAILED = Pointer(-1).value
if not WINDOWS:
    libc.mmap.restype = Pointer
if LINUX:
    libc.mremap.restype = Pointer


class _Map:
    """Unlike `mmap.mmap`, this keeps no file descriptor."""

    def __init__(self, address: int, length: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (length,), "typestr": "|u1"}
        unmap = weakref.finalize(self, libc.munmap, Pointer(address), Long(length))
        unmap.atexit = False  # a kernel may still be reading it


def map_bytes(descriptor: int, offset: int, length: int) -> np.ndarray | None:
    """Part of a file, read-only and mapped until its last view goes. None if it cannot be mapped."""
    if WINDOWS:  # where a file could not be replaced or removed until then
        return None
    lead = offset % mmap.PAGESIZE
    address = libc.mmap(
        None, Long(lead + length), mmap.PROT_READ, mmap.MAP_SHARED, descriptor, Long(offset - lead)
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
    address = libc.mremap(Pointer(low), Long(0), Long(high - low), _MREMAP_MAYMOVE)
    if address == _FAILED:
        return None
    memory = np.asarray(_Map(address, high - low))
    return np.ndarray(view.shape, view.dtype, memory, view.ctypes.data - low, view.strides)


def file_behind(mapped: np.memmap) -> Path | None:
    """Return the path of a map's file, unless another file may have taken that name since."""
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        path = Path(mapped.filename or "").resolve()
        # A map keeps a descriptor, so it is among these.
        held = [os.fstat(file.fd) for file in psutil.Process().open_files() if file.path == str(path)]
        if held and all(os.path.samestat(status, path.stat()) for status in held):
            return path
    return None


def _advise(low: int, high: int, advice: int) -> bool:
    low -= low % mmap.PAGESIZE
    return call("madvise", Pointer(low), Long(high - low), advice)


@functools.cache
def _reads_huge_pages() -> bool:
    """From Linux 5.18, a fault in a map with MADV_HUGEPAGE reads the file in huge pages.

    Those cost far less to read, map and reclaim than the small ones that POSIX_FADV_WILLNEED always gives.
    """
    try:
        size = int(Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").read_text())
    except (OSError, ValueError):
        return False
    return size == HUGE_PAGE and [int(n) for n in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 18]


def _suits_huge_pages(length: int) -> bool:
    """A fault reads up to two of them, which must not dwarf what is wanted."""
    return length >= 2 * HUGE_PAGE and _reads_huge_pages()


def load_pages(low: int, high: int) -> None:
    """Load mapped pages. One that a read would answer with SIGBUS is an OSError here."""
    if WINDOWS:  # where a mapped file cannot shrink
        return
    if _suits_huge_pages(high - low):
        _advise(low, high, _MADV_HUGEPAGE)
    if not (LINUX and _advise(low, high, _MADV_POPULATE_READ)):
        _advise(low, high, mmap.MADV_WILLNEED)


def drop_pages(low: int, high: int) -> None:
    """Take the pages of a shared map out of resident memory. Their contents stay in the file."""
    if WINDOWS:  # this is what unlocking does to pages that are not locked
        libc.VirtualUnlock(Pointer(low), Long(high - low))
    else:
        _advise(low, high, mmap.MADV_DONTNEED)


def faults() -> int:
    """Return how often this thread has had to wait for a page to be mapped, or 0 if that is not known."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def is_cached(descriptor: int, offset: int, length: int) -> bool:
    """Whether a range seems to be in the page cache, judging by three of its pages."""
    if sys.platform != "linux" or length < _WORTH_PROBING:
        return False
    # The probes start to read small pages, so mincore goes first. Of others' files it always says yes.
    page, state = map_bytes(descriptor, offset + length - 1, 1), ctypes.c_ubyte(1)
    if page is not None:
        address = page.ctypes.data - page.ctypes.data % mmap.PAGESIZE
        libc.mincore(Pointer(address), Long(1), ctypes.byref(state))
    if not state.value & 1:
        return False
    try:
        probes = offset + length - 1, offset + length // 2, offset
        return all(os.preadv(descriptor, [bytearray(1)], at, os.RWF_NOWAIT) for at in probes)
    except (OSError, AttributeError):  # it would wait for the disk, or this system cannot tell
        return False


def read_ahead(descriptor: int, offset: int, length: int) -> None:
    """Start to bring a range into the page cache, without waiting for it."""
    if MACOS:
        control(descriptor, _F_RDADVISE, struct.pack("qi4x", offset, min(length, 2**30)))
    if sys.platform != "linux" or is_cached(descriptor, offset, length):
        return
    if _suits_huge_pages(length):
        # Single pages, since the rest of a larger map would count as this process's memory.
        starts = range(offset - offset % HUGE_PAGE, offset + length, HUGE_PAGE)
        pages = [page for at in starts if (page := map_bytes(descriptor, at, 1)) is not None]
        with contextlib.suppress(RuntimeError):  # the process may have no thread to spare
            if pages:
                threading.Thread(target=_touch, args=[pages], name="outsize-read-ahead", daemon=True).start()
                return
    step = 1024 * 1024  # one call reads no more than the device's largest request, which may be this small
    for first in range(0, length, step):
        os.posix_fadvise(descriptor, offset + first, min(step, length - first), os.POSIX_FADV_WILLNEED)


def _touch(pages: list[np.ndarray]) -> None:
    with contextlib.suppress(OSError):  # the read itself will report a file that has shrunk
        for page in pages:
            _advise(*byte_bounds(page), _MADV_HUGEPAGE)
            _advise(*byte_bounds(page), _MADV_POPULATE_READ)
