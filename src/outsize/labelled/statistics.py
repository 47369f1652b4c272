"""NumPy's reductions, written with four monoids, so that each works by group and over windows too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from outsize.labelled import reducing, shaping
from outsize.labelled.array import ChunkedArray, NotLazy, expression_of, implements, lazy
from outsize.labelled.expression import Apply, Require, expression, is_time, replaced
from outsize.labelled.reducing import Monoid
from outsize.storage.boxes import Shape

AxisArgument = int | Sequence[int] | None
Kept = Callable[..., Any]  # reduces a lazy array along a tuple of axes, and keeps them


def axes_of(x: ChunkedArray, axis: AxisArgument) -> Shape:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def result_dtype(function: Callable[..., Any], x: ChunkedArray, *args: object, **options: object) -> np.dtype:
    """Ask NumPy, which also refuses what it would refuse of the whole array."""
    return np.asarray(function(np.ones(2, x.dtype), *args, **options)).dtype


def without(x: Any, axes: Shape) -> ChunkedArray:
    return ChunkedArray(shaping.arranged(expression_of(x), (k for k in range(x.ndim) if k not in axes)))


def _reduction(function: Callable[..., Any], kept: Kept) -> None:
    takes_dtype = "dtype" in function.__wrapped__.__code__.co_varnames[:3]  # type: ignore[attr-defined]

    @implements(function)
    def lazily(
        a: object, axis: AxisArgument = None, *dtype: DTypeLike, keepdims: bool = False, **options: Any
    ) -> Any:
        if options.keys() & {"where", "initial", "mean"} or len(dtype) > takes_dtype:
            raise NotLazy
        x, chosen = lazy(a), dtype[0] if dtype else options.pop("dtype", None)
        wanted = result_dtype(function, x, **({} if chosen is None else {"dtype": chosen}))
        axes = axes_of(x, axis)
        result = kept(x, axes, wanted, **options).astype(wanted)
        return result if keepdims else without(result, axes)


def _reduce(monoid: Monoid, x: Any, axes: Shape) -> Any:
    return ChunkedArray(reducing.reduce(monoid, expression_of(x), axes))


def _working(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _is_missing(x: ChunkedArray) -> Any:
    return np.isnan(x) if x.dtype.kind in "fcmM" else np.False_


def _filled(x: Any, value: object) -> Any:
    return np.where(np.isnan(x), np.asarray(value, x.dtype), x) if x.dtype.kind in "fc" else x


def _length(x: ChunkedArray, axes: Shape) -> Any:
    return np.int64(reducing.length(x._expression, axes))


def _count(x: ChunkedArray, axes: Shape) -> Any:
    return _sum(~_is_missing(x), axes, np.dtype(np.int64)) if x.dtype.kind in "fc" else _length(x, axes)


def _sum(x: Any, axes: Shape, dtype: np.dtype) -> Any:
    if is_time(x.dtype):
        total = _reduce("sum", x.astype(np.int64), axes).astype(x.dtype)
        return np.where(_any(np.isnan(x), axes), np.asarray("NaT", x.dtype), total)
    if x.dtype.kind == "b" and dtype == np.int64 and _length(x, axes) < 2**31:
        return _reduce("sum", x.astype(np.int32), axes).astype(dtype)
    return _reduce("max" if dtype.kind == "b" else "sum", x.astype(dtype).astype(_working(dtype)), axes)


def _prod(x: Any, axes: Shape, dtype: np.dtype) -> Any:
    return _reduce("min" if dtype.kind == "b" else "prod", x.astype(dtype), axes)


def _any(x: Any, axes: Shape, dtype: np.dtype | None = None) -> Any:
    return _reduce("max", x.astype(bool), axes) if x.size else _reduce("sum", x.astype(np.int8), axes)


def _all(x: Any, axes: Shape, dtype: np.dtype | None = None) -> Any:
    return _reduce("min", x.astype(bool), axes) if x.size else _reduce("prod", x.astype(np.int8), axes)


def _extreme(monoid: Monoid, skips: bool, x: Any, axes: Shape, dtype: np.dtype) -> Any:
    if not _length(x, axes):
        raise ValueError(f"An empty axis has no {monoid}imum.")
    if x.dtype.kind == "c":
        raise NotLazy
    if not (is_time(dtype) or (skips and dtype.kind == "f")):
        return _reduce(monoid, x, axes)
    missing, numbers = np.isnan(x), x.astype(np.int64) if is_time(dtype) else x
    best = _reduce(monoid, np.where(missing, reducing.identity(monoid, numbers.dtype), numbers), axes)
    blank = np.asarray("NaT" if is_time(dtype) else np.nan, dtype)
    return np.where((_all if skips else _any)(missing, axes), blank, best.astype(dtype))


def _mean(skips: bool, x: Any, axes: Shape, dtype: np.dtype) -> Any:
    if is_time(dtype):
        raise NotLazy
    total = _sum(_filled(x, 0) if skips else x, axes, _working(dtype))
    return total / (_count if skips else _length)(x, axes).astype(_real(total.dtype))


def _real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind in "fc" else np.dtype(np.float64)


def _variance(
    skips: bool, x: Any, axes: Shape, dtype: np.dtype, ddof: float = 0, correction: float = 0
) -> Any:
    real = _real(_working(dtype))
    x = x.astype(np.promote_types(real, np.complex64) if x.dtype.kind == "c" else real)
    deviations = x - _mean(skips, x, axes, x.dtype)
    squares = deviations.real**2 + deviations.imag**2 if x.dtype.kind == "c" else deviations * deviations
    if not skips:
        return _sum(squares, axes, real) / real.type(max(_length(x, axes) - ddof - correction, 0))
    freedom = (_count(x, axes) - (ddof + correction)).astype(real)
    total = _sum(np.where(np.isnan(x), real.type(0), squares), axes, real)
    return np.where(freedom > 0, total / freedom, real.type(np.nan))


def _deviation(skips: bool, *args: Any, **options: Any) -> Any:
    return np.sqrt(_variance(skips, *args, **options))


_REDUCTIONS: dict[Callable[..., Any], Kept] = {
    np.sum: _sum,
    np.nansum: lambda x, *rest: _sum(_filled(x, 0), *rest),
    np.prod: _prod,
    np.nanprod: lambda x, *rest: _prod(_filled(x, 1), *rest),
    np.any: _any,
    np.all: _all,
    np.count_nonzero: lambda x, *rest: _sum(x.astype(bool), *rest),
}
for _skips, _prefix in ((False, ""), (True, "nan")):
    _REDUCTIONS[getattr(np, f"{_prefix}mean")] = functools.partial(_mean, _skips)
    _REDUCTIONS[getattr(np, f"{_prefix}var")] = functools.partial(_variance, _skips)
    _REDUCTIONS[getattr(np, f"{_prefix}std")] = functools.partial(_deviation, _skips)
    for _monoid in ("min", "max"):
        for _name in {f"{_prefix}{_monoid}", f"{_prefix or 'a'}{_monoid}"}:
            _REDUCTIONS[getattr(np, _name)] = functools.partial(_extreme, _monoid, _skips)  # type: ignore[arg-type]
for _function, _kept in _REDUCTIONS.items():
    _reduction(_function, _kept)


def _place(x: Array, name: str, axis: int) -> Array:
    return getattr(jnp, name)(x, axis, keepdims=True)


def _place_of(monoid: Monoid, skips: bool, a: object, axis: int | None = None, keepdims: bool = False) -> Any:
    x = lazy(a)
    if x.dtype.kind in "cmM":
        raise NotLazy
    if axis is None:
        return np.reshape(_place_of(monoid, skips, x.ravel(), 0), (1,) * x.ndim * keepdims)
    axis = normalize_axis_index(axis, x.ndim)
    if not x.shape[axis]:
        raise ValueError(f"An empty axis has no {monoid}imum.")
    numbers = _filled(x, reducing.identity(monoid, x.dtype)) if skips else x
    place = expression(
        Apply(_place, (f"arg{monoid}", axis)), [numbers._expression], replaced(x.shape, axis, 1), np.int64
    )
    if skips and x.dtype.kind == "f":
        has_values = expression_of(_any(~np.isnan(x), (axis,)))
        check = Require(ValueError, "All-NaN slice encountered")
        place = expression(check, [place, has_values], place.shape, place.dtype)
    return ChunkedArray(place) if keepdims else without(ChunkedArray(place), (axis,))


implements(np.argmin)(functools.partial(_place_of, "min", False))
implements(np.argmax)(functools.partial(_place_of, "max", False))
implements(np.nanargmin)(functools.partial(_place_of, "min", True))
implements(np.nanargmax)(functools.partial(_place_of, "max", True))


def _running(x: Array, name: str, axis: int) -> Array:
    return getattr(jnp, name)(x, axis, dtype=x.dtype)


def _accumulate(name: str, blank: int | None, a: object, axis: int | None = None, dtype: Any = None) -> Any:
    x = lazy(a)
    if is_time(x.dtype):
        raise NotLazy
    if axis is None:
        x, axis = x.ravel(), 0
    x = (x if blank is None else _filled(x, blank)).astype(result_dtype(getattr(np, name), x, dtype=dtype))
    step = Apply(_running, (name, normalize_axis_index(axis, x.ndim)))
    return ChunkedArray(expression(step, [x._expression], x.shape, x.dtype))


implements(np.cumsum)(functools.partial(_accumulate, "cumsum", None))
implements(np.cumprod)(functools.partial(_accumulate, "cumprod", None))
implements(np.nancumsum)(functools.partial(_accumulate, "cumsum", 0))
implements(np.nancumprod)(functools.partial(_accumulate, "cumprod", 1))
