"""Outputs, which appear whole or not at all."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes, formats, trees
from outsize.storage.base import Sink, Source
from outsize.storage.contents import Spec, is_count
from outsize.storage.files import PARTIAL, PathLike, is_stray, require_space, resolve, writing
from outsize.storage.folders import LockedFolder, despite_interrupt, sync_tree
from outsize.storage.formats.zarr import DOCUMENTS
from outsize.storage.opening import open_arrays
from outsize.storage.permissions import inherit_permissions
from outsize.storage.remote.address import Address
from outsize.storage.replacing import Move
from outsize.storage.urls import is_remote, local_name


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
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise StorageError(
                f"Cannot save to a {type(path).__name__}. Give the path first, then the arrays."
            )
        name = local_name(os.fspath(path))
        suffix = Path(name).suffix.lower()
        if suffix not in formats.WRITERS:
            raise StorageError(
                f"The suffix of {name} names no format to write. Use one of {', '.join(formats.WRITERS)}, "
                "or .nc for a Dataset of xarray."
            )
        self._aim(name, overwrite, storage_options)

        leaves, structure = trees.flatten(tree_of_specs)
        specs = _make_specs(leaves, chunks, suffix, name)
        self._keys, self._lone = list(specs), any(leaf is tree_of_specs for leaf in leaves.values())
        self._nbytes = sum(boxes.count_bytes(spec.shape, spec.dtype) for spec in specs.values())
        metadata = dict(metadata or {})
        if not all(isinstance(text, str) for item in metadata.items() for text in item):
            raise StorageError(f"The metadata for {name} must map text to text.")
        if suffix == ".npy" and (metadata or not self._lone):
            raise StorageError(f"{name} can hold just one bare array. Use .safetensors, .zarr or .h5.")
        if not (self._lone and self._is_zarr):
            metadata[trees.STRUCTURE] = structure

        try:
            if isinstance(self._target, Address):
                self._begin_remote(self._target, specs, metadata)
            else:
                self._begin_local(self._target, specs, metadata)
        except BaseException:
            self._discard()
            raise

    def _aim(self, name: str, overwrite: bool, storage_options: Mapping[str, Any] | None = None) -> None:
        self._suffix, self._overwrite = Path(name).suffix.lower(), overwrite
        self._is_zarr = self._suffix == ".zarr"
        self._target = Address.of(name, storage_options) if is_remote(name) else resolve(name)
        self._folder: LockedFolder | None = None
        self._move: Move | None = None
        self._is_uploading = False

    def _make_room(self, target: Path) -> None:
        if not target.parent.is_dir():
            raise StorageError(f"The folder {target.parent} does not exist. Create it first.")
        self._check_replaceable(target)
        self._folder = LockedFolder(target.parent, PARTIAL)
        self._draft_path = self._folder.path / target.name

    def _begin_local(self, target: Path, specs: dict[str, Spec], metadata: dict[str, str]) -> None:
        with writing(target, self._nbytes):
            self._make_room(target)
            if self._is_zarr:  # whose size is not known until it is compressed
                from outsize.storage.formats.zarr import stores, writer

                self._draft_path.mkdir()
                self._draft = writer.Draft(stores.Folder(self._draft_path), specs, metadata, self._lone)
                self.sinks = list(self._draft.arrays)
            else:
                require_space(target, self._nbytes)
                self.sinks = formats.writer(self._suffix).create(self._draft_path, specs, metadata)

    def _check_replaceable(self, target: Path) -> None:
        if not target.exists():
            return
        if not self._overwrite:
            raise StorageError(f"{target} exists. Pass overwrite=True to replace it.")
        is_store = target.is_dir() and (
            any((target / key).exists() for key in DOCUMENTS) or all(map(is_stray, os.listdir(target)))
        )
        if not (target.is_file() or (is_store and self._is_zarr)):
            raise StorageError(
                f"{target} is neither a file nor a Zarr store, so it is not replaced. Move it away."
            )

    def _begin_remote(self, address: Address, specs: dict[str, Spec], metadata: dict[str, str]) -> None:
        from outsize.storage.formats.zarr import remote, writer

        store = remote.store_at(address)
        if not self._is_zarr or address.is_http:
            raise StorageError(f"Cannot write {store}. Save to a local path, or as .zarr to s3:// or gs://.")
        self._draft = writer.Draft(store, specs, metadata, self._lone)
        self.sinks = list(self._draft.arrays)
        writer.make_room(store, overwrite=self._overwrite)
        self._is_uploading = True

    def publish(self) -> list[Source]:
        """Sync what the sinks were given, put it in place in one step, and open it."""
        return publish_together([self])[0]

    def _prepare(self) -> None:
        """Do all that can be done before anything shows."""
        if isinstance(target := self._target, Path):
            with writing(target, self._nbytes):
                self._finish_draft()
                self._check_replaceable(target)
                inherit_permissions(self._draft_path, target)
                sync_tree(self._draft_path)
                self._move = Move(self._draft_path, target, overwrite=self._overwrite)

    def _finish_draft(self) -> None:
        if self._is_zarr:
            self._draft.finish()

    def _show(self, *, is_last: bool) -> list[Source]:
        if self._move:
            with writing(self._move.target, self._nbytes):
                self._check_replaceable(self._move.target)
                self._move.make(is_last=is_last)
        else:
            self._draft.finish()
        return self._arrays()

    def _arrays(self) -> list[Source]:
        arrays = open_arrays(self._target)
        return list(arrays.values()) if self._lone else [arrays[key] for key in self._keys]

    def _settle(self, *, keep: bool) -> None:
        """Make the move final, or undo it. Calling this again does no harm."""
        if self._move:
            with writing(self._move.target, 0):
                self._move.keep() if keep else self._move.undo()
            self._move = None
        if keep:
            self._is_uploading = False

    def _discard(self) -> None:
        if self._is_uploading and isinstance(self._target, Address):
            from outsize.storage.formats.zarr import remote, writer

            writer.abandon(remote.store_at(self._target))
            self._is_uploading = False
        if self._folder:
            self._folder.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._discard()


class LibraryOutput(Output):
    """A local file or store that another library writes, at ``draft``."""

    def __init__(self, path: PathLike, nbytes: int, *, overwrite: bool) -> None:
        self._aim(local_name(os.fspath(path)), overwrite)
        self._nbytes, self.sinks = nbytes, []
        if not isinstance(self._target, Path):
            raise StorageError(f"Labels are saved to local paths only. For {self._target}, call to_zarr.")
        with self.blamed():
            self._make_room(self._target)
        self.draft = self._draft_path

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        """Name the target, not the draft, if the file system fails."""
        return writing(Path(str(self._target)), self._nbytes)

    def _finish_draft(self) -> None:
        """The library has closed it."""

    def _arrays(self) -> list[Source]:
        return []


def chunk_lengths(chunks: Sequence[int | None], shape: Sequence[int]) -> tuple[int, ...]:
    """Return the chunks that a user named, of which -1 and None are a whole axis."""
    if not all(length in (None, -1) or (is_count(length) and length) for length in chunks):
        raise StorageError(f"chunks={chunks} must be positive lengths, or -1 for a whole axis.")
    return tuple(max(1, n if c is None or c == -1 else min(int(c), n)) for c, n in zip(chunks, shape))


def publish_together(outputs: Sequence[Output]) -> list[list[Source]]:
    """Publish all the outputs, and return the arrays of each; or else leave every path as it was."""
    is_complete = False

    # Its own function, since Python 3.13 can skip the handler below for Ctrl-C in an inlined comprehension.
    def show() -> list[list[Source]]:
        for output in outputs:
            output._prepare()
        return [output._show(is_last=output is outputs[-1]) for output in outputs]

    def settle() -> None:
        nonlocal is_complete
        is_complete = is_complete or any(output._move and output._move.is_final() for output in outputs)
        with contextlib.ExitStack() as steps:  # one that fails does not stop the others
            for output in outputs:
                steps.callback(output._settle, keep=is_complete)
        for output in outputs:
            output._discard()

    try:
        arrays = show()
        is_complete = True
        settle()
    except BaseException:
        despite_interrupt(settle)
        raise
    return arrays


def _make_specs(leaves: dict[str, Any], chunks: Any, suffix: str, name: str) -> dict[str, Spec]:
    if chunks is not None:
        if suffix in (".npy", ".safetensors"):
            raise StorageError(f"{name} has no chunks. Leave them out, or use .zarr or .h5.")
        chunks = list(chunks) if np.iterable(chunks) else [chunks]
        chunk_lengths(chunks, ())
    specs = {}
    for key, leaf in leaves.items():
        try:
            shape, dtype = tuple(map(int, leaf.shape)), boxes.native(np.dtype(leaf.dtype))
        except (AttributeError, TypeError) as error:
            raise StorageError(
                f"{key!r} is not an array of numbers, so {name} cannot hold it. Convert it."
            ) from error
        if not formats.writer(suffix).can_name(dtype):
            others = " or ".join(
                other for other in (".safetensors", ".zarr") if formats.writer(other).can_name(dtype)
            )
            raise StorageError(
                f"{name} cannot record the dtype {dtype}. "
                + (f"Save it as {others}." if others else "Convert it to another dtype.")
            )
        blocks = None
        if chunks is not None and len(chunks) == len(shape):
            blocks = chunk_lengths(chunks, shape)
        specs[key] = Spec(shape, dtype, blocks)
    if chunks is not None and all(spec.chunks is None for spec in specs.values()):
        raise StorageError(f"chunks={tuple(chunks)} suits no array for {name}. Give a length for each axis.")
    return specs
