"""How much memory there is, and handing back what the allocator keeps."""

import ctypes
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_LOOK_INTERVAL = 0.005  # seconds, in which the process can touch only a few MiB anew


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
    words = _words(Path("/sys/devices/system/cpu/cpu0/cache/index2/size"))
    kib = int(words[0][:-1]) if words and words[0][:-1].isdigit() and words[0].endswith("K") else 1024
    return min(max(kib, 512), 4096) * 1024  # with less, a block costs more to start than to run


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
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            stats = dict(zip(words[::2], words[1::2]))
            yield int(limit[0]), int(stats.get("anon") or stats.get("total_rss") or 0)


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


def resident() -> int:
    words = _words(Path("/proc/self/statm"))
    return int(words[1]) * os.sysconf("SC_PAGE_SIZE") if words else 0


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


class Trimmer:
    """glibc keeps what XLA frees. Trimming costs time, so it waits until the process has grown."""

    def __init__(self, budget: int) -> None:
        self.budget, self.ceiling = budget, resident() + budget
        self._due = 0.0

    def now(self) -> None:
        if trim := _malloc_trim():
            trim(0)

    def __call__(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _LOOK_INTERVAL
        if resident() > self.ceiling:
            self.now()
            # What trimming cannot return belongs to the compiler or to another thread.
            self.ceiling = max(self.ceiling, resident() + self.budget // 4)
