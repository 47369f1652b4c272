"""Readers: objects of any library that have a shape and a dtype, and give values when they are sliced."""

import bisect
import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from outsize.errors import OutsizeError, StorageError
from outsize.storage import boxes, cf
from outsize.storage.base import Source
from outsize.storage.boxes import Shape
from outsize.storage.chunked import Decoder, IndexedSource
from outsize.storage.contents import NotNumeric, is_count
from outsize.storage.files import File
from outsize.storage.foreign import is_instance
from outsize.system.libc import around_fork

_MASKING = {"_FillValue", "missing_value", "valid_min", "valid_max", "valid_range"}
_CELLS_IN_BUDGET = 32

# One for all readers, since a library such as netCDF-C shares its state between files.
_one_at_a_time = threading.RLock()


def one_at_a_time() -> contextlib.AbstractContextManager[object]:
    return _one_at_a_time


def _renew_lock() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.RLock()


around_fork(after_in_child=_renew_lock)


def open_reader(reader: Any) -> "ReaderSource":
    name = f"The {type(reader).__name__}"
    if is_instance(reader, "netCDF4", "Variable"):
        return _from_netcdf4(reader)
    is_dask = is_instance(reader, "dask.array", "Array")
    return ReaderSource(reader, reader.dtype, getattr(reader, "chunks", None), name, is_thread_safe=is_dask)


def _from_netcdf4(variable: Any) -> "ReaderSource":
    """Wrap a variable of netCDF4, whose ``dtype`` is the stored one although its slices come unpacked."""
    with _one_at_a_time, _blaming("The netCDF4 variable"):
        name, dtype = f"The netCDF4 variable {variable.name!r}", variable.dtype
        if not isinstance(variable.datatype, np.dtype) and not is_instance(
            variable.datatype, "netCDF4", "EnumType"
        ):
            raise NotNumeric(f"{name} does not hold plain numbers. Open another variable.")
        if dtype.kind in "iuf":
            dtype = variable[(slice(0, 1),) * variable.ndim].dtype
        if dtype.kind in "iu" and variable.mask and _MASKING & set(variable.ncattrs()):
            dtype = cf.with_nan(dtype)
        return ReaderSource(variable, dtype, variable.chunking(), name)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (OutsizeError, MemoryError):
        raise
    except Exception as error:
        raise StorageError(
            f"{name} could not be read ({type(error).__name__}: {error}). "
            "It must stay open, and take a tuple of slices."
        ) from error


class ReaderSource(IndexedSource):
    """A reader, whose slices are checked against the shape and dtype that it declares."""

    def __init__(
        self,
        reader: Any,
        dtype: Any,
        chunks: Any,
        name: str,
        file: File | None = None,
        *,
        is_thread_safe: bool = False,
    ) -> None:
        shape = tuple(reader.shape)
        if not all(map(is_count, shape)):
            raise StorageError(
                f"{name} has the shape {shape}, which is not all known. For Dask, call compute_chunk_sizes()."
            )
        lengths = _chunk_lengths(chunks, shape)
        longest = [max(1, *axis) for axis in lengths] if lengths else None
        super().__init__(reader, np.dtype(dtype), longest, name, file)
        self.is_thread_safe = is_thread_safe
        # Where uneven chunks meet. A slice across them would have several decoded at once.
        self.edges = [
            list(itertools.accumulate(axis)) if set(axis[:-1]) - {max(axis, default=0)} else []
            for axis in lengths or [()] * len(shape)
        ]

    def within(self, budget: int) -> Source:
        # Dask reads just a slice of a chunk that is a file's, and xarray makes one chunk of each file.
        if 2 * self.layout.workspace <= budget or not is_instance(
            getattr(self.array, "_data", self.array), "dask.array", "Array"
        ):
            return self
        cells = boxes.fit(self.cell, budget // _CELLS_IN_BUDGET // self.dtype.itemsize)
        return ReaderSource(self.array, self.dtype, cells, self.name, self.file, is_thread_safe=True)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        self.check()
        # Held until the values are copied out, since a reader may fill the same buffer each time.
        with contextlib.nullcontext() if self.is_thread_safe else _one_at_a_time:
            yield self._decode
        self.check()

    def _decode(self, start: Shape, size: Shape) -> np.ndarray:
        axes = [_split(first, first + n, edges) for first, n, edges in zip(start, size, self.edges)]
        if self.layout.chunks != self.cell or math.prod(map(len, axes)) == 1:
            return self._slice(boxes.slices(start, size)[:-1])
        values = np.empty(size, self.dtype)
        for index in itertools.product(*axes):
            corner = [axis.start - first for axis, first in zip(index, start)]
            values[boxes.slices(corner, boxes.size_of((*index, ...)))] = self._slice(index)
        return values

    def _slice(self, index: tuple[slice, ...]) -> np.ndarray:
        with _blaming(self.name):
            given = self.array[index]
            if is_instance(given, "dask.array", "Array"):
                given = given.compute()  # `np.asarray` would drop a mask
            if hasattr(given, "toarray"):  # a sparse matrix
                given = given.toarray()
            values = np.asarray(given)
        if values.shape != (size := boxes.size_of((*index, ...))):
            raise StorageError(
                f"{self.name} gave the shape {values.shape} for a slice of shape {size}. "
                "Correct its shape or its slicing."
            )
        is_masked = isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given)
        if is_masked and self.dtype.kind not in "fc":
            raise StorageError(
                f"{self.name} has masked values, and {self.dtype} has no NaN to stand for them. Fill them, "
                "or declare a floating dtype; for netCDF4, set_auto_mask(False) gives the stored numbers."
            )
        if boxes.native(values.dtype) != self.dtype:
            values = self._as_declared(values)
        return np.where(given.mask, self.dtype.type(np.nan), values) if is_masked else values

    def _as_declared(self, values: np.ndarray) -> np.ndarray:
        declared = np.empty(values.shape, self.dtype)
        if np.can_cast(values.dtype, self.dtype, "same_kind"):
            np.copyto(declared, values, casting="same_kind")
            if self.dtype.kind not in "iu" or np.array_equal(declared, values):
                return declared
        raise StorageError(
            f"{self.name} declares the dtype {self.dtype}, but its slices hold {values.dtype}. "
            "Correct its dtype."
        )


def _chunk_lengths(chunks: Any, shape: Shape) -> list[Sequence[int]] | None:
    """Return the lengths of the chunks along each axis, or None if ``chunks`` is in no known form.

    Zarr's form, ``(4, 3)``, gives just one for each axis. Dask's, ``((4, 4, 2), (3,))``, lists them all.
    """
    if not isinstance(chunks, tuple | list) or len(chunks) != len(shape):
        return None
    lengths = [
        axis if isinstance(axis, tuple | list) else [n if axis in (None, -1) else axis]
        for axis, n in zip(chunks, shape)
    ]
    if not all(axis and all(map(is_count, axis)) for axis in lengths):
        return None
    return [[min(int(length), n) for length in axis] for axis, n in zip(lengths, shape)] or None


def _split(low: int, high: int, edges: list[int]) -> list[slice]:
    inner = edges[bisect.bisect_right(edges, low) : bisect.bisect_left(edges, high)]
    return [slice(a, b) for a, b in itertools.pairwise([low, *inner, high]) if a < b]
