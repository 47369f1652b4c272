"""Thin parts of a padded or joined array: edges, boundary conditions and point sources.

In ``concatenate([u[1:2], u])``, only the tiles that hold index 0 need the first part, and those hold row 1 of
``u`` anyway. So a thin part is computed whole, under a `Guard`, from the tile of ``u`` that is at hand. In
all other tiles it is computed from the wrong rows, and not used.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from outsize.tiling.coords import TileCoords
from outsize.tiling.periodic import indices
from outsize.tiling.spans import Box, Span, Wrap

THIN = 32  # the most indices of a thin part, and the farthest that anything counts as near
_MOST_SELECTED = 4  # rows; a gather is faster for more


def is_thin(length: int, total: int) -> bool:
    return length <= THIN and 8 * length <= total


def placed(coords: TileCoords, part: Array, axis: int, span: Span, first: int) -> tuple[Array, Array]:
    """Return ``span`` of an axis that has all of ``part`` from ``first`` on, and where it shows the part."""
    count, size = part.shape[axis], coords.size(span)
    shape = (*part.shape[:axis], size, *part.shape[axis + 1 :])
    row = indices(coords, span, shape, axis) - first
    if count > _MOST_SELECTED:
        spread = jnp.take(part, indices(coords, span, [size], 0) - first, axis, mode="clip")
    else:
        spread, *others = (jnp.broadcast_to(x, shape) for x in lax.split(part, [1] * count, axis))
        for i, other in enumerate(others, 1):
            spread = lax.select(row == i, other, spread)
    return spread, (row >= 0) & (row < count) if count > 1 else row == 0


class Guard(NamedTuple):
    """Says that a result is used only by the tiles in which ``span`` meets the indices ``place``."""

    span: Span
    place: range

    def around(self, rows: Span, period: int) -> Span | None:
        """Return a span with the fixed ``rows`` in all those tiles, if they are near modulo ``period``."""
        span, first, count = self.span, self.place.start, len(self.place)
        distance = rows.shift - first
        if abs(distance) > THIN:
            distance = (distance + period // 2) % period - period // 2
        if max(abs(distance), rows.extra) > THIN or (span.wrap and span.wrap.period != period):
            return None
        moving = span.windows(1, distance - count + 1, rows.extra + count - 1)
        if span.wrap is None and distance == rows.shift - first:
            return moving
        _, before, after = moving.wrap or Wrap(period, 0, 0)
        first += distance
        return moving.wrapped(period, max(before, -first), max(after, first + rows.extra - period))


def moving_box(box: Box, guards: Sequence[Guard], beside: Box, shape: Sequence[int]) -> Box | None:
    """Return a box that moves as ``beside`` does, and holds ``box`` wherever the guards let it be used."""
    spans = []
    for span, other, length in zip(box, beside, shape):
        found: Span | None = span
        if span.motion != other.motion:
            guard = next((guard for guard in guards if guard.span.motion == other.motion), None)
            if guard is None or not span.is_fixed or span.wrap:
                return None
            wrap = guard.span.wrap or other.wrap
            found = guard.around(span, wrap.period if wrap else length)
        if found is None or (found.wrap and found.wrap.period < length):
            return None
        spans.append(found)
    return tuple(spans)


def picked(coords: TileCoords, tile: Array, moving: Box, box: Box) -> Array:
    """Return ``box`` out of a tile of its `moving_box`."""
    for axis, (held, rows) in enumerate(zip(moving, box)):
        if held != rows:
            start = jnp.asarray(coords.start(held), coords.index_dtype)
            at = rows.shift - start
            if held.wrap:  # the first of their copies
                skipped = jnp.maximum(-held.wrap.before - start, 0)
                at = skipped + (at - skipped) % held.wrap.period
            tile = lax.dynamic_slice_in_dim(tile, at, rows.extra, axis, allow_negative_indices=False)
    return tile
