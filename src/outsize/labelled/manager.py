"""What xarray's chunk manager does."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outsize.disk.array import DiskArray
from outsize.labelled import backends, evaluation, leaves
from outsize.labelled.array import ChunkedArray, lazy
from outsize.labelled.expression import can_be_lazy
from outsize.labelled.gufuncs import apply_gufunc
from outsize.labelled.manipulation import along_lanes
from outsize.labelled.sinks import VariableSink, folder_of

__all__ = ["ChunkedArray", "apply_gufunc", "compute", "from_array", "full", "persist", "reduction", "store"]


def from_array(data: Any, chunks: Any) -> Any:
    """Return a lazy array, or for text and objects, which no kernel can hold, NumPy's."""
    if not can_be_lazy(data.dtype):
        return np.asarray(data)
    x = lazy(data) if isinstance(data, np.ndarray | DiskArray) else ChunkedArray(backends.from_backend(data))
    named = x.rechunk(chunks)
    return x if all(length == x.shape[axis] for axis, length in named._hint.items()) else named


def full(shape: Sequence[int], fill_value: object, dtype: Any = None, **chunks: object) -> Any:
    """`xarray.full_like` asks for this."""
    return np.full_like(lazy(0), fill_value, dtype or np.asarray(fill_value).dtype, shape=shape)


def _each_lazy(arrays: Sequence[Any], function: Callable[..., Sequence[Any]]) -> tuple[Any, ...]:
    results = iter(function([x._expression for x in arrays if isinstance(x, ChunkedArray)]))
    return tuple(next(results) if isinstance(x, ChunkedArray) else x for x in arrays)


def compute(arrays: Sequence[Any]) -> tuple[Any, ...]:
    return _each_lazy(arrays, evaluation.compute)


def persist(arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Compute into scratch space, since what is persisted need not fit in memory."""
    return _each_lazy(
        arrays,
        lambda xs: [ChunkedArray(leaves.from_source(s, x.dtype)) for s, x in zip(evaluation.sources(xs), xs)],
    )


def store(arrays: Sequence[ChunkedArray], targets: Sequence[Any], regions: Sequence[Any] | None) -> None:
    lock = threading.Lock()
    folders = {folder_of(target) for target in targets} - {None}
    if not folders.isdisjoint(evaluation.paths([x._expression for x in arrays])):
        arrays = persist(arrays)  # a store that is updated in place is first read to the end
    places = zip(arrays, targets, regions or [None] * len(arrays), strict=True)
    evaluation.store([x._expression for x in arrays], [VariableSink(*place, lock) for place in places])


def reduction(
    x: ChunkedArray, functions: Sequence[Callable[..., Any]], axes: Sequence[int], dtype: Any, keepdims: bool
) -> ChunkedArray:
    """Reduce whole lanes with the first function, and then their single values with the others."""

    others = [k for k in range(x.ndim) if k not in axes]
    lanes = x.transpose([*others, *axes]).reshape([*(x.shape[k] for k in others), -1])
    shape = [1 if k in axes else n for k, n in enumerate(x.shape) if keepdims or k not in axes]
    return along_lanes(_OfLanes(functions, repr(functions)), lanes, len(others), 1, dtype).reshape(shape)


@dataclass(frozen=True)
class _OfLanes:
    """xarray makes its functions anew for each group. They compare equal here, so that groups are joined."""

    functions: Sequence[Callable[..., Any]] = field(compare=False)
    text: str

    def __call__(self, lanes: np.ndarray) -> np.ndarray:
        for function in self.functions:
            lanes = function(lanes, axis=(lanes.ndim - 1,), keepdims=True)
        return lanes
