"""Moving tiles between stored arrays and kernels."""

import threading
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np

from outsize.external.pages import PageCache, Table
from outsize.ir.graph import DType
from outsize.runtime import devices
from outsize.runtime.arrays import Stored, as_source, to_device
from outsize.runtime.grid import Point
from outsize.runtime.kernels.base import Tile
from outsize.storage import Loan, Sink, Source, aligned_empty
from outsize.storage.blocks import host_dtype
from outsize.storage.boxes import Slices, slices


def overlap(
    start: Sequence[int], size: Sequence[int], shape: Sequence[int]
) -> tuple[list[int], list[int], Slices]:
    """The part of a box that is inside an array: its start, its size, and its slices within the box."""
    first = [max(at, 0) for at in start]
    inside = [max(min(at + n, length) - low, 0) for at, n, length, low in zip(start, size, shape, first)]
    return first, inside, slices([low - at for low, at in zip(first, start)], inside)


def write(sink: Sink, start: Sequence[int], block: np.ndarray) -> None:
    first, inside, part = overlap(start, block.shape, sink.shape)
    if all(inside):
        sink.write(first, block[part])


class TileReader:
    """Hands out the tiles of one value. Consecutive steps that ask for the same tile share it."""

    def __init__(self, stored: Stored, dtype: DType, largest: int, device: devices.Device | None) -> None:
        """``largest`` is the most elements in a tile. With no ``device``, tiles are NumPy arrays."""
        self.stored, self.dtype, self.largest = stored, dtype, largest
        # Whether the value is already where the kernels run.
        self.is_at_hand = not isinstance(stored, Source) and stored.devices() == {device}
        self._takes_numpy = device is None or (
            isinstance(dtype, np.dtype) and not devices.is_accelerator(device)
        )
        self._source = stored if isinstance(stored, Source) else None
        self._spare: list[np.ndarray] = []  # buffers whose kernels have finished
        self._latest: TileRef | None = None
        self.loans: dict[TileRef, Loan] = {}
        self.pages = PageCache(stored) if isinstance(stored, Table) else None

    @property
    def source(self) -> Source:
        self._source = self._source or as_source(self.stored)
        return self._source

    def acquire(self, start: Point, size: Point) -> "TileRef":
        if self._latest is None or (self._latest.start, self._latest.size) != (start, size):
            if self._latest:
                self._latest.release()
            self._latest = TileRef(self, start, size)
        self._latest.retain()
        return self._latest

    def prefetch(self, start: Point, size: Point) -> None:
        first, inside, _ = overlap(start, size, self.stored.shape)
        if isinstance(self.stored, Source) and all(inside):
            self.stored.prefetch(first, inside)

    def for_kernels(self, tile: np.ndarray) -> Tile:
        """A kernel on the CPU takes an aligned NumPy array as it is, at a fifth of `device_put`'s cost."""
        return tile if self._takes_numpy else to_device(tile, self.dtype)

    def buffer(self) -> np.ndarray:
        try:
            return self._spare.pop()
        except IndexError:
            return aligned_empty([self.largest], host_dtype(self.dtype))

    def recycle(self, buffer: np.ndarray) -> None:
        self._spare.append(buffer)

    def close(self) -> None:
        """End every loan, those of failed and cancelled tiles too, since a loan keeps writers waiting."""
        self._latest = self.pages = None
        while self.loans:
            self.loans.popitem()[1].release()


class TileRef:
    """A tile that its first user loads and its last one lets go."""

    def __init__(self, reader: TileReader, start: Point, size: Point) -> None:
        self.reader, self.start, self.size = reader, start, size
        self._users, self._lock = 1, threading.Lock()
        self._loading = threading.Lock()
        self._array: Tile | None = None
        self._buffer: np.ndarray | None = None

    def retain(self) -> None:
        with self._lock:
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        if loan := self.reader.loans.pop(self, None):
            loan.release()
        if self._buffer is not None:
            self.reader.recycle(self._buffer)
        self._array = self._buffer = None

    def array(self) -> Tile:
        if self.reader.pages:  # a kernel that pauses takes from it what it finds that it needs
            return cast(Tile, self.reader.pages)
        with self._loading:
            if self._array is None:
                self._array = self._load()
            return self._array

    def _load(self) -> Tile:
        reader, size = self.reader, self.size
        first, inside, part = overlap(self.start, size, reader.stored.shape)
        is_inside = tuple(inside) == size
        if is_inside and reader.is_at_hand and isinstance(array := reader.stored, jax.Array):
            if size == array.shape:
                return array
            if not devices.is_in_host_memory(array):
                return devices.part(array, first, size)
        if is_inside and all(size) and reader.source.dtype == host_dtype(reader.dtype):
            loan = reader.source.lend(first, size)
            if loan:
                reader.loans[self] = loan
                return reader.for_kernels(loan.array)
        self._buffer = reader.buffer()
        block = np.ndarray(size, self._buffer.dtype, self._buffer.view(np.uint8))
        if not is_inside:
            self._buffer.view(np.uint8)[: block.nbytes] = 0
        if all(inside):
            reader.source.read(first, block[part])
        return reader.for_kernels(block)
