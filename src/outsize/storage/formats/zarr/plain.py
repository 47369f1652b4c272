"""Large local chunks with the usual codecs, coded between their files and the caller's own buffer.

A library would hold a chunk three times over: as stored, as decoded, and on its way out. Zstandard is a
stream, so only its window is held here, and more threads fit in a budget.
"""

import contextlib
import io
import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import zstandard

from outsize.storage import boxes
from outsize.storage.base import Index
from outsize.storage.boxes import Shape
from outsize.storage.chunked import CELL
from outsize.storage.formats.zarr.stores import chunk_key

Deliver = Callable[[Shape, np.ndarray], None]  # takes the start of a piece in its array, and its values

_WINDOWS = {2: 2**20, 8: 2**21, 16: 2**22, 19: 2**23}  # the largest window of each level of Zstandard
_COMPRESSOR = 2**21  # its tables, at a low level


@dataclass(frozen=True)
class PlainChunks:
    """The chunks of one array: each a file of its elements in C order, perhaps compressed."""

    folder: Path
    metadata: dict[str, Any]
    chunks: Shape
    dtype: np.dtype
    codec: str | None
    options: dict[str, Any]

    @classmethod
    def of(
        cls, folder: Path, metadata: dict[str, Any], chunks: Shape, dtype: np.dtype
    ) -> "PlainChunks | None":
        """Return None for chunks that are small, or are coded in any other way."""
        if metadata["zarr_format"] == 2:
            options = metadata.get("compressor") or {}
            codec, is_plain = options.get("id"), metadata["order"] == "C" and not metadata.get("filters")
        else:
            codecs: list[Any] = [{"name": c} if isinstance(c, str) else c for c in metadata["codecs"]]
            first, *rest = codecs
            codec, options = (rest[0]["name"], rest[0].get("configuration", {})) if rest else (None, {})
            is_little = first.get("configuration", {}).get("endian", "little") == "little"
            is_plain = first["name"] == "bytes" and is_little and len(rest) < 2
        is_known = codec is None or (codec == "zstd" and options.get("level", 0) <= max(_WINDOWS))
        is_known |= codec == "blosc" and find_spec("numcodecs") is not None
        is_usual = dtype.isnative and dtype.kind in "iufc" and not boxes.is_extension(dtype)
        if not (is_plain and is_known and is_usual and boxes.count_bytes(chunks, dtype) >= CELL):
            return None
        return cls(folder, metadata, chunks, dtype, codec, options)

    @property
    def nbytes(self) -> int:
        return boxes.count_bytes(self.chunks, self.dtype)

    @property
    def workspace(self) -> int:
        if self.codec == "blosc":
            return 2 * self.nbytes
        window = next(size for level, size in _WINDOWS.items() if (self.options.get("level") or 3) <= level)
        return min(2 * CELL + min(window, self.nbytes) if self.codec else CELL, 3 * self.nbytes)

    def _path(self, start: Index) -> Path:
        return self.folder / chunk_key(self.metadata, [at // n for at, n in zip(start, self.chunks)])

    def read(self, start: Index, size: Index, out: np.ndarray | None, deliver: Deliver) -> bool:
        """Decode a box of one chunk into ``out`` if it can be, or else piece by piece. False if it is absent.

        A chunk that is damaged raises a ValueError.
        """
        inside = [at % n for at, n in zip(start, self.chunks)]
        is_run = tuple(size[1:]) == self.chunks[1:]
        if out is not None and not (is_run and out.dtype == self.dtype and out.flags.c_contiguous):
            out = None
        try:
            file = open(self._path(start), "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            return False
        with file:
            if self.codec == "blosc":
                whole = out if out is not None and out.nbytes == self.nbytes else None
                values = self._unblosc(file.read(), whole)
                if whole is None:
                    deliver(tuple(start), values[boxes.slices(inside, size)])
                return True
            with self._stream(file) as stream:
                strides = boxes.c_strides(self.chunks, self.dtype.itemsize)
                if out is not None:
                    _fill(stream, boxes.dot(inside, strides), out)
                    return True
                cell = boxes.fit(self.chunks, CELL // self.dtype.itemsize)
                buffer = np.empty(cell, self.dtype)
                for corner, place in boxes.cut(inside, size, cell):
                    first = [at // n * n for at, n in zip(corner, cell)]
                    piece = buffer[tuple(slice(n - at) for n, at in zip(self.chunks, first))]
                    _fill(stream, boxes.dot(first, strides), piece)
                    wanted = piece[boxes.slices(np.subtract(corner, first).tolist(), boxes.size_of(place))]
                    deliver(tuple(at + part.start for at, part in zip(start, place[:-1])), wanted)
        return True

    @contextlib.contextmanager
    def _stream(self, file: io.FileIO) -> Iterator[Any]:
        if self.codec is None:
            length = os.fstat(file.fileno()).st_size
            yield file
        else:
            try:
                stream = zstandard.ZstdDecompressor().stream_reader(file, CELL // 2, read_across_frames=True)
                yield stream
                length = stream.seek(self.nbytes + 1)  # the checksum comes last
            except zstandard.ZstdError as error:
                raise ValueError(error) from error
        if length != self.nbytes:
            raise ValueError(f"it does not hold {self.nbytes} bytes")

    def _unblosc(self, data: bytes, out: np.ndarray | None) -> np.ndarray:
        from numcodecs import blosc

        sizes = np.frombuffer(data[:16].ljust(16), "<u4")  # the library trusts its header
        if (sizes[1], sizes[3]) != (self.nbytes, len(data)):
            raise ValueError("its header does not match its size")
        out = np.empty(self.chunks, self.dtype) if out is None else out
        try:
            blosc.decompress(data, out)
        except RuntimeError as error:
            raise ValueError(error) from error
        return out

    @property
    def workspace_to_write(self) -> int | None:
        """None if a library is to write them."""
        is_light = self.codec is None or (self.codec == "zstd" and self.options.get("level", 0) <= 3)
        return min(self.workspace + _COMPRESSOR, 3 * self.nbytes) if is_light else None

    def write(self, start: Index, values: np.ndarray, fill: object) -> None:
        """Replace a chunk in one step. One at the edge of its array is filled up."""
        path = self._path(start)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")
        try:
            with open(draft, "xb") as file, self._writer(file) as stream:
                if values.shape == self.chunks and values.flags.c_contiguous:
                    stream.write(values.reshape(-1).view(np.uint8))
                else:
                    for _, place in boxes.tiles(self.chunks, boxes.fit(self.chunks, CELL // values.itemsize)):
                        piece, given = np.full(boxes.size_of(place), fill, self.dtype), values[place]
                        piece[tuple(map(slice, given.shape))] = given
                        stream.write(piece.reshape(-1).view(np.uint8))
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)

    def _writer(self, file: BinaryIO) -> contextlib.AbstractContextManager[Any]:
        if self.codec is None:
            return contextlib.nullcontext(file)
        level, has_checksum = self.options.get("level") or 3, bool(self.options.get("checksum"))
        return zstandard.ZstdCompressor(level, write_checksum=has_checksum).stream_writer(file, self.nbytes)


def _fill(stream: Any, offset: int, out: np.ndarray) -> None:
    stream.seek(offset)
    memory = out.reshape(-1).view(np.uint8).data
    while memory:
        if not (count := stream.readinto(memory)):
            raise ValueError("it ends early")
        memory = memory[count:]
