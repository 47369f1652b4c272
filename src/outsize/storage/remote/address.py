"""A URL with the options that reach it."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from outsize.errors import StorageError
from outsize.storage.urls import without_query

_PLAIN = ("anon", "endpoint_url", "profile", "region_name")  # they hold no secret, and TensorStore has each


@dataclass(frozen=True)
class Address:
    """Its text is for messages, and leaves out whatever may be a secret.

    >>> str(Address.of("https://me:word@example.org/x.npy?token=1", {"headers": {"Key": "2"}}))
    'https://example.org/x.npy'
    """

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)

    @classmethod
    def of(cls, url: str, given: Mapping[str, Any] | None) -> "Address":
        """Take the endpoint from the environment now, since that may change, or differ on a worker."""
        options = dict(copy.deepcopy(checked(given)))
        if url.startswith("s3://"):
            client = dict(options.pop("client_kwargs", None) or {})
            endpoint = client.pop("endpoint_url", None) or options.get("endpoint_url")
            region = client.pop("region_name", None) or options.get("region_name")
            options["endpoint_url"] = endpoint or _setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
            if options["endpoint_url"]:
                region = region or _setting("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1"
            options |= {"region_name": region, "client_kwargs": client or None}
        return cls(url.rstrip("/"), {name: value for name, value in options.items() if value is not None})

    def __str__(self) -> str:
        return without_query(self.url) if self.is_http else re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", self.url)

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0]

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def is_pattern(self) -> bool:
        """Whether it is a glob. Only a star makes one, since names and queries have the other marks."""
        return "*" in str(self)

    @property
    def suits_tensorstore(self) -> bool:
        if self.scheme == "s3":
            return set(self.options) <= set(_PLAIN)
        return not self.options and (self.is_http or self.scheme == "gs")

    def failure(self, cause: object) -> StorageError:
        """Raise it ``from None``, since a library's own message may quote a secret."""
        advice = "Check the address and your credentials"
        if self.scheme == "s3" and not self.options.get("anon"):
            advice += ', or for a public bucket give storage_options={"anon": True}'
        return StorageError(f"A request to {self} failed: {self.scrubbed(cause).rstrip('.')}. {advice}.")

    def scrubbed(self, cause: object) -> str:
        text = re.sub(r"https?://[^\s'\"]+", lambda url: without_query(url[0]), str(cause) or repr(cause))
        for secret in _texts({k: v for k, v in self.options.items() if k not in _PLAIN}):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def checked(options: object) -> Mapping[str, Any]:
    if not isinstance(options, Mapping | None):
        raise StorageError(
            f'storage_options is a {type(options).__name__}. Give a dict, such as {{"anon": True}}.'
        )
    return options or {}


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(part)
