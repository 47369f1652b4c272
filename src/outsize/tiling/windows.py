"""Windows that slide along one axis, and their transpose, which adds them up again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from outsize.ir.graph import Node
from outsize.ir.primitives import internal_primitive
from outsize.tiling.rules import Axis, Domain, Flow, TileContext, Tiling, parallel, rule
from outsize.tiling.slices import padded
from outsize.tiling.spans import Span, whole

T = TypeVar("T")
_MOST_UNROLLED = 16


@dataclass(frozen=True)
class SlidingWindows:
    """Replaces ``axis`` by two: ``result[i, j] = x[i * strides[0] + j * strides[1]]``, for positive strides.

    The axis is just long enough. A hundred frames of 256, a hop of 128 apart, are
    ``SlidingWindows(0, (100, 256), (128, 1))``.
    """

    axis: int
    counts: tuple[int, int]
    strides: tuple[int, int]

    @property
    def length(self) -> int:
        return 1 + sum((count - 1) * stride for count, stride in zip(self.counts, self.strides))

    def __call__(self, x: Array) -> Array:
        return windows_p.bind(x, windows=self)


def _spliced(items: Sequence[T], axis: int, count: int, new: Sequence[T]) -> tuple[T, ...]:
    return *items[:axis], *new, *items[axis + count :]


windows_p = internal_primitive(
    "windows", lambda x, *, windows: ShapedArray(_spliced(x.shape, windows.axis, 1, windows.counts), x.dtype)
)
overlap_add_p = internal_primitive(
    "overlap_add",
    lambda x, *, windows: ShapedArray(_spliced(x.shape, windows.axis, 2, [windows.length]), x.dtype),
)
ad.deflinear2(windows_p, lambda cotangent, x, *, windows: [overlap_add_p.bind(cotangent, windows=windows)])


@rule("windows")
def sliding(node: Node) -> Tiling:
    windows: SlidingWindows = node.params["windows"]
    axis, shape = windows.axis, node.outputs[0].shape

    def covered(domain: Domain) -> Span:
        a, b = (span.windows(stride) for span, stride in zip(domain[axis:], windows.strides))
        if a.loop is not None and b.loop is not None:
            return whole(windows.length)
        moving = b if a.loop is None else a
        return Span(a.shift + b.shift, a.extra + b.extra - 1, moving.loop, moving.scale, a.terms + b.terms)

    def emit(tile: TileContext, x: Array) -> list[Array]:
        spans, counts, coords = tile.domain[axis : axis + 2], tile.shape[axis : axis + 2], tile.coords
        if all(span.loop is not None for span in spans):
            i, j = (coords.positions(span, counts, k) for k, span in enumerate(spans))
        else:
            i, j = (lax.broadcasted_iota(coords.index_dtype, counts, k) for k in range(2))
        return [jnp.take(x, i * windows.strides[0] + j * windows.strides[1], axis, mode="clip")]

    axes: Sequence[Axis] = _spliced(range(len(shape)), axis, 2, [covered])
    return Tiling(parallel(shape), [axes], [range(len(shape))], emit, cost=2, flow=Flow.COPIES)


def _added(x: Array, axis: int, strides: Sequence[int]) -> Array:
    """Return the sum of the windows along ``axis`` and the next, each at its place."""
    (count, width), (hop, step), zero = x.shape[axis : axis + 2], strides, jnp.zeros((), x.dtype)

    def pad(x: Array, at: int, config: tuple[int, int, int]) -> Array:
        return lax.pad(x, zero, [config if a == at else (0, 0, 0) for a in range(x.ndim)])

    # Windows are cut into layers that are one hop wide, and so do not overlap.
    spread = (width - 1) * step + 1
    layers = -(-spread // hop)
    x = pad(x, axis + 1, (0, layers * hop - spread, step - 1))
    x = x.reshape(_spliced(x.shape, axis + 1, 1, [layers, hop]))
    if layers <= _MOST_UNROLLED:
        parts = [lax.index_in_dim(x, k, axis + 1, keepdims=False) for k in range(layers)]
        x = sum((pad(part, axis, (k, layers - 1 - k, 0)) for k, part in enumerate(parts)), zero)
    else:  # read with rows that are one shorter, each layer moves on by one
        x = pad(x.swapaxes(axis, axis + 1), axis + 1, (0, layers, 0))
        x = pad(x.reshape(_spliced(x.shape, axis, 2, [-1])), axis, (0, -layers, 0))
        x = x.reshape(_spliced(x.shape, axis, 1, [layers, -1])).sum(axis, x.dtype)
    return lax.slice_in_dim(
        x.reshape(_spliced(x.shape, axis, 2, [-1])), 0, (count - 1) * hop + spread, 1, axis
    )


@rule("overlap_add")
def overlap_add(node: Node) -> Tiling:
    windows: SlidingWindows = node.params["windows"]
    axis, shape = windows.axis, node.outputs[0].shape
    (count, width), (hop, step) = windows.counts, windows.strides
    spread = (width - 1) * step + 1

    def touching(domain: Domain) -> Span:
        if domain[axis] == whole(windows.length):
            return whole(count)
        return domain[axis].windows(1, 1 - spread, spread).divided(hop, count).clipped(count)

    def emit(tile: TileContext, x: Array) -> list[Array]:
        total = _added(tile.masked(x, 0, [axis], 0), axis, windows.strides)
        have = tile.boxes[0][axis].windows(hop, 0, spread)
        return [padded(tile.coords, total, 0, axis, have, tile.domain[axis], 0, 1)]

    axes: Sequence[Axis] = _spliced(range(len(shape)), axis, 1, [touching, None])
    return Tiling(parallel(shape), [axes], [range(len(shape))], emit, cost=2 * width / hop, flow=Flow.SUMS)
