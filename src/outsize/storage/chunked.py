"""Sources that must be decoded, a cell at a time, before they are copied out."""

import abc
import contextlib
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from outsize import meter
from outsize.storage import boxes
from outsize.storage.base import Index, Layout, Source
from outsize.storage.boxes import WORKSPACE, Shape, Slices
from outsize.storage.contents import checked_shape, parsing, require_numeric
from outsize.storage.files import File
from outsize.storage.raw import Placement
from outsize.storage.remote.requests import overlapped

T = TypeVar("T")
Decoder = Callable[[Shape, Shape], np.ndarray]  # from the start and size of a box inside one cell
BlockCopy = Callable[[np.ndarray, np.ndarray, str], None]  # `narrow`, or something that ends in it

CELL = 256 * 1024  # small chunks are handled this many bytes at a time
_CHUNK_OVERHEAD = 4096  # what a library holds for each chunk in flight, however small


def plan_cells(
    shape: Shape, dtype: np.dtype, chunks: Index | None, target: int = CELL
) -> tuple[Shape, Layout]:
    """A cell of one or more whole chunks, and the layout of an array that is coded a cell at a time."""
    if chunks is None:
        cell, clipped = boxes.fit(shape, target // dtype.itemsize), None
        held = boxes.count_bytes(cell, dtype)
    else:
        each = max(boxes.count_bytes(chunks, dtype), _CHUNK_OVERHEAD)
        counts = boxes.fit([-(-n // chunk) for n, chunk in zip(shape, chunks)], target // each)
        cell, held = tuple(n * chunk for n, chunk in zip(counts, chunks)), math.prod(counts) * each
        clipped = tuple(max(1, min(chunk, n)) for chunk, n in zip(chunks, shape)) or None
    # The stored bytes, the decoded ones, and a copy between two codecs or on the way out.
    return cell, Layout(tuple(range(len(shape))), clipped, 3 * held)


def for_each_cell(work: Callable[[T], None], cells: Iterable[T], layout: Layout) -> None:
    """Work on local cells in turn, and on remote ones several at a time."""
    if layout.is_remote:
        overlapped(work, cells, layout.workspace)
        return
    for cell in cells:
        work(cell)


class ChunkedSource(Source):
    cell: Shape
    may_hold_records = False  # then it is read only through a `Field`

    def __init__(
        self, shape: Index, dtype: np.dtype, chunks: Index | None, name: str, target: int = CELL
    ) -> None:
        if not (self.may_hold_records and (dtype.names or dtype.subdtype)):
            require_numeric(dtype, name)
        self.shape = checked_shape(shape, dtype.itemsize, name)
        self.dtype, self.name = boxes.native(dtype), name
        self.cell, self.layout = plan_cells(self.shape, dtype, chunks, target)

    @abc.abstractmethod
    def decoding(self) -> contextlib.AbstractContextManager[Decoder]:
        """Whatever one read needs. On the way out, it raises if what was read has changed."""

    def read(self, start: Index, out: np.ndarray, copy: BlockCopy = boxes.narrow) -> None:
        def read_cell(cell: tuple[Shape, Slices]) -> None:
            corner, place = cell
            self._count(corner, out[place].shape)
            copy(decode(corner, out[place].shape), out[place], self.name)

        with self.decoding() as decode:
            for_each_cell(read_cell, self._cells(start, out.shape), self.layout)

    def _cells(self, start: Index, size: Index) -> Iterator[tuple[Shape, Slices]]:
        """Cut a box into the parts that are decoded at once."""
        return boxes.cut(start, size, self.cell)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray, copy: BlockCopy = boxes.narrow) -> None:
        def take_from_cell(cell: tuple[Shape, Shape, np.ndarray | slice, Slices]) -> None:
            corner, size, wanted, place = cell
            self._count(corner, size)
            copy(decode(corner, size)[wanted], out[place], self.name)

        with self.decoding() as decode:
            for_each_cell(take_from_cell, boxes.cut_rows(rows, start, out.shape[1:], self.cell), self.layout)

    def _count(self, start: Shape, size: Shape) -> None:
        """Tell the meter of the whole chunks that a box meets."""
        axes = zip(start, size, self.layout.chunks or [1] * len(size), self.shape)
        touched = [
            min(-(-(at + n) // chunk) * chunk, length) - at // chunk * chunk for at, n, chunk, length in axes
        ]
        meter.count(bytes_read=boxes.count_bytes(touched, self.dtype))


class IndexedSource(ChunkedSource):
    """Another library's array, which gives a box when it is sliced."""

    def __init__(
        self, array: Any, dtype: np.dtype, chunks: Index | None, name: str, file: File | None
    ) -> None:
        super().__init__(tuple(array.shape), dtype, chunks, name)
        self.array, self.file, self.path = array, file, file.path if file else None

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        self.check()
        with parsing(self.name):
            yield lambda start, size: np.asarray(self.array[boxes.slices(start, size)])
        self.check()

    def check(self) -> None:
        if self.file:
            self.file.check()

    def identity(self) -> Hashable:
        return digest(self, self.cell)


class StreamSource(Source):
    """An array whose bytes, as ``placement`` has them, come from a function of an offset and a length."""

    def __init__(self, file: File, placement: Placement, fetch: Callable[[int, int], Any], name: str) -> None:
        require_numeric(placement.dtype, name)
        self.file, self.path, self.placement, self.fetch, self.name = file, file.path, placement, fetch, name
        self.shape = checked_shape(placement.shape, placement.dtype.itemsize, name)
        self.dtype = boxes.native(placement.dtype)
        self.cell = tuple(max(1, min(n, CELL // step)) for n, step in zip(self.shape, placement.strides))
        self.layout = Layout(placement.order, self.cell or None, WORKSPACE)

    def read(self, start: Index, out: np.ndarray) -> None:
        order = self.layout.order  # cells go in the order of the stream, since going back is slow
        out, strides = out.transpose(order), [self.placement.strides[axis] for axis in order]
        for corner, place in boxes.cut([start[k] for k in order], out.shape, [self.cell[k] for k in order]):
            size = out[place].shape
            length = boxes.dot([n - 1 for n in size], strides) + self.dtype.itemsize
            data = self.fetch(self.placement.offset + boxes.dot(corner, strides), length)
            boxes.narrow(np.ndarray(size, self.placement.dtype, data, strides=strides), out[place], self.name)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        boxes.take_by_cells(self, rows, start, out, self.cell)

    def check(self) -> None:
        self.file.check()

    def identity(self) -> Hashable:
        return self.name, self.file.stamp


def digest(source: Source, cell: Shape) -> Hashable:
    """An identity for a source that has no other: a hash of all its values."""
    hashed = hashlib.sha256()
    for corner, place in boxes.tiles(source.shape, cell):
        part = np.empty(boxes.size_of(place), source.dtype)
        source.read(corner, part)
        hashed.update(boxes.as_bytes(part))
    return source.shape, str(source.dtype), hashed.hexdigest()
