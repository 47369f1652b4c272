"""Writing Zarr v3. The documents go last, so that no reader takes a store for whole before it is."""

import contextlib
import dataclasses
import errno
import itertools
import json
import os
from typing import Any

import numpy as np

from outsize import meter
from outsize.errors import StorageError
from outsize.storage import boxes
from outsize.storage.base import Index, Sink
from outsize.storage.boxes import Shape, Slices
from outsize.storage.chunked import CELL, for_each_cell, plan_cells
from outsize.storage.contents import Spec, check_path_keys
from outsize.storage.files import no_space, writing
from outsize.storage.folders import sync_tree
from outsize.storage.formats.zarr import DOCUMENTS, stores
from outsize.storage.formats.zarr.attributes import stand_in_names
from outsize.storage.formats.zarr.remote import Hosted, Mounted
from outsize.storage.formats.zarr.stores import Folder, Store, brief, chunk_key, join
from outsize.system.files import start_writing

# Beyond Zarr's own dtypes, those that TensorStore has.
_EXTENSIONS = (
    *("bfloat16", "float4_e2m1fn", "int2", "int4"),
    *(f"float8_{k}" for k in ("e3m4", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
)
_LARGEST_CHUNK = 4 * 1024 * 1024
_ZSTD_STATE = 1024 * 1024


def can_name(dtype: np.dtype) -> bool:
    return dtype.name in _EXTENSIONS if boxes.is_extension(dtype) else boxes.is_numeric(dtype)


def _default_chunks(spec: Spec) -> Shape:
    """Whole rows where they fit. Chunks grow with the array, to keep the number of files down."""
    target = min(max(CELL, boxes.count_bytes(spec.shape, spec.dtype) // 1024), _LARGEST_CHUNK)
    tile = boxes.fit(spec.shape, target // spec.dtype.itemsize)
    # Evened out, since a chunk at the edge is coded at full size.
    return tuple(-(-n // -(-n // step)) if n else 1 for n, step in zip(spec.shape, tile))


class Draft:
    """The arrays of a store that is being written. A lone array goes at its root."""

    def __init__(self, store: Store, specs: dict[str, Spec], metadata: dict[str, str], lone: bool) -> None:
        if not lone:
            check_path_keys(specs, DOCUMENTS)
        keys = [""] if lone else list(specs)
        self.store = store
        self.arrays = [_Array(store, key, spec) for key, spec in zip(keys, specs.values())]
        groups = {"", *(g for key in keys for g in itertools.accumulate(key.split("/")[:-1], join))}
        self._documents: dict[str, Any] = {key: {"zarr_format": 3, "node_type": "group"} for key in groups}
        for key, sink in zip(keys, self.arrays):
            self._documents[key] = sink.document | {"dimension_names": stand_in_names(sink.shape)}
        self._documents[""] = {**self._documents[""], "attributes": metadata}

    def finish(self) -> None:
        for key in sorted(self._documents, reverse=True):  # the root is the last
            self.store.put(join(key, "zarr.json"), json.dumps(self._documents[key], indent=2).encode())


def make_room(store: Hosted, *, overwrite: bool) -> None:
    """Make sure that nothing is at the address, which may mean deleting what a killed save left."""
    if any(store.document(key) is not None for key in DOCUMENTS):
        raise StorageError(
            f"{store} exists, and a remote store cannot be replaced in one step, even with "
            "overwrite=True. Save under a new name, or delete it first."
        )
    if store.keys():
        if not overwrite:
            raise StorageError(
                f"{store} holds objects, perhaps of a save that was killed. "
                "Pass overwrite=True to delete them."
            )
        store.clear()


def abandon(store: Hosted) -> None:
    with contextlib.suppress(StorageError):  # what stopped the save says more
        store.clear()


class _Array(Sink):
    def __init__(self, root: Store, key: str, spec: Spec) -> None:
        self.root, self.store, self.shape, self.dtype = root, root.child(key), spec.shape, spec.dtype
        self.chunks = spec.chunks or _default_chunks(spec)
        self.cell, layout = plan_cells(
            self.shape, self.dtype, self.chunks, 0 if isinstance(root, Mounted) else CELL
        )
        workspace = layout.workspace + min(layout.workspace, _ZSTD_STATE)
        self.layout = dataclasses.replace(layout, workspace=workspace, is_remote=isinstance(root, Hosted))
        self.document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": {"b": False, "c": [0, 0]}.get(self.dtype.kind, 0),
            "codecs": [
                {"name": "bytes", "configuration": {"endian": "little"}},
                {"name": "zstd", "configuration": {"level": 1, "checksum": True}},
            ],
        }
        # Every chunk is stored, so that an absent one can be told to be lost.
        self.spec = json.dumps(
            {
                "driver": "zarr3",
                "kvstore": self.store.spec(),
                "metadata": self.document,
                "store_data_equal_to_fill_value": True,
            }
        )
        try:
            stores.open_array(self.spec, stores.shared_context())
        except ValueError as error:
            raise StorageError(f"Zarr cannot store this array: {brief(error)}. Use .safetensors.") from error

    def write(self, start: Index, block: np.ndarray) -> None:
        block = np.asarray(block)

        def write_cell(cell: tuple[Shape, Slices]) -> None:
            corner, place = cell
            values = block[place]
            if values.dtype != self.dtype:
                values = np.empty(values.shape, self.dtype)
                boxes.narrow(block[place], values, f"A block for {self.store}")
            self._write_cell(corner, values)
            meter.count(bytes_written=values.nbytes)

        for_each_cell(write_cell, boxes.cut(start, block.shape, self.cell), self.layout)

    def _write_cell(self, start: Shape, values: np.ndarray) -> None:
        def begin(context: Any) -> Any:
            return (
                stores.open_array(self.spec, context)[boxes.slices(start, values.shape)].write(values).commit
            )

        store, key = self.store, chunk_key(self.document, [i // n for i, n in zip(start, self.chunks)])
        if isinstance(store, Mounted):
            array = store.staged(self.spec, [] if values.shape == self.chunks else [key])
            array[boxes.slices(start, values.shape)] = values
            return store.put(key, array.kvstore[key])
        if isinstance(self.root, Folder) and not self.root.path.exists():  # TensorStore would make it again
            raise StorageError(f"{self.root} was removed while it was being written. Save it again.")
        try:
            store.wait(begin, values.nbytes)
        except (ValueError, OSError) as error:
            for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                if isinstance(store, Folder) and os.strerror(code) in str(error):
                    raise no_space(
                        store.path, boxes.count_bytes(self.shape, self.dtype), os.strerror(code)
                    ) from error
            raise StorageError(
                f"Cannot write {store}: {brief(error)}. Check that you may write there."
            ) from error
        if isinstance(store, Folder) and values.shape == self.chunks:
            with writing(store.path / key, values.nbytes):
                start_writing(store.path / key)

    def sync(self) -> None:
        if isinstance(self.store, Folder) and self.store.path.exists():
            with writing(self.store.path, 0):
                sync_tree(self.store.path)
