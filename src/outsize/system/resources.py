"""How many cores and how much memory there are, and handing back what the allocator keeps."""

import contextlib
import ctypes
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from outsize.system.libc import MACOS, Long, call, libc

if TYPE_CHECKING:
    import psutil

_LOOK_INTERVAL = 0.005  # seconds, in which the process can touch only a few MiB anew
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # above "high", a process crawls


def cores() -> int:
    """The cores that this process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _control_groups("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(
            folder / "cpu.cfs_period_us"
        )
        if len(words) == 2 and words[0].isdigit():
            count = min(count, -(-int(words[0]) // int(words[1])))
    return count


def cache_bytes() -> int:
    """The size of one core's second-level cache."""
    if MACOS:  # where a cluster of cores may share it
        shared = _sysctl("hw.perflevel0.l2cachesize") // max(_sysctl("hw.perflevel0.cpusperl2"), 1)
        return min(max(shared or _sysctl("hw.l2cachesize"), 2**19), 2**22)
    words = _words(Path("/sys/devices/system/cpu/cpu0/cache/index2/size"))
    kib = int(words[0][:-1]) if words and words[0][:-1].isdigit() and words[0].endswith("K") else 1024
    return min(max(kib, 512), 4096) * 1024  # with less, a block costs more to start than to run


def _sysctl(name: str) -> int:
    value, size = Long(0), ctypes.c_size_t(8)
    with contextlib.suppress(OSError):
        call("sysctlbyname", name.encode(), ctypes.byref(value), ctypes.byref(size), None, Long(0))
    return value.value


def available() -> int:
    """Return the memory that is free for this process, within the limits of its control groups."""
    import psutil

    return max(min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())]), 0)


@functools.cache
def installed() -> int:
    """Return the most memory that this process could ever have."""
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def _limits() -> Iterator[tuple[int, int]]:
    """Yield each control group's memory limit, and what it uses besides the page cache, which gives way."""
    for folder in _control_groups("memory"):
        given = (word for name in _MEMORY_LIMITS for word in _words(folder / name))
        if limits := [int(word) for word in given if word.isdigit()]:
            words = _words(folder / "memory.stat")
            stats = dict(zip(words[::2], words[1::2]))
            yield min(limits), int(stats.get("anon") or stats.get("total_rss") or 0)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _control_groups(controller: str) -> list[Path]:
    """The folders of this process's control group and its ancestors, in both versions' trees."""
    folders = []
    for line in _words(Path("/proc/self/cgroup")):
        _, names, path = [*line.split(":", 2), "", ""][:3]
        if path and (not names or controller in names.split(",")):
            group = Path(path.lstrip("/"))
            folders += [Path("/sys/fs/cgroup", names, part) for part in (group, *group.parents)]
    return folders


@functools.cache
def _process(pid: int) -> "psutil.Process":
    import psutil

    return psutil.Process(pid)


def resident() -> int:
    return _process(os.getpid()).memory_info().rss


def machine_id() -> str:
    return "".join(f"{word}\n" for word in _words(Path("/etc/machine-id")))


def boot_id() -> str:
    """Return text that changes with each start of the machine, or none if the system has no such."""
    return "".join(f"{word}\n" for word in _words(Path("/proc/sys/kernel/random/boot_id")))


class Trimmer:
    """The allocator keeps what XLA frees. Trimming costs time, so it waits until the process has grown."""

    def __init__(self, budget: int) -> None:
        self.budget, self.ceiling = budget, resident() + budget
        self._due = 0.0

    def now(self) -> None:
        if MACOS:
            libc.malloc_zone_pressure_relief(None, Long(0))
        elif hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)

    def make_room(self, needed: int) -> None:
        """Trim before work that takes so many bytes, since buffers of new sizes seldom reuse old ones."""
        if resident() + needed > self.ceiling + self.budget // 8:
            self.now()

    def __call__(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _LOOK_INTERVAL
        if resident() > self.ceiling:
            self.now()
            # What trimming cannot return belongs to the compiler or to another thread.
            self.ceiling = max(self.ceiling, resident() + self.budget // 4)
