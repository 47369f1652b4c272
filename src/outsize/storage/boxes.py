"""Arithmetic on boxes, and the buffers that hold them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from outsize.errors import StorageError
from outsize.storage.base import Index, Source

ALIGNMENT = 64  # what XLA needs to use a buffer without copying it
WINDOW = 384 * 1024  # the bytes staged at a time: small enough to stay in cache
WORKSPACE = 1024 * 1024  # two windows and their indices

Shape = tuple[int, ...]
Slices = tuple[Any, ...]  # ends with an ellipsis, so that a 0-d array gives a view too


def aligned_empty(shape: Index, dtype: DTypeLike) -> np.ndarray:
    """Like `numpy.empty`, at a 64-byte boundary."""
    memory = np.empty(count_bytes(shape, dtype) + ALIGNMENT, np.uint8)
    return np.ndarray(tuple(shape), dtype, memory, -memory.ctypes.data % ALIGNMENT)


def narrow(array: np.ndarray, out: np.ndarray, name: str) -> None:
    """Copy ``array`` to ``out``, rounding floats and refusing integers that do not fit."""
    integers = array.dtype.kind in "iu" and out.dtype.kind in "iu"
    if integers and array.size and not np.can_cast(array.dtype, out.dtype):
        limits = np.iinfo(out.dtype)
        for extreme in (int(array.max()), int(array.min())):
            if not limits.min <= extreme <= limits.max:
                raise StorageError(
                    f"{name} holds {extreme}, which does not fit in {out.dtype}. "
                    "Turn on 64-bit types with jax.config.update('jax_enable_x64', True)."
                )
    np.copyto(out, array, casting="unsafe")


def count_bytes(shape: Index, dtype: DTypeLike) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def is_numeric(dtype: np.dtype) -> bool:
    """Whether JAX has the dtype. Extended precision is not among them."""
    standard = dtype.kind in "biufc" and dtype.itemsize <= (16 if dtype.kind == "c" else 8)
    return standard or is_extension(dtype)


def is_extension(dtype: np.dtype) -> bool:
    """Whether the dtype is one that NumPy itself lacks, such as bfloat16."""
    return dtype.type.__module__ == ml_dtypes.__name__


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_bytes(array: np.ndarray) -> memoryview:
    """The memory of a C-contiguous array, whether or not its dtype has a buffer format."""
    return array.reshape(-1).view(np.uint8).data


def slices(start: Index, size: Index) -> Slices:
    return (*(slice(first, first + count) for first, count in zip(start, size)), ...)


def size_of(place: Slices) -> Shape:
    return tuple(axis.stop - axis.start for axis in place[:-1])


def dot(index: Index, strides: Index) -> int:
    return sum(int(i) * stride for i, stride in zip(index, strides))


def c_strides(shape: Index, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def fit(shape: Index, elements: int) -> Shape:
    """The largest tile of at most ``elements`` that takes the last axes whole."""
    tile = []
    for length in reversed(shape):
        tile.append(max(1, min(length, elements)))
        elements //= tile[-1]
    return tuple(reversed(tile))


def cut(start: Index, size: Index, grid: Index) -> Iterator[tuple[Shape, Slices]]:
    """The parts of a box in each cell of a grid: where each starts, and its place in the box."""
    if 0 in size:
        return
    axes = []
    for first, count, step in zip(map(int, start), size, grid):
        edges = [first, *range(first - first % step + step, first + count, step), first + count]
        axes.append([(low, slice(low - first, high - first)) for low, high in itertools.pairwise(edges)])
    for cell in itertools.product(*axes):
        yield tuple(low for low, _ in cell), (*(place for _, place in cell), ...)


def tiles(shape: Index, tile: Index) -> Iterator[tuple[Shape, Slices]]:
    return cut((0,) * len(shape), shape, tile)


def cut_rows(
    rows: np.ndarray, start: Index, size: Index, grid: Index
) -> Iterator[tuple[Shape, Shape, np.ndarray | slice, Slices]]:
    """Like `cut`, for sorted rows and a box of the other axes.

    For each cell with a wanted row: the start and size of a box to read, its wanted rows, and their place.
    """
    first = 0
    while first < len(rows):
        low = int(rows[first])
        last = int(np.searchsorted(rows, min(low - low % grid[0] + grid[0], int(rows[-1]) + 1)))
        height = int(rows[last - 1]) - low + 1
        wanted = slice(None) if height == last - first else rows[first:last] - low
        for corner, place in cut(start, size, grid[1:]):
            yield (low, *corner), (height, *size_of(place)), wanted, (slice(first, last), *place)
        first = last


def take_by_cells(source: Source, rows: np.ndarray, start: Index, out: np.ndarray, grid: Index) -> None:
    """`Source.take` with one read for each cell of the grid that holds a wanted row."""
    for corner, size, wanted, place in cut_rows(rows, start, out.shape[1:], grid):
        if isinstance(wanted, slice):
            source.read(corner, out[place])
        else:
            # In the file's dtype, since a row that is not wanted need not fit in that of `out`.
            cell = np.empty(size, source.dtype)
            source.read(corner, cell)
            narrow(cell[wanted], out[place], source.name)
