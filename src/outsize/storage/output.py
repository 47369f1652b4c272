"""Outputs, which appear whole or not at all."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes, trees
from outsize.storage.base import Sink, Source
from outsize.storage.contents import Spec, is_count
from outsize.storage.files import PARTIAL, PathLike, require_space, resolve, writing
from outsize.storage.folders import LockedFolder, move_into_place
from outsize.storage.formats import hdf5, npy, safetensors
from outsize.storage.formats.zarr import writer as zarr
from outsize.storage.formats.zarr.stores import DOCUMENTS, Folder, Remote, is_url
from outsize.storage.opening import open_arrays

_FORMATS: dict[str, ModuleType] = {
    ".npy": npy,
    ".safetensors": safetensors,
    ".zarr": zarr,
    ".h5": hdf5,
    ".hdf5": hdf5,
}


class Output:
    """A file or store in the making. Nothing shows at ``path`` before `publish`.

    ``sinks`` has one sink for each leaf of ``tree_of_specs``, in JAX's order.
    """

    sinks: list[Sink]

    def __init__(
        self,
        path: PathLike,
        tree_of_specs: Any,
        *,
        chunks: Any = None,
        overwrite: bool = False,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise StorageError(
                f"Cannot save to a {type(path).__name__}. Give the path first, then the arrays."
            )
        name = os.fspath(path).removeprefix("file://")
        suffix = Path(name).suffix.lower()
        if suffix not in _FORMATS:
            raise StorageError(
                f"The suffix of {name} names no format to write. Use one of {', '.join(_FORMATS)}."
            )
        self._format, self._overwrite = _FORMATS[suffix], overwrite
        self._target = Remote(name.rstrip("/")) if is_url(name) else resolve(name)
        self._cleanup = contextlib.ExitStack()

        leaves, structure = trees.flatten(tree_of_specs)
        specs = _make_specs(leaves, chunks, self._format, name)
        self._keys, self._lone = list(specs), any(leaf is tree_of_specs for leaf in leaves.values())
        self._nbytes = sum(boxes.count_bytes(spec.shape, spec.dtype) for spec in specs.values())
        metadata = dict(metadata or {})
        if not all(isinstance(text, str) for item in metadata.items() for text in item):
            raise StorageError(f"The metadata for {name} must map text to text.")
        if self._format is npy and (metadata or not self._lone):
            raise StorageError(f"{name} can hold just one bare array. Use .safetensors, .zarr or .h5.")
        if not (self._lone and self._format is zarr):
            metadata[trees.STRUCTURE] = structure

        try:
            if isinstance(self._target, Remote):
                self._begin_remote(self._target, specs, metadata)
            else:
                self._begin_local(self._target, specs, metadata)
        except BaseException:
            self._cleanup.close()
            raise

    def _begin_local(self, target: Path, specs: dict[str, Spec], metadata: dict[str, str]) -> None:
        with writing(target, self._nbytes):
            if not target.parent.is_dir():
                raise StorageError(f"The folder {target.parent} does not exist. Create it first.")
            self._check_replaceable(target)
            folder = self._cleanup.enter_context(LockedFolder(target.parent, PARTIAL))
            self._draft_path = folder.path / target.name
            if self._format is zarr:  # whose size is not known until it is compressed
                self._draft_path.mkdir()
                self._draft = zarr.Draft(Folder(self._draft_path), specs, metadata, self._lone)
                self.sinks = list(self._draft.arrays)
            else:
                require_space(target, self._nbytes)
                self.sinks = self._format.create(self._draft_path, specs, metadata)

    def _check_replaceable(self, target: Path) -> None:
        if not target.exists():
            return
        if not self._overwrite:
            raise StorageError(f"{target} exists. Pass overwrite=True to replace it.")
        is_store = target.is_dir() and (
            any((target / key).exists() for key in DOCUMENTS) or not any(target.iterdir())
        )
        if not (target.is_file() or (is_store and self._format is zarr)):
            raise StorageError(
                f"{target} is neither a file nor a Zarr store, so it is not replaced. Move it away."
            )

    def _begin_remote(self, target: Remote, specs: dict[str, Spec], metadata: dict[str, str]) -> None:
        if self._format is not zarr or target.is_http:
            raise StorageError(f"Cannot write {target}. Save to a local path, or as .zarr to s3:// or gs://.")
        self._draft = zarr.Draft(target, specs, metadata, self._lone)
        self.sinks = list(self._draft.arrays)
        if any(target.get(key) is not None for key in DOCUMENTS):
            raise StorageError(
                f"{target} exists, and a remote store cannot be replaced in one step, even with "
                "overwrite=True. Save under a new name, or delete it first."
            )
        if target.keys():
            if not self._overwrite:
                raise StorageError(
                    f"{target} holds objects, perhaps of a save that was killed. "
                    "Pass overwrite=True to delete them."
                )
            target.clear()
        self._cleanup.callback(_clear_quietly, target)

    def publish(self) -> list[Source]:
        """Sync what the sinks were given, put it in place in one step, and open it."""
        target = self._target
        if isinstance(target, Remote):
            self._draft.finish()
            self._cleanup.pop_all()
        else:
            with self._cleanup, writing(target, self._nbytes):
                if self._format is zarr:
                    self._draft.finish()
                self._check_replaceable(target)
                move_into_place(self._draft_path, target, overwrite=self._overwrite)
        arrays = open_arrays(target.url if isinstance(target, Remote) else target)
        return list(arrays.values()) if self._lone else [arrays[key] for key in self._keys]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()


def _clear_quietly(store: Remote) -> None:
    with contextlib.suppress(StorageError):  # what stopped the save says more
        store.clear()


def _make_specs(leaves: dict[str, Any], chunks: Any, format: ModuleType, name: str) -> dict[str, Spec]:
    if chunks is not None:
        if format not in (zarr, hdf5):
            raise StorageError(f"{name} has no chunks. Leave them out, or use .zarr or .h5.")
        chunks = list(chunks) if np.iterable(chunks) else [chunks]
        if not all(length in (None, -1) or (is_count(length) and length > 0) for length in chunks):
            raise StorageError(f"chunks={chunks} must be positive lengths, or -1 for a whole axis.")
    specs = {}
    for key, leaf in leaves.items():
        try:
            shape, dtype = tuple(map(int, leaf.shape)), boxes.native(np.dtype(leaf.dtype))
        except (AttributeError, TypeError) as error:
            raise StorageError(
                f"{key!r} is not an array of numbers, so {name} cannot hold it. Convert it."
            ) from error
        if not format.can_name(dtype):
            others = " or ".join(
                suffix for suffix in (".safetensors", ".zarr") if _FORMATS[suffix].can_name(dtype)
            )
            raise StorageError(
                f"{name} cannot record the dtype {dtype}. "
                + (f"Save it as {others}." if others else "Convert it to another dtype.")
            )
        blocks = None
        if chunks is not None and len(chunks) == len(shape):
            blocks = tuple(max(1, n if c in (None, -1) else min(int(c), n)) for c, n in zip(chunks, shape))
        specs[key] = Spec(shape, dtype, blocks)
    if chunks is not None and all(spec.chunks is None for spec in specs.values()):
        raise StorageError(f"chunks={tuple(chunks)} suits no array for {name}. Give a length for each axis.")
    return specs
