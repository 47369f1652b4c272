"""NetCDF-3 files that SciPy cannot describe, through netCDF4: CDF-5, and records of 2 GiB or more."""

import contextlib
import dataclasses
import functools
import mmap
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from outsize.storage import boxes, cf
from outsize.storage.base import Source
from outsize.storage.chunked import ChunkedSource, Decoder
from outsize.storage.contents import Contents, Labels, Options, damaged, describe, optional, parsing
from outsize.storage.files import File
from outsize.storage.readers import one_at_a_time


@contextlib.contextmanager
def _opened(file: File, **options: object) -> Iterator[Any]:
    library = optional("netCDF4", f"{file.path}, a NetCDF file for large variables,")
    with one_at_a_time(), file.opened(), parsing(file.path), library.Dataset(file.path, **options) as dataset:
        dataset.set_auto_maskandscale(False)
        dataset.set_auto_chartostring(False)
        yield dataset


def _require_whole(file: File) -> None:
    """From a file, netCDF-C reads zeros past the end. From memory, it refuses."""
    with (
        open(file.path, "rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as memory,
        _opened(file, memory=memory) as dataset,
    ):
        for variable in dataset.variables.values():
            try:
                variable[(-1,) * variable.ndim if variable.size else ...]
            except RuntimeError:
                raise damaged(file.path, "it is truncated") from None


def read_contents(file: File, options: Options) -> Contents:
    def load(key: str) -> np.ndarray:
        with _opened(file) as dataset:
            return cf.strings(dataset[key][...])

    def label(key: str, variable: Any) -> Labels:
        unlimited = [dim.name for dim in variable.get_dims() if dim.isunlimited()]
        labels = Labels(variable.dimensions, variable.shape, cf.plain(variable.__dict__), unlimited)
        return (
            dataclasses.replace(labels, load=functools.partial(load, key))
            if variable.dtype.kind == "S"
            else labels
        )

    def open_variable(key: str) -> Source:
        dtype, labels = headers[key]
        stored = _Variable(file, key, labels.shape, dtype)
        return cf.decode(stored, labels.attributes) if options.decode else stored

    with _opened(file) as dataset:
        headers = {key: (variable.dtype, label(key, variable)) for key, variable in dataset.variables.items()}
    _require_whole(file)
    return Contents(
        {key: functools.partial(open_variable, key) for key in headers},
        labels={key: functools.partial(lambda key: headers[key][1], key) for key in headers},
    )


class _Variable(ChunkedSource):
    def __init__(self, file: File, key: str, shape: boxes.Shape, dtype: np.dtype) -> None:
        super().__init__(shape, dtype, None, describe(file.path, key))
        self.file, self.path, self.key = file, file.path, key

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        with _opened(self.file) as dataset:
            yield lambda start, size: np.asarray(dataset[self.key][boxes.slices(start, size)[:-1] or ...])

    def check(self) -> None:
        self.file.check()

    def identity(self) -> Hashable:
        return self.name, self.file.stamp
