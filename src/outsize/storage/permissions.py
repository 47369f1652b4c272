"""Giving a new file or store the owner, group and permissions of the one that it replaces."""

import contextlib
import os
import stat
from pathlib import Path

from outsize.storage.formats.zarr import DOCUMENTS
from outsize.system.files import copy_access_lists


def inherit_permissions(new: Path, old: Path) -> None:
    """Make ``new``, and all that is in it, as open as ``old`` and no more, if that exists.

    In a store, what has no namesake follows the nearest old folder, or that folder's Zarr document.
    """
    if not old.exists():
        return
    if new.is_dir() and old.is_dir():
        _inherit_tree(new, old, old, None)
    elif new.is_dir():  # a store in the place of a file
        _inherit_tree(new, old, old, old)
    else:
        _copy(new, old)


def _inherit_tree(new: Path, old: Path, folder_model: Path, file_model: Path | None) -> None:
    if old.is_dir():
        folder_model = old
        file_model = next((old / key for key in DOCUMENTS if (old / key).is_file()), file_model)
    with os.scandir(new) as entries:
        for entry in entries:
            path, namesake = new / entry.name, old / entry.name
            if entry.is_dir():
                _inherit_tree(path, namesake, folder_model, file_model)
            elif model := namesake if namesake.is_file() else file_model:
                _copy(path, model)
    _copy(new, folder_model)


def _copy(path: Path, model: Path) -> None:
    have, want = path.stat(), model.stat()
    mode = stat.S_IMODE(want.st_mode)
    if stat.S_ISDIR(have.st_mode) and not stat.S_ISDIR(want.st_mode):
        mode |= (mode & 0o444) >> 2  # whoever may read a folder must be able to enter it
    if have.st_gid != want.st_gid:
        try:
            os.chown(path, -1, want.st_gid)
        except OSError:  # we are not in that group, so ours gets no more than everyone does
            mode &= ~0o070 | (mode & 0o007) << 3
    copy_access_lists(path, model)
    if mode != stat.S_IMODE(path.stat().st_mode):
        path.chmod(mode)
    if have.st_uid != want.st_uid:
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(path, want.st_uid, -1)
