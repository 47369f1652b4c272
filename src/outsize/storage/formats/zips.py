"""The members of a zip archive, which any thread or process can read by their offsets."""

import contextlib
import functools
import struct
import zipfile
from collections.abc import Iterator

from outsize.storage.contents import LeftOut, damaged, parsing
from outsize.storage.files import File
from outsize.storage.formats import ZIP_MEMBER


@functools.lru_cache(maxsize=4)
def directory(file: File) -> dict[str, zipfile.ZipInfo]:
    """Return the files by name, without the resource forks that macOS adds. Of two, the later holds."""
    with parsing(file.path), zipfile.ZipFile(file.path) as archive:
        return {
            m.filename: m
            for m in archive.infolist()
            if not (m.is_dir() or m.filename.startswith("__MACOSX/"))
        }


def data_start(file: File, member: zipfile.ZipInfo, name: str) -> int:
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise LeftOut(f"{name} is encrypted, or compressed by other means than deflate. Unzip it first.")
    local = file.read(member.header_offset, 30) if 0 <= member.header_offset < file.size else b""
    if len(local) < 30 or not local.startswith(ZIP_MEMBER):
        raise damaged(name, "it is not where the archive's directory says")
    return member.header_offset + 30 + sum(struct.unpack("<HH", local[26:]))


@contextlib.contextmanager
def opened(file: File, member: zipfile.ZipInfo, name: str) -> Iterator[zipfile.ZipExtFile]:
    file.check()
    with parsing(name), open(file.path, "rb") as archive:
        archive.seek(data_start(file, member, name))  # `ZipFile.open` would list every member again
        yield zipfile.ZipExtFile(archive, "r", member)
    file.check()
