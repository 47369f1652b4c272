"""Which system this is, and the calls of its C library that Python lacks or makes while holding the GIL."""

import ctypes
import errno
import os
import sys
from collections.abc import Callable
from typing import Any

LINUX, MACOS, WINDOWS = (sys.platform == name for name in ("linux", "darwin", "win32"))
_ENOTSUPP = 524  # meant for the inside of Linux, and let out by some parallel file systems
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, _ENOTSUPP)

Long, Pointer = ctypes.c_int64, ctypes.c_void_p
if sys.platform == "win32":
    libc: Any = ctypes.WinDLL("kernel32", use_last_error=True)
else:
    libc: Any = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> bool:
    """Call a POSIX function that returns 0 on success. False if this system or file system lacks it."""
    while hasattr(libc, name):
        if getattr(libc, name)(*arguments) == 0:
            return True
        code = ctypes.get_errno()
        if code in UNSUPPORTED:
            break
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return False


def around_fork(**hooks: Callable[[], object]) -> None:
    """Do `os.register_at_fork` where there are forks."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
