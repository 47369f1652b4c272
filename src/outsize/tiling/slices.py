"""Primitives that take or place ranges: slices, padding, reversal and joining."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from outsize.ir.graph import Node, Value
from outsize.ir.primitives import internal_primitive
from outsize.tiling.coords import TileCoords
from outsize.tiling.edges import THIN, is_thin, placed
from outsize.tiling.periodic import has_period, indices
from outsize.tiling.rules import Axis, Emit, Flow, TileContext, Tiling, parallel, rule, windowed
from outsize.tiling.spans import Span, whole

# ``result[i] = x[i + starts]`` along ``axes``, with starts that are known only at run time.
shift_p = internal_primitive("shift", lambda x, *starts, axes, shape: ShapedArray(shape, x.dtype))


def _moving(node: Node, operands: Sequence[Sequence[Axis]], emit: Emit, **options: Any) -> Tiling:
    shape = node.outputs[0].shape
    return Tiling(parallel(shape), operands, [range(len(shape))], emit, flow=Flow.COPIES, **options)


@rule("slice")
def slice_(node: Node) -> Tiling:
    """Windowed along every axis; only the range that is asked for is read."""
    starts = node.params["start_indices"]
    strides = node.params["strides"] or [1] * len(starts)
    windows: dict[int, Callable[[Span], Span]] = {
        axis: functools.partial(Span.windows, stride=int(stride), offset=int(start))
        for axis, (start, stride) in enumerate(zip(starts, strides))
    }

    def emit(tile: TileContext, x: Array) -> list[Array]:
        return [x if x.shape == tile.shape else lax.slice(x, [0] * x.ndim, x.shape, strides)]

    def wraps(axis: int, period: int) -> bool:
        return strides[axis] == 1 and starts[axis] <= THIN and has_period(node.inputs[0], axis, period)

    return _moving(node, [windowed(node, windows)], emit, cost=0, wraps=wraps)


@rule("rev")
def reverse(node: Node) -> Tiling:
    """Windowed along every axis."""
    shape = node.outputs[0].shape
    windows: dict[int, Callable[[Span], Span]] = {
        a: functools.partial(Span.mirrored, length=shape[a]) for a in node.params["dimensions"]
    }
    return _moving(node, [windowed(node, windows)], TileContext.bind, wraps=lambda a, _: a not in windows)


def unpadded(span: Span, low: int, dilation: int, length: int) -> Span:
    """What ``span`` of a padded and dilated axis needs of the original ``length`` elements."""
    return span.moved(-int(low)).divided(int(dilation), length).clipped(length)


def padded(
    coords: TileCoords, x: Array, fill: ArrayLike, axis: int, have: Span, want: Span, low: int, dilation: int
) -> Array:
    """The span ``want`` of a padded axis, from a masked tile of the span that `unpadded` gave."""
    spread = have.windows(int(dilation), int(low))
    if spread.motion == want.motion:
        before = spread.shift - want.shift
        after, made = want.extra - spread.extra - before, want
    else:  # one element of padding at each end stands for all of it
        before, after, made = 1, 1, spread.windows(1, -1, 3)
    size = coords.size(made)
    if min(before, after) < -coords.size(spread):
        return jnp.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill, x.dtype)
    if (before, after, dilation) != (0, 0, 1):
        config = [(before, after, dilation - 1) if a == axis else (0, 0, 0) for a in range(x.ndim)]
        x = lax.pad(x, jnp.asarray(fill, x.dtype), config)
    boxes = [tuple(s if a == axis else whole(n) for a, n in enumerate(x.shape)) for s in (made, want)]
    return coords.crop(x, *boxes)


def _is_static(span: Span) -> bool:
    return span.is_fixed and span.wrap is None


def _part_for(span: Span, low: int, dilation: int, length: int, is_placed: bool) -> Span:
    """Return what ``span`` needs of a part that starts at ``low``, which is all of a thin one."""
    if is_placed and not _is_static(span):
        return whole(length)
    return span.moved(-int(low)) if span.wrap else unpadded(span, low, dilation, length)


@rule("pad")
def pad(node: Node) -> Tiling:
    """Windowed along every axis, with interior and negative padding."""
    config, lengths, shape = node.params["padding_config"], node.inputs[0].shape, node.outputs[0].shape
    places = {
        axis: range(low, low + length)
        for axis, ((low, high, interior), length) in enumerate(zip(config, lengths))
        if min(low, high) >= 0 == interior and is_thin(length, shape[axis])
    }
    windows: dict[int, Callable[[Span], Span]] = {
        a: functools.partial(
            _part_for, low=low, dilation=interior + 1, length=lengths[a], is_placed=a in places
        )
        for a, (low, high, interior) in enumerate(config)
        if (low, high, interior) != (0, 0, 0)
    }

    def emit(tile: TileContext, x: Array, fill: Array) -> list[Array]:
        for axis in sorted(windows, key=lambda axis: -lengths[axis]):  # a gather is best done while x is thin
            span, (low, _, interior) = tile.domain[axis], config[axis]
            if axis in places and not _is_static(span):
                x, inside = placed(tile.coords, x, axis, span, low)
            elif span.wrap:
                position = indices(tile.coords, span, x.shape, axis) - low
                inside = (position >= 0) & (position < lengths[axis])
            else:
                x = tile.masked(x, 0, [axis], fill)
                x = padded(tile.coords, x, fill, axis, tile.boxes[0][axis], span, low, interior + 1)
                continue
            x = lax.select(inside, x, lax.broadcast(fill, x.shape))
        return [x]

    def wraps(axis: int, period: int) -> bool:
        low, _, interior = config[axis]
        is_near = abs(low) <= THIN and not interior and max(lengths[axis], shape[axis]) <= period
        return axis not in windows or axis in places or is_near

    return _moving(node, [windowed(node, windows), []], emit, wraps=wraps, places={0: places})


@rule("concatenate")
def concatenate(node: Node) -> Tiling:
    """Windowed along every axis; files, and many parts, are joined as a view."""
    axis = node.params["dimension"]
    lengths = [value.shape[axis] for value in node.inputs]
    starts, total = [0, *itertools.accumulate(lengths[:-1])], sum(lengths)
    main = lengths.index(max(lengths))
    edges = [i for i, length in enumerate(lengths) if i != main and is_thin(length, total)]
    if len(edges) < len(lengths) - 1 or 2 * lengths[main] < total:
        edges = []
    operands = [
        windowed(
            node, {axis: functools.partial(_part_for, low=start, dilation=1, length=n, is_placed=i in edges)}
        )
        for i, (start, n) in enumerate(zip(starts, lengths))
    ]

    def emit(tile: TileContext, *parts: Array) -> list[Array]:
        span = tile.domain[axis]
        if _is_static(span):
            ends = span.shift, span.shift + span.extra
            met = [x for x, s, n in zip(parts, starts, lengths) if s < ends[1] and s + n > ends[0]]
            return [lax.concatenate(met, axis)]
        if edges:
            joined = parts[main]
            for i in edges:
                edge, inside = placed(tile.coords, parts[i], axis, span, starts[i])
                joined = lax.select(inside, edge, joined)
            return [joined]
        position, joined = tile.coords.positions(span, tile.shape, axis), parts[0]
        for part, start in zip(parts[1:], starts[1:]):
            joined = lax.select(position >= start, part, joined)
        return [joined]

    return _moving(
        node,
        operands,
        emit,
        wraps=lambda factor, period: factor != axis or (bool(edges) and total <= period),
        places={i: {axis: range(starts[i], starts[i] + lengths[i])} for i in edges},
    )


@rule("shift")
def shift(node: Node) -> Tiling:
    def by(scalar: Value) -> Callable[[Span], Span]:
        return lambda span: span._replace(terms=(*span.terms, (scalar, 1)))

    windows = {axis: by(scalar) for axis, scalar in zip(node.params["axes"], node.inputs[1:])}
    operands = [windowed(node, windows), *[[]] * len(windows)]
    return _moving(node, operands, lambda tile, x, *_: [x], cost=0, wraps=lambda axis, _: axis not in windows)


def clamped(index: Array, most: int) -> Array:
    """Indices of any integer type, clamped to ``[0, most]``, as JAX's default integers."""
    default = jnp.result_type(int)
    most = min(most, np.iinfo(index.dtype).max, np.iinfo(default).max)
    return lax.clamp(index.dtype.type(0), index, index.dtype.type(most)).astype(default)


@rule("dynamic_slice", "dynamic_update_slice")
def unsliced_axes(node: Node) -> Tiling:
    """Parallel along the axes that are not sliced."""
    operand, updates = node.inputs[0], node.name == "dynamic_update_slice"
    part = node.inputs[1] if updates else node.outputs[0]
    kept = [axis for axis in range(operand.ndim) if operand.shape[axis] == part.shape[axis]]
    axes = [kept.index(axis) if axis in kept else None for axis in range(operand.ndim)]
    operands = [axes if value.ndim else [] for value in node.inputs]
    emit = (
        TileContext.bind if updates else lambda tile, *operands: tile.bind(*operands, slice_sizes=tile.shape)
    )
    return Tiling(parallel([operand.shape[axis] for axis in kept]), operands, [axes], emit, flow=Flow.COPIES)
