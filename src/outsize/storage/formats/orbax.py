"""Orbax checkpoints: a Zarr array for each leaf of a pytree, usually in TensorStore's OCDBT database."""

import contextlib
import functools
import io
import json
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from outsize.errors import StorageError
from outsize.storage import boxes, trees
from outsize.storage.base import Source
from outsize.storage.boxes import Shape
from outsize.storage.chunked import CELL, Decoder
from outsize.storage.contents import (
    Contents,
    NotNumeric,
    Options,
    damaged,
    describe,
    parse_json,
    parsing,
)
from outsize.storage.files import File
from outsize.storage.formats.zarr import stores
from outsize.storage.unpacked import StreamableSource

_TREE = "_METADATA"
_IN_SEQUENCE = 1  # Orbax's code for the key of an element of a list or tuple
_UNFINISHED = ".orbax-checkpoint-tmp"


def read_folder(folder: Path, options: Options) -> Contents | None:
    """Return the checkpoint in a folder, or those of a manager's step, or None if there is neither."""
    items = (
        {"": folder}
        if (folder / _TREE).is_file()
        else {p.parent.name: p.parent for p in sorted(folder.glob(f"*/{_TREE}"))}
    )
    if not items or not ("" in items or (folder / "_CHECKPOINT_METADATA").is_file()):
        return None
    if _UNFINISHED in str(folder):
        raise StorageError(f"{folder} is a checkpoint that Orbax did not finish. Open an earlier one.")
    arrays, tree = {}, dict[Any, Any]()
    for item, place in items.items():
        file = File.snapshot(place / _TREE)
        header = parse_json(file.read(0, file.size), file.path)
        with parsing(file.path):
            for entry in header["tree_metadata"].values():
                keys = [
                    int(k["key"]) if k["key_type"] == _IN_SEQUENCE else k["key"]
                    for k in entry["key_metadata"]
                ]
                path = keys if item in ("", "default") and len(items) == 1 else [item, *keys]
                key, value = "/".join(map(str, path)), entry["value_metadata"]
                is_empty = value["skip_deserialize"]
                parent = functools.reduce(lambda node, name: node.setdefault(name, {}), path[:-1], tree)
                parent[path[-1]] = (
                    {"Dict": {}, "List": [], "Tuple": ()}.get(value["value_type"]) if is_empty else key
                )
                if not is_empty:
                    stored = ".".join(map(str, keys))
                    arrays[key] = functools.partial(
                        _open, file, header, stored, value["value_type"], describe(folder, key)
                    )
    return Contents(arrays, {trees.STRUCTURE: trees.flatten(_with_lists(tree))[1]})


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[k]) for k in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}


def _open(file: File, header: dict[str, Any], stored: str, kind: str, name: str) -> Source:
    if kind == "string":
        raise NotNumeric(f"{name} holds text, which JAX cannot compute on. Restore it with Orbax.")
    folder = {"driver": "file", "path": f"{file.path.parent}/"}
    is_database = header.get("use_ocdbt", (file.path.parent / "manifest.ocdbt").exists())
    store = (
        {"driver": "ocdbt", "base": folder, "path": f"{stored}/"}
        if is_database
        else folder | {"path": f"{folder['path']}{stored}/"}
    )
    spec = {"driver": "zarr3" if header.get("use_zarr3") else "zarr", "kvstore": store}
    # Where it stores every chunk, an absent one was lost.
    return _Tensor(
        file, spec | {"fill_missing_data_reads": not header.get("store_array_data_equal_to_fill_value")}, name
    )


class _Value(io.RawIOBase):
    """A range of one value of a TensorStore database, as a file."""

    def __init__(self, store: Any, key: str) -> None:
        self.store, self.key, self.at = store, key, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self.store.read(self.key, byte_range=slice(self.at, self.at + len(buffer))).result().value
        except (ValueError, IndexError):  # it refuses a range that passes the end
            data = self.store.read(self.key, byte_range=slice(self.at, None)).result().value
        buffer[: len(data)], self.at = data, self.at + len(data)
        return len(data)


class _Tensor(StreamableSource):
    """By default, Orbax compresses all that one device holds of a tensor as one chunk."""

    def __init__(self, file: File, spec: dict[str, Any], name: str) -> None:
        self.file, self.path, self.spec = file, file.path.parent, json.dumps(spec)
        with self._opened(name) as array:
            self.chunks = tuple(array.chunk_layout.read_chunk.shape or ())
            super().__init__(array.shape, array.dtype.numpy_dtype, self.chunks, name)

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        self.check()
        try:
            yield stores.tensorstore().open(json.loads(self.spec), context=stores.shared_context()).result()
        except (ValueError, OSError) as error:
            raise damaged(name, stores.brief(error)) from error
        self.check()

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        with self._opened(self.name) as array:
            yield lambda start, size: np.asarray(array[boxes.slices(start, size)].read().result())

    def pieces(self) -> Iterator[tuple[Shape, np.ndarray]]:
        with self._opened(self.name) as array, parsing(self.name):
            metadata = array.spec().to_json()["metadata"]
            for corner, place in boxes.tiles(self.shape, self.chunks):
                key = _key(metadata, [at // n for at, n in zip(corner, self.chunks)], self.chunks)
                source = _Value(array.kvstore, key or "")
                if not (key and source.read(1)):  # in another layout, or absent
                    yield corner, np.asarray(array[place].read().result())
                    continue
                source.at = 0
                stream = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(source, CELL))
                for first, part in boxes.tiles(
                    self.chunks, boxes.fit(self.chunks, CELL // self.dtype.itemsize)
                ):
                    size, start = boxes.size_of(part), tuple(map(sum, zip(corner, first)))
                    values = np.frombuffer(
                        stream.read(boxes.count_bytes(size, self.dtype)), self.dtype
                    ).reshape(size)
                    inside = values[tuple(slice(max(n - at, 0)) for n, at in zip(self.shape, start))]
                    if inside.size:
                        yield start, inside

    def check(self) -> None:
        self.file.check()

    def identity(self) -> Hashable:
        return self.name, self.file.stamp


def _key(metadata: dict[str, Any], index: list[int], chunks: Shape) -> str | None:
    """Return the key of a chunk, if its value starts with one Zstandard frame of elements in C order."""
    if metadata["zarr_format"] == 2:
        is_plain = (metadata["compressor"] or {}).get("id") == "zstd" and metadata["order"] == "C"
        return metadata["dimension_separator"].join(map(str, index)) if is_plain and index else None
    codecs = metadata["codecs"]
    if (
        codecs[0]["name"] == "sharding_indexed"
        and tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"]) == chunks
    ):
        shard = codecs[0]["configuration"]
        codecs = shard["codecs"] if shard.get("index_location", "end") == "end" else []
    return (
        stores.chunk_key(metadata, index)
        if [codec["name"] for codec in codecs] == ["bytes", "zstd"]
        else None
    )
