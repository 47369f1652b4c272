"""NetCDF-3. SciPy reads the header, and the values are read as raw data."""

import dataclasses
import functools
from importlib.util import find_spec
from typing import Any

import numpy as np

from outsize.storage import boxes, cf
from outsize.storage.base import Source
from outsize.storage.contents import Contents, Labels, Options, describe, optional, parsing
from outsize.storage.files import File
from outsize.storage.formats import large_netcdf3, npy
from outsize.storage.raw import Placement, RawSource

_LARGEST_RECORD = 2**31  # SciPy makes a dtype of a record


def read_contents(file: File, options: Options) -> Contents:
    lead = file.read(0, 8)
    records = int.from_bytes(lead[4:], "big")
    if lead.startswith(b"CDF\5") or (0 < records * _LARGEST_RECORD <= file.size and find_spec("netCDF4")):
        return large_netcdf3.read_contents(file, options)
    with parsing(file.path), open(file.path, "rb") as stream, _parser()(stream, mmap=True) as dataset:
        # Nothing may refer to the map when the dataset closes.
        headers = {_utf8(key): _locate(variable) for key, variable in dataset.variables.items()}

    def open_variable(key: str) -> Source:
        placement, labels = headers[key]
        stored = npy.open_array(file, placement, describe(file.path, key))
        return cf.decode(stored, labels.attributes) if options.decode else stored

    def label(key: str) -> Labels:
        placement, labels = headers[key]
        if placement.dtype.kind != "S":
            return labels
        return dataclasses.replace(labels, load=functools.partial(_read_text, file, placement))

    return Contents(
        {key: functools.partial(open_variable, key) for key in headers},
        labels={key: functools.partial(label, key) for key in headers},
    )


def _utf8(name: str) -> str:
    """SciPy reads names as Latin-1, and the format has them in UTF-8."""
    return name.encode("latin-1").decode(errors="replace")


def _read_text(file: File, placement: Placement) -> np.ndarray:
    codes = np.empty(placement.shape, np.uint8)
    RawSource(file, dataclasses.replace(placement, dtype=codes.dtype), str(file.path)).read(
        [0] * codes.ndim, codes
    )
    return cf.strings(codes.view("S1"))


@functools.cache
def _parser() -> Any:
    netcdf_file: Any = optional("scipy.io", "Reading NetCDF-3").netcdf_file

    class Parser(netcdf_file):
        def _read_att_array(self) -> dict[str, Any]:
            # SciPy sets each on its own objects, where one named "data" would pass for the values.
            return cf.plain(super()._read_att_array())

    return Parser


def _locate(variable: Any) -> tuple[Placement, Labels]:
    """Where a variable lies, from where SciPy's view of it lies in the map of the whole file."""
    view = whole = variable.data
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    dims = tuple(map(_utf8, variable.dimensions))
    labels = Labels(dims, view.shape, cf.plain(vars(variable)), dims[:1] if variable.isrec else ())
    if view.size == 0:
        return Placement.dense(0, view.shape, view.dtype), labels
    strides = (*view.strides[:1], *boxes.c_strides(view.shape[1:], view.itemsize))
    return Placement(view.ctypes.data - whole.ctypes.data, view.shape, view.dtype, strides), labels
