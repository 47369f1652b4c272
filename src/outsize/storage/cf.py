"""The CF conventions for packed and missing values, decoded as xarray does."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes
from outsize.storage.base import Index, Source
from outsize.storage.chunked import CELL, ChunkedSource

ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")

_STEP = 16 * 1024  # the elements unpacked at a time


def decode(stored: Source, attributes: Mapping[str, Any]) -> Source:
    """The values that ``stored`` stands for, which may be itself."""
    if stored.dtype.kind not in "iuf":
        return stored
    scale, offset = (_number(attributes, key, stored.name) for key in ("scale_factor", "add_offset"))
    packed = stored.dtype
    if packed.kind in "iu":
        flag = next(iter(np.ravel(attributes.get("_Unsigned", ""))), "")
        kind = {"true": "u", "false": "i"}.get(flag.decode("latin-1") if isinstance(flag, bytes) else flag)
        packed = np.dtype(f"{kind or packed.kind}{packed.itemsize}")

    fills = []
    for key in ("missing_value", "_FillValue"):
        values = np.ravel(attributes.get(key, ()))
        for value in values[~np.isnan(values)] if values.dtype.kind in "iuf" else ():
            if key == "_FillValue" and packed != stored.dtype:
                value = value.astype(stored.dtype).view(packed)
            elif packed.kind == "f" and abs(float(value)) <= float(np.finfo(packed).max):
                value = packed.type(value)  # a float64 attribute means the nearest value of the variable
            fills.append(value)

    if scale is not None or offset is not None:
        dtype = _unpacked_dtype(packed, scale, offset)
    elif fills and packed.kind != "f":
        dtype = with_nan(packed)
    elif fills or packed != stored.dtype:
        dtype = packed
    else:
        return stored
    return _Decoded(stored, packed, dtype, fills, scale, offset)


def with_nan(integer: np.dtype) -> np.dtype:
    """Return the floating dtype that stands for an integer one whose values may be missing."""
    return np.dtype(np.float32 if integer.itemsize <= 2 else np.float64)


def _number(attributes: Mapping[str, Any], key: str, name: str) -> np.number | None:
    if key not in attributes:
        return None
    values = np.ravel(attributes[key])
    if values.size != 1 or values.dtype.kind not in "iuf":
        raise StorageError(f"The {key} of {name} is not one number. Open it with decode=False.")
    return values[0]


def _unpacked_dtype(packed: np.dtype, scale: np.number | None, offset: np.number | None) -> np.dtype:
    single = isinstance(scale, np.float32) and (
        offset is None
        or (isinstance(offset, np.float32) and not (packed.kind in "iu" and packed.itemsize == 4))
    )
    return np.dtype(np.float32 if single else np.float64)


class _Decoded(Source):
    def __init__(
        self, stored: Source, packed: np.dtype, dtype: np.dtype, fills: list[Any], scale: Any, offset: Any
    ) -> None:
        self.stored, self.packed, self.fills, self.scale, self.offset = stored, packed, fills, scale, offset
        self.shape, self.dtype, self.name, self.path = stored.shape, dtype, stored.name, stored.path
        self._staged = min(CELL // packed.itemsize, math.prod(self.shape))  # elements
        held = 0 if isinstance(stored, ChunkedSource) else self._staged * packed.itemsize
        workspace = stored.layout.workspace + held + min(_STEP, math.prod(self.shape)) * (dtype.itemsize + 1)
        self.layout = dataclasses.replace(stored.layout, workspace=workspace, mappable=False)

    def read(self, start: Index, out: np.ndarray) -> None:
        if isinstance(self.stored, ChunkedSource):
            return self.stored.read(start, out, self._unpack)
        for corner, place in boxes.tiles(out.shape, boxes.fit(out.shape, self._staged)):
            numbers = np.empty(out[place].shape, self.stored.dtype)
            self.stored.read([first + skip for first, skip in zip(start, corner)], numbers)
            self._unpack(numbers, out[place], self.name)

    def _unpack(self, stored: np.ndarray, out: np.ndarray, name: str) -> None:
        stored = stored.view(self.packed.newbyteorder(stored.dtype.byteorder))
        for _, place in boxes.tiles(out.shape, boxes.fit(out.shape, _STEP)):
            values = stored[place].astype(self.dtype)
            for fill in self.fills:
                np.copyto(values, np.nan, where=stored[place] == fill)
            if self.scale is not None:
                values *= self.scale
            if self.offset is not None:
                values += self.offset
            boxes.narrow(values, out[place], name)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        if isinstance(self.stored, ChunkedSource):
            return self.stored.take(rows, start, out, self._unpack)
        for corner, place in boxes.tiles(out.shape, boxes.fit(out.shape, self._staged)):
            numbers = np.empty(out[place].shape, self.stored.dtype)
            self.stored.take(
                rows[place[0]], [first + skip for first, skip in zip(start, corner[1:])], numbers
            )
            self._unpack(numbers, out[place], self.name)

    def prefetch(self, start: Index, size: Index) -> None:
        self.stored.prefetch(start, size)

    def check(self) -> None:
        self.stored.check()

    def identity(self) -> Hashable:
        return "decoded", self.stored.identity()
