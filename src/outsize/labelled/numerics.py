"""NumPy's arithmetic that is not a ufunc, and the filling and fitting that xarray adds to it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from outsize.labelled import shaping
from outsize.labelled.array import ChunkedArray, NotLazy, expression_of, implements, lazy
from outsize.labelled.blocks import Core, blockwise
from outsize.labelled.elementwise import InJax, elementwise
from outsize.labelled.expression import Apply, expression, is_time
from outsize.labelled.statistics import AxisArgument, axes_of

_LEAST_SHARE = 1e-7  # of the basis, that the values which are present must span


def _part(function: Callable[[Array], Array], val: ChunkedArray) -> ChunkedArray:
    return ChunkedArray(elementwise(function, [val._expression], np.finfo(val.dtype).dtype))


implements(np.real)(lambda val: _part(InJax("real"), val) if val.dtype.kind == "c" else val)
implements(np.imag)(lambda val: _part(InJax("imag"), val) if val.dtype.kind == "c" else np.zeros_like(val))


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, bound in ((np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max)):
        if isinstance(bound, int) and a.dtype.kind in "iu":
            bound = sorted([np.iinfo(a.dtype).min, bound, np.iinfo(a.dtype).max])[1]
        a = a if bound is None else limit(a, bound)
    return a


@dataclass(frozen=True)
class _WithOptions:
    """A NumPy function of each element, with its other arguments."""

    function: Callable[..., np.ndarray]
    args: tuple[object, ...]
    kwargs: tuple[tuple[str, object], ...]

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        return self.function(*arrays, *self.args, **dict(self.kwargs))


def _of_each_element(function: Callable[..., np.ndarray], count: int, *args: Any, **kwargs: Any) -> Any:
    """Apply, block by block, a function that is elementwise in its first ``count`` arguments."""

    def frozen(x: Any) -> object:
        return tuple(np.ravel(np.asarray(x)).tolist()) if np.ndim(x) else np.asarray(x).item()

    options = [*args[count:], *kwargs.values()]
    if len(args) < count or any(isinstance(x, ChunkedArray) or is_time(np.asarray(x).dtype) for x in options):
        raise NotLazy
    call = _WithOptions(
        function, tuple(map(frozen, args[count:])), tuple((k, frozen(x)) for k, x in kwargs.items())
    )
    arrays = list(map(lazy, args[:count]))
    dtype = call(*(np.ones(1, x.dtype) for x in arrays)).dtype
    return ChunkedArray(blockwise(call, [x._expression for x in arrays], [Core((), dtype)])[0])


for _function in (np.isin, np.digitize, np.interp, np.nan_to_num, np.angle, np.sinc, np.i0, np.fix):
    implements(_function)(functools.partial(_of_each_element, _function, 1))
implements(np.isclose)(functools.partial(_of_each_element, np.isclose, 2))


@implements(np.round, np.around)
def _round(a: ChunkedArray, decimals: int = 0) -> Any:
    if decimals == 0 and a.dtype.kind in "iuf":
        return np.rint(a) if a.dtype.kind == "f" else a.copy()
    return _of_each_element(np.round, 1, a, decimals)


def _cut(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop))]


@implements(np.gradient)
def _gradient(f: object, *spacings: Any, axis: AxisArgument = None, edge_order: int = 1) -> Any:
    x = lazy(f)
    if is_time(x.dtype):
        raise NotLazy
    axes = axes_of(x, axis)
    spacings = spacings * len(axes) if len(spacings) == 1 and not np.ndim(spacings[0]) else spacings
    if spacings and len(spacings) != len(axes):
        raise TypeError(f"gradient needs a spacing for each of {len(axes)} axes, and has {len(spacings)}.")
    x = x if x.dtype.kind in "fc" else x.astype(np.float64)
    slopes = tuple(
        _slope(x, k, np.asarray(h), edge_order) for k, h in zip(axes, spacings or [1.0] * len(axes))
    )
    return slopes if len(slopes) > 1 else slopes[0]


def _slope(x: Any, axis: int, spacing: np.ndarray, edge_order: int) -> ChunkedArray:
    count, width = x.shape[axis], edge_order + 1
    if spacing.ndim and spacing.shape != (count,):
        raise ValueError(f"gradient has {spacing.shape} coordinates for an axis of length {count}.")
    if count < width:
        raise ValueError(f"gradient needs {width} values along an axis, and has {count}.")
    steps = (
        np.diff(spacing.astype(np.float64))
        if spacing.ndim
        else np.full(min(count - 1, 2), spacing, np.float64)
    )

    def laid(weights: np.ndarray) -> np.ndarray:
        return weights.reshape(-1, *[1] * (x.ndim - axis - 1))

    def edge(values: Any, gaps: np.ndarray, end: int) -> Any:
        if edge_order == 1:
            return (_cut(values, axis, 1, 2) - _cut(values, axis, 0, 1)) / gaps[0]
        weights = np.gradient(np.eye(width), np.r_[0, gaps.cumsum()], axis=0, edge_order=2)[end]
        return sum(weight * _cut(values, axis, k, k + 1) for k, weight in enumerate(weights))

    before, at, after = _cut(x, axis, 0, -2), _cut(x, axis, 1, -1), _cut(x, axis, 2, None)
    if (steps == steps[0]).all():
        inside = (after - before) / (2 * steps[0])
    else:
        left, right = laid(steps[:-1]), laid(steps[1:])
        inside = -right / (left * (left + right)) * before + (right - left) / (left * right) * at
        inside += left / (right * (left + right)) * after
    first = edge(_cut(x, axis, 0, width), steps[:edge_order], 0)
    last = edge(_cut(x, axis, -width, None), steps[-edge_order:], -1)
    parts = [expression_of(part.astype(x.dtype)) for part in (first, inside, last) if part.shape[axis]]
    return ChunkedArray(shaping.side_by_side(parts, axis))


def pushed(x: Array, axis: int, limit: int) -> Array:
    def step(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        is_gap = jnp.isnan(row)
        last, age = jnp.where(is_gap, carry[0], row), jnp.where(is_gap, jnp.minimum(carry[1], limit) + 1, 0)
        return (last, age), jnp.where(age <= limit, last, row)

    rows = jnp.moveaxis(x, axis, 0)
    ages = jnp.zeros(rows.shape[1:], np.int32 if limit < 2**30 else np.int64)
    return jnp.moveaxis(lax.scan(step, (jnp.full(ages.shape, np.nan, x.dtype), ages), rows)[1], 0, axis)


def push(x: ChunkedArray, limit: int | None, axis: int) -> ChunkedArray:
    """Fill each NaN with the last value before it, if that is no more than ``limit`` places back."""
    if x.dtype.kind != "f":
        return x.copy()
    axis = normalize_axis_index(axis, x.ndim)
    step = Apply(pushed, (axis, x.shape[axis] if limit is None else int(limit)))
    return ChunkedArray(expression(step, [x._expression], x.shape, x.dtype))


def interpolated(y: Any, old: np.ndarray, new: np.ndarray) -> Any:
    """Interpolate along the last axis as SciPy does, with NaN outside."""
    order = np.argsort(old, kind="stable")
    old, new = old[order].astype(np.float64), new.astype(np.float64)
    above = np.searchsorted(old, new).clip(1, len(old) - 1)
    share = np.where(
        (old[0] <= new) & (new <= old[-1]), (new - old[above - 1]) / np.diff(old)[above - 1], np.nan
    )
    return y[..., order[above]] * share + y[..., order[above - 1]] * (1 - share)


def _solve(scales: np.ndarray, gram: np.ndarray, moments: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Solve the normal equations of each lane in an orthonormal basis, where they are well conditioned."""
    is_regular = np.linalg.det(gram) > _LEAST_SHARE
    solution = np.full(moments.shape, np.nan, moments.dtype)
    solution[is_regular] = np.linalg.solve(gram[is_regular], moments[is_regular, :, None])[..., 0] / scales
    is_short = ~is_regular & (counts > 0)  # as lstsq does, take the least of the solutions
    shares, vectors = np.linalg.eigh(gram[is_short])
    roots, vectors = np.sqrt(np.where(shares > _LEAST_SHARE**2, shares, 0))[..., None], vectors.mT
    targets = vectors @ moments[is_short, :, None] / np.where(roots, roots, np.inf)
    solution[is_short] = (np.linalg.pinv(roots * vectors * scales) @ targets)[..., 0]
    return solution


def least_squares(lhs: np.ndarray, rhs: ChunkedArray, rcond: float | None, skips: bool) -> tuple[Any, Any]:
    """Return the coefficients and the residuals along the first axis. The coefficients take one read."""
    basis, scales, rotation = np.linalg.svd(lhs, full_matrices=False)
    rank = int(
        (scales > scales[0] * (np.finfo(float).eps * max(lhs.shape) if rcond is None else rcond)).sum()
    )
    basis, scales, rotation = basis[:, :rank], scales[:rank], rotation[:rank]
    y: Any = rhs.astype(np.result_type(rhs.dtype, np.float64))
    present = ~np.isnan(y) if skips else np.ones_like(y, bool)
    y, counts = np.where(present, y, 0), present.sum(0) if skips else np.int64(len(lhs))
    moments = np.tensordot(y, basis, (0, 0))
    if skips:
        gram = np.tensordot(present.astype(np.float64), basis[:, :, None] * basis[:, None], (0, 0))
        operands = list(map(expression_of, (gram, moments, counts)))
        solver = functools.partial(_solve, scales)
        weights: Any = ChunkedArray(blockwise(solver, operands, [Core((rank,), y.dtype)], [2, 1, 0])[0])
    else:
        weights = moments / scales
    coefficients = np.moveaxis(np.tensordot(weights, rotation, 1), -1, 0)
    errors = np.where(present, np.abs(y - np.tensordot(lhs, coefficients, 1)), 0)
    return coefficients, np.where((counts > rank) & (rank == lhs.shape[1]), (errors * errors).sum(0), np.nan)
