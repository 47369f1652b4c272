"""Finding the arrays of a Zarr store, and their labels."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from outsize.errors import StorageError
from outsize.storage import cf, records, sparse, trees
from outsize.storage.base import Source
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
    parse_json,
    parsing,
    require_numeric,
    text_items,
)
from outsize.storage.formats.zarr import DOCUMENTS
from outsize.storage.formats.zarr.array import StoredArray, ZarrNode, grid_indices, with_zarr_python
from outsize.storage.formats.zarr.attributes import cf_attributes, dimension_names
from outsize.storage.formats.zarr.remote import Hosted
from outsize.storage.formats.zarr.stores import Folder, Store, chunk_key, join
from outsize.storage.remote.requests import overlapped

_Array, _Node = StoredArray, ZarrNode  # their names in the pickles of 0.1.0
_LISTED_CHUNKS = 20_000  # a bucket names a thousand in each reply


def _find(store: Store) -> ZarrNode | None:
    return next(
        (ZarrNode(store, key, text) for key in DOCUMENTS if (text := store.document(key)) is not None), None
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
    nodes: dict[Any, ZarrNode]
    if root.is_array:
        nodes, beside = {None: root}, _coordinates_beside(root)
    else:
        wanted = _find(store.child(key)) if key and _stays_inside(key) else None
        nodes = dict(
            [(key, wanted)]
            if wanted and wanted.is_array
            else _list_remote(root, metadata)
            if isinstance(store, Hosted)
            else _list_arrays(store)
        )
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


def _holds_records(node: ZarrNode) -> bool:
    stored = node.metadata.get("dtype") or node.metadata.get("data_type")
    return isinstance(stored, list) or (
        isinstance(stored, dict) and stored.get("name") in ("struct", "structured")
    )


def _fields(node: ZarrNode) -> list[records.Path]:
    if _holds_records(node) and not _has_pickles(node.metadata):
        with contextlib.suppress(Exception):  # opening it says why
            return list(records.field_paths(with_zarr_python(node, {}).dtype))
    return [()]


def _record_dtype(node: ZarrNode) -> np.dtype:
    try:
        return with_zarr_python(node, {}).dtype
    except (ValueError, TypeError) as error:
        raise NotNumeric(
            f"{node.store} holds records that zarr cannot read ({error}). Store each field."
        ) from error


def _coordinates_beside(array: ZarrNode) -> dict[str, ZarrNode]:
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


def _label(node: ZarrNode) -> Labels:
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


def _load_whole(node: ZarrNode) -> np.ndarray:
    """Read a coordinate of text or dates, which TensorStore cannot."""
    with parsing(node.store):
        array = with_zarr_python(node, {})
        counts = [-(-n // chunk) for n, chunk in zip(array.shape, array.shards or array.chunks)]
        keys = [chunk_key(node.metadata, index) for index in grid_indices(list(map(range, counts)))]
        values = np.asarray(with_zarr_python(node, {key: node.store.get(key) for key in keys})[...])
    return values if values.dtype.kind in "mM" else cf.strings(values)


def _has_pickles(metadata: dict[str, Any]) -> bool:
    codecs = [metadata.get(key) for key in ("codecs", "filters", "compressor")]
    return "pickle" in json.dumps(codecs, default=str).lower()


def _require_member(store: Store, key: str, count: int) -> None:
    if not _stays_inside(key):
        raise damaged(store, f"the key {key!r} is not a path inside it")
    if count > MAX_MEMBERS or key.count("/") >= MAX_DEPTH:
        raise damaged(store, f"it has over {MAX_MEMBERS} members or {MAX_DEPTH} levels of groups")


def _list_arrays(store: Store) -> Iterator[tuple[Any, ZarrNode]]:
    """zarr's own listing would stop at an array whose dtype it lacks, such as bfloat16."""
    pending = deque(store.folders())
    for count in itertools.count():
        if not pending:
            return
        _require_member(store, key := pending.popleft(), count)
        child = store.child(key)
        node = _find(child)
        if node and node.is_array:
            yield key, node
        elif node:
            pending.extend(join(key, name) for name in child.folders())


def _list_remote(root: ZarrNode, metadata: dict[str, str]) -> Iterator[tuple[Any, ZarrNode]]:
    """Go by the store's own records, and also by a listing if that is short, since it names every chunk."""
    store = root.store
    assert isinstance(store, Hosted)

    def arrays(keys: Collection[str]) -> dict[str, ZarrNode]:
        for key in keys:
            _require_member(store, key, len(keys))
        nodes = overlapped(lambda key: _find(store.child(key)), keys)
        return {key: node for key, node in zip(keys, nodes) if node and node.is_array}

    recorded = _recorded_keys(root, metadata)
    if recorded is None and store.address.is_http:
        raise StorageError(
            f"{store} is a group, and a web server cannot list one. Give a key, "
            "or add consolidated metadata with zarr.consolidate_metadata."
        )
    nodes = arrays(recorded or ())
    if not store.address.is_http and sum(map(_count_chunks, nodes.values())) <= _LISTED_CHUNKS:
        with contextlib.suppress(*[] if recorded is None else [StorageError]):  # it may be forbidden
            nodes |= arrays(_holding_documents(store.keys()) - nodes.keys())
    return iter(sorted(nodes.items()))


def _recorded_keys(root: ZarrNode, metadata: dict[str, str]) -> set[str] | None:
    store, records = root.store, []
    if trees.STRUCTURE in metadata:
        records.append(set(trees.leaf_names(metadata[trees.STRUCTURE], str(store))))
    with parsing(store):
        if consolidated := root.metadata.get("consolidated_metadata"):
            records.append(set(consolidated["metadata"]))
        elif root.key != "zarr.json" and (text := store.document(".zmetadata")):
            records.append(_holding_documents(parse_json(text, store.child(".zmetadata"))["metadata"]))
    return set().union(*records) if records else None


def _holding_documents(keys: Iterable[str]) -> set[str]:
    parts = (key.rpartition("/") for key in keys)
    return {folder for folder, _, name in parts if folder and name in DOCUMENTS}


def _count_chunks(node: ZarrNode) -> int:
    with contextlib.suppress(LookupError, TypeError, ZeroDivisionError):  # opening it says what is wrong
        grid = node.metadata.get("chunks") or node.metadata["chunk_grid"]["configuration"]["chunk_shape"]
        return math.prod(-(-n // chunk) for n, chunk in zip(node.metadata["shape"], grid))
    return 0


def _open_array(node: ZarrNode, options: Options, field: records.Path = ()) -> Source:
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
        stored = StoredArray(node, shape, dtype, tuple(max(chunk, 1) for chunk in grid), options)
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
