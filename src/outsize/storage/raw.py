"""Arrays that lie uncompressed in a file, whatever format its header is in."""

import contextlib
import contextvars
import math
import os
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds

from outsize import meter
from outsize.errors import StorageError, format_bytes
from outsize.machine import SEEK
from outsize.storage import boxes, transfer
from outsize.storage.base import Index, Layout, Loan, Sink, Source
from outsize.storage.boxes import ALIGNMENT, WINDOW, WORKSPACE, Shape, Slices
from outsize.storage.files import File, changed, writing
from outsize.storage.transfer import Extent
from outsize.system import pages
from outsize.system.files import open_descriptor, sync_path, write_behind
from outsize.system.locks import WriterBar

WRITE_BEHIND = 32 * 1024 * 1024  # the bytes written between two pushes to the disk
_WORTH_A_THREAD = 8 * 1024 * 1024  # bytes of scattered rows, which one core copies at half the memory's speed


@dataclass(frozen=True)
class Placement:
    """Where the elements of an array lie in a file."""

    offset: int
    shape: Shape
    dtype: np.dtype  # as stored
    strides: Shape  # in bytes
    chunks: Shape | None = None  # if given, blocks in C order follow each other without padding

    @classmethod
    def dense(cls, offset: int, shape: Index, dtype: np.dtype, chunks: Shape | None = None) -> "Placement":
        return cls(offset, tuple(map(int, shape)), dtype, boxes.c_strides(shape, dtype.itemsize), chunks)

    @property
    def order(self) -> Shape:
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        return self.offset + boxes.dot([n - 1 for n in self.shape], self.strides) + self.dtype.itemsize

    @property
    def workspace(self) -> int:
        """What staging holds: for a small array, little more than two copies of it."""
        return min(WORKSPACE, WORKSPACE // 4 + 2 * (self.end - self.offset))

    def require_inside(self, size: int, name: str) -> None:
        if self.end > size:
            raise StorageError(
                f"{name} is truncated: shape {self.shape} of {self.dtype} needs a file of {self.end} bytes "
                f"({format_bytes(self.end)}), and this one has {size}. Copy or write it again."
            )

    def extents(self, start: Index, size: Index) -> Iterator[tuple[Slices, Extent]]:
        """The strided parts of a box: the place of each in the box, and in the file."""
        if len(size) != len(self.shape) or any(
            not 0 <= first <= length - count
            for first, count, length in zip(start, size, self.shape, strict=True)
        ):
            raise IndexError(f"a box of size {tuple(size)} at {tuple(start)} is not inside {self.shape}")
        if 0 in size:
            return
        if self.chunks is None:
            order, offset = self.order, self.offset + boxes.dot(start, self.strides)
            strides = tuple(self.strides[axis] for axis in order)
            yield (...,), Extent(offset, tuple(int(size[axis]) for axis in order), strides, self.dtype)
            return
        for corner, place in boxes.cut(start, size, self.chunks):
            inside = [first % chunk for first, chunk in zip(corner, self.chunks)]
            origin = [first - skip for first, skip in zip(corner, inside)]
            block = [min(chunk, n - first) for chunk, n, first in zip(self.chunks, self.shape, origin)]
            before = sum(origin[k] * self.strides[k] * math.prod(block[:k]) for k in range(len(block)))
            strides = boxes.c_strides(block, self.dtype.itemsize)
            part = boxes.size_of(place)
            yield place, Extent(self.offset + before + boxes.dot(inside, strides), part, strides, self.dtype)


class RawSource(Source):
    def __init__(self, file: File, placement: Placement, name: str) -> None:
        placement.require_inside(file.size, name)
        self.file, self.placement, self.name, self.path = file, placement, name, file.path
        self.shape, self.dtype = placement.shape, boxes.native(placement.dtype)
        self._in_c_order = placement.strides == boxes.c_strides(self.shape, self.dtype.itemsize)
        mappable = self._in_c_order and placement.dtype.isnative and placement.offset % ALIGNMENT == 0
        self.layout = Layout(placement.order, placement.chunks, placement.workspace, mappable)

    def read(self, start: Index, out: np.ndarray) -> None:
        with self.file.opened() as descriptor:
            for place, extent in self.placement.extents(start, out.shape):
                transfer.read_box(descriptor, extent, out[place].transpose(self.layout.order), self.name)

    def lend(self, start: Index, size: Index) -> Loan | None:
        extents = (
            [extent for _, extent in self.placement.extents(start, size)] if self.layout.mappable else []
        )
        if len(extents) != 1 or extents[0].offset % ALIGNMENT or extents[0].segments()[0]:
            return None
        nbytes = boxes.count_bytes(size, self.dtype)
        if WriterBar.is_scarce():
            return None
        with contextlib.ExitStack() as unless_lent:
            with self.file.opened() as descriptor:
                bar = WriterBar(descriptor)
                unless_lent.callback(bar.lift)
                memory = None if bar.is_too_late else pages.map_bytes(descriptor, extents[0].offset, nbytes)
                if memory is None:
                    return None
                pages.load_pages(*byte_bounds(memory))
            unless_lent.pop_all()
        meter.count(bytes_read=nbytes)
        return MappedLoan(memory.view(self.dtype).reshape(size), bar)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        if out.size == 0:
            return
        order, elements = self.layout.order, WINDOW // 2 // self.dtype.itemsize
        if self.placement.chunks is not None:
            return boxes.take_by_cells(self, rows, start, out, boxes.fit(self.placement.chunks, elements))
        if order[0] != 0:
            height = max(1, min(self.shape[0], SEEK // self.dtype.itemsize))
            grid = (height, *boxes.fit(self.shape[:0:-1], elements // height)[::-1])
            return boxes.take_by_cells(self, rows, start, out, grid)
        [(_, first)] = self.placement.extents((0, *start), (1, *out.shape[1:]))
        row = Extent(first.offset, first.size[1:], first.strides[1:], first.dtype)
        with self.file.opened() as descriptor:
            if row.segments(math.inf)[1] <= 2 * transfer.LONG_RUN:
                pitch, out = first.strides[0], out.transpose(order)
                for left in transfer.map_rows(descriptor, row, pitch, rows, out, np.arange(len(rows))):
                    transfer.read_rows(descriptor, row, pitch, rows[left], out[left], self.name)
                return
        super().take(rows, start, out)

    def gather(self, rows: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
        at = self.placement
        if not (self._in_c_order and at.chunks is None and 0 < at.strides[0] <= 2 * transfer.LONG_RUN):
            return super().gather(rows, places, out)

        def mapped(part: np.ndarray) -> np.ndarray:
            """Copy some of the rows, and return the positions of those that are left to be read."""
            row = Extent(at.offset, at.shape[1:], at.strides[1:], at.dtype)
            with self.file.opened() as descriptor:
                left = transfer.map_rows(descriptor, row, at.strides[0], rows[part], out, places[part])
            return np.concatenate([part[:0], *(part[stretch] for stretch in left)])

        if out.nbytes < _WORTH_A_THREAD:
            left = mapped(np.arange(len(rows)))
        else:
            lower, upper = np.array_split(np.arange(len(rows)), 2)
            with ThreadPoolExecutor(1, "outsize") as pool:
                other = pool.submit(contextvars.copy_context().run, mapped, upper)
                left = np.concatenate([mapped(lower), other.result()])
        super().gather(rows[left], places[left], out)

    def prefetch(self, start: Index, size: Index) -> None:
        with self.file.opened() as descriptor:
            for _, extent in self.placement.extents(start, size):
                outer, span = extent.segments(SEEK)
                if outer == 0 or span >= transfer.LONG_RUN:  # else the hints cost as much as the reads
                    for index in np.ndindex(extent.size[:outer]):
                        pages.read_ahead(descriptor, extent.offset + boxes.dot(index, extent.strides), span)

    def memmap(self) -> np.memmap | None:
        at = self.placement
        if at.chunks is not None:
            return None
        if self.nbytes == 0:  # which cannot be mapped
            empty = np.empty(self.shape, self.dtype).view(np.memmap)
            empty.flags.writeable = False
            return empty
        in_f_order = at.strides[::-1] == boxes.c_strides(self.shape[::-1], self.dtype.itemsize)
        if not (self._in_c_order or in_f_order):
            return None
        with self.file.opened():
            return np.memmap(
                self.file.path, at.dtype, "r", at.offset, at.shape, "C" if self._in_c_order else "F"
            )

    def check(self) -> None:
        self.file.check()

    def identity(self) -> Hashable:
        at = self.placement
        return str(self.path), self.file.stamp or (), at.offset, at.shape, at.strides, str(at.dtype)


@dataclass
class MappedLoan(Loan):
    bar: WriterBar | None = None

    def release(self) -> None:
        pages.drop_pages(*byte_bounds(self.array))
        if self.bar:
            self.bar.lift()


class RawSink(Sink):
    durable = True  # whether the data must reach the disk, so that it may as well go early
    _may_join = True  # whether short runs may be written together with the gaps between them

    def __init__(self, file: File, placement: Placement) -> None:
        self.file, self.placement = file, placement
        self.shape, self.dtype = placement.shape, placement.dtype
        self.layout = Layout(placement.order, placement.chunks, placement.workspace)
        self._unsent = 0

    def __getstate__(self) -> dict[str, object]:
        # The lock that guards the gaps is this process's, and copies may be in several.
        return vars(self) | {"_may_join": False}

    def write(self, start: Index, block: np.ndarray) -> None:
        block, path = np.asarray(block), self.file.path
        with writing(path, self.file.size):
            descriptor = open_descriptor(path, writable=True)
            try:
                if os.fstat(descriptor).st_size < self.file.size:  # writing would hide the loss
                    raise changed(path, "truncated")
                for place, extent in self.placement.extents(start, block.shape):
                    transfer.write_box(descriptor, extent, block[place], path, self._may_join)
                    # Short runs leave pages unfinished, to be sent many times; the kernel bounds those.
                    if extent.segments()[1] >= transfer.LONG_RUN:
                        self._unsent += block[place].nbytes
                if self.durable and self._unsent >= WRITE_BEHIND:
                    self._unsent = 0
                    write_behind(descriptor)
            finally:
                os.close(descriptor)

    def sync(self) -> None:
        with writing(self.file.path, self.file.size):
            sync_path(self.file.path)
