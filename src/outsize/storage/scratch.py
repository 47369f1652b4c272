"""Arrays that the engine writes and reads back: scratch space, and the state of a resumable run."""

import contextlib
import json
import os
import secrets
import threading
import weakref
from collections.abc import Hashable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from outsize.errors import StorageError, format_bytes
from outsize.storage import boxes
from outsize.storage.base import Index
from outsize.storage.files import PARTIAL, File, PathLike, nearest_folder, require_space, resolve, writing
from outsize.storage.folders import LockedFolder, move_into_place, sweep
from outsize.storage.formats import NPY_MAGIC, npy
from outsize.storage.raw import Placement, RawSink, RawSource
from outsize.system.files import is_in_memory, temporary_folders
from outsize.system.libc import around_fork

_PREFIX = "outsize-scratch-"
_VERSION = 1

# By process and parent. A folder goes with the last of its arrays.
_folders: weakref.WeakValueDictionary[tuple[int, Path], LockedFolder] = weakref.WeakValueDictionary()
_unwanted: set[Path] = set()  # Windows removes no file that is mapped, so these are tried again
_creating = threading.Lock()
around_fork(before=_creating.acquire, after_in_parent=_creating.release, after_in_child=_creating.release)


def _lay_out(shape: Index, dtype: DTypeLike, chunks: Index | None) -> tuple[bytes, Placement]:
    """The header and the placement of an array of ours."""
    shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
    blocks = (
        None if chunks is None else tuple(max(1, min(int(c), n)) for c, n in zip(chunks, shape, strict=True))
    )
    if blocks is None and npy.can_name(dtype):
        header = npy.make_header(shape, dtype)
    else:
        fields = {"version": _VERSION, "shape": shape, "dtype": str(dtype), "chunks": blocks}
        header = b"\x93OUTSIZE" + json.dumps(fields).encode()
        header += b" " * (-len(header) % boxes.ALIGNMENT)
    return header, Placement.dense(len(header), shape, dtype, blocks)


class _WorkArray(RawSource, RawSink):
    def __init__(self, file: File, placement: Placement) -> None:
        RawSink.__init__(self, file, placement)
        RawSource.__init__(self, file, placement, str(file.path))


class ScratchArray(_WorkArray):
    """Both a source and a sink. Its file goes with it; an unpickled copy only borrows the file."""

    durable = False
    is_exposed = False  # whether others may be looking at the file, so that it must never change
    revision = 0  # how often it has been updated in place

    def sync(self) -> None:
        """Scratch is of no use after a crash."""

    def memmap(self) -> np.memmap | None:
        self.is_exposed = True
        return super().memmap()

    def identity(self) -> Hashable:
        return super().identity(), self.revision


class DurableArray(_WorkArray):
    """Like a `ScratchArray`, at a path where it stays. An array that is already there is reopened."""

    def __init__(self, path: PathLike, shape: Index, dtype: DTypeLike, chunks: Index | None = None) -> None:
        path = resolve(path)
        header, placement = _lay_out(shape, dtype, chunks)
        if not path.exists():
            with writing(path, placement.end):
                path.parent.mkdir(parents=True, exist_ok=True)
                with LockedFolder(path.parent, PARTIAL) as folder:
                    require_space(path, placement.end)
                    draft = File.create(folder.path / path.name, header, placement.end)
                    move_into_place(draft.path, path)
        with writing(path, 0):
            found = File(path, path.stat().st_size)
        if found.size != placement.end or found.read(0, len(header)) != header:
            raise StorageError(
                f"{path} does not hold the saved array of shape {placement.shape} of {placement.dtype}: "
                "it is damaged, or from another run or version. Delete its folder to start again."
            )
        super().__init__(File(path, placement.end), placement)

    def identity(self) -> Hashable:
        return super().identity(), File.snapshot(self.file.path).stamp


class Scratch:
    """Space on a disk for arrays that last as long as their objects."""

    def __init__(
        self, directory: PathLike | None = None, limit: int | None = None, allow_tmpfs: bool = False
    ) -> None:
        self.limit, self.allow_tmpfs = limit, allow_tmpfs
        self._requested = None if directory is None else Path(directory).expanduser().absolute()
        self._directory: Path | None = None
        self._sizes: dict[Path, int] = {}

    @property
    def used(self) -> int:
        """The bytes of the arrays that are alive."""
        return sum(self._sizes.copy().values())  # a finalizer may remove one at any time

    @property
    def directory(self) -> Path:
        """Where this process's folder is made. The first use clears away those of dead processes."""
        if self._directory is None:
            directory = self._requested or _default_directory()
            if not self.allow_tmpfs and is_in_memory(nearest_folder(directory)):
                raise StorageError(
                    f"The scratch folder {directory} is on tmpfs, where files take up memory. "
                    "Give a scratch_dir on a disk, or allow_tmpfs=True."
                )
            sweep(directory, _PREFIX)
            self._directory = directory
        return self._directory

    def require(self, nbytes: int) -> None:
        """Raise a `StorageError` unless ``nbytes`` more would fit."""
        if nbytes == 0:
            return
        _remove_unwanted()
        if self.limit is not None and self.used + nbytes > self.limit:
            raise StorageError(
                f"Not enough scratch space: {format_bytes(nbytes)} needed, "
                f"{format_bytes(max(0, self.limit - self.used))} free under the scratch_limit of "
                f"{format_bytes(self.limit)}. Raise the limit, or drop DiskArrays that are no longer needed."
            )
        require_space(self.directory, nbytes)

    def create(self, shape: Index, dtype: DTypeLike, chunks: Index | None = None) -> ScratchArray:
        """A new array of zero bytes. With ``chunks``, each block of that shape is contiguous in the file."""
        header, placement = _lay_out(shape, dtype, chunks)
        nbytes, key = placement.end - placement.offset, (os.getpid(), self.directory)
        with _creating, writing(self.directory, nbytes):
            self.require(nbytes)
            folder = _folders.get(key)
            if folder is None or not folder.path.exists():
                self.directory.mkdir(parents=True, exist_ok=True)
                folder = _folders[key] = LockedFolder(self.directory, _PREFIX)
            suffix = ".npy" if header.startswith(NPY_MAGIC) else ".bin"
            path = folder.path / f"{secrets.token_hex(8)}{suffix}"
            try:
                array = ScratchArray(File.create(path, header, placement.end), placement)
            except BaseException:
                del folder  # which the traceback would keep
                raise
            self._sizes[path] = nbytes
            weakref.finalize(array, self._discard, path, folder, os.getpid())
        return array

    def _discard(self, path: Path, folder: LockedFolder, owner: int) -> None:
        # Taking `folder` keeps it alive until now.
        del self._sizes[path]
        if os.getpid() == owner:
            _unwanted.add(path)
            _remove_unwanted()


def _remove_unwanted() -> None:
    for path in _unwanted.copy():
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            _unwanted.discard(path)


def _default_directory() -> Path:
    for directory in temporary_folders():
        existing = nearest_folder(directory.absolute())
        if os.access(existing, os.W_OK) and not is_in_memory(existing):
            return directory.absolute()
    raise StorageError("Found no writable folder on a disk for scratch space. Give one as scratch_dir.")
