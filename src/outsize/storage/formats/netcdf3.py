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
    with parsing(file.path), open(file.path, "rb") as stream, _parser()(stream, mmap=True) as dataset:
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


@functools.cache
def _parser() -> Any:
    netcdf_file: Any = optional("scipy.io", "Reading NetCDF-3").netcdf_file

    class Parser(netcdf_file):
        def _read_att_array(self) -> dict[str, Any]:
            # SciPy sets each on its own objects, where one named "data" would pass for the values.
            return {key: value for key, value in super()._read_att_array().items() if key in cf.ATTRIBUTES}

    return Parser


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
