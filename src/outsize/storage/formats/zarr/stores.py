"""Where the documents and chunks of a Zarr hierarchy are kept."""

import abc
import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from outsize.errors import StorageError
from outsize.storage.contents import MAX_JSON, damaged, optional
from outsize.storage.files import PARTIAL, changed, reading, stamp
from outsize.storage.urls import without_query

PATIENCE = 15.0  # the seconds to wait for a first reply, besides one for each MiB; each retry doubles it

_ATTEMPTS = 4
_LISTING = 600 * 2**20  # a listing gets as long as this many bytes would
_RETRIES = {"max_retries": 7, "initial_delay": "100ms", "max_delay": "8s"}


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

    def check_unchanged(self, keys: Iterable[str], since: int) -> None:  # noqa: B027
        """Raise if a key was written or deleted after a time, if that can be told cheaply."""


@functools.cache
def shared_context() -> Any:
    # Nothing is cached. Outputs are synced when they are published, all at once.
    return tensorstore().Context({"cache_pool": {"total_bytes_limit": 0}, "file_io_sync": False})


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

    def last_change(self, keys: Iterable[str]) -> int:
        return max((status.st_ctime_ns for status in map(self._status, keys) if status), default=0)

    def check_unchanged(self, keys: Iterable[str], since: int) -> None:
        """Times stand in for a list of every chunk, which would be slow to make and large to keep."""
        for key in keys:
            status = self._status(key)
            if status and status.st_ctime_ns <= since:
                continue
            # A file that was moved in keeps its old time, and one that is gone has none: ask the folder.
            folder = next(filter(None, (self._status(str(parent)) for parent in Path(key).parents)), None)
            if folder is None:
                raise changed(self.path, "deleted")
            if any(s and min(s.st_mtime_ns, s.st_ctime_ns) > since for s in (status, folder)):
                raise changed(
                    self.path / key, "changed" if status else "deleted, or a file beside it changed,"
                )

    def _status(self, key: str) -> os.stat_result | None:
        try:
            return os.stat(f"{self.path}/{key}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            with reading(self.path / key):
                raise


@dataclass(frozen=True)
class Remote(Store):
    url: str  # without a final slash

    def __str__(self) -> str:
        return without_query(self.url) if self.is_http else self.url

    def child(self, key: str) -> "Remote":
        if not self.is_http:  # where "?" is a character like any other
            return Remote(join(self.url, key))
        base, mark, query = self.url.partition("?")
        return Remote(join(base, quote(key)) + mark + query)

    @property
    def is_http(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    def spec(self) -> dict[str, Any]:
        scheme, _, rest = self.url.partition("://")
        bucket, _, prefix = rest.partition("/")
        spec = {"bucket": bucket, "path": prefix and f"{prefix}/"}
        if self.is_http:
            base, mark, query = self.url.partition("?")
            return {"driver": "http", "base_url": f"{base}/{mark}{query}", "http_request_retries": _RETRIES}
        if scheme == "gs":
            return {"driver": "gcs", **spec, "gcs_request_retries": _RETRIES}
        if scheme != "s3":
            raise StorageError(f"{self} has an unknown scheme. Use a local path, s3://, gs:// or https://.")
        if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
            spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": region}
        return {"driver": "s3", **spec, "s3_request_retries": _RETRIES}

    def wait(self, begin: Callable[[Any], Any], nbytes: int = 0) -> Any:
        """TensorStore retries failed requests, but would wait for ever on a silent one."""
        for attempt in range(_ATTEMPTS):
            # In the same context, a retry would queue behind the request that hangs.
            future = begin(tensorstore().Context() if attempt else shared_context())
            try:
                return future.result(timeout=(PATIENCE + nbytes / 2**20) * 2**attempt)
            except TimeoutError:
                future.cancel()
        raise StorageError(f"{self} did not answer in {_ATTEMPTS} attempts. Check the network and try again.")

    def request(self, begin: Callable[[Any], Any], nbytes: int = 0) -> Any:
        """Like `wait`, for a function of the open key-value store."""
        try:
            return self.wait(lambda context: begin(_open_store(json.dumps(self.spec()), context)), nbytes)
        except (ValueError, OSError) as error:
            raise StorageError(
                f"A request to {self} failed: {brief(error)}. Check the address and your credentials."
            ) from error

    def get(self, key: str) -> bytes | None:
        reply = self.request(lambda store: store.read(key))
        return reply.value if reply.state == "value" else None

    def put(self, key: str, value: bytes) -> None:
        self.request(lambda store: store.write(key, value), len(value))

    def keys(self) -> list[str]:
        return [key.decode() for key in self.request(lambda store: store.list(), _LISTING)]

    def clear(self) -> None:
        self.request(lambda store: store.write("zarr.json", None))  # first, lest a part pass for the whole
        self.request(lambda store: store.delete_range(tensorstore().KvStore.KeyRange()), _LISTING)

    def version(self, keys: Iterable[str]) -> str:
        def generation(key: str) -> bytes:
            return self.request(lambda store: store.read(key, byte_range=slice(0, 0))).stamp.generation

        hashed, remaining = hashlib.sha256(), iter(keys)
        with ThreadPoolExecutor(16) as pool:
            while batch := list(itertools.islice(remaining, 256)):
                hashed.update(repr(list(pool.map(generation, batch))).encode())
        return hashed.hexdigest()


@functools.lru_cache(16)
def _open_store(spec: str, context: Any) -> Any:
    return tensorstore().KvStore.open(json.loads(spec), context=context).result()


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
