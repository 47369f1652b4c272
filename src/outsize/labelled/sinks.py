"""Writing into the variables that xarray has made in a file."""

import contextlib
import dataclasses
import json
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outsize.engine import settings
from outsize.labelled import evaluation
from outsize.labelled.array import ChunkedArray
from outsize.labelled.expression import carrier
from outsize.storage import Layout, Sink, boxes
from outsize.storage.base import Index
from outsize.storage.boxes import Shape
from outsize.storage.chunked import plan_cells
from outsize.storage.foreign import is_instance
from outsize.storage.formats.zarr.plain import PlainChunks

_CHUNK_BYTES = 2**22
_CHUNKS_IN_BUDGET = 32


def chunks_for(x: ChunkedArray) -> Shape:
    """Return the chunks of a new Zarr array: as the user named them, or else a few MiB of the plan's tiles.

    Chunks across the order in which the values are computed would cost a round trip through scratch space.
    """
    room = max(1, min(_CHUNK_BYTES, settings.current().budget // _CHUNKS_IN_BUDGET) // x.dtype.itemsize)
    if x._hint or x.size <= room:
        tile = tuple(1 if axis in x._hint else n for axis, n in enumerate(x.shape))
    else:
        tile = evaluation.tile_of(x._expression, _AnyChunks(x)) or x.shape
    most = boxes.fit(tile, max(1, room // math.prod(x._hint.values())))
    return tuple(x._hint.get(k) or _even(*lengths) for k, lengths in enumerate(zip(most, tile, x.shape)))


def _even(most: int, tile: int, length: int) -> int:
    """Return a chunk that divides the tile, or leaves little over at the edge, where it is coded whole."""
    if tile < length:
        return max(n for n in range(1, most + 1) if tile % n == 0) if tile > most else tile
    return -(-length // -(-length // most)) if length else 1


class _AnyChunks(Sink):
    """What a plan is made for, to learn which chunks would suit it."""

    def __init__(self, x: ChunkedArray) -> None:
        self.shape, self.dtype = x.shape, carrier(x.dtype)
        self.layout = Layout(
            tuple(range(x.ndim)), (1,) * x.ndim, min(_CHUNK_BYTES, settings.current().budget // 8)
        )

    def write(self, start: Index, block: np.ndarray) -> None:
        raise AssertionError("it is only planned for")

    def sync(self) -> None:
        """Nothing was written."""


def folder_of(target: Any) -> Path | None:
    """Return where a local Zarr array is."""
    is_local = is_instance(getattr(target, "store", None), "zarr.storage", "LocalStore")
    return Path(target.store.root, target.path).resolve() if is_local else None


def _plain_chunks(target: Any) -> PlainChunks | None:
    if (folder := folder_of(target)) is None or target.shards:
        return None
    metadata = json.loads(
        (folder / ("zarr.json" if target.metadata.zarr_format == 3 else ".zarray")).read_bytes()
    )
    plain = PlainChunks.of(folder, metadata, target.chunks, target.dtype)
    return plain if plain and plain.workspace_to_write else None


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
        self._plain = _plain_chunks(target) if is_aligned and target.dtype == x.dtype else None
        if self._plain:
            self.layout = dataclasses.replace(self.layout, workspace=self._plain.workspace_to_write or 0)

    def write(self, start: Index, block: np.ndarray) -> None:
        block, first = np.asarray(block).view(self._values), [a + b for a, b in zip(self._corner, start)]
        # A chunk at a time, since the library would hold an encoded copy of all of them.
        cells = boxes.cut(first, block.shape, self._cell) if self._is_cut else [(tuple(first), (...,))]
        for corner, place in cells:
            values = block[place]
            if self._plain and values.shape == tuple(
                np.minimum(self._cell, np.subtract(self._target.shape, corner))
            ):
                self._plain.write(corner, values, self._target.fill_value or 0)
                continue
            with self._lock:
                self._target[boxes.slices(corner, values.shape)[:-1] or ...] = values

    def sync(self) -> None:
        """xarray closes the file."""
