"""NumPy arrays and memory maps as sources and sinks."""

import mmap
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from outsize import meter
from outsize.storage import boxes
from outsize.storage.base import Index, Layout, Loan, Sink, Source
from outsize.storage.boxes import ALIGNMENT, WINDOW, WORKSPACE
from outsize.storage.chunked import digest
from outsize.storage.files import File, changed, reading
from outsize.storage.private_maps import PrivateMap
from outsize.storage.raw import MappedLoan, Placement, RawSource
from outsize.system import pages


def _map_behind(array: Any) -> np.memmap | None:
    """Return the map of a file that ``array`` views, if there is one."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array if array.size else None
        array = array.base
    return None


def _from_file(array: np.ndarray, mapped: np.memmap, name: str) -> RawSource | None:
    """Return what reads a view of a shared map from its file, and leaves the map untouched."""
    if not (
        array.size and all(stride > 0 for stride in array.strides) and (path := pages.file_behind(mapped))
    ):
        return None
    at = Placement(
        mapped.offset + array.ctypes.data - mapped.ctypes.data, array.shape, array.dtype, array.strides
    )
    return RawSource(File(path, at.end), at, name)


class MemorySource(Source):
    """An array that its owner does not change. The pages of a mapped file are dropped once read."""

    def __init__(self, array: np.ndarray, name: str) -> None:
        self.array, self.name = array, name
        self.shape, self.dtype = array.shape, boxes.native(array.dtype)
        self._map = _map_behind(array)
        self._private: PrivateMap | None = None
        if self._map is not None and self._map.mode == "c":  # dropping its pages would lose their changes
            self._private = PrivateMap.of(self._map)
            self._map = None
        if self._map is not None and self._map.filename:
            self.path = Path(self._map.filename)
        self._file = None if pages.CAN_DROP or self._map is None else _from_file(array, self._map, name)
        axes = range(array.ndim)
        order = axes if array.flags.c_contiguous else sorted(axes, key=lambda axis: -abs(array.strides[axis]))
        workspace = 0 if self._map is None and self._private is None else WORKSPACE
        self.layout = Layout(tuple(order), None, workspace, self._private is None and _lendable(array))

    def __reduce__(self) -> tuple[Any, ...]:
        return MemorySource, (np.asarray(self.array), self.name)

    def read(self, start: Index, out: np.ndarray) -> None:
        if self._file:
            return self._file.read(start, out)
        box = np.asarray(self.array)[boxes.slices(start, out.shape)]
        if self._private is not None:
            meter.count(bytes_read=box.nbytes)
            return self._private.copy(box, out, self.name)
        if self._map is None:
            return boxes.narrow(box, out, self.name)
        tile = [max(1, WINDOW // max(1, abs(stride))) for stride in box.strides]
        for _, place in boxes.tiles(box.shape, tile):
            loan = self._borrow(box[place])
            boxes.narrow(loan.array, out[place], self.name)
            loan.release()

    def lend(self, start: Index, size: Index) -> Loan | None:
        if self._file:
            return self._file.lend(start, size)
        box = np.asarray(self.array)[boxes.slices(start, size)]
        if self._private is not None or not (box.size and _lendable(box)):
            return None
        box.flags.writeable = False
        return Loan(box) if self._map is None else self._borrow(box)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        if out.size == 0:
            return
        if self._map is not None or self._private is not None:
            grid = boxes.fit(self.shape, WINDOW // 2 // self.dtype.itemsize)
            return boxes.take_by_cells(self, rows, start, out, grid)
        band = np.asarray(self.array)[(slice(None), *boxes.slices(start, out.shape[1:]))]
        for _, place in boxes.tiles(out.shape, boxes.fit(out.shape, WINDOW // 4 // self.dtype.itemsize)):
            boxes.narrow(band[(rows[place[0]], *place[1:])], out[place], self.name)

    def _borrow(self, box: np.ndarray) -> Loan:
        """A box of the map, with its pages loaded until it is released."""
        self.check()
        meter.count(bytes_read=box.nbytes)
        again = pages.map_again(box)
        loan = MappedLoan(box if again is None else again)
        with reading(self.path or Path(self.name)):
            pages.load_pages(*byte_bounds(loan.array))
        return loan

    def memmap(self) -> np.memmap | None:
        if self._map is None or not isinstance(self.array, np.memmap):
            return None
        view = self.array.view()
        view.flags.writeable = False
        return view

    def check(self) -> None:
        if self._map is not None:
            mapping: Any = self._map.base
            if mapping.size() < self._map.offset + self._map.nbytes:
                raise changed(self.path or self.name, "truncated")

    def identity(self) -> Hashable:
        return digest(self, boxes.fit(self.shape, WINDOW // self.dtype.itemsize))


def _lendable(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative and array.ctypes.data % ALIGNMENT == 0


class MemorySink(Sink):
    shared = False

    def __init__(self, shape: Index, dtype: DTypeLike) -> None:
        self.array = boxes.aligned_empty(shape, dtype)
        self.shape, self.dtype = self.array.shape, self.array.dtype
        self.layout = Layout(tuple(range(self.array.ndim)))

    def buffer(self, start: Index, size: Index) -> np.ndarray:
        return self.array[boxes.slices(start, size)]

    def write(self, start: Index, block: np.ndarray) -> None:
        boxes.narrow(np.asarray(block), self.array[boxes.slices(start, block.shape)], "A block")

    def sync(self) -> None:
        """Memory does not survive a crash."""
