"""Arrays and groups that are already open in another library."""

import functools
import os
from typing import Any

import numpy as np

from outsize.errors import StorageError
from outsize.storage import cf
from outsize.storage.base import Source
from outsize.storage.chunked import IndexedSource
from outsize.storage.contents import Contents, Labels, Options, describe, parsing, require_numeric
from outsize.storage.files import File, resolve
from outsize.storage.foreign import is_instance, is_reader
from outsize.storage.formats.hdf5 import reader as hdf5
from outsize.storage.formats.zarr import reader as zarr
from outsize.storage.formats.zarr.attributes import cf_attributes
from outsize.storage.formats.zarr.stores import Folder
from outsize.storage.memory import MemorySource
from outsize.storage.readers import ReaderSource, open_reader


def read_contents(value: Any, options: Options) -> Contents:
    if is_instance(value, "h5py", "HLObject") and not value:
        raise StorageError("The h5py object is closed. Keep its file open, or give the file's path.")
    members: dict[Any, Any] = {None: value}
    broken = {}
    if is_instance(value, "h5py", "Group"):
        paths = dict(hdf5.list_datasets(value, value.file.filename))
        members = {key: node for key, path in paths.items() if (node := value.get(path)) is not None}
        for key in paths.keys() - members.keys():
            broken[key] = functools.partial(
                hdf5.follow_link, value, paths[key], describe(value.file.filename, key)
            )
    elif is_instance(value, "zarr", "Group"):
        members = {
            key: node for key, node in value.members(max_depth=None) if is_instance(node, "zarr", "Array")
        }
    elif is_instance(value, "xarray", "Dataset"):
        members = {str(key): value[key] for key in value.variables}
    indexes = {}
    if is_instance(value, "xarray", "DataArray"):
        indexes = {str(dim): value[dim] for dim in value.dims if dim in value.coords}
    return Contents(
        {key: functools.partial(_open_array, node, options) for key, node in members.items()} | broken,
        labels={key: functools.partial(_label, node) for key, node in (members | indexes).items()},
        coordinates={key: functools.partial(_open_array, node, options) for key, node in indexes.items()},
    )


def _label(value: Any) -> Labels:
    if is_instance(value, "h5py", "Dataset"):
        return hdf5.labels_of(value, lambda: cf.strings(np.asarray(value[()])))
    if is_instance(value, "zarr", "Array"):
        return zarr.labels_of(value.metadata.to_dict(), dict(value.attrs), lambda: np.asarray(value[...]))
    if is_instance(value, "xarray", "DataArray"):
        load = None if value.dtype.kind in "biufc" else value.to_numpy
        meaning = {key: value.attrs[key] for key in cf.MEANING if key in value.attrs}
        return Labels(tuple(map(str, value.dims)), value.shape, meaning, load=load)
    return Labels()


def _open_array(value: Any, options: Options) -> Source:
    if is_instance(value, "h5py", "Dataset"):
        return _from_h5py(value, options)
    if is_instance(value, "zarr", "Array"):
        return _from_zarr(value, options)
    if is_instance(value, "tensorstore", "TensorStore"):
        _refuse_missing_chunks(options)
        chunks = value.chunk_layout.read_chunk.shape
        chunks = chunks if chunks and all(chunks) else None
        array = value.translate_to[0] if value.ndim else value
        return IndexedSource(array, value.dtype.numpy_dtype, chunks, "The TensorStore", None)
    if is_instance(value, "xarray", "DataArray") or is_instance(value, "xarray", "Variable"):
        return _from_xarray(value, options)
    if is_instance(value, "outsize.labelled.array", "ChunkedArray"):
        return value._as_source()
    if isinstance(value, np.ma.MaskedArray):
        return ReaderSource(value, value.dtype, None, "The masked array", is_thread_safe=True)
    if isinstance(value, np.ndarray):
        require_numeric(value.dtype, "The NumPy array")
        return MemorySource(value, "The NumPy array")
    if is_reader(value):
        _refuse_missing_chunks(options)
        return open_reader(value)
    raise StorageError(
        f"Cannot open a {type(value).__name__}. Give a path, a URL, a glob, a list of them, "
        "or an array with a shape, a dtype and slicing, such as one of h5py, Zarr, Dask or xarray."
    )


def _refuse_missing_chunks(options: Options) -> None:
    if options.missing_chunks == "error":
        raise StorageError(
            "missing_chunks='error' cannot see inside this object. Give the store's path or URL."
        )


def _from_h5py(dataset: Any, options: Options) -> Source:
    root, name = dataset.file, describe(dataset.file.filename, dataset.name)
    with parsing(name):
        if root.driver == "sec2" and dataset.name:
            root.flush()
            path = resolve(root.filename)
            if path.exists() and os.path.samestat(path.stat(), os.fstat(root.id.get_vfd_handle())):
                return hdf5.open_dataset(File.snapshot(path), dataset, name, options)
        stored = IndexedSource(dataset, hdf5.numeric_dtype(dataset, name), dataset.chunks, name, None)
        return hdf5.decode(stored, dataset, options)


def _from_zarr(array: Any, options: Options) -> Source:
    if is_instance(array.store, "zarr.storage", "LocalStore"):
        contents = zarr.read_contents(Folder(resolve(array.store.root / array.path)), options)
        if contents and None in contents.arrays:
            return contents.arrays[None]()
        raise StorageError(f"{array.store_path} is no longer an array. Open it again.")
    _refuse_missing_chunks(options)
    stored = IndexedSource(array, array.dtype, array.chunks, str(array.store_path), None)
    return (
        cf.decode(stored, cf_attributes(array.metadata.to_dict(), array.attrs)) if options.decode else stored
    )


def _from_xarray(array: Any, options: Options) -> Source:
    """Read the values as xarray gives them: it has decoded them already, or was told not to."""
    _refuse_missing_chunks(options)
    variable = array.variable if is_instance(array, "xarray", "DataArray") else array
    origin, preferred = array.encoding.get("source"), array.encoding.get("preferred_chunks") or {}
    name = describe(origin or f"The {type(array).__name__}", getattr(array, "name", None))
    dtype = array.dtype if isinstance(array.dtype, np.dtype) else np.dtype(object)
    require_numeric(dtype, name)
    held: Any = getattr(variable, "_data", None)  # `data` would load it
    if type(held) in (np.ndarray, np.memmap):
        return MemorySource(held, name)
    if is_instance(held, "outsize.labelled.array", "ChunkedArray"):
        return held._as_source()
    if is_instance(held, "outsize.disk.array", "DiskArray"):
        return held._stored()
    file = File.snapshot(resolve(origin)) if isinstance(origin, str) and os.path.isfile(origin) else None
    chunks = array.chunks
    if not chunks and all(isinstance(preferred.get(dim), int) for dim in array.dims):
        chunks = [preferred[dim] for dim in array.dims]
    # xarray locks its own calls to netCDF-C, but not against those of other readers.
    return ReaderSource(variable, dtype, chunks, name, file, is_thread_safe=bool(array.chunks) or not file)
