"""What an object would take with it to a worker."""

import io
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np


class Payload(NamedTuple):
    nbytes: float  # of its arrays; infinite if it cannot be pickled
    paths: list[Path]  # the files and folders that it refers to


def payload_of(value: object) -> Payload:
    """Found by pickling all but the arrays, so it holds for every kind of source and sink."""
    import cloudpickle

    sizes: list[int] = []
    paths: dict[Path, None] = {}

    class Inspector(cloudpickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if isinstance(part, np.ndarray | jax.Array):
                sizes.append(part.nbytes)
            elif isinstance(part, Path):
                paths[part] = None
            else:
                return None
            return 0

    try:
        Inspector(io.BytesIO()).dump(value)
    except Exception:  # each library refuses in its own way
        return Payload(np.inf, [])
    return Payload(sum(sizes), list(paths))
