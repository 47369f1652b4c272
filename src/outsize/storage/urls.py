"""Telling addresses from paths."""

import re
from urllib.parse import unquote


def is_url(source: object) -> bool:
    return isinstance(source, str) and re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", source) is not None


def is_remote(source: object) -> bool:
    return is_url(source) and not str(source).startswith("file://")


def local_name(name: str) -> str:
    """Return the path that a ``file://`` URL stands for. Any other text is returned as it is."""
    if not name.startswith("file://"):
        return name
    return unquote(re.sub("^file://(localhost(?=/))?", "", name), errors="surrogateescape")


def without_query(url: str) -> str:
    """The address for messages, since a query may hold a secret."""
    return url.partition("?")[0]
