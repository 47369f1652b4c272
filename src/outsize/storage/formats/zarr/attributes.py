"""How xarray keeps the names of dimensions, and the CF conventions' attributes, in a Zarr array."""

import base64
import posixpath
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def dimension_names(metadata: Mapping[str, Any], attributes: Mapping[str, Any]) -> tuple[Any, ...] | None:
    names = metadata.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS")
    if names is None and isinstance(netcdf := metadata.get("_NCZARR_ARRAY"), dict):
        names = list(map(posixpath.basename, netcdf.get("dimrefs", ())))
    if not isinstance(names, list | tuple) or len(names) != len(metadata["shape"]):
        return None
    if names and list(names) == stand_in_names(metadata["shape"]):
        return None
    return tuple(name if isinstance(name, str) else None for name in names)


def stand_in_names(shape: Sequence[int]) -> list[str]:
    """Return names for axes that have none, since xarray opens no array without. One name has one length."""
    return [f"axis_of_{n}" + f"_{shape[:k].count(n) + 1}" * (n in shape[:k]) for k, n in enumerate(shape)]


def cf_attributes(metadata: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return an array's attributes, with ``_FillValue`` as NetCDF would have it.

    In v2, xarray stores it as Zarr's own ``fill_value``. In any other array, that is the value of absent
    chunks, usually 0, and marks nothing as missing.
    """
    found = {key: value for key, value in attributes.items() if value is not None}
    if dimension_names(metadata, attributes) is None:
        # Other programs use these names for other things, such as a factor for each axis.
        for key in ("scale_factor", "add_offset"):
            if not isinstance(found.get(key), int | float):
                found.pop(key, None)
    elif metadata["zarr_format"] == 2 and metadata.get("fill_value") is not None:
        found["_FillValue"] = metadata["fill_value"]
    if "_FillValue" in found:
        fill, dtype = found["_FillValue"], str(metadata.get("dtype") or metadata.get("data_type"))
        numbers = list(map(_number, fill if isinstance(fill, list | tuple) else [fill]))
        found["_FillValue"] = complex(*numbers[:2]) if dtype.lstrip("<>=").startswith("c") else numbers
    return found


def _number(value: Any) -> Any:
    """Read a fill value from JSON, where a float may be a word or, in xarray's v3, its bytes in base 64."""
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        try:
            return struct.unpack("<d", base64.b64decode(value, validate=True))[0]
        except (ValueError, struct.error):  # that of an array of text
            return np.nan
