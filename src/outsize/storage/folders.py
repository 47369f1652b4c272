"""Temporary folders that do not outlast their process, and moving what is in them into place."""

import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Self

from outsize.storage import owners
from outsize.storage.files import PARTIAL, PathLike, resolve, writing
from outsize.storage.permissions import inherit_permissions
from outsize.storage.replacing import Move
from outsize.system.files import PRIVATE_FOLDER, is_mine, patiently, remove_tree, sync_path
from outsize.system.libc import UNSUPPORTED
from outsize.system.locks import try_lock

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LOCK = ".lock"


class LockedFolder:
    """A new, private folder that is removed with this object.

    If the process is killed, the next one on this host to make such a folder there removes it. The name tells
    the host and the process. The lock speaks for a process that cannot be seen, as in another container.
    """

    def __init__(self, parent: Path, prefix: str) -> None:
        sweep(parent, prefix)
        while True:
            mark, self._locks = owners.claim(), list["BaseFileLock"]()
            self.path = parent / f"{prefix}{mark}"
            self._finalize = weakref.finalize(self, _abandon, self.path, mark, self._locks, os.getpid())
            self._mark, self._owner = mark, os.getpid()
            try:
                if self._create():
                    break
            except BaseException:
                self.remove()
                raise
            self.remove()  # another process has swept it first

    def _create(self) -> bool:
        self.path.mkdir(PRIVATE_FOLDER)
        try:
            lock = try_lock(self.path / _LOCK)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            return True  # without locks here, nobody sweeps either
        if lock is not None:
            self._locks.append(lock)
        return lock is not None

    def remove(self) -> None:
        _abandon(self.path, self._mark, self._locks, self._owner)
        self._finalize.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def despite_interrupt(tidy: Callable[[], None]) -> None:
    """Call ``tidy``, which can be repeated. Ctrl-C lets it finish, unless it is pressed twice."""
    try:
        tidy()
    except (KeyboardInterrupt, SystemExit):
        tidy()
        raise


def _abandon(folder: Path, mark: str, locks: list["BaseFileLock"], owner: int) -> None:
    def tidy() -> None:
        owners.release(mark)  # so that the next sweep takes whatever is left
        if os.getpid() != owner:  # a forked child
            return
        try:
            remove_tree(folder)
        finally:
            while locks:
                locks.pop().release()
        remove_tree(folder)  # NFS and Windows keep the lock's file, and so its folder, while it is open

    despite_interrupt(tidy)


def sweep(parent: Path, prefix: str) -> None:
    """Remove the folders that dead processes of this user, on this host, left."""
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                folder, mark = Path(entry.path), entry.name.removeprefix(prefix)
                if (
                    entry.name.startswith(prefix)
                    and entry.is_dir(follow_symlinks=False)
                    and is_mine(entry.stat())
                    and owners.seems_abandoned(mark)
                    and (lock := try_lock(folder / _LOCK)) is not None
                ):
                    _abandon(folder, mark, [lock], os.getpid())


def sync_tree(root: Path) -> None:
    """Sync a file, or a folder and all that is in it."""
    paths = (os.path.join(folder, name) for folder, inner, files in os.walk(root) for name in inner + files)
    with ThreadPoolExecutor(8) as pool:  # syncs that wait together share a journal commit
        while batch := list(itertools.islice(paths, 64)):
            list(pool.map(functools.partial(sync_path, is_last=False), batch))
    sync_path(root)


def move_into_place(draft: Path, target: Path) -> None:
    """Sync a file or folder, and in one step give it a name that must be free."""
    sync_tree(draft)
    Move(draft, target, overwrite=False).make()


def write_atomically(path: PathLike, data: bytes) -> None:
    """Create or replace a small file, so that a crash leaves either the old contents or the new."""
    target = resolve(path)
    with writing(target, len(data)), LockedFolder(target.parent, PARTIAL) as folder:
        draft = folder.path / "draft"
        draft.write_bytes(data)
        inherit_permissions(draft, target)
        sync_path(draft)
        patiently(draft.replace, target)
        sync_path(target.parent)
