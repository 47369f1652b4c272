"""Which elements of an array share a scale."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from outsize.scaled.formats import ScalingError


@dataclass(frozen=True)
class ScaleLayout:
    """The shape of an array and that of its scale, which is ``()`` or has the array's rank."""

    shape: tuple[int, ...]
    scale_shape: tuple[int, ...] = ()
    block: int | None = None
    axis: int | None = None  # of the blocks; never negative

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of scales along each axis."""
        return self.scale_shape or (1,) * len(self.shape)

    @property
    def varying(self) -> set[int]:
        """The axes along which the scale changes."""
        return {axis for axis, count in enumerate(self.counts) if count != 1}

    def reduce(self, x: jax.Array, reduction: Any = jnp.max) -> jax.Array:
        """Reduce non-negative values of the array's shape to one for each scale."""
        shared = tuple(axis for axis, count in enumerate(self.counts) if count == 1)
        x = reduction(x, shared, keepdims=True, initial=0)
        if self.block is not None and self.axis is not None and self.axis not in shared:
            x = reduction(split_blocks(x, self.axis, self.block), self.axis + 1, initial=0)
        return x.reshape(self.scale_shape)

    def spread(self, scale: Any) -> Any:
        """Repeat each block's scale, so that the result broadcasts against the array."""
        if self.block is None or self.axis is None or self.axis not in self.varying:
            return scale
        before, count, after = scale.shape[: self.axis], scale.shape[self.axis], scale.shape[self.axis + 1 :]
        repeated = jnp.broadcast_to(
            jnp.expand_dims(scale, self.axis + 1), (*before, count, self.block, *after)
        )
        merged = repeated.reshape(*before, count * self.block, *after)
        return lax.slice_in_dim(merged, 0, self.shape[self.axis], axis=self.axis)

    def from_the_end(self) -> tuple[int | tuple[int, ...], int | None]:
        """Return the ``axis`` and ``block`` that `measured_over` needs, with axes counted from the end."""
        rank = len(self.shape)
        if self.block is not None and self.axis is not None:
            return self.axis - rank, self.block
        return tuple(axis - rank for axis in range(rank) if axis not in self.varying), None

    def check(self) -> None:
        """Raise unless the scale has a shape that fits."""
        full = list(self.shape)
        if self.block is not None and self.axis is not None:
            full[self.axis] = -(-full[self.axis] // self.block)
        if len(self.counts) == len(full) and all(count in (1, n) for count, n in zip(self.counts, full)):
            return
        blocks = f" in blocks of {self.block} along axis {self.axis}" if self.block else ""
        hint = "" if self.block else " For a scale per block, pass block=."
        raise ScalingError(
            f"A scale of shape {self.scale_shape} does not fit data of shape {self.shape}{blocks}. "
            f"It must be a scalar or broadcast to {tuple(full)}.{hint}"
        )


def split_blocks(x: jax.Array, axis: int, block: int) -> jax.Array:
    """Split an axis into (number of blocks, ``block``), filling the last block with zeros."""
    count = -(-x.shape[axis] // block)
    if missing := count * block - x.shape[axis]:
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, missing * (i == axis), 0) for i in range(x.ndim)])
    return x.reshape(*x.shape[:axis], count, block, *x.shape[axis + 1 :])


def checked_axis(axis: Any, shape: tuple[int, ...]) -> int:
    """``axis`` counted from the front."""
    if not hasattr(axis, "__index__") or not -len(shape) <= axis < len(shape):
        allowed = f"an integer from {-len(shape)} to {len(shape) - 1}" if shape else "no axis and no block"
        raise ScalingError(f"axis={axis!r} is not one axis of an array of shape {shape}; use {allowed}.")
    return operator.index(axis) % len(shape)


def checked_block(block: Any) -> int:
    """``block`` as a Python integer."""
    if isinstance(block, bool) or not hasattr(block, "__index__") or block < 1:
        raise ScalingError(f"block={block!r} is not a number of elements; use a positive integer, or None.")
    return operator.index(block)


def measured_over(shape: tuple[int, ...], axis: Any = None, block: Any = None) -> ScaleLayout:
    """The layout with one scale across ``axis``, or one for each ``block`` elements along it."""
    if block is not None:
        block, axis = checked_block(block), checked_axis(-1 if axis is None else axis, shape)
        return ScaleLayout(shape, (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :]), block, axis)
    if axis is None:
        return ScaleLayout(shape)
    axes = {checked_axis(a, shape) for a in (axis if isinstance(axis, tuple | list) else [axis])}
    return ScaleLayout(shape, tuple(1 if i in axes else n for i, n in enumerate(shape)))


def inherited(shape: tuple[int, ...], sources: Iterable[ScaleLayout]) -> ScaleLayout:
    """The layout for a new array, given those of the arrays that it was computed from.

    Sources of the same shape come first, so that a state which is updated keeps its layout.
    """

    def fits(source: ScaleLayout) -> bool:
        return len(source.shape) == len(shape) and all(source.shape[a] == shape[a] for a in source.varying)

    def merit(source: ScaleLayout) -> tuple[Any, ...]:
        return source.shape == shape, math.prod(source.counts), source.scale_shape, source.block or 0

    return replace(max(filter(fits, sources), key=merit, default=ScaleLayout(shape)), shape=shape)
