"""Where the documents and chunks of a Zarr hierarchy are kept."""

import abc
import contextlib
import functools
import hashlib
import importlib
import json
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from outsize.storage.contents import MAX_JSON, damaged, optional
from outsize.storage.files import PARTIAL, changed, reading, stamp
from outsize.system.files import change_time

_MOST_REQUESTS = 256  # each read limits its own, by the memory that it has


def tensorstore() -> Any:
    return optional("tensorstore", "Zarr", "tensorstore zarr")


def brief(error: Exception) -> str:
    """A TensorStore error without the specs and source locations that follow its message."""
    return re.split(r" \[(?:source locations|\w+)=", str(error), maxsplit=1)[0]


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


class Store(abc.ABC):
    """Keys are paths from its root, with "/" between the parts."""

    @abc.abstractmethod
    def child(self, key: str) -> "Store": ...

    @abc.abstractmethod
    def get(self, key: str) -> bytes | None: ...

    @abc.abstractmethod
    def put(self, key: str, value: bytes) -> None: ...

    @abc.abstractmethod
    def spec(self) -> dict[str, Any] | None:
        """The store as TensorStore names it, if that is to read it."""

    @abc.abstractmethod
    def wait(self, begin: Callable[[Any], Any], nbytes: int = 0) -> Any:
        """The result of the future that ``begin`` makes in a TensorStore context."""

    @abc.abstractmethod
    def version(self, keys: Iterable[str]) -> str:
        """Text that changes whenever one of the keys does."""

    def document(self, key: str) -> bytes | None:
        return self.get(key)

    def folders(self) -> list[str]:
        """What may be groups or arrays directly inside, if that can be told cheaply."""
        return []

    def check_unchanged(self, keys: Iterable[str], since: int, absent: Container[str]) -> None:  # noqa: B027
        """Raise if a key was written or deleted after a time, if that can be told cheaply."""


@functools.cache
def shared_context() -> Any:
    # Nothing is cached. Outputs are synced when they are published, all at once.
    limits = {
        f"{service}_request_concurrency": {"limit": _MOST_REQUESTS} for service in ("http", "s3", "gcs")
    }
    return tensorstore().Context({"cache_pool": {"total_bytes_limit": 0}, "file_io_sync": False, **limits})


class _Times(NamedTuple):
    modified: int
    changed: int


@dataclass(frozen=True)
class Folder(Store):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def child(self, key: str) -> "Folder":
        return Folder(self.path / key)

    def get(self, key: str) -> bytes | None:
        with reading(self.path / key), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (self.path / key).read_bytes()
        return None

    def document(self, key: str) -> bytes | None:
        if (status := self._status(key)) and status.st_size > MAX_JSON:
            raise damaged(self.path / key, f"it has {status.st_size} bytes, and the limit is {MAX_JSON}")
        return self.get(key)

    def put(self, key: str, value: bytes) -> None:
        (self.path / key).parent.mkdir(parents=True, exist_ok=True)
        with open(self.path / key, "xb") as stream:  # two keys may be one file, if case is ignored
            stream.write(value)

    def folders(self) -> list[str]:
        with reading(self.path), os.scandir(self.path) as entries:
            return sorted(
                entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(PARTIAL)
            )

    def spec(self) -> dict[str, Any]:
        return {"driver": "file", "path": f"{self.path}/"}

    def wait(self, begin: Callable[[Any], Any], nbytes: int = 0) -> Any:
        return begin(shared_context()).result()

    def version(self, keys: Iterable[str]) -> str:
        hashed = hashlib.sha256()
        for key in keys:
            hashed.update(repr((status := self._status(key)) and stamp(status)).encode())
        return hashed.hexdigest()

    def change_times(self, keys: Iterable[str]) -> Iterator[int | None]:
        return (times and times.changed for times in map(self._times, keys))

    def check_unchanged(self, keys: Iterable[str], since: int, absent: Container[str]) -> None:
        """Times stand in for a list of every chunk. The keys in ``absent`` are known to have been so."""
        for key in keys:
            times = self._times(key)
            if times.changed <= since if times else key in absent:
                continue
            # A file that was moved in keeps its old time, and one that is gone has none: ask the folder.
            folder = next(filter(None, (self._times(str(parent)) for parent in Path(key).parents)), None)
            if folder is None:
                raise changed(self.path, "deleted")
            if min(folder) > since or (times and min(times) > since):
                raise changed(
                    self.path / key, "changed" if times else "deleted, or a file beside it changed,"
                )

    def _times(self, key: str) -> _Times | None:
        status = self._status(key)
        return status and _Times(status.st_mtime_ns, change_time(f"{self.path}/{key}", status))

    def _status(self, key: str) -> os.stat_result | None:
        try:
            return os.stat(f"{self.path}/{key}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            with reading(self.path / key):
                raise


def __getattr__(name: str) -> type:
    if name == "Remote":  # its place in the pickles of 0.1.0
        return importlib.import_module(f"{__package__}.remote").Remote
    raise AttributeError(name)


@functools.lru_cache(64)
def open_array(spec: str, context: Any) -> Any:
    """A TensorStore from a spec in JSON that holds its metadata. This does no I/O."""
    return tensorstore().open(json.loads(spec), context=context, open=True, assume_metadata=True).result()


def chunk_key(metadata: dict[str, Any], index: Iterable[int]) -> str:
    numbers = [str(i) for i in index]
    if metadata["zarr_format"] == 2:
        return (metadata.get("dimension_separator") or ".").join(numbers) or "0"
    encoding = metadata["chunk_key_encoding"]
    encoding = {"name": encoding} if isinstance(encoding, str) else encoding
    separator = encoding.get("configuration", {}).get("separator")
    if encoding["name"] == "v2":
        return (separator or ".").join(numbers) or "0"
    return (separator or "/").join(["c", *numbers])
