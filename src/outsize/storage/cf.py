"""The CF conventions for packed and missing values, decoded as xarray does."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from outsize.storage import boxes
from outsize.storage.base import Index, Source
from outsize.storage.chunked import CELL, ChunkedSource
from outsize.storage.contents import LeftOut

ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "dtype")  # of values
MEANING = ("units", "calendar", "bounds", "climatology", "coordinates")  # what joining files needs besides

_STEP = 16 * 1024  # the elements unpacked at a time


def decode(stored: Source, attributes: Mapping[str, Any]) -> Source:
    """The values that ``stored`` stands for, which may be itself."""
    if stored.dtype.kind not in "iufc" or boxes.is_extension(stored.dtype):
        return stored
    if stored.dtype.kind in "iu" and text(attributes.get("dtype")) == "bool":  # how xarray stores booleans
        return _Decoded(stored, stored.dtype, np.dtype(bool), [], None, None)
    scale, offset = (_number(attributes, key, stored.name) for key in ("scale_factor", "add_offset"))
    packed = stored.dtype
    if packed.kind in "iu":
        kind = {"true": "u", "false": "i"}.get(text(attributes.get("_Unsigned")))
        packed = np.dtype(f"{kind or packed.kind}{packed.itemsize}")

    fills = []
    for key in ("missing_value", "_FillValue"):
        values = np.ravel(attributes.get(key, ()))
        for value in values[~np.isnan(values)] if values.dtype.kind in "iufc" else ():
            if key == "_FillValue" and packed != stored.dtype:
                value = value.astype(stored.dtype).view(packed)
            elif packed.kind == "f" and abs(float(value)) <= float(np.finfo(packed).max):
                value = packed.type(value)  # a float64 attribute means the nearest value of the variable
            elif packed.kind == "c":
                value = packed.type(value)
            fills.append(value)

    if scale is not None or offset is not None:
        dtype = _unpacked_dtype(packed, scale, offset)
    elif fills and packed.kind in "iu":
        dtype = with_nan(packed)
    elif fills or packed != stored.dtype:
        dtype = packed
    else:
        return stored
    return _Decoded(stored, packed, dtype, fills, scale, offset)


def text(attribute: Any) -> str:
    """Return an attribute as text, which files hold as str or bytes, alone or in an array of one."""
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.item()
    if isinstance(attribute, bytes):
        attribute = attribute.decode(errors="replace")
    return attribute.rstrip("\0") if isinstance(attribute, str) else ""


def plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that the conventions give a meaning, with their text as str."""
    return {
        key: text(attributes[key]) or attributes[key] for key in ATTRIBUTES + MEANING if key in attributes
    }


def strings(values: np.ndarray) -> np.ndarray:
    """Return an array of text as str. NetCDF may spell each string out along a last axis of characters."""
    if values.dtype == "S1" and values.ndim > 1:
        return np.array([text(row.tobytes()) for row in values], str)
    return np.array([text(value) or str(value) for value in values.ravel()], str)


def with_nan(integer: np.dtype) -> np.dtype:
    """Return the floating dtype that stands for an integer one whose values may be missing."""
    return np.dtype(np.float32 if integer.itemsize <= 2 else np.float64)


def _number(attributes: Mapping[str, Any], key: str, name: str) -> np.number | None:
    if key not in attributes:
        return None
    values = np.ravel(attributes[key])
    if values.size != 1 or values.dtype.kind not in "iuf":
        raise LeftOut(f"The {key} of {name} is not one number. Open it with decode=False.")
    return values[0]


def _unpacked_dtype(packed: np.dtype, scale: np.number | None, offset: np.number | None) -> np.dtype:
    single = isinstance(scale, np.float32) and (
        offset is None
        or (isinstance(offset, np.float32) and not (packed.kind in "iu" and packed.itemsize == 4))
    )
    real = np.dtype(np.float32 if single else np.float64)
    return np.result_type(real, packed) if packed.kind == "c" else real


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
        missing = complex(np.nan, np.nan) if self.dtype.kind == "c" else np.nan
        for _, place in boxes.tiles(out.shape, boxes.fit(out.shape, _STEP)):
            values = stored[place].astype(self.dtype)
            for fill in self.fills:
                np.copyto(values, missing, where=stored[place] == fill)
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
        # Zarr v2 keeps attributes in a file of their own, which the stored array's identity does not cover.
        return "decoded", self.stored.identity(), repr([self.dtype, self.fills, self.scale, self.offset])
