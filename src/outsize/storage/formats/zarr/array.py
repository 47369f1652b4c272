"""Reading a Zarr array: with TensorStore, and with zarr-python where that lacks a codec or a filter."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import math
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from outsize.errors import OutsizeError, StorageError
from outsize.storage import boxes
from outsize.storage.base import Index
from outsize.storage.boxes import Shape, Slices
from outsize.storage.chunked import CELL, BlockCopy, ChunkedSource, Decoder
from outsize.storage.contents import (
    MAX_MEMBERS,
    LeftOut,
    Options,
    damaged,
    optional,
    parse_json,
    parsing,
)
from outsize.storage.files import changed, reading
from outsize.storage.formats.zarr import stores
from outsize.storage.formats.zarr.plain import Deliver, PlainChunks
from outsize.storage.formats.zarr.remote import FAILURES, Hosted, Mounted, Remote, is_refusal
from outsize.storage.formats.zarr.stores import Folder, Store, brief, chunk_key

_CHECKED_CHUNKS = 256  # by `check`; each read looks at its own
_INDEX_ENTRY = 16  # a shard's index has an offset and a length for each chunk
_MOST_INDICES = 5
_SURVEYED_CHUNKS = 4096  # an array of no more has each one looked at when it is opened


class ZarrNode:
    """A group or an array, as its document describes it."""

    def __init__(self, store: Store, key: str, text: bytes) -> None:
        self.store, self.key, self.text = store, key, text
        self.metadata = parse_json(text, store.child(key))
        self.is_array = key == ".zarray" or self.metadata.get("node_type") == "array"
        if key == "zarr.json" and self.metadata.get("node_type") not in ("array", "group"):
            raise damaged(store.child(key), "it describes neither an array nor a group")

    def attributes(self) -> dict[str, Any]:
        if self.key != "zarr.json":
            return parse_json(self.store.document(".zattrs") or "{}", self.store.child(".zattrs"))
        attributes = self.metadata.get("attributes")
        return attributes if isinstance(attributes, dict) else {}


def with_zarr_python(node: ZarrNode, chunks: dict[str, bytes | None]) -> Any:
    """Return the array with just these chunks. We fetch them, so that both libraries use one client."""
    zarr = optional("zarr", f"{node.store}, with codecs that TensorStore lacks,")
    wrap = importlib.import_module("zarr.buffer.cpu").Buffer.from_bytes
    store = zarr.storage.MemoryStore({key: wrap(data) for key, data in chunks.items() if data is not None})
    return zarr.Array.from_dict(zarr.storage.StorePath(store), json.loads(node.text))


def _require_codecs(node: ZarrNode) -> None:
    try:
        with_zarr_python(node, {})
    except Exception as error:
        if type(error).__name__ != "UnknownCodecError":  # of zarr, or of numcodecs
            raise
        raise LeftOut(f"{node.store} needs a codec that is not installed ({error}). Install it.") from error


def grid_indices(ranges: list[range]) -> Iterator[Shape]:
    """Like `itertools.product`, which would first list ranges that may be enormous."""
    if not ranges:
        return iter([()])
    return ((first, *rest) for first in ranges[0] for rest in grid_indices(ranges[1:]))


class StoredArray(ChunkedSource):
    may_hold_records = True
    plain: PlainChunks | None = None
    absent: frozenset[str] = frozenset()

    def __init__(self, node: ZarrNode, shape: Shape, dtype: np.dtype, grid: Shape, options: Options) -> None:
        self.node, self.store, self.grid = node, node.store, grid  # the grid is of shards, if there are any
        self.shape, self.dtype, self.name = shape, dtype, str(node.store)
        self.fills = options.missing_chunks == "fill"
        self.spec: str | None = json.dumps(
            {
                "driver": "zarr" if node.key == ".zarray" else "zarr3",
                "kvstore": self.store.spec(),
                "metadata": {k: v for k, v in node.metadata.items() if k != "attributes"},
                "fill_missing_data_reads": self.fills,
            }
        )
        try:
            if dtype.names or self.store.spec() is None:
                raise ValueError("TensorStore is not asked")
            chunks = stores.open_array(self.spec, stores.shared_context()).chunk_layout.read_chunk.shape
        except (ValueError, StorageError) as error:  # a codec that it lacks, or it is not installed
            self.spec, chunks = None, grid
            if isinstance(error, StorageError) and importlib.util.find_spec("zarr") is None:
                raise
            _require_codecs(node)
        target = CELL
        if isinstance(self.store, Hosted) and (isinstance(self.store, Mounted) or not self.spec):
            chunks, target = grid, 0  # a cell is one request
        super().__init__(shape, dtype, chunks, self.name, target)
        self.layout = dataclasses.replace(self.layout, is_remote=isinstance(self.store, Hosted))
        self._keep_indices(chunks or ())

        self.since = 0
        if isinstance(self.store, Folder):
            self.path = self.store.path
            self.plain = PlainChunks.of(self.path, node.metadata, grid, dtype) if self.spec else None
            if self.plain:
                self.layout = dataclasses.replace(self.layout, workspace=self.plain.workspace)
            self._survey(self.store, options.moment)
        self.version = self.store.version([node.key])

    def _survey(self, folder: Folder, moment: int) -> None:
        """Find the time after which a file counts as changed, and if that is cheap, the absent chunks.

        A file server's clock may be ahead of ours. A few files tell that, and then all must be looked at.
        """
        every = functools.partial(self._keys, [0] * len(self.shape), self.shape)
        last = [max(n - 1, 0) // chunk for n, chunk in zip(self.shape, self.grid)]
        likeliest = [".", "c", self.node.key, chunk_key(self.node.metadata, last)]
        self.since = max(moment, *filter(None, folder.change_times(likeliest)), 0)
        count = math.prod(n + 1 for n in last)
        if count <= _SURVEYED_CHUNKS:
            times = dict(zip(every(), folder.change_times(every())))
            self.absent = frozenset(key for key, time in times.items() if time is None)
            self.since = max(self.since, *filter(None, times.values()), 0)
        elif self.since > moment:
            self.since = max(
                self.since,
                max(filter(None, folder.change_times(itertools.islice(every(), MAX_MEMBERS))), default=0),
            )

    def _keep_indices(self, chunks: Shape) -> None:
        """Cache the index of a shard of many small chunks, which would be read again for each cell."""
        index = _INDEX_ENTRY * math.prod(shard // max(chunk, 1) for shard, chunk in zip(self.grid, chunks))
        if self.spec and 8 * index > boxes.count_bytes(self.cell, self.dtype) and tuple(chunks) != self.grid:
            across = math.prod(-(-n // shard) for n, shard in zip(self.shape[1:], self.grid[1:]))
            held = index * min(across + 1, _MOST_INDICES) + self.layout.workspace
            pool = {"context": {"cache_pool": {"total_bytes_limit": held}}}
            self.spec = json.dumps(json.loads(self.spec) | pool)
            self.layout = dataclasses.replace(self.layout, workspace=self.layout.workspace + held)

    def _cells(self, start: Index, size: Index) -> Iterator[tuple[Shape, Slices]]:
        """Finish one shard before the next, while its index is at hand."""
        shard = [max(a // b, 1) * b for a, b in zip(self.grid, self.cell)]
        for first, part in boxes.cut(start, size, shard):
            for corner, place in boxes.cut(first, boxes.size_of(part), self.cell):
                yield corner, boxes.slices(np.subtract(corner, start).tolist(), boxes.size_of(place))

    def _keys(self, start: Index, size: Index) -> Iterator[str]:
        if 0 not in size:
            ranges = [
                range(i // chunk, (i + n - 1) // chunk + 1) for i, n, chunk in zip(start, size, self.grid)
            ]
            for index in grid_indices(ranges):
                yield chunk_key(self.node.metadata, index)

    def read(self, start: Index, out: np.ndarray, copy: BlockCopy = boxes.narrow) -> None:
        if not self.plain:
            return super().read(start, out, copy)

        def deliver(corner: Shape, values: np.ndarray) -> None:
            copy(values, out[boxes.slices(np.subtract(corner, start).tolist(), values.shape)], self.name)

        for corner, place in boxes.cut(start, out.shape, self.grid):
            self._read_plain(corner, out[place].shape, out[place] if copy is boxes.narrow else None, deliver)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray, copy: BlockCopy = boxes.narrow) -> None:
        if not self.plain:
            return super().take(rows, start, out, copy)

        def deliver(corner: Shape, values: np.ndarray) -> None:
            low, high = np.searchsorted(rows, [corner[0], corner[0] + len(values)])
            place = boxes.slices(np.subtract(corner[1:], start).tolist(), values.shape[1:])
            copy(values[rows[low:high] - corner[0]], out[(slice(low, high), *place)], self.name)

        for corner, size, _, _ in boxes.cut_rows(rows, start, out.shape[1:], self.grid):
            self._read_plain(corner, size, None, deliver)

    def _read_plain(self, start: Shape, size: Shape, out: np.ndarray | None, deliver: Deliver) -> None:
        assert self.plain
        self._count(start, size)
        try:
            with reading(self.plain.folder):
                is_there = self.plain.read(start, size, out, deliver)
        except ValueError as error:
            if isinstance(error, OutsizeError):
                raise
            raise self._corrupt(error) from error
        finally:
            self.store.check_unchanged(self._keys(start, size), self.since, self.absent)
        if not is_there:
            deliver(start, np.broadcast_to(self._decode(start, (1,) * len(size)), size))

    def decoding(self) -> contextlib.AbstractContextManager[Decoder]:
        return contextlib.nullcontext(self._decode)

    def _decode(self, start: Shape, size: Shape) -> np.ndarray:
        try:
            return self._decode_fast(start, size) if self.spec else self._decode_any(start, size)
        finally:  # a change also explains a failure better than its own message
            self.store.check_unchanged(self._keys(start, size), self.since, self.absent)

    def _decode_fast(self, start: Shape, size: Shape) -> np.ndarray:
        def begin(context: Any) -> Any:
            return stores.open_array(self.spec, context)[boxes.slices(start, size)].read()

        try:
            if isinstance(self.store, Mounted):
                array = self.store.staged(self.spec or "", self._keys(start, size))
                return np.asarray(array[boxes.slices(start, size)].read().result())
            return np.asarray(self.store.wait(begin, self.layout.workspace))
        except FAILURES as error:
            if str(error).startswith("NOT_FOUND") and not self.fills:
                raise self._absent(self._told(error)) from None
            if not self._stands_for_absence(error):
                raise self._corrupt(error) from None
        fill = stores.open_array(self.spec, stores.shared_context()).fill_value
        values, parts = (
            np.full(size, 0 if fill is None else fill, self.dtype),
            [*boxes.cut(start, size, self.grid)],
        )
        if len(parts) == 1:
            self._note_refused(next(self._keys(start, size)))
            return values
        for corner, place in parts:
            values[place] = self._decode_fast(corner, values[place].shape)
        return values

    def _stands_for_absence(self, error: Exception) -> bool:
        """Return True if a chunk was refused by a server that refuses absent keys, and still serves us."""
        store = self.store
        is_hidden = isinstance(store, Remote) and is_refusal(error) and store.hides_absence
        return is_hidden and store.document(self.node.key) is not None

    def _note_refused(self, key: str) -> None:
        if not self.fills:
            raise self._absent(f"{key}, which the server refuses")
        warnings.warn(
            f"The server of {self.name} refuses some chunks, as it does any key that is absent. They are "
            "read as the fill value. If none should be absent, open it with missing_chunks='error'.",
            stacklevel=1,
        )

    def _told(self, error: Exception) -> str:
        return self.store.address.scrubbed(brief(error)) if isinstance(self.store, Hosted) else brief(error)

    def _corrupt(self, error: Exception) -> StorageError:
        return StorageError(
            f"A chunk of {self.name} is corrupt or out of reach: {self._told(error)}. "
            "Try again, or restore it."
        )

    def _get(self, key: str) -> bytes | None:
        try:
            return self.store.get(key)
        except StorageError as error:
            if not self._stands_for_absence(error):
                raise
        self._note_refused(key)
        return None

    def _decode_any(self, start: Shape, size: Shape) -> np.ndarray:
        chunks = {key: self._get(key) for key in self._keys(start, size)}
        if absent := [key for key, data in chunks.items() if data is None and not self.fills]:
            raise self._absent(absent[0])
        with parsing(f"{self.name}, in or near the chunk {next(iter(chunks))},"):
            return np.asarray(with_zarr_python(self.node, chunks)[boxes.slices(start, size)])

    def _absent(self, detail: str) -> StorageError:
        return StorageError(
            f"A chunk of {self.name} is missing ({detail}). Restore it, or open the array with "
            "missing_chunks='fill' if absent chunks stand for the fill value."
        )

    def check(self) -> None:
        if self.store.version([self.node.key]) != self.version:
            raise changed(self.name, "changed" if self.store.document(self.node.key) else "deleted")
        first = itertools.islice(self._keys([0] * len(self.shape), self.shape), _CHECKED_CHUNKS)
        self.store.check_unchanged(first, self.since, self.absent)

    def identity(self) -> Hashable:
        return self.name, self.version, self.store.version(self._keys([0] * len(self.shape), self.shape))
