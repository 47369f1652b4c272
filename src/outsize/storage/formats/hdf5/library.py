"""What reading and writing need of h5py."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from outsize.errors import StorageError
from outsize.storage.contents import optional, parsing
from outsize.storage.files import File
from outsize.storage.remote.filesystems import RemoteStream
from outsize.storage.remote.ranges import AnyFile
from outsize.system.libc import UNSUPPORTED

OPEN_FILE = 640 * 1024  # what the library allocates for an open file, and a few pieces of a chunk


def load_h5py() -> Any:
    return optional("h5py", "HDF5 or NetCDF-4")


@contextlib.contextmanager
def opened(file: AnyFile, name: object, stream: RemoteStream | None = None) -> Iterator[Any]:
    if isinstance(file, File):
        with file.opened(), parsing(name), _open_local(file) as root:
            yield root
    else:
        with parsing(name), load_h5py().File(stream or RemoteStream(file), "r", rdcc_nbytes=0) as root:
            yield root


def _open_local(file: File) -> Any:
    """Lock the file if that can be done, and in the same way as any handle that this process has on it."""
    *preferred, last = None, False, "best-effort", True
    attempt = functools.partial(load_h5py().File, file.path, "r", rdcc_nbytes=0)
    for locking in preferred:
        try:
            return attempt(locking=locking)
        except OSError as error:
            if "unable to lock" in str(error) and error.errno in UNSUPPORTED:
                continue
            if isinstance(error, BlockingIOError):
                raise StorageError(
                    f"{file.path} is locked by a program that writes it. Close it there."
                ) from error
            if "locking" not in str(error):
                raise
    return attempt(locking=last)
