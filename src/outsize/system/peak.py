"""Measuring how far resident memory grows."""

import contextlib
import re
import sys
import threading
from pathlib import Path
from typing import Self

from outsize.system.resources import resident

_LOOK_INTERVAL = 0.002  # seconds


def _high_water_mark() -> int:
    if sys.platform == "linux":
        match = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
        return int(match[1]) * 1024 if match else 0
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _reset_mark() -> bool:
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and bool(Path("/proc/self/clear_refs").write_text("5"))
    return False


class PeakMemory:
    """After its block, ``growth`` is the peak of resident memory in it less the level before it.

    Only Linux can reset its high-water mark. Elsewhere a thread looks on, for a peak below an earlier one.
    """

    def __enter__(self) -> Self:
        self._before = self._seen = resident()
        self._over, self._watcher = threading.Event(), threading.Thread(target=self._watch, daemon=True)
        self._old_mark = 0 if _reset_mark() else _high_water_mark()
        if self._old_mark:
            self._watcher.start()
        return self

    def _watch(self) -> None:
        while not self._over.wait(_LOOK_INTERVAL):
            self._seen = max(self._seen, resident())

    def __exit__(self, *exception: object) -> None:
        self._over.set()
        if self._old_mark:
            self._watcher.join()
        mark = _high_water_mark()
        self.growth = (mark if mark > self._old_mark else max(self._seen, resident())) - self._before
