"""Files and listings by URL, through fsspec."""

import functools
import io
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from outsize.errors import StorageError
from outsize.storage.contents import optional
from outsize.storage.files import changed
from outsize.storage.remote.address import Address

T = TypeVar("T")

_PAUSES = (0.1, 0.4, 1.6, 6.4)  # seconds before each retry
_BUSY = (408, 429, 500, 502, 503, 504)
_VERSIONS = ("size", "ETag", "etag", "generation", "Last-Modified", "mtime")
_BLOCK = 64 * 1024  # headers are fetched in such blocks, and the latest are kept


def request(address: Address, ask: Callable[[Any, str], T]) -> T:
    """Return ``ask`` of the file system and the path. An absent file is a FileNotFoundError."""
    fsspec = optional("fsspec", "This URL", "'outsize[remote]'")
    options = dict(address.options)
    if region := options.pop("region_name", None):
        options["client_kwargs"] = {**options.get("client_kwargs", {}), "region_name": region}
    try:
        system, path = fsspec.url_to_fs(address.url, **{"use_listings_cache": False} | options)
    except ImportError as error:
        raise StorageError(f"{address} needs another package: {error}.") from None
    except (ValueError, TypeError) as error:
        raise StorageError(
            f"Cannot reach {address}: {address.scrubbed(error)}. Check its scheme and the options."
        ) from None
    pauses = iter(_PAUSES if address.is_http else ())  # the clients of object stores retry by themselves
    while True:
        try:
            return ask(system, path)
        except Exception as error:  # each service has its own
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            status = getattr(cause or error, "status", None)
            if isinstance(error, FileNotFoundError) and (status == 404 or not (address.is_http and cause)):
                raise FileNotFoundError(str(address)) from None
            is_passing = status in _BUSY if status else not isinstance(error, ValueError | TypeError)
            if not (is_passing and (pause := next(pauses, None))):
                raise address.failure(cause or error) from None
        time.sleep(pause)


def version_of(address: Address) -> tuple[Any, ...] | None:
    """Return a file's size, and then what else changes with its contents. None if there is no such file."""
    try:
        facts = request(address, lambda system, path: system.info(path))
    except FileNotFoundError:
        return None
    return tuple(map(facts.get, _VERSIONS)) if facts["type"] == "file" else None


def matches(pattern: Address) -> list[str]:
    def find(system: Any, path: str) -> list[str]:
        return sorted({system.unstrip_protocol(name).rstrip("/") for name in system.glob(path)})

    if names := request(pattern, find):
        return names
    raise StorageError(f"Nothing matches {pattern}. Check the pattern, and that the server gives listings.")


@dataclass(frozen=True)
class RemoteFile:
    """A file that is read by ranges. A change after it was opened is an error."""

    address: Address
    size: int
    stamp: tuple[Any, ...]
    opening: str = field(default_factory=secrets.token_hex)  # a stamp may be too coarse to key a cache by

    @classmethod
    def snapshot(cls, address: Address) -> "RemoteFile | None":
        if (version := version_of(address)) is None:
            return None
        if version[0] is None:
            raise StorageError(f"The server of {address} does not tell its size. Download the file first.")
        return cls(address, version[0], version)

    @property
    def path(self) -> str:
        return str(self.address)

    def fetch(self, offset: int, length: int) -> bytes:
        """Return a range in one request."""

        def read(system: Any, path: str) -> bytes | None:
            with system.open(path, size=self.size, cache_type="none") as stream:
                stream.seek(offset)
                try:
                    return stream.read(length)
                except ValueError:
                    return None

        try:
            data = request(self.address, read) if length else b""
        except FileNotFoundError:
            raise changed(self.path, "deleted") from None
        if data is None or len(data) != length:
            self.check()
            raise StorageError(f"The server of {self.path} does not send parts of a file. Download it first.")
        return data

    def read(self, offset: int, length: int) -> bytes:
        """Return up to ``length`` bytes of a header."""
        end = min(offset + length, self.size)
        if end - offset > _BLOCK:
            return self.fetch(offset, end - offset)
        first = offset - offset % _BLOCK
        blocks = b"".join(_block(self, start) for start in range(first, end, _BLOCK))
        return blocks[offset - first : max(end - first, 0)]

    def check(self) -> None:
        if (version := version_of(self.address)) != self.stamp:
            raise changed(self.path, "changed" if version else "deleted")


@functools.lru_cache(64)
def _block(file: RemoteFile, offset: int) -> bytes:
    return file.fetch(offset, min(_BLOCK, file.size - offset))


class RemoteStream(io.RawIOBase):
    """A remote file for a library that seeks and reads. Ranges in ``fetched`` cost it no request."""

    def __init__(self, file: RemoteFile) -> None:
        self.file, self.position, self.fetched = file, 0, dict[int, memoryview]()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        memory, data = memoryview(buffer).cast("B"), self.fetched.get(self.position, b"")
        if len(data) < len(memory):
            data = self.file.read(self.position, len(memory))
        count = min(len(data), len(memory))
        memory[:count] = data[:count]
        self.position += count
        return count
