"""The reductions from which all others are made: along axes, over moving windows, and by group."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.labelled import shaping
from outsize.labelled.expression import Apply, ArrayOp, Expression, expression, replaced
from outsize.storage.boxes import Shape

Monoid = Literal["sum", "prod", "min", "max"]

_PAIRWISE: dict[Monoid, Callable[[Array, Array], Array]] = {
    "sum": jnp.add,
    "prod": jnp.multiply,
    "min": jnp.minimum,
    "max": jnp.maximum,
}
_MANY_GROUPS = 32
_LONGEST_SINGLE_SUM = 2**12  # a group is summed in order, so that the error of float32 grows with its length


def identity(monoid: Monoid, dtype: np.dtype) -> np.number:
    if monoid in ("sum", "prod"):
        return dtype.type(monoid == "prod")
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if monoid == "min" else np.iinfo(dtype).min)
    return dtype.type(monoid == "min" if dtype.kind == "b" else np.inf if monoid == "min" else -np.inf)


@dataclass(frozen=True)
class Reduce(ArrayOp):
    """The reduced axes stay, with length 1, and so does the dtype."""

    monoid: Monoid
    axes: tuple[int, ...]

    def lower(self, shape: Shape, *operands: Array) -> Array:
        (x,) = operands
        same = {"dtype": x.dtype} if self.monoid in ("sum", "prod") else {}
        return getattr(jnp, self.monoid)(x, self.axes, keepdims=True, **same)

    def operand_axis(self, axis: int) -> int | None:
        return None if axis in self.axes else axis


def reduce(monoid: Monoid, x: Expression, axes: Iterable[int]) -> Expression:
    axes = tuple(sorted(axes))
    if not axes:
        return x
    if isinstance(x.operation, shaping.WindowView) and axes[-1] == x.ndim - 1:
        return _over_windows(monoid, x, x.operation, axes)
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return expression(Reduce(monoid, axes), [x], shape, x.dtype)


def _over_windows(monoid: Monoid, x: Expression, windows: shaping.WindowView, axes: Shape) -> Expression:
    # Other axes go first, since they may be windows too.
    inner = reduce(monoid, x.operands[0], (axis for axis in axes[:-1] if axis != windows.axis))
    shape = replaced(inner.shape, windows.axis, x.shape[windows.axis])
    moving = expression(Apply(_moving, (monoid, windows.axis, windows.length)), [inner], shape, x.dtype)
    total = reduce(monoid, moving, {windows.axis}.intersection(axes))
    return shaping.arranged(total, [*range(total.ndim), None])


def _moving(x: Array, monoid: Monoid, axis: int, length: int) -> Array:
    """Combine windows of 1, 2, 4... A running sum would lose small values that follow a large one."""
    combine, count = _PAIRWISE[monoid], x.shape[axis] - length + 1
    parts, start = [], 0
    for width in (2**bit for bit in range(length.bit_length())):
        if width > 1:
            half = width // 2
            x = combine(lax.slice_in_dim(x, 0, -half, axis=axis), lax.slice_in_dim(x, half, None, axis=axis))
        if length & width:
            parts.append(lax.slice_in_dim(x, start, start + count, axis=axis))
            start += width
    while len(parts) > 1:
        parts.append(combine(parts.pop(), parts.pop()))
    return parts[0]


@dataclass(frozen=True)
class ByGroup(ArrayOp):
    """Reduces the positions along an axis that have the same code."""

    monoid: Monoid
    axis: int
    codes: bytes  # of int32

    def lower(self, shape: Shape, *operands: Array) -> Array:
        (x,), codes = operands, np.frombuffer(self.codes, np.int32)
        dtype = np.dtype(np.uint8) if x.dtype == bool else x.dtype
        if self.monoid == "sum" and dtype.kind in "fc" and np.bincount(codes).max() > _LONGEST_SINGLE_SUM:
            dtype = np.promote_types(dtype, np.float64)
        table = jnp.full(shape, identity(self.monoid, x.dtype), dtype).at[(*[slice(None)] * self.axis, codes)]
        update = getattr(table, {"sum": "add", "prod": "multiply"}.get(self.monoid, self.monoid))
        is_sorted = bool((np.diff(codes) >= 0).all())
        return update(
            x.astype(dtype),
            mode="promise_in_bounds",
            indices_are_sorted=is_sorted,
            wrap_negative_indices=False,
        ).astype(x.dtype)

    def operand_axis(self, axis: int) -> int | None:
        return None if axis == self.axis else axis


def by_group(monoid: Monoid, x: Expression, axis: int, codes: np.ndarray, count: int) -> Expression:
    lengths = np.bincount(codes, minlength=count)
    if count > _MANY_GROUPS and (np.diff(codes) >= 0).all() and lengths.all() and not np.ptp(lengths[1:-1]):
        return _by_even_groups(monoid, x, axis, lengths)
    operation = ByGroup(monoid, axis, codes.astype(np.int32).tobytes())
    return expression(operation, [x], replaced(x.shape, axis, count), x.dtype)


def _by_even_groups(monoid: Monoid, x: Expression, axis: int, lengths: np.ndarray) -> Expression:
    """Reduce runs of one length, as from hours to days, with no table. The first and the last may differ."""
    parts, start = [], 0
    for size, run in itertools.groupby(lengths.tolist()):
        count = len(list(run))
        part = shaping.take(x, axis, range(start, start := start + count * size))
        totals = reduce(monoid, shaping.reshaped(part, replaced(x.shape, axis, count, size)), [axis + 1])
        parts.append(shaping.reshaped(totals, replaced(x.shape, axis, count)))
    return shaping.side_by_side(parts, axis)


def length(x: Expression, axes: Iterable[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)
