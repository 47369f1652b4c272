"""Saving xarray's objects, with their labels, to a file that appears whole or not at all."""

import os
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import xarray as xr

from outsize.disk.array import DiskArray, from_reader
from outsize.errors import StorageError
from outsize.labelled.array import ChunkedArray
from outsize.labelled.expression import can_be_lazy, carrier
from outsize.labelled.leaves import from_source
from outsize.storage import trees
from outsize.storage.contents import optional
from outsize.storage.files import PathLike
from outsize.storage.opening import expand
from outsize.storage.output import LibraryOutput, chunk_lengths
from outsize.storage.remote.address import Address
from outsize.storage.urls import is_remote

# What says how another file was cut and compressed. Units, packing and fill values carry over.
_STORAGE = frozenset(
    "chunks chunksizes compressor compressors contiguous filters preferred_chunks serializer shards".split()  # noqa: SIM905
)


def groups_of(labelled: xr.Dataset | xr.DataArray | xr.DataTree) -> dict[str, xr.Dataset]:
    if isinstance(labelled, xr.DataTree):
        return {node.path: node.to_dataset(inherit=False) for node in labelled.subtree}
    if isinstance(labelled, xr.Dataset):
        return {"/": labelled}
    name = (
        trees.LONE_LEAF if labelled.name is None or labelled.name in labelled.coords else str(labelled.name)
    )
    return {"/": labelled.to_dataset(name=name).assign_attrs({trees.VARIABLE: name})}


def opened(source: str, key: str | None, dtype: np.dtype | None) -> dict[str, xr.Dataset] | None:
    """Return a file's groups, or the variable or group at ``key``, unpacked as `oz.open` has them.

    Return None, with a warning, if xarray does not understand the file.
    """
    if dtype is not None and not can_be_lazy(dtype):
        warnings.warn(f"Names and units are left out, since xarray cannot write {dtype}.", stacklevel=1)
        return None
    options: dict[str, Any] = {"chunks": {}, "chunked_array_type": "outsize", "decode_timedelta": False}
    paths = [part.url if isinstance(part, Address) else part for part in expand(source)]
    key = f"/{(key or '').strip('/')}"
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a store's metadata
            if len(paths) == 1:
                engine = "zarr" if is_remote(paths[0]) or os.path.isdir(paths[0]) else "netcdf4"
                groups = xr.open_groups(paths[0], engine=engine, decode_times=False, **options)
            else:
                alike = {"data_vars": "minimal", "coords": "minimal", "compat": "override", "join": "exact"}
                groups = {"/": xr.open_mfdataset(paths, **alike, **options)}
    except (OSError, ValueError, KeyError) as error:
        warnings.warn(
            f"Names and units are left out, since xarray cannot open {source}: {error}", stacklevel=1
        )
        return None
    groups = {"/" + path.strip("/."): _unpacked(dataset, dtype) for path, dataset in groups.items()}
    if key in groups:
        inside = {
            path: dataset for path, dataset in groups.items() if PurePosixPath(path).is_relative_to(key)
        }
        return {"/" + path.removeprefix(key).strip("/"): dataset for path, dataset in inside.items()}
    return groups_of(groups[posixpath.dirname(key)][posixpath.basename(key)])


def _unpacked(dataset: xr.Dataset, dtype: np.dtype | None) -> xr.Dataset:
    for variable in dataset.variables.values():
        variable.encoding = {
            key: value for key, value in variable.encoding.items() if key in ("units", "calendar")
        }
    numbers = {name: x for name, x in dataset.data_vars.items() if x.dtype.kind in "biufc"}
    return (
        dataset if dtype is None else dataset.assign({name: x.astype(dtype) for name, x in numbers.items()})
    )


def _streamed(variable: xr.Variable, chunks: Sequence[int] | None, is_zarr: bool) -> xr.Variable:
    """Return a variable whose values the engine writes, whoever holds them now."""
    if variable.chunks is not None and not isinstance(variable.data, ChunkedArray):  # Dask's
        if not can_be_lazy(variable.dtype):
            return _streamed(variable.compute(), chunks, is_zarr)
        stored = from_reader(variable.data.astype(carrier(variable.dtype)))._stored()
        variable = variable.copy(deep=False, data=ChunkedArray(from_source(stored, variable.dtype)))
    elif not (variable._in_memory or isinstance(variable._data, DiskArray)):
        variable = variable.chunk(chunked_array_type="outsize")
    variable = variable.copy(deep=False)
    variable.encoding = {key: value for key, value in variable.encoding.items() if key not in _STORAGE}
    if chunks is not None and len(chunks) == variable.ndim:
        variable.encoding["chunks" if is_zarr else "chunksizes"] = chunk_lengths(chunks, variable.shape)
    return variable


def save(
    path: PathLike, groups: Mapping[str, xr.Dataset], *, chunks: Sequence[int] | None, overwrite: bool
) -> None:
    """Write datasets as the groups of one Zarr store or NetCDF-4 file."""
    ranks = {variable.ndim for dataset in groups.values() for variable in dataset.variables.values()}
    if chunks is not None and len(chunks) not in ranks:
        raise StorageError(f"chunks={tuple(chunks)} suits no array for {path}. Give a length for each axis.")
    with LibraryOutput(
        path, sum(dataset.nbytes for dataset in groups.values()), overwrite=overwrite
    ) as output:
        is_zarr = output.draft.suffix.lower() == ".zarr"
        optional(*(("zarr", "Writing Zarr") if is_zarr else ("netCDF4", "Writing NetCDF")))
        for count, (group, dataset) in enumerate(groups.items()):
            dataset = dataset.copy()
            for name, variable in list(dataset.variables.items()):
                streamed = _streamed(variable, chunks, is_zarr)
                dataset.variables[name].encoding = streamed.encoding
                if name not in dataset.xindexes:
                    dataset[name] = streamed
            place: dict[str, Any] = {"mode": "a" if count else "w", "group": group.strip("/") or None}
            with output.blamed(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Consolidated metadata")  # which xarray looks for first
                if is_zarr:
                    dataset.to_zarr(output.draft, **place)
                else:
                    dataset.to_netcdf(output.draft, engine="netcdf4", format="NETCDF4", **place)
        output.publish()
