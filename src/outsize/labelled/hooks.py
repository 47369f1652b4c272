"""The places where xarray asks for Dask by name, not for a chunk manager.

Without these, each would load the array, or hand it to Dask. A hook does nothing unless it meets one of our
arrays, and none is installed until xarray is given one of those.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from outsize.disk.array import DiskArray
from outsize.engine import settings
from outsize.errors import UnsupportedError, format_bytes
from outsize.labelled import numerics, sinks
from outsize.labelled.array import ChunkedArray, Function, lazy


def around(*places: str) -> Callable[[Function], Function]:
    """Put a function in each place, as ``module:name``. Its first argument is what was there."""

    def install(hook: Function) -> Function:
        for place in places:
            module, path = place.split(":")
            *owners, name = path.split(".")
            owner = functools.reduce(getattr, owners, importlib.import_module(f"xarray.{module}"))
            if hasattr(owner, name):  # not every version of xarray has every place
                setattr(owner, name, _hooked(hook, getattr(owner, name)))
        return hook

    return install


def _hooked(hook: Function, original: Function) -> Function:
    return functools.wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs))


def _is_ours(x: Any) -> bool:
    dataset = x._to_temp_dataset() if isinstance(x, xr.DataArray) else x
    variables = dataset.variables.values() if isinstance(dataset, xr.Dataset) else [x]
    return any(isinstance(getattr(v, "_data", v), ChunkedArray) for v in variables)


@around("core.dataset:Dataset.chunk", "core.variable:Variable.chunk")
def _stay_ours(chunk: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("chunked_array_type") is None and _is_ours(self):
        kwargs["chunked_array_type"] = "outsize"
    return chunk(self, *args, **kwargs)


@around("core.groupby:GroupBy._binary_op")
def _with_a_table_of_ours(binary_op: Function, self: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(other, xr.DataArray | xr.Dataset) and _is_ours(self._original_obj) and not other.chunks:
        other = other.chunk(chunked_array_type="outsize")
    return binary_op(self, other, *args, **kwargs)


@around("core.groupby:_resolve_group")
def _with_known_labels(resolve: Function, *args: Any, **kwargs: Any) -> Any:
    """xarray groups by a lazy variable only through flox, which needs Dask."""
    group = resolve(*args, **kwargs)
    if not (isinstance(group, xr.DataArray) and isinstance(group.data, ChunkedArray)):
        return group
    if group.nbytes > settings.current().budget:
        raise UnsupportedError(
            f"Grouping by {group.name!r} needs its {format_bytes(group.nbytes)} in memory, which is over the "
            "budget. Select each group with where(), and concatenate their results: they share one read."
        )
    return group.compute()


@around("core._aggregations:contains_only_chunked_or_numpy", "core.groupby:contains_only_chunked_or_numpy")
def _not_for_flox(suits_flox: Function, x: Any) -> bool:
    return suits_flox(x) and not _is_ours(x)


@around("core.indexing:ArrayApiIndexingAdapter._vindex_get")
def _get_points(get: Function, self: Any, indexer: Any) -> Any:
    return (
        xr.core.nputils.NumpyVIndexAdapter(self.array)[indexer.tuple]
        if _is_ours(self.array)
        else get(self, indexer)
    )


@around("core.indexing:ArrayApiIndexingAdapter._vindex_set")
def _set_points(put: Function, self: Any, indexer: Any, value: Any) -> None:
    if not _is_ours(self.array):
        return put(self, indexer, value)
    xr.core.nputils.NumpyVIndexAdapter(self.array)[indexer.tuple] = value


@around("core.indexing:ArrayApiIndexingAdapter._oindex_set")
def _set_grid(put: Function, self: Any, indexer: Any, value: Any) -> None:
    if not _is_ours(self.array):
        return put(self, indexer, value)
    self.array[xr.core.indexing._outer_to_numpy_indexer(indexer, self.array.shape)] = value


@around("core.duck_array_ops:_push")
def _push(push: Function, array: Any, n: int | None = None, axis: int = -1) -> Any:
    return numerics.push(array, n, axis) if _is_ours(array) else push(array, n, axis)


@around("core.missing:interpolate_variable")
def _interpolate(interpolate: Function, var: Any, indexes: Any, *, method: str, kwargs: Any) -> Any:
    """A line between two neighbours needs no call of SciPy, nor whole lanes."""
    (dim, (old, new)), *others = indexes.items() or [(None, (None, None))]
    is_plain = method == "linear" and not others and _is_ours(var) and var.dtype.kind in "iuf"
    is_plain = (
        is_plain and not kwargs.get("bounds_error") and kwargs.keys() <= {"bounds_error", "assume_sorted"}
    )
    if not is_plain or dim is None or len(old) < 2 or new.chunks or set(new.dims) & (set(var.dims) - {dim}):
        return interpolate(var, indexes, method=method, kwargs=kwargs)
    ends = xr.Variable(dim, np.ones(2, var.dtype))  # whose dtype depends on the version of xarray
    dtype = interpolate(ends, {dim: (old[:2], old[:2])}, method=method, kwargs=dict(kwargs)).dtype
    (old,), (new,) = xr.core.missing._floatize_x([old], [new])
    values = numerics.interpolated(var.transpose(..., dim).data, old.values, new.values).astype(dtype)
    return xr.Variable([*(d for d in var.dims if d != dim), *new.dims], values, var.attrs)


def _in_one_read(worst: float, find: Function, self: Any, dim: Any = None, **options: Any) -> Any:
    """xarray first looks for lanes that are all NaN, which takes a read of its own."""
    if (
        not (_is_ours(self) and self.dtype.kind == "f" and isinstance(dim, str))
        or options.get("skipna") is False
    ):
        return find(self, dim, **options)
    found = find(self.fillna(worst), dim, **options | {"skipna": False})
    return found.where(self.notnull().any(dim), options.get("fill_value", xr.core.dtypes.NA))


around("core.dataarray:DataArray.idxmax")(functools.partial(_in_one_read, -np.inf))
around("core.dataarray:DataArray.idxmin")(functools.partial(_in_one_read, np.inf))


@around("computation.fit:is_duck_dask_array")
def _is_too_costly_to_look_at(is_dask: Function, x: Any) -> bool:
    return _is_ours(x) or is_dask(x)


@around("core.nputils:least_squares")
def _least_squares(
    solve: Function, lhs: np.ndarray, rhs: Any, rcond: Any = None, skipna: bool = False
) -> Any:
    return (numerics.least_squares if _is_ours(rhs) else solve)(lhs, rhs, rcond, skipna)


@around("backends.zarr:extract_zarr_variable_encoding")
def _with_chunks(extract: Function, variable: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(variable._data, ChunkedArray | DiskArray) and variable.ndim:
        named = variable.encoding.get("chunks")
        if not (isinstance(named, int) or (named and len(named) == variable.ndim)):
            variable = variable.copy(deep=False)
            variable.encoding = variable.encoding | {"chunks": sinks.chunks_for(lazy(variable._data))}
            if kwargs.get("zarr_format") == 3 and "compressors" not in variable.encoding:
                # Zarr's own level, 3, takes several times as long on floats.
                variable.encoding["compressors"] = (
                    {"name": "zstd", "configuration": {"level": 1, "checksum": False}},
                )
    return extract(variable, *args, **kwargs)
