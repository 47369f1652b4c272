"""Outsize's entry points in xarray.

xarray loads these whenever it meets any chunked array, Dask's too. So they lie outside the package, and
import it, and JAX, only when ``chunked_array_type="outsize"`` is used.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

import numpy as np
import xarray as xr
from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint


def _work() -> ModuleType:
    from outsize.labelled import manager

    return manager


class OutsizeManager(ChunkManagerEntrypoint):
    """The chunk manager that ``chunked_array_type="outsize"`` names."""

    def __init__(self) -> None:
        pass

    @property
    def array_cls(self) -> type:
        return _work().ChunkedArray

    @property
    def array_api(self) -> ModuleType:
        return _work()

    def is_chunked_array(self, data: object) -> bool:
        return "outsize.labelled" in sys.modules and isinstance(data, self.array_cls)

    def chunks(self, data: Any) -> tuple[tuple[int, ...], ...]:
        return data.chunks

    def normalize_chunks(self, chunks: object, shape: Sequence[int] = (), **hints: object) -> object:
        return tuple((length,) for length in shape)

    def get_auto_chunk_size(self) -> int:
        return 2**27

    def from_array(self, data: object, chunks: object, **options: object) -> Any:
        return _work().from_array(data, chunks)

    def unify_chunks(self, *args: Any, **options: object) -> tuple[dict[object, object], list[object]]:
        arrays, names = args[::2], args[1::2]
        return {dim: n for x, dims in zip(arrays, names) for dim, n in zip(dims, x.chunks)}, list(arrays)

    def shuffle(self, x: Any, indexer: Sequence[Sequence[int]], axis: int, chunks: object) -> Any:
        return x.take(np.concatenate(indexer), axis)

    def compute(self, *data: object, **options: object) -> tuple[Any, ...]:
        return _work().compute(data)

    def persist(self, *data: object, **options: object) -> tuple[Any, ...]:
        return _work().persist(data)

    def store(
        self, sources: Any, targets: Any, regions: Any = None, compute: bool = True, **options: object
    ) -> Any:
        if compute:
            return _work().store(sources, targets, regions)
        import dask  # in which xarray wraps a write that is put off

        return dask.delayed(lambda: _work().store(sources, targets, regions))()

    def reduction(
        self,
        arr: Any,
        func: Callable[..., Any],
        combine_func: Callable[..., Any] | None = None,
        aggregate_func: Callable[..., Any] | None = None,
        axis: int | Sequence[int] | None = None,
        dtype: object = None,
        keepdims: bool = False,
    ) -> Any:
        axes = range(arr.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, arr.ndim)
        return _work().reduction(arr, [f for f in (func, aggregate_func) if f], axes, dtype, keepdims)

    def map_blocks(
        self, func: Callable[..., Any], *args: object, dtype: object = None, **kwargs: object
    ) -> Any:
        return _work().apply_gufunc(func, ",".join(["()"] * len(args)) + "->()", args, kwargs, dtype)

    def apply_gufunc(
        self,
        func: Callable[..., Any],
        signature: str,
        *args: object,
        output_dtypes: Any = None,
        output_sizes: dict[str, int] | None = None,
        vectorize: bool | None = None,
        allow_rechunk: bool = True,
        meta: Any = None,
        **kwargs: object,
    ) -> Any:
        if meta is not None:
            output_dtypes = [x.dtype for x in (meta if isinstance(meta, tuple) else [meta])]
        if vectorize:
            func = np.vectorize(func, signature=signature, otypes=output_dtypes)
        return _work().apply_gufunc(func, signature, args, kwargs, output_dtypes, output_sizes)


class KeepDefault:
    """Stands as a second manager where Outsize would be the only one, which xarray would take by default.

    Where there is just one other, that was the default, and stays so.
    """

    available: bool

    def is_chunked_array(self, data: object) -> bool:
        return False


def _other_managers() -> list[str]:
    names = []
    for entry in entry_points(group="xarray.chunkmanagers"):
        if entry.module != __name__:
            try:
                names += [entry.name] if entry.load().available else []
            except ModuleNotFoundError:
                continue  # xarray warns of it
    return names


_others = _other_managers()
KeepDefault.available = not _others
if len(_others) == 1 and xr.get_options()["chunk_manager"] == "dask":
    xr.set_options(chunk_manager=_others[0])
