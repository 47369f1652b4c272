"""The other files that a virtual or external dataset takes its values from.

HDF5 makes up whatever it does not find in them, so they are looked at on opening and watched afterwards.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outsize.errors import StorageError
from outsize.storage.contents import damaged
from outsize.storage.files import File, resolve
from outsize.storage.formats.hdf5.library import load_h5py, opened
from outsize.system.files import free_descriptors

_SPARE_DESCRIPTORS = 32  # for what other threads open meanwhile
_holding_sources = threading.RLock()


def is_pattern(name: str) -> bool:
    """Return True if a source's name has "%b" in it, and so stands for as many as there are."""
    return "%b" in name.replace("%%", "")


@contextlib.contextmanager
def source_dataset(file_name: str, key: str, holder: Path, name: str) -> Iterator[tuple[File, Any]]:
    """Open a source of the virtual dataset in ``holder``, and give the file that it lies in too.

    A path that HDF5 takes from the working directory stays relative, so that a move away is noticed.
    """
    place = holder if file_name == "." else _find(Path(file_name.replace("%%", "%")), holder, name)
    file = File.snapshot(place)
    with opened(file, place) as root:
        source = root.get(key.replace("%%", "%"))
        if not isinstance(source, load_h5py().Dataset):
            raise StorageError(
                f"{name} takes values from {key!r} in {place}, which lacks it. Restore that file."
            )
        yield (file if source.file == root else File.snapshot(Path(source.file.filename))), source


def backing_files(dataset: Any, path: Path, name: str) -> list[File]:
    """List the files, at all depths, that the library would open to read a dataset in ``path``."""
    seen: set[tuple[Path, str, str]] = set()

    def visit(dataset: Any, path: Path) -> Iterator[File]:
        yield from _external_files(dataset)
        for entry in dataset.virtual_sources() if dataset.is_virtual else ():
            if (key := (resolve(path), entry.file_name, entry.dset_name)) in seen:
                continue
            seen.add(key)
            if is_pattern(entry.file_name) or is_pattern(entry.dset_name):
                yield from _numbered_files(entry.file_name, path, name)
                continue
            with source_dataset(entry.file_name, entry.dset_name, path, name) as (file, source):
                yield file
                yield from visit(source, file.path)

    return list(dict.fromkeys(visit(dataset, path)))


def _numbered_files(pattern: str, holder: Path, name: str) -> Iterator[File]:
    """List the files of a pattern, which end at the first number that is missing."""
    for number in itertools.count() if is_pattern(pattern) else range(pattern != "."):
        given = "%".join(part.replace("%b", str(number)) for part in pattern.split("%%"))
        try:
            yield File.snapshot(_find(Path(given), holder, name))
        except StorageError:
            return


@contextlib.contextmanager
def descriptors_for(count: int, name: str) -> Iterator[None]:
    """Make sure that the library can hold ``count`` source files open, or it would fill in for some."""
    with _holding_sources:
        if (free := free_descriptors(count + _SPARE_DESCRIPTORS)) < count + _SPARE_DESCRIPTORS:
            raise StorageError(
                f"{name} is a virtual dataset that needs its {count} files open at once, and this process "
                f"may open {max(free - _SPARE_DESCRIPTORS, 0)} more. Raise the limit with ulimit -n, "
                "or open the source files themselves."
            )
        yield


def _external_files(dataset: Any) -> Iterator[File]:
    remaining = dataset.nbytes
    for given, offset, size in dataset.external or ():
        if needed := min(size, remaining):
            file = File.snapshot(Path(given))
            if file.size < offset + needed:
                raise damaged(given, f"it is truncated, with {file.size} bytes of {offset + needed}")
            yield file
            remaining -= needed


def _find(given: Path, holder: Path, name: str) -> Path:
    """Where HDF5 finds a source file. It drops the folders of an absolute name, but not of a relative one."""
    relative = Path(given.name) if given.root else given
    beside = holder.parent / relative
    for place in (holder.parent / given, beside, relative, resolve(holder).parent / relative):
        if place.is_file():
            return place
    raise StorageError(f"{name} takes values from {given}, which is missing. Put it at {beside}.")
