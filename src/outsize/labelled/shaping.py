"""Operations that move values without changing them."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.labelled import leaves
from outsize.labelled.expression import Apply, ArrayOp, Expression, expression, replaced
from outsize.storage.boxes import Shape

_MOST_RUNS = 4  # positions that make no more ranges than this are cut out, not gathered


@dataclass(frozen=True)
class Rearrange(ArrayOp):
    """The operand's axes in another order. None is a new axis, and those left out have length 1."""

    order: tuple[int | None, ...]

    def lower(self, shape: Shape, *operands: Array) -> Array:
        (x,), kept = operands, [axis for axis in self.order if axis is not None]
        x = lax.squeeze(x, [axis for axis in range(x.ndim) if axis not in kept])
        x = lax.transpose(x, [sorted(kept).index(axis) for axis in kept])
        return lax.expand_dims(x, [k for k, axis in enumerate(self.order) if axis is None])

    def operand_axis(self, axis: int) -> int | None:
        return self.order[axis]


def arranged(x: Expression, order: Iterable[int | None]) -> Expression:
    order = tuple(order)
    if isinstance(x.operation, Rearrange):
        inner = x.operation.order
        return arranged(x.operands[0], (None if axis is None else inner[axis] for axis in order))
    if order == tuple(range(x.ndim)):
        return x
    shape = [1 if axis is None else x.shape[axis] for axis in order]
    return expression(Rearrange(order), [x], shape, x.dtype)


def with_rank(x: Expression, ndim: int) -> Expression:
    return arranged(x, [*[None] * (ndim - x.ndim), *range(x.ndim)])


def moved(x: Expression, axis: int, to: int) -> Expression:
    others = [k for k in range(x.ndim) if k != axis]
    return arranged(x, [*others[:to], axis, *others[to:]])


@dataclass(frozen=True)
class Broadcast(ArrayOp):
    """The operand, repeated along its axes of length 1."""

    def lower(self, shape: Shape, *operands: Array) -> Array:
        return jnp.broadcast_to(operands[0], shape)

    def operand_axis(self, axis: int) -> int | None:
        return axis


def unbroadcast(x: Expression) -> Expression:
    return x.operands[0] if isinstance(x.operation, Broadcast) else x


def broadcast(x: Expression, shape: Shape) -> Expression:
    if x.shape == shape:
        return x
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"Cannot broadcast the shape {x.shape} to {shape}.")
    return expression(Broadcast(), [with_rank(unbroadcast(x), len(shape))], shape, x.dtype)


def from_array(array: np.ndarray) -> Expression:
    """Return the values of a NumPy array. One that is broadcast stays so."""
    distinct = array[(*(slice(None if step else 1) for step in array.strides), ...)]
    return broadcast(leaves.from_numpy(distinct), array.shape)


@dataclass(frozen=True)
class Take(ArrayOp):
    """Some positions along an axis."""

    axis: int
    index: range | bytes  # of int64

    @property
    def positions(self) -> np.ndarray:
        if isinstance(self.index, range):
            return np.arange(self.index.start, self.index.stop, self.index.step)
        return np.frombuffer(self.index, np.int64)

    @property
    def form(self) -> Hashable:
        return "take", self.axis

    def lower(self, shape: Shape, *operands: Array) -> Array:
        (x,), axis = operands, self.axis
        if runs := [self.index] if isinstance(self.index, range) else _runs(self.positions):
            return lax.concatenate([_cut(x, axis, run) for run in runs], axis)
        positions = self.positions.astype(np.int32 if x.shape[axis] < 2**31 else np.int64)
        is_sorted = bool((np.diff(positions) >= 0).all())
        return x.at[(*[slice(None)] * axis, positions)].get(
            mode="promise_in_bounds", indices_are_sorted=is_sorted, wrap_negative_indices=False
        )

    def operand_axis(self, axis: int) -> int | None:
        return None if axis == self.axis else axis


def _runs(positions: np.ndarray) -> list[range]:
    """Return the positions as a few ranges of neighbours, or as none."""
    edges = np.flatnonzero(np.diff(positions) != 1) + 1
    if len(edges) >= _MOST_RUNS:
        return []
    bounds = itertools.pairwise([0, *edges, len(positions)])
    return [range(positions[low], positions[high - 1] + 1) for low, high in bounds]


def _cut(x: Array, axis: int, run: range) -> Array:
    if not run:
        return lax.slice_in_dim(x, 0, 0, axis=axis)
    part = lax.slice_in_dim(x, min(run[0], run[-1]), max(run[0], run[-1]) + 1, abs(run.step), axis)
    return lax.rev(part, [axis]) if run.step < 0 else part


def _as_range(positions: np.ndarray) -> range | None:
    if len(positions) < 2:
        return range(positions[0], positions[0] + 1) if len(positions) else range(0)
    step = int(positions[1] - positions[0])
    is_even = step and (np.diff(positions) == step).all()
    return range(positions[0], positions[-1] + step, step) if is_even else None


def take(x: Expression, axis: int, index: range | np.ndarray) -> Expression:
    """Return the positions ``index`` along an axis, which are in bounds and not negative."""
    if isinstance(index, np.ndarray) and (even := _as_range(index)) is not None:
        index = even
    if isinstance(index, range) and index == range(x.shape[axis]):
        return x
    step = Take(axis, index if isinstance(index, range) else index.astype(np.int64).tobytes())
    shape = replaced(x.shape, axis, len(index))
    match x.operation:
        case Take(inner, range() as outer) if inner == axis:
            if not isinstance(index, range):
                return take(x.operands[0], axis, outer.start + outer.step * step.positions)
            start, stop = (outer.start + outer.step * end for end in (index.start, index.stop))
            return take(x.operands[0], axis, range(start, stop, outer.step * index.step))
        case Take(inner) as first if inner == axis:
            return take(x.operands[0], axis, first.positions[step.positions])
        case Rearrange(order) if (own := order[axis]) is not None:  # so that it is cut where it is stored
            return arranged(take(x.operands[0], own, index), order)
        case Broadcast() if x.operands[0].shape[axis] == 1:
            return broadcast(x.operands[0], shape)
    return expression(step, [x], shape, x.dtype)


def reshaped(x: Expression, shape: Shape) -> Expression:
    long = [axis for axis, n in enumerate(x.shape) if n != 1]
    if x.shape == shape:
        return x
    if [x.shape[axis] for axis in long] == [n for n in shape if n != 1]:
        axes = iter(long)
        return arranged(x, [None if n == 1 else next(axes) for n in shape])
    return expression(Apply(lax.reshape, (shape,)), [x], shape, x.dtype)


@dataclass(frozen=True)
class Concatenate(ArrayOp):
    axis: int

    def lower(self, shape: Shape, *operands: Array) -> Array:
        return jnp.concatenate(operands, self.axis)

    def operand_axis(self, axis: int) -> int | None:
        return None if axis == self.axis else axis


def side_by_side(parts: Sequence[Expression], axis: int) -> Expression:
    if len(parts) == 1:
        return parts[0]
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return expression(Concatenate(axis), parts, shape, parts[0].dtype)


@dataclass(frozen=True)
class WindowView(ArrayOp):
    """Each run of ``length`` neighbours along an axis, laid along a new last axis."""

    axis: int
    length: int

    def lower(self, shape: Shape, *operands: Array) -> Array:
        index = jnp.arange(shape[self.axis])[:, None] + jnp.arange(self.length)
        return jnp.moveaxis(operands[0][(*[slice(None)] * self.axis, index)], self.axis + 1, -1)


def windows(x: Expression, axis: int, length: int) -> Expression:
    shape = *replaced(x.shape, axis, x.shape[axis] - length + 1), length
    return expression(WindowView(axis, length), [x], shape, x.dtype)
