"""Periodic edges. A tile at one end of an axis holds the other end in its rim, so a roll is a mere shift.

Ten steps of ``u + roll(u, 1) + roll(u, -1)`` need ``u`` on ``[o - 10, o + t + 10)``, modulo its length. That
is a span with a `Wrap`. It passes back through every rule that allows it. At a stored value, or at a rule
that does not, it is cut into `pieces` that lie inside the array, and the kernel has them `joined` again.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from outsize.ir.graph import Node, Value
from outsize.ir.primitives import ELEMENTWISE, internal_primitive
from outsize.tiling.coords import TileCoords
from outsize.tiling.rules import Flow, Kind, TileContext, Tiling, parallel, rule, tiling_of, windowed
from outsize.tiling.spans import Box, Span, Wrap, whole

# These neither know nor care where a tile is along their parallel factors.
_PLACELESS = ELEMENTWISE | {"broadcast_in_dim", "dot_general", "rounded", "squeeze", "transpose"}
_PLACELESS |= {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"}


def _result_type(x: ShapedArray, *, axis: int, low: int, length: int) -> ShapedArray:
    return ShapedArray((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)


# ``result[i] = x[(i - low) % n]`` along ``axis``, for ``i`` below ``length``.
wrap_p = internal_primitive("wrap", _result_type)


@rule("wrap")
def wrap(node: Node) -> Tiling:
    axis, low, length = (node.params[name] for name in ("axis", "low", "length"))
    period, shape = node.inputs[0].shape[axis], node.outputs[0].shape

    def needed(span: Span) -> Span:
        if span.is_fixed and span.extra > 2 * period:  # the rim would outweigh the array
            return whole(period)
        _, before, after = span.wrap or Wrap(period, 0, 0)
        return span.moved(-low).wrapped(period, before + low, max(after, length - period) - low)

    def emit(tile: TileContext, x: Array) -> list[Array]:
        if x.shape == tile.shape:
            return [x]
        return [
            jnp.take(
                x, (tile.coords.positions(tile.domain[axis], [tile.shape[axis]], 0) - low) % period, axis
            )
        ]

    return Tiling(
        parallel(shape),
        [windowed(node, {axis: needed})],
        [range(len(shape))],
        emit,
        cost=0,
        flow=Flow.COPIES,
        wraps=lambda factor, wanted: factor != axis or wanted == period,
    )


def has_period(value: Value, axis: int, period: int) -> bool:
    """Return True if no two elements along an axis differ whose indices are equal modulo ``period``."""
    while value.shape[axis] > period and value.node and value.node.primitive is wrap_p:
        if value.node.params["axis"] == axis:
            return value.node.inputs[0].shape[axis] == period
        value = value.node.inputs[0]
    return value.shape[axis] <= period


def is_local(node: Node) -> bool:
    """Return True for plain arithmetic and for moving elements about, which is what stencils are made of."""
    return node.name in _PLACELESS or tiling_of(node).wraps is not None


def unwrappable_axes(value: Value, box: Box) -> list[int]:
    """Return the axes along which ``box`` wraps, and the node that computes ``value`` cannot."""
    assert value.node
    tiling, axes = tiling_of(value.node), []
    for axis, (span, factor) in enumerate(zip(box, tiling.results[value.index])):
        if span.wrap is None:
            continue
        is_parallel = factor is not None and tiling.factors[factor].kind is Kind.PARALLEL
        is_allowed = tiling.wraps and factor is not None and tiling.wraps(factor, span.wrap.period)
        if not (is_parallel and (is_allowed or value.node.name in _PLACELESS)):
            axes.append(axis)
    return axes


def indices(coords: TileCoords, span: Span, shape: Sequence[int], axis: int) -> Array:
    """Return the index in the whole array of each element of a tile, along an axis that may wrap."""
    position = coords.positions(span, shape, axis)
    if span.wrap is None or coords.stays_inside(span, span.wrap.period):
        return position
    period, before, after = span.wrap
    if max(before, after) > period:
        return position % period
    return position + jnp.where(position < 0, period, jnp.where(position >= period, -period, 0))


def _ends(span: Span) -> list[tuple[Span, int, int]]:
    """Return the span that fills each end of the rim, with the first position and the length of that end."""
    assert span.wrap
    period, before, after = span.wrap
    ends = [
        (Span(max(period - before, 0), min(before, period)), -before, before),
        (whole(min(after, period)), period, after),
    ]
    return [end for end in ends if end[2]]


def _runs(span: Span) -> list[Span]:
    """Return the consecutive ranges of the array that make up a fixed span."""
    assert span.wrap
    period, first, end = span.wrap.period, span.shift, span.shift + span.extra
    cuts = [first, *range((first // period + 1) * period, end, period), end]
    return [Span(a % period, b - a) for a, b in itertools.pairwise(cuts)]


def pieces(value: Value, box: Box, axes: Sequence[int]) -> list[Box]:
    """Return boxes that do not wrap along ``axes``, and that hold all the elements of ``box``."""

    def parts(span: Span, length: int) -> list[Span]:
        if span.is_fixed:
            return [run.clipped(length) for run in _runs(span)]
        return [span._replace(wrap=None), *(end.clipped(length) for end, _, _ in _ends(span))]

    choices = [parts(s, n) if a in axes else [s] for a, (s, n) in enumerate(zip(box, value.shape))]
    return list(itertools.product(*choices))


def joined(coords: TileCoords, fetch: Callable[[Box], Array], box: Box, axes: Sequence[int]) -> Array:
    """Return the tile of ``box``, from those of its `pieces`."""
    if not axes:
        return fetch(box)
    axis, span = axes[0], box[axes[0]]
    assert span.wrap

    def part(span: Span) -> Array:
        return joined(coords, fetch, (*box[:axis], span, *box[axis + 1 :]), axes[1:])

    if span.is_fixed:
        return lax.concatenate(list(map(functools.cache(part), _runs(span))), axis)
    tile, size = part(span._replace(wrap=None)), coords.size(span)
    if coords.stays_inside(span, span.wrap.period):
        return tile
    start = jnp.asarray(coords.start(span), coords.index_dtype)
    for end, first, count in _ends(span):  # only a window as wide as that end is touched
        width = min(count, size)
        at = jnp.clip(first - start, 0, size - width)
        position = start + at + lax.iota(coords.index_dtype, width)
        new = jnp.take(part(end), position % span.wrap.period - end.shift, axis, mode="clip")
        is_rim = lax.broadcast_in_dim((position >= first) & (position < first + count), new.shape, [axis])
        old = lax.dynamic_slice_in_dim(tile, at, width, axis)
        tile = lax.dynamic_update_slice_in_dim(tile, lax.select(is_rim, new, old), at, axis)
    return tile
