"""Views of stored matrices, and the sizes of their tiles."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from outsize.external.linalg.blas import conjugate
from outsize.storage import Sink, Source

MemoryOrder = Literal["C", "F"]
_SHARE = 0.9  # of a task's memory that holds tiles; the rest is for vectors and for BLAS's own buffers


@dataclass(frozen=True)
class Matrix:
    """A block of one matrix in a stored array, perhaps transposed or conjugated. A vector is one row.

    ``a[100:, :50].H`` is another view, and moves nothing. A view can be read and written once a task has it.

    A temporary matrix is stored in *bands* of ``height`` rows, each in column-major order. A tile that spans
    a band is then one run of the file, however few its columns, and in the order that LAPACK wants.
    """

    slot: int  # the array's number in its algorithm
    dtype: np.dtype
    rows: range  # these two are as stored, before any transposition
    columns: range
    batch: tuple[int, ...] = ()  # the indices along the array's leading axes
    height: int | None = None
    is_transposed: bool = False
    is_conjugated: bool = False
    source: Source | None = None
    sink: Sink | None = None

    @property
    def shape(self) -> tuple[int, int]:
        m, n = len(self.rows), len(self.columns)
        return (n, m) if self.is_transposed else (m, n)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def T(self) -> "Matrix":
        return replace(self, is_transposed=not self.is_transposed)

    @property
    def H(self) -> "Matrix":
        return self.T.conj()

    def conj(self) -> "Matrix":
        return replace(self, is_conjugated=not self.is_conjugated) if self.dtype.kind == "c" else self

    def __getitem__(self, key: slice | tuple[slice, slice]) -> "Matrix":
        both = key if isinstance(key, tuple) else (key, slice(None))
        rows, columns = both[::-1] if self.is_transposed else both
        return replace(self, rows=self.rows[rows], columns=self.columns[columns])

    @property
    def order(self) -> MemoryOrder:
        """The order in which a tile is read fastest."""
        axes = self.source.layout.order if self.source else ()
        is_by_columns = self.height is not None or (len(axes) > 1 and axes[-1] == len(axes) - 2)
        return "F" if is_by_columns != self.is_transposed else "C"

    def bands(self) -> list[slice]:
        """Cut the stored rows of a temporary matrix where its bands end."""
        assert self.height
        first, count = self.height - self.rows.start % self.height, len(self.rows)
        edges = [0, *range(first, count, self.height), count] if count else []
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    def read(self, order: MemoryOrder | None = None) -> np.ndarray:
        return self.read_into(np.empty(self.shape, self.dtype, order or self.order))

    def read_into(self, tile: np.ndarray) -> np.ndarray:
        assert self.source
        for start, part in self._boxes(tile, self.source):
            self.source.read(start, part)
        return conjugate(tile) if self.is_conjugated else tile

    def write(self, tile: np.ndarray) -> None:
        assert self.sink and tile.shape == self.shape
        for start, part in self._boxes(tile.conj() if self.is_conjugated else tile, self.sink):
            self.sink.write(start, part)

    def _boxes(self, tile: np.ndarray, array: Source | Sink) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        """Yield the parts of a tile as boxes of the array, each with its start."""
        if not tile.size:
            return
        tile, top, left = tile.T if self.is_transposed else tile, self.rows.start, self.columns.start
        leading = (None,) * len(self.batch)
        if self.height:
            for rows in self.bands():
                band, row = divmod(top + rows.start, self.height)
                yield (band, left, row), tile[rows].T[None]
        elif len(array.shape) == len(self.batch) + 1:
            yield (*self.batch, left), tile[0][leading]
        else:
            yield (*self.batch, top, left), tile[leading]


def blocks(length: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, length)) for first in range(0, length, size)]


def block(number: int, size: int) -> slice:
    return slice(number * size, (number + 1) * size)


def count_blocks(length: int, size: int) -> int:
    return -(-length // size)


def evened(length: int, most: int) -> int:
    """Return the size that cuts a length into the fewest blocks of at most ``most``, as equally as can be."""
    return count_blocks(length, count_blocks(length, max(most, 1))) if length else 1


def tile_room(memory: int, dtype: np.dtype, tiles: float) -> int:
    """Return the elements that a tile may have, if a task holds so many tiles at once."""
    return max(int(_SHARE * memory / dtype.itemsize / tiles), 1)


def square_side(length: int, room: int) -> int:
    return evened(length, math.isqrt(room))


def copy(source: Matrix, target: Matrix, height: int) -> None:
    for rows in blocks(source.shape[0], height):
        target[rows].write(source[rows].read(target.order))


def fill(target: Matrix, value: complex, height: int) -> None:
    for rows in blocks(target.shape[0], height):
        target[rows].write(np.full(target[rows].shape, value, target.dtype, target.order))


def nan_of(dtype: np.dtype) -> complex:
    """Return what JAX fills a result with when LAPACK fails."""
    return complex(math.nan, math.nan) if dtype.kind == "c" else math.nan


def clear_above(tile: np.ndarray, diagonal: int = 0) -> None:
    """Like `numpy.tril`, but in place and with no mask."""
    for row in range(min(len(tile), tile.shape[1] - diagonal)):
        tile[row, max(row + diagonal + 1, 0) :] = 0
