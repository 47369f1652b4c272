"""Moving a strided box between a file and an array, in few system calls and little memory.

Long runs go straight to or from the array. Short ones are staged in a window: runs that lie close
together travel as one segment, gaps included, and a single NumPy copy sorts out each window.
Axes are given from the slowest-varying in the file to the fastest.
"""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from outsize import meter
from outsize.machine import SEEK
from outsize.storage.base import rows_in_cache
from outsize.storage.boxes import WINDOW, Slices, as_bytes, c_strides, dot, narrow, tiles
from outsize.storage.files import read_into, write_from
from outsize.system import pages
from outsize.system.files import read_at, write_at
from outsize.system.locks import WriterBar, lock_among_threads

LONG_RUN = 32 * 1024
_SHORT_ROW = 64  # bytes that are never worth a system call of their own
_MOST_MAPPED = 6  # bytes of small pages for each byte of the rows in them
_FEWEST_MAPPED = 32  # rows that pay for a map
_WINDOWS_IN_A_MAP = 8
_FIRST_STRETCH = 16  # where mapping does not pay, one row in so many is read before it is tried again
_READS_IN_A_FAULT = 3  # reading so many rows takes as long as mapping the small pages around one
_MAX_SEGMENTS = 2048  # of one window, which bounds the lists of their offsets


@dataclass(frozen=True)
class Extent:
    """Where a box lies in a file."""

    offset: int
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def segments(self, gap: float = 0) -> tuple[int, int]:
        """How many axes step between segments, and a segment's bytes, if gaps up to ``gap`` are joined."""
        span = self.dtype.itemsize
        for axis in reversed(range(len(self.size))):
            if self.size[axis] > 1 and self.strides[axis] - span > gap:
                return axis + 1, span
            span += (self.size[axis] - 1) * self.strides[axis]
        return 0, span

    def direct_runs(self, array: np.ndarray) -> Iterator[tuple[memoryview, int]] | None:
        """Each run's memory in ``array`` and offset in the file, if that needs no staging."""
        outer, run = self.segments()
        first: Slices = (*[0] * outer, ...)
        long_enough = outer == 0 or run >= LONG_RUN
        if not (long_enough and array.dtype == self.dtype and array[first].flags.c_contiguous):
            return None
        return (
            (as_bytes(array[(*index, ...)]), self.offset + dot(index, self.strides))
            for index in np.ndindex(self.size[:outer])
        )


@dataclass
class _Window:
    """Segments of equal length, packed one after another."""

    place: Slices  # in the box
    offsets: list[int]
    length: int
    memory: memoryview
    values: np.ndarray  # the wanted elements of `memory`

    def read(self, descriptor: int) -> None:
        memory, length = self.memory, self.length
        meter.count(bytes_read=length * len(self.offsets))
        for at, offset in zip(range(0, len(memory), length), self.offsets):
            if read_at(descriptor, memory[at : at + length], offset) != length:
                read_into(descriptor, memory[at : at + length], offset)

    def write(self, descriptor: int) -> None:
        memory, length = self.memory, self.length
        meter.count(bytes_written=length * len(self.offsets))
        for at, offset in zip(range(0, len(memory), length), self.offsets):
            if write_at(descriptor, memory[at : at + length], offset) != length:
                write_from(descriptor, memory[at : at + length], offset)


def _windows(extent: Extent, array: np.ndarray, gap: int) -> Iterator[_Window]:
    size, strides, itemsize = extent.size, extent.strides, extent.dtype.itemsize
    # A copy that transposes is fast only if a window holds several runs.
    transposing = len(size) > 1 and abs(array.strides[-1]) > abs(array.strides[-2])
    room = WINDOW // min(size[-2], 16) if transposing else WINDOW
    tile, outer, used = list(size), 0, itemsize
    for axis in reversed(range(len(size))):
        if not outer and size[axis] > 1 and strides[axis] - used > gap:
            outer, used = axis + 1, max(used, WINDOW // _MAX_SEGMENTS)
        step = used if outer else strides[axis]
        tile[axis] = max(1, min(size[axis], 1 + (room - used) // step))
        used, room = used + (tile[axis] - 1) * step, WINDOW

    buffer = np.empty(used, np.uint8)
    for corner, place in tiles(size, tile):
        shape = array[place].shape
        length = itemsize + dot([n - 1 for n in shape[outer:]], strides[outer:])
        offsets = np.array(extent.offset + dot(corner, strides))
        for count, stride in zip(shape[:outer], strides):
            offsets = np.add.outer(offsets, np.arange(count) * stride)
        packed = (*c_strides(shape[:outer], length), *strides[outer:])
        values = np.ndarray(shape, extent.dtype, buffer, strides=packed)
        yield _Window(place, offsets.ravel().tolist(), length, buffer.data, values)


def read_box(descriptor: int, extent: Extent, out: np.ndarray, name: str) -> None:
    if runs := extent.direct_runs(out):
        for memory, offset in runs:
            read_into(descriptor, memory, offset)
        return
    for window in _windows(extent, out, SEEK):
        window.read(descriptor)
        narrow(window.values, out[window.place], name)


def write_box(descriptor: int, extent: Extent, block: np.ndarray, path: Path, may_join: bool) -> None:
    # Joining runs rewrites the gaps, which belong to other writers: those are locked out meanwhile.
    gap = SEEK // 2
    joins = may_join and extent.segments(gap) != extent.segments() and extent.segments()[1] < LONG_RUN
    with lock_among_threads(path).held(alone=joins):
        if runs := extent.direct_runs(block):
            for memory, offset in runs:
                write_from(descriptor, memory, offset)
            return
        for window in _windows(extent, block, gap if joins else 0):
            if window.values.nbytes < window.length * len(window.offsets):
                window.read(descriptor)
            narrow(block[window.place], window.values, f"A block for {path}")
            window.write(descriptor)


def read_rows(descriptor: int, row: Extent, pitch: int, rows: np.ndarray, out: np.ndarray, name: str) -> None:
    """Read the box ``row``, moved on by ``pitch`` bytes times each of the sorted ``rows``."""
    _, span = row.segments(math.inf)
    buffer = np.empty(WINDOW + span, np.uint8)
    unit = math.gcd(pitch, span)
    every_start = np.ndarray((WINDOW // unit + 1, *row.size), row.dtype, buffer, strides=(unit, *row.strides))
    memory, done = buffer.data, 0
    # Minibatches come back for the rows in the gaps, so reading through those would repeat the whole file.
    gap = SEEK if span < _SHORT_ROW else min(4 * span, SEEK)
    while done < len(rows):
        offsets = rows[done : done + 2 * _MAX_SEGMENTS].astype(np.int64) * pitch + row.offset
        steps = np.diff(offsets)
        apart = steps - span > gap
        places = np.concatenate([[0], np.cumsum(np.where(apart, span, steps))])
        count = int(np.searchsorted(places, WINDOW, side="right"))
        firsts = np.concatenate([[0], np.flatnonzero(apart[: count - 1]) + 1])
        edges = [*places[firsts].tolist(), int(places[count - 1]) + span]
        meter.count(bytes_read=edges[-1])
        for low, high, offset in zip(edges, edges[1:], offsets[firsts].tolist()):
            if read_at(descriptor, memory[low:high], offset) != high - low:
                read_into(descriptor, memory[low:high], offset)
        narrow(every_start[places[:count] // unit], out[done : done + count], name)
        done += count


def map_rows(
    descriptor: int, row: Extent, pitch: int, rows: np.ndarray, out: np.ndarray, places: np.ndarray
) -> list[slice]:
    """Like `read_rows`, with no system call for each row. Return the stretches of rows that are left to read.

    One part of a file may be cached in small pages and the next in huge ones, so mapping gets more tries.
    """
    left, done, stretch = [], 0, -(-len(rows) // _FIRST_STRETCH)
    while done < len(rows):
        mapped = _map_first_rows(descriptor, row, pitch, rows[done:], out, places[done:])
        left.append(slice(done + mapped, done + mapped + stretch if mapped else len(rows)))
        done, stretch = left[-1].stop, 4 * stretch
    return left


def _map_first_rows(
    descriptor: int, row: Extent, pitch: int, rows: np.ndarray, out: np.ndarray, places: np.ndarray
) -> int:
    """Copy rows from a map for as long as that pays, and return how many.

    They go to their ``places`` in ``out``. Only cached pages are mapped, since a fault would read far around
    its page, and could not report an error.
    """
    outer, span = row.segments()
    is_plain = not outer and span == pitch and out.dtype == row.dtype and out.flags.c_contiguous
    is_worth_it = _holds_huge_pages(out) or span + mmap.PAGESIZE <= _MOST_MAPPED * span
    if not is_plain or not is_worth_it or WriterBar.is_scarce():
        return 0
    starts, bar, done = row.offset + rows.astype(np.int64) * span, WriterBar(descriptor), 0
    try:
        for done, faults in () if bar.is_too_late else _copy_windows(descriptor, starts, out, places):
            if _READS_IN_A_FAULT * faults > done >= _FEWEST_MAPPED:
                break  # the file is cached in small pages, and the rows are far apart
    finally:
        bar.lift()
    firsts, lasts = ((starts[:done] + at) // mmap.PAGESIZE for at in (0, span - 1))
    touched = (lasts - firsts + 1).sum() - (firsts[1:] == lasts[:-1]).sum()
    meter.count(bytes_read=int(touched) * mmap.PAGESIZE)
    return done


def _holds_huge_pages(out: np.ndarray) -> bool:
    return out.nbytes >= 2 * pages.HUGE_PAGE


def _copy_windows(
    descriptor: int, starts: np.ndarray, out: np.ndarray, places: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Copy the rows at these offsets. After each window, yield the rows done and the file's page faults.

    A window takes as much memory as the result. One fault loads a huge page if the map holds all of it, so
    only windows of whole ones may share a map.
    """
    unit, windows = (pages.HUGE_PAGE, _WINDOWS_IN_A_MAP) if _holds_huge_pages(out) else (1, 1)
    window, span, done = out.nbytes // unit * unit, out[:1].nbytes, 0
    target = out.reshape(len(out), -1).view(f"V{span}")[:, 0]
    # Filled, and apart from `out`, so that a fault while rows are staged is the file's.
    staged, faults = np.ones(rows_in_cache(out) * span, np.uint8).view(target.dtype), 0
    while done < len(starts):
        offset = int(starts[done])
        first = offset - offset % unit
        stops = np.searchsorted(starts, first + window * np.arange(1, windows + 1)).tolist()
        end = int(starts[stops[-1] - 1]) + span
        if stops[-1] - done < _FEWEST_MAPPED or not pages.is_cached(descriptor, offset, end - offset):
            return
        if (memory := pages.map_bytes(descriptor, first, end + -end % unit - first)) is None:
            return
        table = memory[offset - first : end - first].view(target.dtype)
        for stop in stops:
            for low in range(done, stop, len(staged)):
                part = slice(low, min(low + len(staged), stop))
                rows, before = (starts[part] - offset) // span, pages.faults()
                found = table.take(rows, out=staged[: len(rows)], mode="clip")
                faults += pages.faults() - before
                target[places[part]] = found
            pages.drop_pages(*byte_bounds(memory))
            yield (done := stop), faults
