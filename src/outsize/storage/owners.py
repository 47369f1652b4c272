"""Which process made a temporary folder, and whether this host can tell that it has died.

On Lustre with localflock, or NFS with nolock, another host's lock looks free. So a folder's name says who
made it, and each host judges only its own.
"""

import hashlib
import os
import re
import secrets
import socket

import psutil

from outsize.system.resources import boot_id, machine_id

# The host, its boot, the process id, the second at which the process started, and a random part.
_MARK = re.compile(r"([0-9a-f]{12})-([0-9a-f]{8})-([0-9]{1,10})-([0-9]{1,12})-[0-9a-f]{12}")
_CLOCK_SLACK = 5  # seconds; a start time is derived from the clock, which may have been adjusted since

_in_use: set[str] = set()


def _host() -> str:
    return hashlib.sha256(os.fsencode(socket.gethostname() + machine_id())).hexdigest()[:12]


def _boot() -> str:
    return hashlib.sha256(boot_id().encode()).hexdigest()[:8]


def _start_of(pid: int) -> int | None:
    """Return the second at which a process started, or None if it is not running."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else int(process.create_time())
    except (psutil.Error, OSError, OverflowError):
        return None


def claim() -> str:
    """Return a new mark for a folder's name. It counts as in use until `release`, or this process's end."""
    mark = f"{_host()}-{_boot()}-{os.getpid()}-{_start_of(os.getpid()) or 0}-{secrets.token_hex(6)}"
    _in_use.add(mark)
    return mark


def release(mark: str) -> None:
    _in_use.discard(mark)


def seems_abandoned(mark: str) -> bool:
    """Return True if the mark is this host's, and its process is gone or has released it.

    A process in another container of this host may seem gone, so the folder's lock has the last word.
    """
    match = _MARK.fullmatch(mark)
    if match is None or match[1] != _host():
        return False
    pid, started = int(match[3]), int(match[4])
    if match[2] != _boot():  # an earlier boot, or else a clone of this machine that runs beside it
        return started < psutil.boot_time()
    if pid == os.getpid():
        return mark not in _in_use
    start = _start_of(pid)
    return start is None or abs(start - started) > _CLOCK_SLACK
