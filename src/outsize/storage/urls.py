"""Telling addresses from paths."""

import os
import re
from typing import Any

from outsize.system.files import path_of_url


def as_text(source: Any) -> Any:
    """Return the URL of a path object that holds one, as those of etils do, and anything else as it is."""
    return os.fspath(source) if isinstance(source, os.PathLike) and is_url(os.fspath(source)) else source


def is_url(source: object) -> bool:
    return isinstance(source, str) and re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", source) is not None


def is_remote(source: object) -> bool:
    return is_url(source) and not str(source).startswith("file://")


def local_name(name: str) -> str:
    """Return the path that a ``file://`` URL stands for. Any other text is returned as it is."""
    if not name.startswith("file://"):
        return name
    return path_of_url(re.sub("^file://(localhost(?=/))?", "", name))


def without_query(url: str) -> str:
    """The address for messages, since a query or a login may hold a secret."""
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", url.partition("?")[0])
