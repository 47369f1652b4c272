"""The other files that a virtual or external dataset takes its values from.

HDF5 makes up whatever it does not find in them, so they are looked at on opening and watched afterwards.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outsize.errors import StorageError
from outsize.storage.contents import damaged
from outsize.storage.files import File, resolve
from outsize.storage.formats.hdf5.library import load_h5py, opened


def backing_files(dataset: Any, path: Path, name: str) -> list[File]:
    """A path that HDF5 takes from the working directory stays relative, so that a move away is noticed."""
    seen: set[tuple[Path, str]] = set()

    def visit(dataset: Any, path: Path) -> Iterator[File]:
        yield from _external_files(dataset)
        for entry in dataset.virtual_sources() if dataset.is_virtual else ():
            if "%b" in entry.file_name:  # a pattern, which stands for as many as there are
                continue
            place = path if entry.file_name == "." else _find(Path(entry.file_name), path, name)
            yield (file := File.snapshot(place))
            if "%b" in entry.dset_name or (key := (resolve(place), entry.dset_name)) in seen:
                continue
            seen.add(key)
            with opened(file, place) as root:
                source = root.get(entry.dset_name)
                if not isinstance(source, load_h5py().Dataset):
                    raise StorageError(
                        f"{name} takes values from {entry.dset_name!r} in {place}, which lacks it. "
                        "Restore that file."
                    )
                holder = place if source.file == root else Path(source.file.filename)
                yield File.snapshot(holder)
                yield from visit(source, holder)

    return list(dict.fromkeys(visit(dataset, path)))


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
    relative = Path(given.name) if given.is_absolute() else given
    beside = holder.parent / relative
    for place in (holder.parent / given, beside, relative, resolve(holder).parent / relative):
        if place.is_file():
            return place
    raise StorageError(f"{name} takes values from {given}, which is missing. Put it at {beside}.")
