"""What reading and writing need of h5py."""

import contextlib
from collections.abc import Iterator
from typing import Any

from outsize.errors import StorageError
from outsize.storage.contents import optional, parsing
from outsize.storage.files import File

OPEN_FILE = 640 * 1024  # what the library allocates for an open file, and a few pieces of a chunk


def load_h5py() -> Any:
    return optional("h5py", "HDF5 or NetCDF-4")


@contextlib.contextmanager
def opened(file: File, name: object) -> Iterator[Any]:
    h5py = load_h5py()
    with file.opened(), parsing(name):
        try:
            root = h5py.File(file.path, "r", rdcc_nbytes=0)
        except BlockingIOError as error:
            raise StorageError(
                f"{file.path} is locked by a program that writes it. Close it there."
            ) from error
        with root:
            yield root
