"""NetCDF-3. SciPy reads the header, and the values are read as raw data."""

import functools
from typing import Any

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes, cf
from outsize.storage.base import Source
from outsize.storage.contents import Contents, Options, describe, optional, parsing
from outsize.storage.files import File
from outsize.storage.formats import npy
from outsize.storage.raw import Placement


def read_contents(file: File, options: Options) -> Contents:
    if file.read(0, 4) == b"CDF\5":
        raise StorageError(f"{file.path} is CDF-5, which SciPy cannot read. Convert it with: nccopy -k nc4")
    scipy_io = optional("scipy.io", "Reading NetCDF-3")
    with (
        parsing(file.path),
        open(file.path, "rb") as stream,
        scipy_io.netcdf_file(stream, mmap=True) as dataset,
    ):
        # Nothing may refer to the map when the dataset closes.
        headers = {key: _locate(variable) for key, variable in dataset.variables.items()}

    def open_variable(key: str) -> Source:
        placement, attributes = headers[key]
        stored = npy.open_array(file, placement, describe(file.path, key))
        return cf.decode(stored, attributes) if options.decode else stored

    # SciPy reads names as Latin-1, and the format has them in UTF-8.
    return Contents(
        {
            key.encode("latin-1").decode(errors="replace"): functools.partial(open_variable, key)
            for key in headers
        }
    )


def _locate(variable: Any) -> tuple[Placement, dict[str, Any]]:
    """Where a variable lies, from where SciPy's view of it lies in the map of the whole file."""
    view = whole = variable.data
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    attributes = {key: getattr(variable, key) for key in cf.ATTRIBUTES if hasattr(variable, key)}
    if view.size == 0:
        return Placement.dense(0, view.shape, view.dtype), attributes
    strides = (*view.strides[:1], *boxes.c_strides(view.shape[1:], view.itemsize))
    return Placement(view.ctypes.data - whole.ctypes.data, view.shape, view.dtype, strides), attributes
