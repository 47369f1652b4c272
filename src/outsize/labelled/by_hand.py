"""A `DiskArray`, or any traced array, that was put in a DataArray as it is.

xarray computes on those with `jax.numpy`, and so they stay differentiable. Where it would turn to NumPy
instead, which can take neither a traced array nor one over the budget, these hooks step in.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from outsize.disk.array import DiskArray
from outsize.disk.mode import switched_on
from outsize.engine import settings
from outsize.labelled import numerics, shaping
from outsize.labelled.array import ChunkedArray, Function, lazy
from outsize.labelled.hooks import around


def _is_large(x: object) -> bool:
    return isinstance(x, DiskArray) and x.nbytes > settings.current().budget


def _is_beyond_numpy(x: object) -> bool:
    x = getattr(getattr(x, "variable", x), "_data", x)
    return _is_large(x) or (isinstance(x, jax.core.Tracer) and not isinstance(x, DiskArray))


def _in_jax(function: Function, *args: object, **kwargs: object) -> Any:
    with switched_on():
        return function(*args, **kwargs)


def _on_disk(x: Any) -> Any:
    """Return a `DiskArray` for a result that only a lazy array could compute."""
    if isinstance(x, xr.Variable):
        return x.copy(deep=False, data=_on_disk(x.data))
    return DiskArray(x._as_source()) if isinstance(x, ChunkedArray) else x


@around("computation.apply_ufunc:apply_variable_ufunc")
def _apply(apply: Function, function: Function, *args: Any, **options: Any) -> Any:
    if not any(map(_is_beyond_numpy, args)):
        return apply(function, *args, **options)
    ufunc = function.func if isinstance(function, functools.partial) and not function.keywords else function
    if isinstance(ufunc, np.ufunc) and hasattr(jnp, ufunc.__name__):
        return _in_jax(apply, getattr(jnp, ufunc.__name__), *args, **options)
    large = [isinstance(x, xr.Variable) and _is_large(x._data) for x in args]
    if options.get("dask") != "parallelized" or not any(large):
        return apply(function, *args, **options)
    args = tuple(x.copy(deep=False, data=lazy(x.data)) if is_large else x for x, is_large in zip(args, large))
    results = apply(function, *args, **options)
    return tuple(map(_on_disk, results)) if isinstance(results, tuple) else _on_disk(results)


@around("core.duck_array_ops:einsum")
def _einsum(einsum: Function, *args: Any, **options: Any) -> Any:
    return (
        _in_jax(jnp.einsum, *args, **options)
        if any(map(_is_beyond_numpy, args))
        else einsum(*args, **options)
    )


@around("core.duck_array_ops:sliding_window_view")
def _windows(view: Function, array: Any, window_shape: Any, axis: Any = None, **options: Any) -> Any:
    if not isinstance(array, jax.core.Tracer):
        return view(array, window_shape, axis, **options)
    for along, length in zip(axis, window_shape):
        shape = shaping.replaced(array.shape, along, array.shape[along] - length + 1)
        array = _in_jax(shaping.WindowView(along, length).lower, (*shape, length), array)
    return array


@around("core.indexing:ArrayApiIndexingAdapter._vindex_get")
def _get_points(get: Function, self: Any, indexer: Any) -> Any:
    if not isinstance(self.array, jax.core.Tracer):
        return get(self, indexer)
    places, first = xr.core.nputils._advanced_indexer_subspaces(indexer.tuple)
    return _in_jax(jnp.moveaxis, self.array[indexer.tuple], list(places), list(first))


@around("core.duck_array_ops:_push")
def _push(push: Function, array: Any, n: int | None = None, axis: int = -1) -> Any:
    if not _is_beyond_numpy(array):
        return push(array, n, axis)
    limit = array.shape[axis] if n is None else n
    return _in_jax(numerics.pushed, array, axis, limit) if array.dtype.kind == "f" else array


@around("computation.fit:is_duck_dask_array")
def _is_too_costly_to_look_at(is_dask: Function, x: Any) -> bool:
    return _is_large(x) or is_dask(x)


@around("core.nputils:least_squares")
def _least_squares(
    solve: Function, lhs: np.ndarray, rhs: Any, rcond: Any = None, skipna: bool = False
) -> Any:
    if not _is_large(rhs):
        return solve(lhs, rhs, rcond, skipna)
    return numerics.least_squares(lhs, lazy(rhs), rcond, skipna)


@around("backends.common:ArrayWriter.add")
def _streamed(add: Function, self: Any, source: Any, *args: Any, **kwargs: Any) -> None:
    add(self, lazy(source) if isinstance(source, DiskArray) else source, *args, **kwargs)
