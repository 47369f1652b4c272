"""The arrays of xarray's backends, as stored arrays.

xarray wraps a file's variable in layers that select and decode. Where the file is one that Outsize reads
itself, on many threads and without a copy, the layers are peeled off. The decoding stays xarray's own.
"""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from xarray.core import indexing as wrappers

from outsize.errors import StorageError
from outsize.labelled import indexing, leaves
from outsize.labelled.expression import Expression, carrier, expression
from outsize.storage import Source, boxes, open_source
from outsize.storage.base import Index
from outsize.storage.chunked import CELL, ChunkedSource, digest
from outsize.storage.readers import ReaderSource

Unpacking = Callable[[np.ndarray], np.ndarray]

_STEP = 2**15  # elements that are decoded at a time, so that the temporaries stay in the cache
_TRANSPARENT = (
    wrappers.ImplicitToExplicitIndexingAdapter,
    wrappers.MemoryCachedArray,
    wrappers.CopyOnWriteArray,
)


def from_backend(array: Any) -> Expression:
    """Return the values of any array that can be sliced, without reading them."""
    decoders: list[Unpacking] = []
    keys: list[tuple[Any, ...]] = []
    dtype = array.dtype
    while True:
        if isinstance(array, wrappers.LazilyIndexedArray):
            keys.insert(0, array.key.tuple)
        elif type(array).__name__ == "_ElementwiseFunctionArray" and not array.array.dtype.hasobject:
            decoders = decoders if _changes_nothing(array) else [array.func, *decoders]
        elif not isinstance(array, _TRANSPARENT):
            break
        array = array.array
    opener = functools.partial(_open, array, decoders, np.dtype(dtype).newbyteorder("="))
    x = expression(leaves.OnDisk(opener), (), array.shape, dtype)
    for key in keys:
        for axis, entry in reversed(list(enumerate(key))):
            x = indexing.getitem(x, [*[slice(None)] * axis, entry])
    return x


def _changes_nothing(layer: Any) -> bool:
    """Whether a layer only masks a fill value of NaN, which xarray gives every float variable."""
    options = getattr(layer.func, "keywords", {})
    return not len(options.get("encoded_fill_values", [0])) and layer.dtype == layer.array.dtype


def _open(array: Any, decoders: Sequence[Unpacking], dtype: np.dtype) -> Source:
    stored = _own_source(array) or _through_xarray(array)
    return _Decoded(stored, array.dtype.newbyteorder("="), decoders, dtype) if decoders else stored


def _own_source(array: Any) -> Source | None:
    kind, source = type(array).__name__, None
    with contextlib.suppress(StorageError):  # such as a filter that only the backend's library has
        if kind == "ZarrArrayWrapper" and type(array.get_array().store).__name__ == "LocalStore":
            source = open_source(array.get_array(), decode=False)
        elif kind in ("NetCDF4ArrayWrapper", "H5NetCDFArrayWrapper"):
            store = array.datastore
            if store._mode == "r" and os.path.isfile(store._filename):
                key = f"{store._group or ''}/{array.variable_name}".strip("/")
                source = open_source(store._filename, key, decode=False)
    is_same = isinstance(source, Source) and (source.shape, source.dtype) == (
        array.shape,
        boxes.native(array.dtype),
    )
    return source if is_same else None


class _Slices:
    """A backend's array as a reader, with times as their counts."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, carrier(array.dtype)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        is_wrapped = isinstance(self.array, wrappers.ExplicitlyIndexed) or hasattr(
            self.array, "get_duck_array"
        )
        values = np.asarray(self.array[wrappers.BasicIndexer(index) if is_wrapped else index])
        return values.view(carrier(values.dtype))


def _through_xarray(array: Any) -> Source:
    inner = array.get_array() if hasattr(array, "get_array") else array
    chunks = inner.chunking() if hasattr(inner, "chunking") else getattr(inner, "chunks", None)
    name = f"The variable {getattr(inner, 'name', type(array).__name__)!r}"
    is_zarr = type(array).__name__ == "ZarrArrayWrapper"
    return ReaderSource(_Slices(array), carrier(array.dtype), chunks, name, is_thread_safe=is_zarr)


@functools.lru_cache(maxsize=4)
def _table(source: "_Decoded") -> np.ndarray:
    """Return what each bit pattern of a narrow integer decodes to. A lookup is faster than the arithmetic."""
    size = source.packed.itemsize
    return source.decode(np.arange(256**size, dtype=f"u{size}").view(source.packed))


class _Decoded(Source):
    """A stored array after xarray's elementwise decoders."""

    def __init__(
        self, stored: Source, packed: np.dtype, decoders: Sequence[Unpacking], dtype: np.dtype
    ) -> None:
        self.stored, self.packed, self.decoders, self.decoded = stored, packed, decoders, dtype
        self.shape, self.dtype, self.name, self.path = stored.shape, carrier(dtype), stored.name, stored.path
        size = math.prod(self.shape)
        self._has_table = packed.kind in "iu" and packed.itemsize <= 2 and dtype.kind == "f" and size > 2**17
        staged = 0 if isinstance(stored, ChunkedSource) else min(CELL, stored.nbytes)
        workspace = stored.layout.workspace + staged + min(_STEP, size) * (8 + dtype.itemsize)
        self.layout = dataclasses.replace(stored.layout, workspace=workspace, mappable=False)

    def decode(self, values: np.ndarray) -> np.ndarray:
        for decoder in self.decoders:
            values = decoder(values)
        return np.asarray(values, self.decoded).view(self.dtype)

    def _copy(self, stored: np.ndarray, out: np.ndarray, name: str) -> None:
        stored = stored.astype(self.stored.dtype, copy=False).view(self.packed)
        for _, place in boxes.tiles(out.shape, boxes.fit(out.shape, _STEP)):
            if self._has_table and out.dtype == self.dtype:
                _table(self).take(stored[place].view(f"u{stored.itemsize}"), out=out[place], mode="wrap")
            else:
                boxes.narrow(self.decode(stored[place]), out[place], name)

    def read(self, start: Index, out: np.ndarray) -> None:
        if isinstance(self.stored, ChunkedSource):
            return self.stored.read(start, out, self._copy)
        for corner, place in boxes.tiles(out.shape, boxes.fit(out.shape, CELL // self.packed.itemsize)):
            numbers = np.empty(out[place].shape, self.stored.dtype)
            self.stored.read([first + skip for first, skip in zip(start, corner)], numbers)
            self._copy(numbers, out[place], self.name)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        if isinstance(self.stored, ChunkedSource):
            return self.stored.take(rows, start, out, self._copy)
        super().take(rows, start, out)

    def prefetch(self, start: Index, size: Index) -> None:
        self.stored.prefetch(start, size)

    def check(self) -> None:
        self.stored.check()

    def identity(self) -> Hashable:
        return digest(self, self.layout.chunks or boxes.fit(self.shape, CELL))
