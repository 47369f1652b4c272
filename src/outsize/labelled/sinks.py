"""Writing into the variables that xarray has made in a file."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from outsize.engine import settings
from outsize.labelled.array import ChunkedArray
from outsize.labelled.expression import Shape, carrier
from outsize.storage import Layout, Sink, boxes
from outsize.storage.base import Index
from outsize.storage.chunked import plan_cells

_CHUNK_BYTES = 2**22
_CHUNKS_IN_BUDGET = 32


def chunks_for(x: ChunkedArray) -> Shape:
    """Return the chunks of a new Zarr array: as the user named them, and else whole rows of a few MiB."""
    room = max(1, min(_CHUNK_BYTES, settings.current().budget // _CHUNKS_IN_BUDGET) // x.dtype.itemsize)
    free = [1 if axis in x._hint else n for axis, n in enumerate(x.shape)]
    tile = boxes.fit(free, max(1, room // int(np.prod(list(x._hint.values())))))
    # Evened out, since a chunk at the edge is coded at full size.
    even = [-(-n // -(-n // step)) if n else 1 for n, step in zip(free, tile)]
    return tuple(x._hint.get(axis, length) for axis, length in enumerate(even))


def _chunks_of(target: Any) -> Sequence[int] | None:
    inner = target.get_array() if hasattr(target, "get_array") else target
    chunks = inner.chunking() if hasattr(inner, "chunking") else getattr(inner, "shards", None)
    chunks = chunks or getattr(inner, "chunks", None)
    return chunks if isinstance(chunks, tuple | list) and all(isinstance(n, int) for n in chunks) else None


class VariableSink(Sink):
    """A region of an array of Zarr, or of a variable of NetCDF."""

    shared = False

    def __init__(
        self, x: ChunkedArray, target: Any, region: Sequence[slice] | None, lock: threading.Lock
    ) -> None:
        self.shape, self.dtype, self._values, self._target = x.shape, carrier(x.dtype), x.dtype, target
        self._corner = (
            [part.indices(n)[0] for part, n in zip(region, target.shape)] if region else [0] * x.ndim
        )
        chunks = _chunks_of(target)
        self._cell, self.layout = plan_cells(x.shape, self.dtype, chunks)
        is_aligned = chunks is not None and not any(at % n for at, n in zip(self._corner, chunks))
        if not is_aligned:
            self.layout = Layout(self.layout.order, None, self.layout.workspace)
        # Zarr's chunks can be written at once, unless two writers would share one.
        is_parallel = is_aligned and type(target).__module__.startswith("zarr")
        self._lock = contextlib.nullcontext() if is_parallel else lock
        self._is_cut = chunks is not None

    def write(self, start: Index, block: np.ndarray) -> None:
        block, first = np.asarray(block).view(self._values), [a + b for a, b in zip(self._corner, start)]
        # A chunk at a time, since the library would hold an encoded copy of all of them.
        cells = boxes.cut(first, block.shape, self._cell) if self._is_cut else [(tuple(first), (...,))]
        for corner, place in cells:
            with self._lock:
                self._target[boxes.slices(corner, block[place].shape)[:-1] or ...] = block[place]

    def sync(self) -> None:
        """xarray closes the file."""
