"""The folder of a resumable run: its lock, its record, and the files that the record names.

A record is replaced in one step, after the files that it names are synced. A file is deleted only
once neither the record nor the run needs it. So the folder is valid at every moment.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from outsize.errors import StorageError
from outsize.storage import DurableArray, write_atomically
from outsize.storage.files import PARTIAL, PathLike, reading, resolve, writing
from outsize.storage.folders import sweep
from outsize.system.files import sync_path
from outsize.system.libc import UNSUPPORTED
from outsize.system.locks import try_lock

if TYPE_CHECKING:
    from filelock import BaseFileLock

Record = dict[str, Any]

_VERSION = 2
_RECORD, _LOCK = "outsize-resume.json", "outsize-resume.lock"
_ARRAY = re.compile(r"outsize-resume-[0-9a-f]{16}\.bin")


def _checksum(state: Record) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def _folder(given: PathLike) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "://" in os.fspath(given):
        raise StorageError(f"resume={given!r} is not a local folder. Give the path of one, which may be new.")
    return resolve(given)


def refusal(folder: Path, cause: str, remedy: str = "") -> StorageError:
    return StorageError(
        f"Cannot continue the run that is saved in {folder}: {cause}. {remedy}"
        f"To start again, give another folder or delete {folder / _RECORD}."
    )


def read_record(given: PathLike) -> Record | None:
    """What a folder's run last saved, if anything."""
    folder = _folder(given)
    with reading(folder / _RECORD):
        try:
            text = (folder / _RECORD).read_bytes()
        except FileNotFoundError:
            return None
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        document = json.loads(text)
        if document["version"] != _VERSION:
            cause = f"its layout has version {document['version']}, and this Outsize reads version {_VERSION}"
            raise refusal(folder, cause, "Use the Outsize that saved it. ")
        if document["checksum"] == _checksum(document["state"]):
            return document["state"]
    raise refusal(folder, "its record is damaged")


class CheckpointDirectory:
    """A folder that this run alone uses until the ``with`` block ends. Success empties it of our files."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = _folder(folder)
        self._recorded: set[str] = set()
        self._alive: weakref.WeakValueDictionary[str, DurableArray] = weakref.WeakValueDictionary()
        self._owner: int | None = os.getpid()
        with writing(self.folder, 0):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = self._take_lock()
        try:
            self.saved = read_record(self.folder)
        except BaseException:
            self._release_lock()
            raise
        self._recorded.update(self.saved["files"] if self.saved else ())
        self._remove_unrecorded()

    def _take_lock(self) -> "BaseFileLock":
        try:
            if lock := try_lock(self.folder / _LOCK):
                return lock
            cause = "is in use by a run that is still alive"
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            cause = "is on a file system without locks, so two runs could mix their states"
        raise StorageError(f"The resume folder {self.folder} {cause}. Give another folder.")

    def _release_lock(self) -> None:
        self._owner = None
        with contextlib.suppress(OSError):
            (self.folder / _LOCK).unlink()
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                with writing(self.folder, 0):
                    (self.folder / _RECORD).unlink(missing_ok=True)
                    if self._recorded:
                        sync_path(self.folder)
                self._recorded.clear()
            self._remove_unrecorded()
        finally:
            self._release_lock()

    def _remove_unrecorded(self) -> None:
        sweep(self.folder, PARTIAL)
        with contextlib.suppress(OSError):
            for name in filter(_ARRAY.fullmatch, os.listdir(self.folder)):
                self._discard(name)

    def _discard(self, name: str) -> None:
        if self._owner == os.getpid() and name not in self._recorded:
            with contextlib.suppress(OSError):
                (self.folder / name).unlink()

    def create(self, shape: Sequence[int], dtype: np.dtype) -> DurableArray:
        return self._open(f"outsize-resume-{secrets.token_hex(8)}.bin", shape, dtype)

    def reopen(self, name: str, shape: Sequence[int], dtype: np.dtype) -> DurableArray:
        if not (_ARRAY.fullmatch(name) and (self.folder / name).is_file()):
            raise refusal(self.folder, f"its file {name} is missing")
        return self._alive.get(name) or self._open(name, shape, dtype)

    def _open(self, name: str, shape: Sequence[int], dtype: np.dtype) -> DurableArray:
        array = self._alive[name] = DurableArray(self.folder / name, shape, dtype)
        weakref.finalize(array, self._discard, name)
        return array

    def holds(self, array: object) -> bool:
        return isinstance(array, DurableArray) and self._alive.get(array.file.path.name) is array

    def has_recorded(self, array: object) -> bool:
        return isinstance(array, DurableArray) and array.file.path.name in self._recorded

    def commit(self, record: Record, files: Iterable[DurableArray]) -> None:
        """Make ``record``, which needs ``files``, what the next run continues from."""
        by_name = {array.file.path.name: array for array in files}
        for array in by_name.values():
            array.sync()
        state = {**record, "files": sorted(by_name)}
        document = {"version": _VERSION, "checksum": _checksum(state), "state": state}
        self._recorded.update(by_name)  # an interrupt may leave either record in place
        write_atomically(self.folder / _RECORD, json.dumps(document).encode())
        before, self._recorded = self._recorded, set(by_name)
        for name in before.difference(self._alive):
            self._discard(name)
