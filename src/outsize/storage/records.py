"""The numbers in an array whose elements are records or small arrays."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator

import numpy as np

from outsize.storage import boxes
from outsize.storage.boxes import Shape
from outsize.storage.chunked import ChunkedSource, Decoder

Path = tuple[str, ...]  # the names that lead to a field

_PARTS = (("real", "imag"), ("re", "im"))  # as MATLAB and others name them


def is_record(dtype: np.dtype) -> bool:
    return bool(dtype.names or dtype.subdtype)


def _is_complex(dtype: np.dtype) -> bool:
    return dtype.names in _PARTS and dtype[0] == dtype[1] and dtype[0].char in "fd"


def field_paths(dtype: np.dtype) -> Iterator[Path]:
    """Yield the path of each field that has no fields itself. For a plain dtype, that is the empty one."""
    if not dtype.base.names or _is_complex(dtype.base):
        yield ()
        return
    for name in dtype.base.names:
        yield from ((name, *rest) for rest in field_paths(dtype.base[name]))


def field_key(key: str | None, path: Path) -> str | None:
    return "/".join(path if key is None else (key, *path)) or None


def _picked(records: np.ndarray, path: Path) -> np.ndarray:
    for name in path:
        records = records[name]
    if not _is_complex(records.dtype):
        return records
    real, imag = (records[name] for name in records.dtype.names or ())
    values = np.empty(records.shape, np.result_type(real, np.complex64))
    values.real, values.imag = real, imag
    return values


class Field(ChunkedSource):
    """One field of each record. A field that is an array adds its axes."""

    def __init__(self, records: ChunkedSource, path: Path, name: str) -> None:
        one = _picked(np.empty(0, records.dtype), path)
        super().__init__(records.shape + one.shape[1:], one.dtype, None, name)
        self.records, self.field, self.path = records, path, records.path
        self.cell = records.cell + tuple(max(n, 1) for n in one.shape[1:])
        chunks = records.layout.chunks and records.layout.chunks + self.cell[len(records.cell) :]
        self.layout = dataclasses.replace(records.layout, order=self.layout.order, chunks=chunks)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        rank = len(self.records.shape)

        def decode_field(start: Shape, size: Shape) -> np.ndarray:
            values = _picked(decode(start[:rank], size[:rank]), self.field)
            return values[boxes.slices((0,) * rank + start[rank:], size)]

        with self.records.decoding() as decode:
            yield decode_field

    def check(self) -> None:
        self.records.check()

    def identity(self) -> Hashable:
        return self.records.identity(), self.field
