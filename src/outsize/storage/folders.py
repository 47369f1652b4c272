"""Temporary folders that do not outlast their process, and moving what is in them into place."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import secrets
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from outsize.storage import system
from outsize.storage.files import PARTIAL, PathLike, resolve, sync_path, writing


class LockedFolder:
    """A new folder, removed with this object. If the process is killed, the next such folder's maker does it.

    A lock tells the living from the dead. Unlike a process id, it is never reused, and it means the same
    in every container.
    """

    def __init__(self, parent: Path, prefix: str) -> None:
        sweep(parent, prefix)
        while True:
            self.path = parent / f"{prefix}{secrets.token_hex(8)}"
            self.path.mkdir(0o700)
            try:
                lock = _lock(self.path)
            except OSError as error:
                if error.errno not in system.UNSUPPORTED:
                    shutil.rmtree(self.path, ignore_errors=True)
                    raise
                lock = os.open(self.path, os.O_RDONLY)  # without locks here, nobody sweeps either
            if lock is not None:  # else another process swept it first
                break
        self._remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._remove()


def _lock(folder: Path) -> int | None:
    """A descriptor that holds the folder's lock, or None if the folder is taken or gone."""
    with contextlib.ExitStack() as cleanup, contextlib.suppress(BlockingIOError, FileNotFoundError):
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o600)
        cleanup.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), (folder / ".lock").stat()):
            cleanup.pop_all()
            return descriptor
    return None


def _remove(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # not a forked child
        shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # NFS keeps a file, and so its folder, while it is open
            folder.rmdir()


def sweep(parent: Path, prefix: str) -> None:
    """Remove the folders that dead processes of this user left."""
    ours = re.compile(re.escape(prefix) + "[0-9a-f]{16}")
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if ours.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False):
                    folder = Path(entry.path)
                    if entry.stat().st_uid == os.getuid() and (lock := _lock(folder)) is not None:
                        _remove(folder, lock, os.getpid())


def sync_tree(root: Path) -> None:
    """Sync a file, or a folder and all that is in it."""
    paths = (os.path.join(folder, name) for folder, inner, files in os.walk(root) for name in inner + files)
    with ThreadPoolExecutor(8) as pool:  # syncs that wait together share a journal commit
        while batch := list(itertools.islice(paths, 64)):
            list(pool.map(sync_path, batch))
    sync_path(root)


def move_into_place(draft: Path, target: Path, *, overwrite: bool) -> None:
    """Sync a file or folder and give it its name in one step. What it replaces may be left at ``draft``."""
    sync_tree(draft)
    if not (overwrite and target.exists()):
        if not system.rename(draft, target, swap=False):
            if target.exists():
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            draft.rename(target)
    elif draft.is_file() and target.is_file():
        draft.replace(target)
    elif not system.rename(draft, target, swap=True):
        # Two steps. A crash between them leaves the old one whole, under a name that is never swept.
        old = target.rename(target.with_name(f"{target.name}.replaced-{secrets.token_hex(4)}"))
        try:
            draft.rename(target)
        except BaseException:
            old.rename(target)
            raise
        old.rename(draft)
    sync_path(target.parent)


def write_atomically(path: PathLike, data: bytes) -> None:
    """Create or replace a small file, so that a crash leaves either the old contents or the new."""
    target = resolve(path)
    with writing(target, len(data)), LockedFolder(target.parent, PARTIAL) as folder:
        draft = folder.path / "draft"
        draft.write_bytes(data)
        sync_path(draft)
        draft.replace(target)
        sync_path(target.parent)
