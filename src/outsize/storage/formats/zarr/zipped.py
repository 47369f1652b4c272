"""A Zarr store in a zip archive."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from outsize.errors import StorageError
from outsize.storage.files import File
from outsize.storage.formats import zips
from outsize.storage.formats.zarr import DOCUMENTS
from outsize.storage.formats.zarr.stores import Store, join


def in_archive(file: File) -> "Zipped | None":
    """Return the store, which is in a folder if one was zipped by hand."""
    roots = [name.rpartition("/")[0] for name in _documents(file)]
    return Zipped(file, min(roots, key=len)) if roots else None


@functools.lru_cache(maxsize=4)
def _documents(file: File) -> list[str]:
    return [name for name in zips.directory(file) if name.rpartition("/")[2] in DOCUMENTS]


@dataclass(frozen=True)
class Zipped(Store):
    file: File
    prefix: str

    def __str__(self) -> str:
        return join(str(self.file.path), self.prefix)

    def child(self, key: str) -> "Zipped":
        return Zipped(self.file, join(self.prefix, key))

    def get(self, key: str) -> bytes | None:
        if member := zips.directory(self.file).get(join(self.prefix, key)):
            with zips.opened(self.file, member, str(self.child(key))) as stream:
                return stream.read()
        return None

    def folders(self) -> list[str]:
        groups = (name.rpartition("/")[0].rpartition("/") for name in _documents(self.file))
        return sorted({name for parent, _, name in groups if name and parent == self.prefix})

    def put(self, key: str, value: bytes) -> None:
        raise StorageError(f"{self.file.path} is an archive, which is only read. Save to a .zarr folder.")

    def spec(self) -> None:
        """TensorStore would list the archive again for each read."""

    def wait(self, begin: Callable[[Any], Any], nbytes: int = 0) -> Any:
        raise AssertionError("TensorStore is never given an archive")

    def version(self, keys: Iterable[str]) -> str:
        self.file.check()
        return str(self.file.stamp)
