"""NumPy's indexing and assignment."""

import operator
from collections.abc import Sequence
from types import EllipsisType

import jax.numpy as jnp
import numpy as np
from jax import Array

from outsize.labelled import shaping
from outsize.labelled.elementwise import cast, elementwise
from outsize.labelled.expression import Apply, Expression, Require, expression
from outsize.labelled.leaves import from_numpy
from outsize.storage.boxes import Shape

Entry = int | slice | np.ndarray | Expression | EllipsisType | None
_Plain = range | np.ndarray | Expression | None  # in bounds and not negative; an integer is a 0-d array


def _in_bounds(index: Array, length: int) -> Array:
    return (index >= -length) & (index < length)


def _wrapped(index: Array, length: int) -> Array:
    return jnp.clip(jnp.where(index < 0, index + length, index), 0, length - 1)


def checked(index: np.ndarray | Expression, axis: int, length: int) -> np.ndarray | Expression:
    """Return positions counted from the start. Those out of bounds raise, when their values are known."""
    if index.dtype.kind not in "iu" and index.size:
        raise IndexError(f"An index must hold integers or booleans, not {index.dtype}.")
    message = f"An index is out of bounds for axis {axis}, which has length {length}."
    if isinstance(index, Expression):
        index = cast(index, np.int64)
        operands = (
            elementwise(_wrapped, [index], np.int64, length),
            elementwise(_in_bounds, [index], bool, length),
        )
        return expression(Require(IndexError, message), operands, index.shape, np.int64)
    if index.size and not -length <= int(index.min()) <= int(index.max()) < length:
        raise IndexError(message)
    return np.asarray(index.astype(np.int64) % max(length, 1))


def _plain(key: Sequence[Entry], shape: Shape) -> tuple[list[_Plain], bool]:
    """Return an entry for each axis and each new axis, and whether the arrays among them are neighbours."""
    arrays = [k for k, entry in enumerate(key) if not isinstance(entry, slice | EllipsisType | None)]
    widths = [
        entry.ndim
        if isinstance(entry, np.ndarray) and entry.dtype == bool
        else entry is not None and entry is not ...
        for entry in key
    ]
    if sum(entry is ... for entry in key) > 1 or sum(widths) > len(shape):
        raise IndexError(f"Too many indices for an array of shape {shape}.")
    entries: list[_Plain] = []
    axis = 0
    for entry, width in zip([*key, ...], [*widths, 0]):
        if entry is ...:
            width = min(len(shape) - sum(widths), len(shape) - axis)
            entries += map(range, shape[axis : axis + width])
        elif entry is None:
            entries.append(None)
        elif isinstance(entry, slice):
            entries.append(range(shape[axis])[entry])
        elif isinstance(entry, np.ndarray) and entry.dtype == bool:
            if entry.shape != shape[axis : axis + width] or not width:
                raise IndexError(
                    f"A mask of shape {entry.shape} does not fit the shape {shape} at axis {axis}."
                )
            entries += entry.nonzero()
        else:
            index = entry if isinstance(entry, np.ndarray | Expression) else np.asarray(operator.index(entry))
            entries.append(checked(index, axis, shape[axis]))
        axis += width
    return entries, not arrays or arrays[-1] - arrays[0] == len(arrays) - 1


def _as_operand(index: np.ndarray | Expression) -> Expression:
    return index if isinstance(index, Expression) else from_numpy(index)


def _gather(x: Array, *rest: Array) -> Array:
    """The last argument says which axes the indices before it run along."""
    *indices, axes = rest
    chosen = dict(zip(axes, indices))
    key = tuple(chosen.get(axis, slice(None)) for axis in range(x.ndim))  # type: ignore[call-overload]
    return x.at[key].get(mode="promise_in_bounds", wrap_negative_indices=False)


def getitem(x: Expression, key: Sequence[Entry]) -> Expression:
    entries, are_neighbours = _plain(key, x.shape)
    along = [entry for entry in entries if entry is not None]
    arrays: dict[int, np.ndarray | Expression] = {}
    for axis, entry in enumerate(along):
        if isinstance(entry, range):
            x = shaping.take(x, axis, entry)
        elif isinstance(entry, np.ndarray) and not entry.ndim:
            x = shaping.take(x, axis, entry[None])
        else:
            arrays[axis] = entry
    x, kept, picked = _pick(x, arrays)
    order: list[int | None] = [] if are_neighbours else list(picked)
    axes = iter(kept)
    for given in entries:
        axis_now = None if given is None else next(axes)
        if isinstance(given, range | None):
            order.append(axis_now)
        elif picked and picked[0] not in order:
            order += picked
    return shaping.arranged(x, order)


def _pick(
    x: Expression, arrays: dict[int, np.ndarray | Expression]
) -> tuple[Expression, list[int | None], range]:
    """Return ``x`` at the arrays' positions, where each of its other axes has gone, and the arrays' axes."""
    if not arrays:
        return x, list(range(x.ndim)), range(0)
    first, *others = axes = list(arrays)
    try:
        points = np.broadcast_shapes(*(index.shape for index in arrays.values()))
    except ValueError:
        raise IndexError(
            f"Indices of shapes {[i.shape for i in arrays.values()]} do not broadcast."
        ) from None
    place = first if axes[-1] - first == len(others) else 0
    rest = [axis for axis in range(x.ndim) if axis not in arrays]
    shape = *(x.shape[a] for a in rest[:place]), *points, *(x.shape[a] for a in rest[place:])
    if not others and isinstance(index := arrays[first], np.ndarray):
        result = shaping.reshaped(shaping.take(x, first, index.ravel()), shape)
    else:
        operands = [x, *map(_as_operand, arrays.values())]
        result = expression(Apply(_gather, (tuple(axes),)), operands, shape, x.dtype)
    gone = {axis: k + len(points) * (k >= place) for k, axis in enumerate(rest)}
    return result, [gone.get(axis) for axis in range(x.ndim)], range(place, place + len(points))


def _scatter(x: Array, values: Array, *rest: Array) -> Array:
    """The last argument has a range, or None for the next index, for each axis."""
    *indices, ranges = rest
    given = iter(indices)
    key = tuple(next(given) if r is None else _as_slice(r) for r in ranges)  # type: ignore[arg-type]
    return x.at[key].set(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _as_slice(run: range) -> slice:
    return slice(run.start, None if run.stop < 0 else run.stop, run.step) if run else slice(0)


def setitem(x: Expression, key: Sequence[Entry], values: Expression) -> Expression:
    """Return ``x`` with ``values`` in the places that ``key`` selects."""
    selected = getitem(x, key).shape
    if values.ndim > len(selected):
        values = shaping.reshaped(values, values.shape[values.ndim - len(selected) :])
    values = shaping.broadcast(cast(values, x.dtype), selected)
    if any(entry is None for entry in key):
        raise IndexError("Cannot assign through a new axis. Leave None out of the index.")
    entries = [entry for entry in _plain(key, x.shape)[0] if entry is not None]
    if all(isinstance(entry, range) and entry == range(n) for entry, n in zip(entries, x.shape)):
        return values
    indices = [_as_operand(entry) for entry in entries if not isinstance(entry, range)]
    ranges = tuple(entry if isinstance(entry, range) else None for entry in entries)
    return expression(Apply(_scatter, (ranges,)), [x, values, *indices], x.shape, x.dtype)
