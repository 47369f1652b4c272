"""NumPy's functions that make, select and rearrange values. They hold for times as well as for numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from outsize.labelled import groups, shaping
from outsize.labelled.array import ChunkedArray, NotLazy, expression_of, implements, lazy
from outsize.labelled.blocks import Core, blockwise
from outsize.labelled.elementwise import InJax, cast, elementwise
from outsize.labelled.expression import Apply, Expression, can_be_lazy, expression, replaced


def _outline(x: object) -> Any:
    """Return an array of the same shape and dtype that takes no memory, so that NumPy can judge a call."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, ChunkedArray) else x


def _of_outlines(function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    return function(*map(_outline, args), **kwargs)


for _function in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast):
    implements(_function)(functools.partial(_of_outlines, _function))


def _rearranged(function: Callable[..., Any], a: ChunkedArray, *args: object, **kwargs: object) -> Any:
    """Apply a function that only moves, adds or drops axes. Each axis is followed by its stride."""
    strides = [k + 1 for k in range(a.ndim)]
    probe = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), a.shape, strides, writeable=False)
    moved = function(probe, *args, **kwargs)
    if not a.size:
        return lazy(np.empty(moved.shape, a.dtype))
    order = [None if n == 1 else step - 1 for n, step in zip(moved.shape, moved.strides)]
    return ChunkedArray(shaping.arranged(a._expression, order))


for _moving in (np.transpose, np.moveaxis, np.swapaxes, np.rollaxis, np.squeeze, np.expand_dims):
    implements(_moving)(functools.partial(_rearranged, _moving))


@implements(np.reshape)
def _reshape(a: ChunkedArray, shape: Any, order: str = "C", *, copy: bool | None = None) -> ChunkedArray:
    if order == "F":
        return _reshape(a.T, np.atleast_1d(shape)[::-1]).T
    return ChunkedArray(shaping.reshaped(a._expression, _outline(a).reshape(shape).shape))


@implements(np.ravel)
def _ravel(a: ChunkedArray, order: str = "C") -> ChunkedArray:
    return _reshape(a, a.size, order)


@implements(np.broadcast_to)
def _broadcast_to(array: ChunkedArray, shape: Any, subok: bool = False) -> ChunkedArray:
    return ChunkedArray(shaping.broadcast(array._expression, np.broadcast_shapes(shape)))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[ChunkedArray, ...]:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(_broadcast_to(lazy(x), shape) for x in arrays)


@implements(np.copy)
def _copy(a: ChunkedArray, order: str = "K", subok: bool = False) -> ChunkedArray:
    return a.copy()


@implements(np.astype)
def _astype(x: ChunkedArray, dtype: DTypeLike, **options: object) -> Any:
    return x.astype(dtype)


@implements(np.full_like)
def _full_like(
    a: ChunkedArray, fill_value: Any, dtype: Any = None, *, shape: Any = None, **layout: object
) -> Any:
    dtype, shape = np.dtype(a.dtype if dtype is None else dtype), a.shape if shape is None else shape
    if not can_be_lazy(dtype):
        return np.full(shape, fill_value, dtype)
    return _broadcast_to(ChunkedArray(cast(expression_of(fill_value), dtype)), shape)


implements(np.zeros_like, np.empty_like)(lambda a, *args, **kwargs: _full_like(a, 0, *args, **kwargs))
implements(np.ones_like)(lambda a, *args, **kwargs: _full_like(a, 1, *args, **kwargs))


def _promoted(values: Sequence[Any], dtype: DTypeLike | None = None) -> list[Expression]:
    given = [x if type(x) in (int, float, complex) else lazy(x) for x in values]
    dtype = np.result_type(*map(_outline, given)) if dtype is None else dtype
    return [cast(expression_of(x), dtype) for x in given]


@implements(np.where)
def _where(condition: object, *choices: object) -> ChunkedArray:
    if len(choices) != 2:
        raise NotLazy
    first, second = _promoted(choices)
    return ChunkedArray(
        elementwise(InJax("where"), [cast(expression_of(condition), bool), first, second], first.dtype)
    )


@implements(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None, **rules: object) -> Any:
    parts = _promoted(list(map(lazy, arrays)), dtype)
    if axis is None:
        parts, axis = [shaping.reshaped(part, (part.size,)) for part in parts], 0
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({(part.ndim, replaced(part.shape, axis)) for part in parts}) > 1:
        shapes = list(dict.fromkeys(part.shape for part in parts))
        raise ValueError(f"Cannot concatenate the shapes {shapes} along axis {axis}.")
    return ChunkedArray(groups.concatenated(parts, axis))


@implements(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, **options: Any) -> Any:
    return _concatenate([np.expand_dims(lazy(x), axis) for x in arrays], axis, **options)


def _of_positions(
    function: Callable[..., Any], a: object, *args: Any, axis: Any = None, **options: Any
) -> Any:
    """Apply a function that selects along an axis, by applying it to the positions."""
    if any(isinstance(x, ChunkedArray) for x in args):
        raise NotLazy
    x, axis = (lazy(a).ravel(), 0) if axis is None else (lazy(a), axis)
    axis = normalize_axis_index(axis, x.ndim)
    return x[(*[slice(None)] * axis, function(np.arange(x.shape[axis]), *args, **options))]


@implements(np.take)
def _take(a: object, indices: Any, axis: int | None = None, mode: str = "raise") -> Any:
    x, axis = (lazy(a).ravel(), 0) if axis is None else (lazy(a), axis)
    if mode != "raise":
        indices = np.mod(indices, x.shape[axis]) if mode == "wrap" else np.clip(indices, 0, x.shape[axis] - 1)
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), indices)]


implements(np.repeat)(lambda a, repeats, axis=None: _of_positions(np.repeat, a, repeats, axis=axis))
implements(np.delete)(lambda arr, obj, axis=None: _of_positions(np.delete, arr, obj, axis=axis))


@implements(np.flip)
def _flip(m: ChunkedArray, axis: Any = None) -> ChunkedArray:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in axes else 1) for k in range(m.ndim))]


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(x: ChunkedArray, window_shape: Any, axis: Any = None, **layout: object) -> Any:
    np.lib.stride_tricks.sliding_window_view(_outline(x), window_shape, axis)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    result = x._expression
    for along, length in zip(axes, np.atleast_1d(window_shape).tolist()):
        result = shaping.windows(result, along, length)
    return ChunkedArray(result)


def _padded(x: Array, value: Array, axis: int, before: int, after: int) -> Array:
    return lax.pad(x, value, [(before, after, 0) if k == axis else (0, 0, 0) for k in range(x.ndim)])


@implements(np.pad)
def _pad(array: ChunkedArray, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    values = np.broadcast_to(options.get("constant_values", 0), (array.ndim, 2))
    x = array
    for axis, (before, after) in enumerate(widths):
        if min(before, after) < 0:
            raise ValueError(f"Cannot pad by {pad_width}, which is negative.")
        if not before + after:
            continue
        if mode in ("constant", "empty"):
            fills = [cast(expression_of(value), x.dtype) for value in values[axis]]
            sides = [(before, after)] if fills[0] is fills[1] else [(before, 0), (0, after)]
            for fill, side in zip(fills, sides):
                shape = replaced(x.shape, axis, x.shape[axis] + sum(side))
                x = ChunkedArray(
                    expression(Apply(_padded, (axis, *side)), [x._expression, fill], shape, x.dtype)
                )
        elif mode in ("edge", "wrap", "reflect", "symmetric") and options.get("reflect_type") != "odd":
            x = _of_positions(np.pad, x, (before, after), mode, axis=axis)
        else:
            own = {
                k: v if isinstance(v, str | None) else np.broadcast_to(v, (x.ndim, 2))[axis]
                for k, v in options.items()
            }
            x = along_lanes(
                functools.partial(_pad_lanes, (before, after), mode, own),
                x,
                axis,
                before + x.shape[axis] + after,
            )
    return x


def _pad_lanes(width: tuple[int, int], mode: Any, options: dict[str, Any], lanes: np.ndarray) -> np.ndarray:
    return np.pad(lanes, [*[(0, 0)] * (lanes.ndim - 1), width], mode, **options)


def along_lanes(
    function: Callable[[np.ndarray], np.ndarray], x: ChunkedArray, axis: int, length: int, dtype: Any = None
) -> ChunkedArray:
    """Apply a NumPy function of the last axis, which gives ``length`` values for each lane."""
    gives = Core((length,), np.dtype(x.dtype if dtype is None else dtype))
    (result,) = blockwise(function, [shaping.moved(x._expression, axis, x.ndim - 1)], [gives], [1])
    return ChunkedArray(shaping.moved(result, x.ndim - 1, axis))
