"""Opening and saving arrays."""

from typing import Any

import jax

from outsize.disk.array import DiskArray
from outsize.storage import open_source


def open(source: Any, key: str | None = None, **options: Any) -> Any:
    return jax.tree.map(DiskArray, open_source(source, key, **options))
