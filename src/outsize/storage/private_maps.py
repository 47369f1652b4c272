"""Reading a copy-on-write map of a file without making it resident.

Its pages cannot be dropped after use, since one may hold the only copy of a change. So none is touched that
is not in memory already: Linux tells which those are, and the rest still equal the file, and come from it.
"""

import contextlib
import itertools
import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from outsize.storage import boxes
from outsize.storage.boxes import WINDOW
from outsize.storage.files import changed, read_into, reading

_PAGE = mmap.PAGESIZE
_PAGE_TABLE = "/proc/self/pagemap"  # 64 bits for each page; the top two say "present" and "swapped"


@dataclass(frozen=True)
class PrivateMap:
    path: Path
    inode: int
    origin: int  # the address at which the file's first byte is, or would be
    memory: np.ndarray  # the bytes of the whole map, which starts at a page's edge

    @classmethod
    def of(cls, array: np.memmap) -> "PrivateMap | None":
        """Find the file behind a map. Return None if that is gone, or if the system cannot tell."""
        memory = np.frombuffer(array.base, np.uint8)  # type: ignore[arg-type]
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as table, open(_PAGE_TABLE, "rb"):
            for line in table:
                span, _, offset, _, _, *name = line.rstrip(b"\n").split(maxsplit=5)
                low, high = (int(address, 16) for address in span.split(b"-"))
                if low <= memory.ctypes.data < high and name and not name[0].endswith(b" (deleted)"):
                    path = Path(os.fsdecode(name[0]))
                    return cls(path, path.stat().st_ino, low - int(offset, 16), memory)
        return None

    def copy(self, box: np.ndarray, out: np.ndarray, name: str) -> None:
        """Copy a view of the map to ``out``, changes included."""
        with reading(self.path), contextlib.ExitStack() as files:
            descriptor = None
            with contextlib.suppress(FileNotFoundError):
                descriptor = files.enter_context(open(self.path, "rb", 0)).fileno()
            if descriptor is None or os.fstat(descriptor).st_ino != self.inode:
                return boxes.narrow(box, out, name)  # only the map still has the old file
            table = files.enter_context(open(_PAGE_TABLE, "rb", 0)).fileno()
            room = 2 * WINDOW // max(2, box.ndim)  # along each axis, so a tile spans at most two windows
            for _, place in boxes.tiles(box.shape, [max(1, room // max(1, abs(s))) for s in box.strides]):
                boxes.narrow(self._stage(box[place], descriptor, table), out[place], name)

    def _stage(self, view: np.ndarray, descriptor: int, table: int) -> np.ndarray:
        low, high = byte_bounds(view)
        low -= low % _PAGE
        staged, count = np.empty(high - low, np.uint8), -(-(high - low) // _PAGE)
        entries = np.empty(count, np.uint64)
        read_into(table, boxes.as_bytes(entries), low // _PAGE * entries.itemsize)
        is_held = entries >> 62 != 0
        edges = [0, *(np.flatnonzero(np.diff(is_held)) + 1).tolist(), count]
        for first, last in itertools.pairwise(edges):
            run, address = staged[first * _PAGE : last * _PAGE], low + first * _PAGE
            if is_held[first]:
                run[:] = self.memory[address - self.memory.ctypes.data :][: len(run)]
                continue
            try:
                read_into(descriptor, run.data, address - self.origin)
            except EOFError:
                raise changed(self.path, "truncated") from None
        return np.ndarray(view.shape, view.dtype, staged, view.ctypes.data - low, view.strides)
