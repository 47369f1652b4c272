"""From what a user hands to ``oz.open`` to sources. A format's modules are imported when it is met."""

import difflib
import functools
import glob
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes, formats, trees
from outsize.storage.base import Source
from outsize.storage.contents import SPARSE, Contents, LeftOut, Options, is_count
from outsize.storage.files import File, is_stray, reading, resolve
from outsize.storage.formats import npy
from outsize.storage.formats.zarr import DOCUMENTS
from outsize.storage.remote.address import Address, checked
from outsize.storage.remote.filesystems import RemoteFile, matches
from outsize.storage.remote.requests import overlapped
from outsize.storage.urls import as_text, is_remote, local_name

_LISTED_KEYS = 30
_LISTED_CAUSES = 3
_FILE_SUFFIXES = (".npy", ".safetensors", ".h5", ".hdf5", ".h5ad", ".mat", ".nc", ".nc4")


def open_source(
    source: Any,
    key: str | None = None,
    *,
    dtype: Any = None,
    shape: Any = None,
    offset: int = 0,
    decode: bool = True,
    missing_chunks: str = "fill",
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """A `Source`; for a container and no key, a dict of them, or the pytree that was saved there.

    A key that names a group gives the dict of what is under it. Only headers are read.
    """
    if missing_chunks not in ("fill", "error"):
        raise StorageError(f"missing_chunks={missing_chunks!r} must be 'fill' or 'error'.")
    if not isinstance(key, str | None):
        raise StorageError(f"key={key!r} must be text, such as 'weights' or 'group/array'.")
    if dtype is None and (shape is not None or offset != 0):
        raise StorageError(
            "shape and offset describe raw binary, which needs a dtype too. Give one, or neither."
        )
    parts = expand(source, checked(storage_options))
    if key and key.startswith("/") and not _has_key(parts[0], key):  # as HDF5's own tools show it
        key = key.strip("/") or None
    options = Options(key, decode, missing_chunks)
    names = [_name(part) for part in parts]
    if dtype is not None:
        files = [_regular_file(resolve(_local(part))) for part in parts]
        if not any(_has_header(file, offset) for file in files):
            tables = [npy.read_headerless(file, dtype, shape, offset) for file in files]
            return _select(tables[0] if len(tables) == 1 else _join(tables, names), key, names[0])
    tables = _read_all(parts, options)
    if len(tables) == 1:
        contents = tables[0]
    elif _names_dimensions(tables[0], key):
        contents = _join_by_name(parts, tables, options, may_sort=not isinstance(source, list | tuple))
    else:
        contents = _join(tables, names)
    opened = _select(contents, key, names[0])
    if dtype is not None:
        _require_as_described(opened, dtype, shape, names[0])
    return opened


def _has_key(source: Any, key: str) -> bool:
    return (_is_path(source) or isinstance(source, Address)) and key in _read_contents(
        source, Options()
    ).arrays


def _has_header(file: File, offset: Any) -> bool:
    """Return True if ``offset`` is at the start of a header that we know. Inside one, it is an error."""
    reader = formats.reader(file)
    if reader is npy and is_count(offset) and 0 < offset < (first := npy.header_length(file.read(0, 12))):
        raise StorageError(
            f"offset={offset} is inside the .npy header of {file.path}, whose values start at {first}. "
            "Leave out dtype, shape and offset."
        )
    if reader is None or offset != 0 or reader.__name__.endswith(("parquet", "tiff")):  # marks of four bytes
        return False
    if reader.__name__.endswith("safetensors"):  # it has no signature, so raw numbers may look like its start
        try:
            reader.read_contents(file, Options())
        except StorageError:
            return False
    return True


def _require_as_described(opened: Any, dtype: Any, shape: Any, name: str) -> None:
    wanted = boxes.native(npy.parse_dtype(dtype))
    lengths = None if shape is None else tuple(shape) if np.iterable(shape) else (shape,)
    if not (isinstance(opened, Source) and opened.dtype == wanted and lengths in (None, opened.shape)):
        holds = f"{opened.dtype} of shape {opened.shape}" if isinstance(opened, Source) else "several arrays"
        raise StorageError(
            f"{name} is not raw binary: its header says that it holds {holds}. Leave out dtype and shape, "
            "and convert the array with astype or reshape."
        )


def open_arrays(path: Address | Path | str) -> dict[Any, Source]:
    """All arrays of a file that we wrote, by their keys and without their nesting."""
    contents = _read_contents(Address.of(str(path), None) if is_remote(path) else path, Options())
    return {key: contents.open(key) for key in contents.arrays}


def read_metadata(source: Any) -> dict[str, str]:
    """The text stored beside the arrays of a `Source`'s file, or of anything that `open_source` takes."""
    holder = source if isinstance(source, Source) else _read_contents(expand(source)[0], Options())
    return {
        key: value
        for key, value in holder.metadata.items()
        if key not in (trees.STRUCTURE, trees.VARIABLE, SPARSE)
    }


def names_dimensions(source: Any) -> bool:
    """Whether a container, or the first of several, names an axis."""
    contents = _read_contents(expand(source)[0], Options())
    return None not in contents.arrays and _names_dimensions(contents, None)


def _is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def _name(source: Any) -> str:
    if isinstance(source, Address):
        return str(source)
    return os.fsdecode(source) if _is_path(source) else f"The {type(source).__name__}"


def _local(source: Any) -> Path:
    """The path as it was given, with its links."""
    if not _is_path(source):
        raise StorageError(f"{_name(source)} is not a local file, as raw binary must be. Leave out dtype.")
    return Path(local_name(os.fsdecode(source)))


def expand(source: Any, storage_options: Mapping[str, Any] | None = None) -> list[Any]:
    """The things to join: a list in its own order, the matches of a glob in natural order."""
    if isinstance(source, list | tuple):
        if not source:
            raise StorageError("The list of files is empty. Give at least one.")
        return [part for entry in source for part in expand(entry, storage_options)]
    if is_remote(source := as_text(source)):
        address = Address.of(source, storage_options)
        urls = sorted(matches(address), key=_natural_order) if address.is_pattern else [address.url]
        return [replace(address, url=url) for url in urls]
    if not _is_path(source):
        return [source]
    pattern = os.path.expanduser(local_name(os.fsdecode(source)))
    if os.path.lexists(pattern) or not set(pattern) & set("*?["):
        return [source]
    if found := [name for name in glob.glob(pattern, recursive=True) if not is_stray(os.path.basename(name))]:
        return sorted(found, key=_natural_order)
    raise StorageError(f"No file matches {pattern}. Check the pattern and the working directory.")


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts part2 before part10."""
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"([0-9]+)", name))], name


def _regular_file(path: Path) -> File:
    file = File.snapshot(path)
    if not path.is_file():
        raise StorageError(f"{path} is not a regular file. Give the path of one that holds an array.")
    return file


def _read_all(parts: list[Any], options: Options) -> list[Contents]:
    read = functools.partial(_read_contents, options=options)
    return list(overlapped(read, parts) if isinstance(parts[0], Address) else map(read, parts))


def _read_contents(source: Any, options: Options) -> Contents:
    if isinstance(source, Address):
        return _read_remote(source, options)
    if not _is_path(source):
        from outsize.storage import objects

        return objects.read_contents(source, options)
    path = resolve(_local(source))
    with reading(path):
        is_folder = path.is_dir()
    if is_folder or (path.name in DOCUMENTS and path.exists()):
        return _read_folder(path if is_folder else path.parent, options)
    return _read_file(_regular_file(path), _local(source), options)


def _read_remote(address: Address, options: Options) -> Contents:
    """Look for a store and for a file, first for the one that the name suggests."""
    is_file = str(address).lower().endswith(_FILE_SUFFIXES)
    if is_file and (contents := _read_remote_file(address, options)):
        return contents
    from outsize.storage.formats.zarr import reader, remote

    store = remote.store_at(address)
    if contents := reader.read_contents(store, options):
        return contents
    if not (is_file or str(address).endswith(".zarr")) and (contents := _read_remote_file(address, options)):
        return contents
    store.require_access()
    raise StorageError(f"There is no Zarr store or file at {address}. Check the address.")


def _read_remote_file(address: Address, options: Options) -> Contents | None:
    if (file := RemoteFile.snapshot(address)) is None:
        return None
    reader = formats.reader(file)
    if reader is None or not reader.__name__.endswith(formats.BY_RANGES):
        raise StorageError(
            f"{address} is not Zarr, .npy, safetensors, HDF5 or NetCDF-4, which are read by URL. "
            "Download it first."
        )
    return reader.read_contents(file, options)


def _read_folder(folder: Path, options: Options) -> Contents:
    from outsize.storage.formats import orbax, safetensors
    from outsize.storage.formats.zarr import reader, stores

    contents = reader.read_contents(stores.Folder(folder), options)
    if contents := contents or safetensors.read_folder(folder, options) or orbax.read_folder(folder, options):
        return contents
    if parts := sorted(
        map(str, folder.rglob("[!._]*.parquet")), key=_natural_order
    ):  # as Spark writes a table
        return _join([_read_contents(part, options) for part in parts if os.path.isfile(part)], parts)
    raise StorageError(
        f"{folder} is a folder, but not a Zarr store, a checkpoint or a Parquet table. "
        f"To join files in it, give a glob such as {folder / '*.npy'}."
    )


def _read_file(file: File, given: Path, options: Options) -> Contents:
    if reader := formats.reader(file):
        return reader.read_contents(file, options)
    if formats.is_json(file.read(0, 9)):
        from outsize.storage.formats import safetensors

        # Its shards lie beside the name given, which in a download cache is a link to somewhere else.
        return safetensors.read_index(resolve(given.parent) / given.name, options)
    if file.size == 0:
        raise StorageError(f"{file.path} is empty. Copy or write it again.")
    if known := formats.unread_format(file):
        raise StorageError(
            f"{file.path} is {known}. Open it there, and give oz.open the reader: "
            "any object with a shape, a dtype and slicing is streamed."
        )
    raise StorageError(
        f"{file.path} is not .npy, .npz, safetensors, Zarr, HDF5, NetCDF, Parquet or TIFF, or its start is "
        "damaged. If it is raw binary, give its dtype and shape."
    )


def _join(tables: list[Contents], names: list[str]) -> Contents:
    from outsize.storage.joined import JoinedSource
    from outsize.storage.views import OneRow

    def join(key: str | None) -> Source:
        for table, name in zip(tables, names):
            if key not in table.arrays:
                raise _unknown_key(table, key, name)
        parts = [table.arrays[key]() for table in tables]
        return JoinedSource([OneRow(part) for part in parts] if tables[0].is_one_image else parts)

    keys = {key: opener for table in tables for key, opener in table.arrays.items()}
    if len(keys) == sum(len(table.arrays) for table in tables) and all(t.is_shard for t in tables):
        return Contents(keys, _shared_metadata(tables))
    return Contents({key: functools.partial(join, key) for key in keys}, _shared_metadata(tables))


def _names_dimensions(contents: Contents, key: str | None) -> bool:
    """Return True if the wanted array, or any in a container, names an axis. A scalar may be among such."""
    if key in contents.labels and key is not None:
        labels = contents.labels[key]()
        return any(labels.dims) or not labels.shape
    return any(any(label().dims) for label in contents.labels.values())


def _join_by_name(parts: list[Any], tables: list[Contents], options: Options, *, may_sort: bool) -> Contents:
    from outsize.storage.dimensions import Member, NamedJoin

    names, whole = list(map(_name, parts)), tables
    if options.key is not None or not options.decode:  # the coordinates are needed too, and their meaning
        everything = Options(missing_chunks=options.missing_chunks)
        whole = _read_all(parts, everything)
    if not all(_names_dimensions(table, None) for table in whole):
        return _join(tables, names)
    join = NamedJoin(list(map(Member, whole, names)), tables, may_sort=may_sort, decode=options.decode)
    keys = dict.fromkeys(key for table in tables for key in table.arrays)
    return Contents({key: functools.partial(join.open, key) for key in keys}, _shared_metadata(tables))


def _shared_metadata(tables: list[Contents]) -> dict[str, str]:
    return {
        key: text
        for key, text in tables[0].metadata.items()
        if key != SPARSE and all(t.metadata.get(key) == text for t in tables)
    }


def _select(contents: Contents, key: str | None, name: str) -> Any:
    if key is None and contents.metadata.get(trees.VARIABLE, "") in contents.arrays:
        key = contents.metadata[trees.VARIABLE]
    if key in contents.arrays:
        return contents.open(key)
    prefix = f"{key.rstrip('/')}/" if key is not None else ""
    members = [member for member in contents.arrays if member is not None and member.startswith(prefix)]
    if key is not None and not members:
        raise _unknown_key(contents, key, name)
    arrays, refusals = {}, {}
    for member in members:
        try:
            arrays[member.removeprefix(prefix)] = contents.open(member)
        except LeftOut as error:
            refusals[member] = error
    if refusals:
        _report(refusals, name, is_all=not arrays)
    structure = contents.metadata.get(trees.STRUCTURE) if key is None else None
    # The names differ if another program has added or removed arrays.
    if structure and set(trees.leaf_names(structure, name)) == set(arrays):
        return trees.unflatten(structure, arrays.__getitem__, name)
    return arrays


def _report(refusals: dict[str, LeftOut], name: str, *, is_all: bool) -> None:
    errors = list(refusals.values())
    if is_all:
        raise errors[-1]
    keys = ", ".join(map(repr, list(refusals)[:_LISTED_KEYS]))
    more = f" and {len(refusals) - _LISTED_KEYS} more" if len(refusals) > _LISTED_KEYS else ""
    causes = " ".join(map(str, errors[:_LISTED_CAUSES]))
    # The level is that of whoever called `oz.open`.
    warnings.warn(f"Left out of {name}: {keys}{more}. {causes}", stacklevel=5)


def _unknown_key(contents: Contents, key: str | None, name: str) -> StorageError:
    if None in contents.arrays:
        return StorageError(
            f"{name} holds one array, without a name, so it has no {key!r}. Leave out the key."
        )
    keys = list(contents.arrays)
    if len(keys) > _LISTED_KEYS:
        keys = list(dict.fromkeys(difflib.get_close_matches(key or "", keys) + keys))
    more = f" and {len(keys) - _LISTED_KEYS} more" if len(keys) > _LISTED_KEYS else ""
    listed = ", ".join(map(repr, keys[:_LISTED_KEYS])) or "none"
    return StorageError(f"{name} has no array {key!r}. Its keys are {listed}{more}.")
