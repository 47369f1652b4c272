"""Measuring how far resident memory grows."""

import contextlib
import re
import resource
import sys
from pathlib import Path
from typing import Self


def _high_water_mark() -> int:
    if sys.platform == "linux":
        match = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
        return int(match[1]) * 1024 if match else 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class PeakMemory:
    """After its block, ``growth`` is the peak of resident memory in it less the level before it."""

    def __enter__(self) -> Self:
        import psutil

        with contextlib.suppress(OSError):  # then an earlier peak counts too, which errs on the high side
            Path("/proc/self/clear_refs").write_text("5")  # resets the mark
        self._before = psutil.Process().memory_info().rss
        return self

    def __exit__(self, *exception: object) -> None:
        self.growth = _high_water_mark() - self._before
