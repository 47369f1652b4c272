"""NumPy's .npz format: .npy files in a zip archive, stored or deflated."""

import contextlib
import functools
import math
import threading
import zipfile
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from outsize import meter
from outsize.errors import StorageError
from outsize.storage import boxes, cf, sparse
from outsize.storage.base import Index, Layout, Loan, Source
from outsize.storage.chunked import CELL, StreamSource
from outsize.storage.contents import (
    Contents,
    LeftOut,
    Options,
    damaged,
    describe,
    refuse,
    require_numeric,
)
from outsize.storage.files import File
from outsize.storage.formats import npy, zips
from outsize.storage.raw import Placement, RawSource
from outsize.storage.scratch import Scratch, ScratchArray


class _Deflated:
    """A compressed member. It has one checksum, and can only be inflated from its start."""

    def __init__(self, file: File, start: int, member: zipfile.ZipInfo, name: str) -> None:
        self.file, self.start, self.member, self.name = file, start, member, name
        self.copy: ScratchArray | None = None
        self._copying = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Deflated, (self.file, self.start, self.member, self.name)

    def _opened(self) -> contextlib.AbstractContextManager[zipfile.ZipExtFile]:
        return zips.opened(self.file, self.member, self.name)

    def peek(self, offset: int, length: int) -> bytes:
        """Return some of the first bytes, before the checksum is known to be right."""
        with self._opened() as stream:
            return stream.read(offset + length)[offset:]

    def __call__(self, offset: int, length: int) -> bytes:
        if self.member.file_size <= CELL:
            return self.peek(0, self.member.file_size + 1)[offset : offset + length]
        copy = self.unpacked(Scratch())
        return copy.file.read(copy.placement.offset + offset, length)

    def unpacked(self, scratch: Scratch) -> ScratchArray:
        """Return the member's bytes in a file, which lasts as long as its arrays do."""
        with self._copying:
            if self.copy is None:
                copy, filled = scratch.create([self.member.file_size], np.uint8), 0
                for piece in self._pieces():
                    copy.write([filled], np.frombuffer(piece, np.uint8))
                    filled += len(piece)
                if filled < self.member.file_size:
                    raise damaged(self.name, "its data ends early")
                meter.count(bytes_read=filled)
                self.copy = copy
            return self.copy

    def _pieces(self) -> Iterator[bytes]:
        with self._opened() as stream:
            yield from iter(functools.partial(stream.read, CELL), b"")


class _Unpacked(Source):
    """An array in a large compressed member, which is read from a plain copy of that."""

    def __init__(self, stream: _Deflated, placement: Placement, name: str) -> None:
        require_numeric(placement.dtype, name)
        self.stream, self.placement, self.name, self.path = stream, placement, name, stream.file.path
        self.shape, self.dtype = placement.shape, boxes.native(placement.dtype)
        self.layout = Layout(placement.order, None, placement.workspace)

    def _plain(self) -> RawSource:
        self.check()
        copy = self.stream.copy or self.stream.unpacked(Scratch())
        moved = replace(self.placement, offset=copy.placement.offset + self.placement.offset)
        return RawSource(copy.file, moved, self.name)

    def read(self, start: Index, out: np.ndarray) -> None:
        self._plain().read(start, out)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        self._plain().take(rows, start, out)

    def lend(self, start: Index, size: Index) -> Loan | None:
        return self._plain().lend(start, size)

    def unpack(self, scratch: Scratch) -> None:
        self.stream.unpacked(scratch)

    @property
    def packed_bytes(self) -> int:
        return 0 if self.stream.copy else self.stream.member.file_size

    def check(self) -> None:
        self.stream.file.check()

    def identity(self) -> Hashable:
        return self.name, self.stream.file.stamp


def read_contents(file: File, options: Options) -> Contents:
    listed = zips.directory(file)
    members = {name.removesuffix(".npy"): member for name, member in listed.items() if name.endswith(".npy")}
    others = [name for name in listed if not name.endswith(".npy")]
    if others and not members:
        from outsize.storage.formats.zarr import reader, zipped

        if (store := zipped.in_archive(file)) and (contents := reader.read_contents(store, options)):
            return contents
        raise StorageError(
            f"{file.path} is a zip archive without .npy files or a Zarr store. Unpack it, or if it is a "
            "PyTorch checkpoint (a pickle, which is never loaded), convert it to safetensors."
        )
    metadata = _as_sparse(file, members)
    if metadata and options.key != "format":
        del members["format"]
    if options.key in members:
        members = {options.key: members[options.key]}
    arrays = {}
    for key, member in members.items():
        try:
            arrays.update(_list_member(file, key, member))
        except LeftOut as error:
            arrays[key] = functools.partial(refuse, error)
    for key in others:
        refusal = LeftOut(f"{describe(file.path, key)} is not an .npy file. Read it with zipfile.")
        arrays.setdefault(key, functools.partial(refuse, refusal))
    return Contents(arrays, metadata)


def _as_sparse(file: File, members: dict[str, zipfile.ZipInfo]) -> dict[str, str]:
    """Return the metadata of a matrix that SciPy saved."""
    if not {"format", "shape", "data"} <= members.keys() or any(
        members[key].file_size > CELL for key in ("format", "shape")
    ):
        return {}

    def load(key: str) -> np.ndarray:
        with zips.opened(file, members[key], describe(file.path, key)) as stream:
            return np.lib.format.read_array(stream)

    try:
        return sparse.described({"": (cf.text(load("format")), load("shape"))})
    except StorageError:  # another program's members of those names, perhaps pickled
        return {}


def _list_member(file: File, key: str, member: zipfile.ZipInfo) -> dict[Any, Any]:
    name = describe(file.path, key)
    start = zips.data_start(file, member, name)
    stream = _Deflated(file, start, member, name) if member.compress_type else None
    whole = npy.parse_header(stream.peek if stream else lambda at, count: file.read(start + at, count), name)
    size = whole.offset + whole.dtype.itemsize * math.prod(whole.shape)
    if size != member.file_size or not (stream or size == member.compress_size):
        raise damaged(name, f"its header describes {size} bytes, and it has {member.file_size}")

    def open_field(key: str | None, at: Placement) -> Source:
        if stream and size > CELL:
            return _Unpacked(stream, at, describe(file.path, key))
        if stream:
            return StreamSource(file, at, stream, describe(file.path, key))
        return npy.open_array(file, replace(at, offset=start + at.offset), describe(file.path, key))

    return {inner: functools.partial(open_field, inner, at) for inner, at in npy.fields(whole, key)}
