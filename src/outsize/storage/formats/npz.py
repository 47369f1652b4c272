"""NumPy's .npz format: .npy files in a zip archive, stored or deflated."""

import copy
import functools
import math
import struct
import threading
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

from outsize.errors import StorageError
from outsize.storage.base import Source
from outsize.storage.chunked import CELL, StreamSource
from outsize.storage.contents import (
    Contents,
    LeftOut,
    NotNumeric,
    Options,
    damaged,
    describe,
    parsing,
    refuse,
)
from outsize.storage.files import File
from outsize.storage.formats import ZIP_MEMBER, npy
from outsize.storage.raw import Placement

_INPUT = 32 * 1024
_LANDMARKS = 16  # at most, of 40 to 70 KiB each
_MIN_SPACING = 32 * 1024 * 1024
_RECENT = 4

_thread = threading.local()  # `recent`: where this thread stopped in the last few streams that it read


@dataclass
class _Cursor:
    consumed: int = 0
    position: int = 0
    state: Any = field(default_factory=lambda: zlib.decompressobj(-zlib.MAX_WBITS))

    def copy(self) -> "_Cursor":
        return _Cursor(self.consumed, self.position, copy.copy(self.state))


class _Deflated:
    """Ranges of a deflated member, each inflated from the nearest earlier point whose state was kept."""

    def __init__(self, file: File, start: int, member: zipfile.ZipInfo, name: str) -> None:
        self.file, self.start, self.member, self.name = file, start, member, name
        self._landmarks: list[_Cursor] | None = None
        self._surveying = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Deflated, (self.file, self.start, self.member, self.name)

    def __call__(self, offset: int, length: int) -> bytes:
        with self._surveying:
            if self._landmarks is None:
                self._landmarks = self._survey()
        recent, key = vars(_thread).setdefault("recent", {}), (self.file, self.start)
        behind = [at for at in (recent.pop(key, _Cursor()), *self._landmarks) if at.position <= offset]
        cursor = max(behind, key=lambda at: at.position, default=_Cursor()).copy()
        data = self._read(cursor, offset, length)
        if cursor.position < self.member.file_size:
            recent[key] = cursor
        if len(recent) > _RECENT:
            del recent[next(iter(recent))]
        return data

    def peek(self, offset: int, length: int) -> bytes:
        """Some of the first bytes, before the checksum is known to be right."""
        return self._read(_Cursor(), offset, max(0, min(length, self.member.file_size - offset)))

    def _survey(self) -> list[_Cursor]:
        """Inflate everything once: the only checksum is of the whole, and no value may precede it."""
        size, cursor, checksum = self.member.file_size, _Cursor(), 0
        spacing, landmarks = max(_MIN_SPACING, size // _LANDMARKS), list[_Cursor]()
        while cursor.position < size:
            if cursor.position >= (len(landmarks) + 1) * spacing:
                landmarks.append(cursor.copy())
            checksum = zlib.crc32(self._inflate(cursor, size - cursor.position), checksum)
        if checksum != self.member.CRC:
            raise damaged(self.name, "its checksum is wrong")
        return landmarks

    def _read(self, cursor: _Cursor, offset: int, length: int) -> bytes:
        while cursor.position < offset:
            self._inflate(cursor, offset - cursor.position)
        parts = []
        while cursor.position < offset + length:
            parts.append(self._inflate(cursor, offset + length - cursor.position))
        return b"".join(parts)

    def _inflate(self, cursor: _Cursor, limit: int) -> bytes:
        data = self.file.read(
            self.start + cursor.consumed, min(_INPUT, self.member.compress_size - cursor.consumed)
        )
        with parsing(self.name):
            output: bytes = cursor.state.decompress(data, min(limit, CELL))
        if not output and (cursor.state.eof or not data):
            raise damaged(self.name, "its data ends early")
        cursor.consumed += len(data) - len(cursor.state.unconsumed_tail)
        cursor.position += len(output)
        return output


def read_contents(file: File, options: Options) -> Contents:
    with parsing(file.path), zipfile.ZipFile(file.path) as archive:
        members = {
            m.filename.removesuffix(".npy"): m for m in archive.infolist() if m.filename.endswith(".npy")
        }
        others = [name for name in archive.namelist() if not name.endswith((".npy", "/"))]
        if archive.infolist() and not members:
            raise StorageError(
                f"{file.path} is a zip archive without .npy files. Unpack it, or if it is a PyTorch "
                "checkpoint (a pickle, which is never loaded), convert it to safetensors."
            )
    if options.key in members:
        members = {options.key: members[options.key]}
    arrays = {}
    for key, member in members.items():
        try:
            arrays.update(_list_member(file, key, member))
        except NotNumeric as error:
            arrays[key] = functools.partial(refuse, error)
    for key in others:
        refusal = LeftOut(f"{describe(file.path, key)} is not an .npy file. Read it with zipfile.")
        arrays.setdefault(key, functools.partial(refuse, refusal))
    return Contents(arrays)


def _list_member(file: File, key: str, member: zipfile.ZipInfo) -> dict[Any, Any]:
    name = describe(file.path, key)
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise StorageError(f"{name} is encrypted, or compressed by other means than deflate. Unzip it first.")
    local = file.read(member.header_offset, 30) if 0 <= member.header_offset < file.size else b""
    if len(local) < 30 or not local.startswith(ZIP_MEMBER):
        raise damaged(name, "it is not where the archive's directory says")
    start = member.header_offset + 30 + sum(struct.unpack("<HH", local[26:]))

    stream = _Deflated(file, start, member, name) if member.compress_type else None
    whole = npy.parse_header(stream.peek if stream else lambda at, count: file.read(start + at, count), name)
    size = whole.offset + whole.dtype.itemsize * math.prod(whole.shape)
    if size != member.file_size or not (stream or size == member.compress_size):
        raise damaged(name, f"its header describes {size} bytes, and it has {member.file_size}")

    def open_field(key: str | None, at: Placement) -> Source:
        if stream:
            return StreamSource(file, at, stream, describe(file.path, key))
        return npy.open_array(file, replace(at, offset=start + at.offset), describe(file.path, key))

    return {inner: functools.partial(open_field, inner, at) for inner, at in npy.fields(whole, key)}
