"""Reading Zarr: with TensorStore, and with zarr-python where that lacks a codec or a filter."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes, cf, records, sparse, trees
from outsize.storage.base import Index, Source
from outsize.storage.boxes import Shape, Slices
from outsize.storage.chunked import CELL, ChunkedSource, Decoder
from outsize.storage.contents import (
    MAX_DEPTH,
    MAX_MEMBERS,
    Contents,
    Labels,
    LeftOut,
    NotNumeric,
    Options,
    checked_shape,
    damaged,
    describe,
    optional,
    parse_json,
    parsing,
    require_numeric,
    text_items,
)
from outsize.storage.files import changed
from outsize.storage.formats.zarr import DOCUMENTS, stores
from outsize.storage.formats.zarr.attributes import cf_attributes, dimension_names
from outsize.storage.formats.zarr.stores import Folder, Remote, Store, brief, chunk_key, join

_CHECKED_CHUNKS = 256  # by `check`; each read looks at its own
_INDEX_ENTRY = 16  # a shard's index has an offset and a length for each chunk
_MOST_INDICES = 5


class _Node:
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


def _find(store: Store) -> _Node | None:
    return next(
        (_Node(store, key, text) for key in DOCUMENTS if (text := store.document(key)) is not None), None
    )


def _stays_inside(key: str) -> bool:
    return key.isprintable() and not {"", ".", ".."} & set(key.split("/"))


def read_contents(store: Store, options: Options) -> Contents | None:
    """None if there is no Zarr document at the store's root."""
    root = _find(store)
    if root is None:
        return None
    metadata = text_items(root.attributes())
    key = options.key
    nodes: dict[Any, _Node]
    if root.is_array:
        nodes, beside = {None: root}, _coordinates_beside(root)
    else:
        wanted = _find(store.child(key)) if key and _stays_inside(key) else None
        nodes = dict([(key, wanted)] if wanted and wanted.is_array else _list_arrays(root, metadata))
        beside = {}
    return Contents(
        {
            records.field_key(key, field): functools.partial(_open_array, node, options, field)
            for key, node in nodes.items()
            for field in _fields(node)
        },
        metadata
        | sparse.in_anndata(
            nodes, lambda key: group.attributes() if (group := _find(store.child(key))) else {}
        ),
        {key: functools.partial(_label, node) for key, node in (nodes | beside).items()},
        {key: functools.partial(_open_array, node, options) for key, node in beside.items()},
    )


def _holds_records(node: _Node) -> bool:
    stored = node.metadata.get("dtype") or node.metadata.get("data_type")
    return isinstance(stored, list) or (
        isinstance(stored, dict) and stored.get("name") in ("struct", "structured")
    )


def _fields(node: _Node) -> list[records.Path]:
    if _holds_records(node) and not _has_pickles(node.metadata):
        with contextlib.suppress(Exception):  # opening it says why
            return list(records.field_paths(_with_zarr_python(node, {}).dtype))
    return [()]


def _record_dtype(node: _Node) -> np.dtype:
    try:
        return _with_zarr_python(node, {}).dtype
    except (ValueError, TypeError) as error:
        raise NotNumeric(
            f"{node.store} holds records that zarr cannot read ({error}). Store each field."
        ) from error


def _coordinates_beside(array: _Node) -> dict[str, _Node]:
    """Find the coordinates of an array that was named by its folder, as in ``2020.zarr/t``."""
    if not isinstance(array.store, Folder):
        return {}
    group = Folder(array.store.path.parent)
    with parsing(array.store):
        dims = dimension_names(array.metadata, array.attributes()) or ()
    if not dims or not (parent := _find(group)) or parent.is_array:
        return {}
    nodes = {dim: _find(group.child(dim)) for dim in dims if dim and _stays_inside(dim)}
    return {dim: node for dim, node in nodes.items() if node and node.is_array}


def _label(node: _Node) -> Labels:
    with parsing(node.store):
        return labels_of(node.metadata, node.attributes(), functools.partial(_load_whole, node))


def labels_of(metadata: dict[str, Any], attributes: dict[str, Any], load: Callable[[], np.ndarray]) -> Labels:
    shape = tuple(metadata["shape"])
    dims = dimension_names(metadata, attributes) or (None,) * len(shape)
    labels = Labels(dims, shape, cf.plain(cf_attributes(metadata, attributes)))
    try:
        _numeric_dtype(metadata.get("dtype") or metadata["data_type"], "")
    except NotNumeric:
        return labels if _has_pickles(metadata) else dataclasses.replace(labels, load=load)
    return labels


def _load_whole(node: _Node) -> np.ndarray:
    """Read a coordinate of text or dates, which TensorStore cannot."""
    with parsing(node.store):
        array = _with_zarr_python(node, {})
        counts = [-(-n // chunk) for n, chunk in zip(array.shape, array.shards or array.chunks)]
        keys = [chunk_key(node.metadata, index) for index in _indices(list(map(range, counts)))]
        values = np.asarray(_with_zarr_python(node, {key: node.store.get(key) for key in keys})[...])
    return values if values.dtype.kind in "mM" else cf.strings(values)


def _with_zarr_python(node: _Node, chunks: dict[str, bytes | None]) -> Any:
    """Return the array with just these chunks. We fetch them, so that both libraries use one client."""
    zarr = optional("zarr", f"{node.store}, with codecs that TensorStore lacks,")
    wrap = importlib.import_module("zarr.buffer.cpu").Buffer.from_bytes
    store = zarr.storage.MemoryStore({key: wrap(data) for key, data in chunks.items() if data is not None})
    return zarr.Array.from_dict(zarr.storage.StorePath(store), json.loads(node.text))


def _require_codecs(node: _Node) -> None:
    try:
        _with_zarr_python(node, {})
    except Exception as error:
        if type(error).__name__ != "UnknownCodecError":  # of zarr, or of numcodecs
            raise
        raise LeftOut(f"{node.store} needs a codec that is not installed ({error}). Install it.") from error


def _has_pickles(metadata: dict[str, Any]) -> bool:
    codecs = [metadata.get(key) for key in ("codecs", "filters", "compressor")]
    return "pickle" in json.dumps(codecs, default=str).lower()


def _list_arrays(root: _Node, metadata: dict[str, str]) -> Iterator[tuple[Any, _Node]]:
    store = root.store
    pending = deque(_remote_keys(root, metadata) if isinstance(store, Remote) else store.folders())
    for count in itertools.count():
        if not pending:
            return
        key = pending.popleft()
        if not _stays_inside(key):
            raise damaged(store, f"the key {key!r} is not a path inside it")
        if count > MAX_MEMBERS or key.count("/") >= MAX_DEPTH:
            raise damaged(store, f"it has over {MAX_MEMBERS} members or {MAX_DEPTH} levels of groups")
        child = store.child(key)
        node = _find(child)
        if node and node.is_array:
            yield key, node
        elif node:
            pending.extend(join(key, name) for name in child.folders())


def _remote_keys(root: _Node, metadata: dict[str, str]) -> list[str]:
    """The keys that may be arrays. A listing is the last resort, since it names every chunk."""
    store, keys = root.store, list[str]()
    assert isinstance(store, Remote)
    if trees.STRUCTURE in metadata:
        return trees.leaf_names(metadata[trees.STRUCTURE], str(store))
    with parsing(store):
        if consolidated := root.metadata.get("consolidated_metadata"):
            return sorted(consolidated["metadata"])
        if text := store.document(".zmetadata"):
            keys = list(parse_json(text, store.child(".zmetadata"))["metadata"])
        elif store.is_http:
            raise StorageError(
                f"{store} is a group, and a web server cannot list one. Give a key, "
                "or add consolidated metadata with zarr.consolidate_metadata."
            )
    parts = (key.rpartition("/") for key in keys or store.keys())
    return sorted({folder for folder, _, name in parts if folder and name in DOCUMENTS})


def _open_array(node: _Node, options: Options, field: records.Path = ()) -> Source:
    name, metadata = str(node.store), node.metadata
    with parsing(name):
        v2 = node.key == ".zarray"
        if _has_pickles(metadata):
            raise NotNumeric(
                f"{name} is stored as pickles, which are never loaded. Store it with other codecs."
            )
        stored_dtype = metadata["dtype" if v2 else "data_type"]
        dtype = _record_dtype(node) if _holds_records(node) else _numeric_dtype(stored_dtype, name)
        if not v2 and metadata["chunk_grid"]["name"] != "regular":
            raise LeftOut(f"{name} has an irregular chunk grid. Rewrite it with a regular one.")
        shape = checked_shape(metadata["shape"], dtype.itemsize, name)
        grid = metadata["chunks"] if v2 else metadata["chunk_grid"]["configuration"]["chunk_shape"]
        grid = checked_shape(grid, dtype.itemsize, name)
        if len(grid) != len(shape) or any(chunk == 0 < n for chunk, n in zip(grid, shape)):
            raise damaged(name, f"chunks of {grid} do not suit its shape {shape}")
        if not set(chunk_key(metadata, (0, 0))) <= set("c0./"):
            raise damaged(name, "the separator in its chunks' names is neither '.' nor '/'")
        stored = _Array(node, shape, dtype, tuple(max(chunk, 1) for chunk in grid), options)
        if dtype.names:
            return records.Field(stored, field, describe(name, "/".join(field)))
        return cf.decode(stored, cf_attributes(metadata, node.attributes())) if options.decode else stored


def _numeric_dtype(stored: Any, name: str) -> np.dtype:
    try:
        dtype = np.dtype(stored if isinstance(stored, str) else object)
    except (TypeError, ValueError) as error:
        raise NotNumeric(
            f"{name} holds {stored[:80]}, which JAX cannot compute on. Store it as numbers."
        ) from error
    require_numeric(dtype, name)
    return dtype


def _indices(ranges: list[range]) -> Iterator[Shape]:
    """Like `itertools.product`, which would first list ranges that may be enormous."""
    if not ranges:
        return iter([()])
    return ((first, *rest) for first in ranges[0] for rest in _indices(ranges[1:]))


class _Array(ChunkedSource):
    may_hold_records = True

    def __init__(self, node: _Node, shape: Shape, dtype: np.dtype, grid: Shape, options: Options) -> None:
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
        super().__init__(
            shape, dtype, chunks, self.name, 4 * CELL if isinstance(self.store, Remote) else CELL
        )
        self._keep_indices(chunks or ())

        self.since = 0
        if isinstance(self.store, Folder):
            self.path = self.store.path
            # A file server's clock may be ahead of ours. These files are the likeliest to be the newest.
            last = chunk_key(node.metadata, [max(n - 1, 0) // chunk for n, chunk in zip(shape, grid)])
            self.since = max(options.moment, self.store.last_change([".", node.key, last]))
        self.version = self.store.version([node.key])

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
            for index in _indices(ranges):
                yield chunk_key(self.node.metadata, index)

    def decoding(self) -> contextlib.AbstractContextManager[Decoder]:
        return contextlib.nullcontext(self._decode)

    def _decode(self, start: Shape, size: Shape) -> np.ndarray:
        try:
            return self._decode_fast(start, size) if self.spec else self._decode_any(start, size)
        finally:  # a change also explains a failure better than its own message
            self.store.check_unchanged(self._keys(start, size), self.since)

    def _decode_fast(self, start: Shape, size: Shape) -> np.ndarray:
        def begin(context: Any) -> Any:
            return stores.open_array(self.spec, context)[boxes.slices(start, size)].read()

        try:
            return np.asarray(self.store.wait(begin, self.layout.workspace))
        except (ValueError, OSError) as error:
            if str(error).startswith("NOT_FOUND") and not self.fills:
                raise self._absent(brief(error)) from error
            raise StorageError(
                f"A chunk of {self.name} is corrupt or out of reach: {brief(error)}. "
                "Try again, or restore it."
            ) from error

    def _decode_any(self, start: Shape, size: Shape) -> np.ndarray:
        chunks = {key: self.store.get(key) for key in self._keys(start, size)}
        if absent := [key for key, data in chunks.items() if data is None and not self.fills]:
            raise self._absent(absent[0])
        with parsing(f"{self.name}, in or near the chunk {next(iter(chunks))},"):
            return np.asarray(_with_zarr_python(self.node, chunks)[boxes.slices(start, size)])

    def _absent(self, detail: str) -> StorageError:
        return StorageError(
            f"A chunk of {self.name} is missing ({detail}). Restore it, or open the array with "
            "missing_chunks='fill' if absent chunks stand for the fill value."
        )

    def check(self) -> None:
        if self.store.version([self.node.key]) != self.version:
            raise changed(self.name, "changed" if self.store.document(self.node.key) else "deleted")
        first = itertools.islice(self._keys([0] * len(self.shape), self.shape), _CHECKED_CHUNKS)
        self.store.check_unchanged(first, self.since)

    def identity(self) -> Hashable:
        return self.name, self.version, self.store.version(self._keys([0] * len(self.shape), self.shape))
