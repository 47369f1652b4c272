"""Medians and quantiles."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from outsize.engine import settings
from outsize.labelled import shaping
from outsize.labelled.array import ChunkedArray, NotLazy, implements, lazy
from outsize.labelled.blocks import Core, blockwise
from outsize.labelled.expression import Apply, expression
from outsize.labelled.statistics import AxisArgument, axes_of, result_dtype

_IN_JAX = ("linear", "lower", "higher", "midpoint")
_LANES_IN_BUDGET = 64  # a longer lane is left to the engine, which selects from it in a few reads


@dataclass(frozen=True)
class _OfLanes:
    """Quantiles along the last axis. NumPy sorts several times as fast as XLA does."""

    levels: tuple[float, ...]
    method: str
    skips: bool

    def __call__(self, lanes: np.ndarray) -> np.ndarray:
        if self.method != "linear" or lanes.dtype.kind != "f":
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                quantile = np.nanquantile if self.skips else np.quantile
                return np.moveaxis(quantile(lanes, self.levels, -1, method=self.method), 0, -1)  # type: ignore[call-overload]
        # np.nanquantile would loop over the lanes in Python.
        lanes.sort(-1)
        missing = np.count_nonzero(np.isnan(lanes), -1, keepdims=True)
        last = np.maximum(lanes.shape[-1] - missing - 1, 0)
        places = last * np.array(self.levels)
        below = places.astype(np.intp)
        low, high = (np.take_along_axis(lanes, k, -1) for k in (below, np.ceil(places).astype(np.intp)))
        share, step = places - below, high - low
        values = np.where(
            low == high, low, np.where(share < 0.5, low + step * share, high - step * (1 - share))
        )
        return values if self.skips else np.where(missing, np.nan, values)


def _selected(x: Array, levels: tuple[float, ...], method: str, skips: bool, dtype: np.dtype) -> Array:
    quantile = jnp.nanquantile if skips else jnp.quantile
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    return jnp.moveaxis(quantile(x, np.array(levels), -1, method=method), 0, -1).astype(dtype)


def _quantile(
    function: Callable[..., Any],
    a: object,
    q: Any,
    axis: AxisArgument = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    weights: object = None,
) -> Any:
    x, q = lazy(a), q if isinstance(q, int | float) else np.asarray(q)
    if weights is not None or not x.size:
        raise NotLazy
    is_median, skips = "median" in function.__name__, function.__name__.startswith("nan")
    dtype = result_dtype(function, x) if is_median else result_dtype(function, x, q, method=method)
    levels = tuple((np.ravel(q) / (100 if "percentile" in function.__name__ else 1)).tolist())
    axes = sorted(axes_of(x, axis))
    others = [k for k in range(x.ndim) if k not in axes]
    loop = tuple(x.shape[k] for k in others)
    lanes = x.transpose(others + axes).reshape((*loop, -1))._expression
    is_long = lanes.shape[-1] * x.dtype.itemsize * _LANES_IN_BUDGET > settings.current().budget
    if is_long and method in _IN_JAX and x.dtype.kind in "iuf":
        step = Apply(_selected, (levels, method, skips, dtype))
        found = expression(step, [lanes], (*loop, len(levels)), dtype)
    else:
        (found,) = blockwise(_OfLanes(levels, method, skips), [lanes], [Core((len(levels),), dtype)], [1])
    shape = [1 if k in axes else n for k, n in enumerate(x.shape)] if keepdims else loop
    return ChunkedArray(shaping.moved(found, len(loop), 0)).reshape((*np.shape(q), *shape))


def _median(function: Callable[..., Any], a: object, axis: AxisArgument = None, **options: Any) -> Any:
    return _quantile(function, a, 0.5, axis, **options)


for _function in (np.quantile, np.nanquantile, np.percentile, np.nanpercentile):
    implements(_function)(functools.partial(_quantile, _function))
for _middle in (np.median, np.nanmedian):
    implements(_middle)(functools.partial(_median, _middle))
