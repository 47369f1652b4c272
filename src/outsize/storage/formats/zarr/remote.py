"""Stores behind a URL."""

import abc
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import quote

from outsize.errors import StorageError
from outsize.storage.formats.zarr.stores import Store, brief, join, shared_context, tensorstore
from outsize.storage.remote import filesystems
from outsize.storage.remote.address import Address
from outsize.storage.remote.requests import overlapped

PATIENCE = 15.0  # the seconds to wait for a first reply, besides one for each MiB; each retry doubles it

FAILURES = (ValueError, OSError, NotImplementedError)  # what TensorStore makes of HTTP's codes

_ATTEMPTS = 4
_LISTING = 600 * 2**20  # a listing gets as long as this many bytes would
_RETRIES = {"max_retries": 7, "initial_delay": "100ms", "max_delay": "8s"}
_NO_SUCH_KEY = "outsize-absent-key"


def store_at(address: Address) -> "Hosted":
    return (Remote if address.suits_tensorstore else Mounted)(address.url, address.options)


def is_refusal(error: Exception) -> bool:
    return "PERMISSION_DENIED" in str(error)


@dataclass(frozen=True)
class Hosted(Store):
    url: str = field(repr=False)  # without a final slash
    options: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)  # None in old pickles

    @property
    def address(self) -> Address:
        return Address.of(self.url, None) if self.options is None else Address(self.url, self.options)

    def __str__(self) -> str:
        return str(self.address)

    def child(self, key: str) -> Self:
        if not self.address.is_http:  # where "?" is a character like any other
            return replace(self, url=join(self.url, key))
        base, mark, query = self.url.partition("?")
        return replace(self, url=join(base, quote(key)) + mark + query)

    @abc.abstractmethod
    def keys(self) -> list[str]:
        """List all that is inside, at any depth."""

    @abc.abstractmethod
    def clear(self) -> None: ...

    @abc.abstractmethod
    def _generation(self, key: str) -> object: ...

    def version(self, keys: Iterable[str]) -> str:
        hashed, remaining = hashlib.sha256(), iter(keys)
        while batch := list(itertools.islice(remaining, 256)):
            hashed.update(repr(overlapped(self._generation, batch)).encode())
        return hashed.hexdigest()

    def require_access(self) -> None:
        """Raise if what seems absent may have been refused."""


class Remote(Hosted):
    """A store that TensorStore reaches."""

    def spec(self) -> dict[str, Any]:
        address = self.address
        if address.is_http:
            base, mark, query = self.url.partition("?")
            return {"driver": "http", "base_url": f"{base}/{mark}{query}", "http_request_retries": _RETRIES}
        bucket, _, prefix = self.url.partition("://")[2].partition("/")
        spec: dict[str, Any] = {"bucket": bucket, "path": prefix and f"{prefix}/"}
        if address.scheme == "gs":
            return {"driver": "gcs", **spec, "gcs_request_retries": _RETRIES}
        if endpoint := address.options.get("endpoint_url"):
            spec["endpoint"] = endpoint.rstrip("/")
        if region := address.options.get("region_name"):
            spec["aws_region"] = region
        if address.options.get("anon"):
            spec["aws_credentials"] = {"type": "anonymous"}
        elif profile := address.options.get("profile"):
            spec["aws_credentials"] = {"type": "profile", "profile": profile}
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
        except FAILURES as error:
            raise self.address.failure(brief(error)) from None

    @functools.cached_property
    def hides_absence(self) -> bool:
        """Whether the server refuses a key that is not there, as a bucket does that may not be listed."""
        try:
            self.require_access()
        except StorageError as error:
            return is_refusal(error)
        return False

    def require_access(self) -> None:
        self.request(lambda store: store.read(_NO_SUCH_KEY))

    def _read(self, key: str) -> Any:
        try:
            return self.request(lambda store: store.read(key))
        except StorageError as error:
            if is_refusal(error) and self.hides_absence:
                return None
            raise

    def document(self, key: str) -> bytes | None:
        reply = self._read(key)
        return reply.value if reply is not None and reply.state == "value" else None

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

    def _generation(self, key: str) -> object:
        try:
            reply = self.request(lambda store: store.read(key, byte_range=slice(0, 0)))
        except StorageError:  # that was a HEAD, which some servers lack
            reply = self._read(key)
        return None if reply is None else reply.stamp.generation


@functools.lru_cache(16)
def _open_store(spec: str, context: Any) -> Any:
    return tensorstore().KvStore.open(json.loads(spec), context=context).result()


class Mounted(Hosted):
    """A store that only fsspec reaches. TensorStore codes its chunks in memory."""

    def spec(self) -> dict[str, Any]:
        return {"driver": "memory"}

    def wait(self, begin: Callable[[Any], Any], nbytes: int = 0) -> Any:
        raise AssertionError("TensorStore cannot reach this store")

    def staged(self, spec: str, keys: Iterable[str]) -> Any:
        """Return the array of a TensorStore spec, in memory and with just these chunks."""
        array = tensorstore().open(json.loads(spec), open=True, assume_metadata=True).result()
        for key in keys:
            if (data := self.get(key)) is not None:
                array.kvstore[key] = data
        return array

    def get(self, key: str) -> bytes | None:
        try:
            return filesystems.request(self.child(key).address, lambda system, path: system.cat_file(path))
        except FileNotFoundError:
            return None

    def put(self, key: str, value: bytes) -> None:
        try:
            filesystems.request(self.child(key).address, lambda system, path: system.pipe_file(path, value))
        except FileNotFoundError:
            raise self.address.failure("there is no such bucket or folder") from None

    def keys(self) -> list[str]:
        def find(system: Any, path: str) -> list[str]:
            return [name.removeprefix(f"{path}/") for name in system.find(path)]

        return filesystems.request(self.address, find)

    def clear(self) -> None:
        def remove(key: str) -> None:
            filesystems.request(self.child(key).address, lambda system, path: system.rm_file(path))

        keys = self.keys()
        overlapped(remove, [key for key in keys if key == "zarr.json"])
        overlapped(remove, [key for key in keys if key != "zarr.json"])

    def _generation(self, key: str) -> object:
        return filesystems.version_of(self.child(key).address)
