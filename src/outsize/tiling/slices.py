"""Primitives that take or place ranges: slices, padding, reversal and joining."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.program.graph import Node, Value
from outsize.tiling.rules import Scope, Tile, Tiling, expansion, parallel, rule, windowed
from outsize.tiling.site import Site
from outsize.tiling.spans import Span, whole
from outsize.tiling.stored import joined_p, primitive, store_p

# ``result[i] = x[i + starts]`` along ``axes``, with starts that are known only at run time.
shift_p = primitive("shift", lambda x, *starts, axes, shape: ShapedArray(shape, x.dtype))
_MOST_FUSED_PARTS = 8


def _moving(node: Node, operands: Sequence[Any], emit: Callable[..., list[Array]], **options: Any) -> Tiling:
    shape = node.outputs[0].shape
    return Tiling(parallel(shape), operands, [range(len(shape))], emit, moves=True, **options)


@rule("slice")
def slice_(node: Node) -> Tiling:
    """Windowed along every axis; only the range that is asked for is read."""
    starts = node.params["start_indices"]
    strides = node.params["strides"] or [1] * len(starts)
    windows: dict[int, Any] = {
        axis: functools.partial(Span.windows, stride=int(stride), offset=int(start))
        for axis, (start, stride) in enumerate(zip(starts, strides))
    }

    def emit(tile: Tile, x: Array) -> list[Array]:
        return [x if x.shape == tile.shape else lax.slice(x, [0] * x.ndim, x.shape, strides)]

    return _moving(node, [windowed(node, windows)], emit, cost=0)


@rule("rev")
def reverse(node: Node) -> Tiling:
    """Windowed along every axis."""
    shape = node.outputs[0].shape
    windows: dict[int, Any] = {
        a: functools.partial(Span.mirrored, length=shape[a]) for a in node.params["dimensions"]
    }
    return _moving(node, [windowed(node, windows)], Tile.bind)


def unpadded(span: Span, low: int, dilation: int, length: int) -> Span:
    """What ``span`` of a padded and dilated axis needs of the original ``length`` elements."""
    return span.moved(-int(low)).divided(int(dilation), length).clipped(length)


def padded(
    site: Site, x: Array, fill: Any, axis: int, have: Span, want: Span, low: int, dilation: int
) -> Array:
    """The span ``want`` of a padded axis, from a masked tile of the span that `unpadded` gave."""
    spread = have.windows(int(dilation), int(low))
    if spread.motion == want.motion:
        before = spread.shift - want.shift
        after, made = want.extra - spread.extra - before, want
    else:  # one element of padding at each end stands for all of it
        before, after, made = 1, 1, spread.windows(1, -1, 3)
    size = site.size(made)
    if min(before, after) < -site.size(spread):
        return jnp.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill, x.dtype)
    if (before, after, dilation) != (0, 0, 1):
        config = [(before, after, dilation - 1) if a == axis else (0, 0, 0) for a in range(x.ndim)]
        x = lax.pad(x, jnp.asarray(fill, x.dtype), config)
    boxes = [tuple(s if a == axis else whole(n) for a, n in enumerate(x.shape)) for s in (made, want)]
    return site.crop(x, *boxes)


@rule("pad")
def pad(node: Node) -> Tiling:
    """Windowed along every axis, with interior and negative padding."""
    config, lengths = node.params["padding_config"], node.inputs[0].shape
    windows: dict[int, Any] = {
        axis: functools.partial(unpadded, low=low, dilation=interior + 1, length=lengths[axis])
        for axis, (low, high, interior) in enumerate(config)
        if (low, high, interior) != (0, 0, 0)
    }

    def emit(tile: Tile, x: Array, fill: Array) -> list[Array]:
        x = tile.masked(x, 0, list(windows), fill)
        for axis in windows:
            low, _, interior = config[axis]
            x = padded(tile.site, x, fill, axis, tile.boxes[0][axis], tile.cell[axis], low, interior + 1)
        return [x]

    return _moving(node, [windowed(node, windows), []], emit)


@expansion("pad")
def pad_nothing(node: Node, scope: Scope) -> Callable[..., Any] | None:
    return None if node.inputs[0].size else lambda x, fill: lax.broadcast(fill, node.outputs[0].shape)


@rule("concatenate")
def concatenate(node: Node) -> Tiling:
    """Windowed along every axis; files, and many parts, are joined as a view."""
    axis = node.params["dimension"]
    lengths = [value.shape[axis] for value in node.inputs]
    starts = [0, *itertools.accumulate(lengths[:-1])]
    operands = [
        windowed(node, {axis: functools.partial(unpadded, low=start, dilation=1, length=length)})
        for start, length in zip(starts, lengths)
    ]

    def emit(tile: Tile, *parts: Array) -> list[Array]:
        span = tile.cell[axis]
        if span.is_fixed:
            ends = span.shift, span.shift + span.extra
            met = [x for x, s, n in zip(parts, starts, lengths) if s < ends[1] and s + n > ends[0]]
            return [lax.concatenate(met, axis)]
        position, joined = tile.site.positions(span, tile.shape, axis), parts[0]
        for part, start in zip(parts[1:], starts[1:]):
            joined = lax.select(position >= start, part, joined)
        return [joined]

    return _moving(node, operands, emit, view=functools.partial(joined_p.bind, axis=axis))


@expansion("concatenate")
def join_stored(node: Node, scope: Scope) -> Callable[..., Any] | None:
    axis, result = node.params["dimension"], node.outputs[0]
    if not all(value.size for value in node.inputs):
        return lambda *parts: lax.concatenate([x for x in parts if x.size], axis)
    # A kernel would load a tile of every part, to use one of them.
    many = len(node.inputs) > _MOST_FUSED_PARTS and result.shape[axis] > len(node.inputs)
    if scope.is_large(result.nbytes) and (many or (axis == 0 and scope.files.issuperset(node.inputs))):
        return lambda *parts: joined_p.bind(*parts, axis=axis)
    return None


@expansion("stack")
def stack(node: Node, scope: Scope) -> Callable[..., Any]:
    """A concatenation."""
    axis = node.params["axis"]
    return lambda *parts: lax.concatenate([lax.expand_dims(x, [axis]) for x in parts], axis)


@expansion("split")
def split(node: Node, scope: Scope) -> Callable[..., Any]:
    """Slices."""
    return _splitter(tuple(map(int, node.params["sizes"])), node.params["axis"])


@functools.lru_cache
def _splitter(sizes: tuple[int, ...], axis: int) -> Callable[..., Any]:
    ends = [0, *itertools.accumulate(sizes)]
    return lambda x: [lax.slice_in_dim(x, *pair, axis=axis) for pair in itertools.pairwise(ends)]


@expansion("unstack")
def unstack(node: Node, scope: Scope) -> Callable[..., Any]:
    """Slices."""
    axis = node.params["axis"]
    return lambda x: [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


@rule("shift")
def shift(node: Node) -> Tiling:
    def by(scalar: Value) -> Callable[[Span], Span]:
        return lambda span: span._replace(terms=(*span.terms, (scalar, 1)))

    windows = {axis: by(scalar) for axis, scalar in zip(node.params["axes"], node.inputs[1:])}
    return _moving(node, [windowed(node, windows), *[[]] * len(windows)], lambda tile, x, *_: [x], cost=0)


def clamped(index: Array, most: int) -> Array:
    """Indices of any integer type, clamped to ``[0, most]``, as JAX's default integers."""
    default = jnp.result_type(int)
    most = min(most, np.iinfo(index.dtype).max, np.iinfo(default).max)
    return lax.clamp(index.dtype.type(0), index, index.dtype.type(most)).astype(default)


def _starts(array: Any, part: Any, starts: Sequence[Array]) -> dict[int, Array]:
    room = [outer - inner for outer, inner in zip(array.shape, part.shape)]
    return {axis: clamped(start, room[axis]) for axis, start in enumerate(starts) if room[axis]}


def _shifted(x: Array, starts: dict[int, Array], shape: tuple[int, ...]) -> Array:
    return shift_p.bind(x, *map(store_p.bind, starts.values()), axes=tuple(starts), shape=shape)


@expansion("dynamic_slice")
def dynamic_slice(node: Node, scope: Scope) -> Callable[..., Any] | None:
    """Windowed along every axis, once the start is known; only the slice is read."""
    operand, result = node.inputs[0], node.outputs[0]
    if not (scope.is_large(operand.nbytes) or scope.spares_reading(operand, result)):
        return None
    return lambda x, *starts: _shifted(x, _starts(x, result, starts), result.shape)


@expansion("dynamic_update_slice")
def dynamic_update_slice(node: Node, scope: Scope) -> Callable[..., Any] | None:
    """Windowed along every axis, once the start is known; in place on the carry of a loop."""
    if not scope.is_large(node.inputs[0].nbytes):
        return None

    def update(x: Array, part: Array, *indices: Array) -> Array:
        if not part.size:
            return x
        starts, inside = _starts(x, part, indices), jnp.ones(x.shape, bool)
        for axis, start in starts.items():
            position = lax.broadcasted_iota(start.dtype, x.shape, axis) - start
            inside &= (position >= 0) & (position < part.shape[axis])
        return lax.select(
            inside, _shifted(part, {axis: -start for axis, start in starts.items()}, x.shape), x
        )

    return update


@rule("dynamic_slice", "dynamic_update_slice")
def unsliced_axes(node: Node) -> Tiling:
    operand, updates = node.inputs[0], node.name == "dynamic_update_slice"
    part = node.inputs[1] if updates else node.outputs[0]
    kept = [axis for axis in range(operand.ndim) if operand.shape[axis] == part.shape[axis]]
    axes = [kept.index(axis) if axis in kept else None for axis in range(operand.ndim)]
    operands = [axes if value.ndim else [] for value in node.inputs]
    emit = Tile.bind if updates else lambda tile, *operands: tile.bind(*operands, slice_sizes=tile.shape)
    return Tiling(parallel([operand.shape[axis] for axis in kept]), operands, [axes], emit, moves=True)
