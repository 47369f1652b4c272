"""Opening, reading, extending, syncing, renaming and removing files."""

import contextlib
import ctypes
import errno
import io
import os
import re
import shutil
import stat
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from outsize.system.libc import LINUX, MACOS, UNSUPPORTED, WINDOWS, Long, Pointer, call, libc

CLOCK_TICK = 0.02 if WINDOWS else 0.01  # the step of the clock that stamps files
# On Windows, 0o700 sets an access list that a file would keep when it is moved out.
PRIVATE_FOLDER = 0o777 if WINDOWS else 0o700
WRITE_ADVICE = "Check the path and its permissions" + ", and close what has it open or mapped" * WINDOWS

_SYNC_WAIT, _SYNC_WRITE, _AT_FDCWD = 1, 2, -100  # Linux
_F_PREALLOCATE, _F_FULLFSYNC, _F_ALLOCATEALL, _F_PEOFPOSMODE = 42, 51, 4, 3  # macOS
_BASIC_INFO, _END_OF_FILE_INFO, _MOST_DESCRIPTORS = 0, 6, 8192  # Windows, as are the next two lines
_READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING, _MAY_BE_FOLDER = 0x80, 7, 3, 0x02000000
_TICKS_BEFORE_1970 = 11_644_473_600 * 10**7
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0)
_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


def path_of_url(path: str) -> str:
    """Return the file that the path of a ``file://`` URL names. That of ``file:///C:/x`` is ``/C:/x``."""
    return unquote(re.sub("^/(?=[A-Za-z]:)", "", path) if WINDOWS else path, errors="surrogateescape")


def open_descriptor(path: str | os.PathLike[str], *, writable: bool = False) -> int:
    return os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | getattr(os, "O_BINARY", 0))


if sys.platform == "win32":  # each access has a descriptor of its own, so it may move the position

    def read_at(descriptor: int, memory: memoryview, offset: int) -> int:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return io.FileIO(descriptor, closefd=False).readinto(memory)

    def write_at(descriptor: int, memory: memoryview, offset: int) -> int:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, memory)

else:

    def read_at(descriptor: int, memory: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [memory], offset)

    def write_at(descriptor: int, memory: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, memory, offset)


def control(descriptor: int, command: int, argument: bytes | int = 0) -> bool:
    """Do an `fcntl` of POSIX. False if the file system lacks it."""
    import fcntl

    try:
        fcntl.fcntl(descriptor, command, argument)
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.ENOTTY):
            raise
        return False
    return True


def allocate(descriptor: int, size: int) -> None:
    """Extend a file, reserving its blocks where that is instant, so that a full disk shows now."""
    if not size or call("fallocate", descriptor, 0, Long(0), Long(size)):
        return
    if sys.platform == "win32":  # whose `ftruncate` writes all the zeros
        import msvcrt

        handle = Pointer(msvcrt.get_osfhandle(descriptor))
        if not libc.SetFileInformationByHandle(handle, _END_OF_FILE_INFO, ctypes.byref(Long(size)), 8):
            raise ctypes.WinError(ctypes.get_last_error())
        return
    if MACOS and (more := size - os.fstat(descriptor).st_size) > 0:
        control(descriptor, _F_PREALLOCATE, struct.pack("Iiqqq", _F_ALLOCATEALL, _F_PEOFPOSMODE, 0, more, 0))
    os.ftruncate(descriptor, size)


def write_behind(descriptor: int) -> None:
    """Wait for the pages that are on their way to the disk, and send off those dirtied since."""
    if WINDOWS:  # which paces its writers by itself
        return
    if not call("sync_file_range", descriptor, Long(0), Long(0), _SYNC_WAIT | _SYNC_WRITE):
        os.fsync(descriptor)


def start_writing(path: Path) -> None:
    """Send a closed file on its way to the disk, if that needs no waiting."""
    if LINUX:
        with open(path, "rb") as stream:
            write_behind(stream.fileno())


def sync_path(path: str | os.PathLike[str], *, is_last: bool = True) -> None:
    """Make a file's contents, or a folder's entries, survive a crash.

    macOS leaves them in the drive's cache. Emptying that is slow, so only the last of several syncs does.
    """
    if WINDOWS and os.path.isdir(path):  # it cannot be opened, and NTFS journals its entries
        return
    descriptor = open_descriptor(path, writable=WINDOWS)
    try:
        if not (MACOS and is_last and control(descriptor, _F_FULLFSYNC)):
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path, *, swap: bool) -> bool:
    """In one step, swap two paths or else move to a name that must be free. False if unsupported."""
    old, new = os.fsencode(source), os.fsencode(target)
    if LINUX:
        return call("renameat2", _AT_FDCWD, old, _AT_FDCWD, new, 2 if swap else 1)
    return call("renamex_np", old, new, 2 if swap else 4)


def patiently(move: Callable[[Path], object], target: Path) -> None:
    """Rename to ``target``. Windows refuses while a file is open, as a new one is in a virus scanner."""
    for pause in _PAUSES if WINDOWS else ():
        with contextlib.suppress(PermissionError):
            move(target)
            return
        time.sleep(pause)
    move(target)


def remove_tree(root: Path) -> None:
    """Remove all that can be, read-only parts of a replaced store included."""
    shutil.rmtree(root, ignore_errors=True)
    for folder, _, names in os.walk(root):
        for name in (".", *names) if WINDOWS else (".",):
            with contextlib.suppress(OSError):
                os.chmod(os.path.join(folder, name), stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)


def is_mine(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid == os.getuid()


def copy_access_lists(path: Path, model: Path) -> None:
    """With an access control list, the group's bits are only a mask, and alone they would grant too much."""
    if sys.platform != "linux":
        return
    for name in _ACLS if path.is_dir() else _ACLS[:1]:
        try:
            os.setxattr(path, name, os.getxattr(model, name))
        except OSError:  # the model has none, so one that came from the folder's default goes
            with contextlib.suppress(OSError):
                os.removexattr(path, name)


def change_time(path: str, status: os.stat_result) -> int:
    """Return when a file was last written, moved or linked. A copy cannot keep this time."""
    if not WINDOWS:
        return status.st_ctime_ns
    # There, Python's `st_ctime` is the time of creation. FAT has no time of change, and gives zero.
    libc.CreateFileW.restype, times = Long, (Long * 5)()
    handle = libc.CreateFileW(path, _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _MAY_BE_FOLDER, None)
    if handle != -1:
        libc.GetFileInformationByHandleEx(Pointer(handle), _BASIC_INFO, times, ctypes.sizeof(times))
        libc.CloseHandle(Pointer(handle))
    return max(status.st_mtime_ns, 100 * (times[3] - _TICKS_BEFORE_1970))


def is_in_memory(folder: Path) -> bool:
    """Whether the folder is on tmpfs or ramfs."""
    status = (ctypes.c_uint32 * 64)()  # a struct statfs, which starts with the type
    return LINUX and call("statfs", os.fsencode(folder), status) and status[0] in (0x01021994, 0x858458F6)


def temporary_folders() -> list[Path]:
    """List the usual places for large temporary files, the best first."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return [Path(tempfile.gettempdir()), *([] if WINDOWS else [Path("/var/tmp")]), cache / "outsize"]


def free_descriptors(wanted: int) -> int:
    """Return how many of ``wanted`` more files may be opened, raising the soft limit (256 on macOS)."""
    if sys.platform == "win32":
        return min(wanted, _MOST_DESCRIPTORS)
    import resource

    (soft, hard), used = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/dev/fd"))
    if soft == resource.RLIM_INFINITY or used + wanted <= soft:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (used + wanted, hard))
        return wanted
    return soft - used
