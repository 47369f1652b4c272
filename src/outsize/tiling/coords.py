"""Where in its arrays a kernel is, and the operations on tiles that depend on it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from outsize.ir.graph import DType, Value
from outsize.tiling.spans import Box, Span


@dataclass(frozen=True)
class TileCoords:
    """One step of a loop nest while it is traced: sizes are static, offsets are not."""

    extents: Sequence[int]
    sizes: Sequence[int]
    offsets: Sequence[Any]
    scalars: Mapping[Value, Any]
    zero: Array  # known only at run time, so that the compiler cannot see through it

    @property
    def index_dtype(self) -> DType:
        return jax.dtypes.canonicalize_dtype(jnp.int64)

    def size(self, span: Span) -> int:
        return span.size(self.sizes)

    def shape(self, box: Box) -> tuple[int, ...]:
        return tuple(span.size(self.sizes) for span in box)

    def start(self, span: Span) -> Any:
        return span.start(self.offsets, self.sizes, self.scalars)

    def positions(self, span: Span, shape: Sequence[int], axis: int) -> Array:
        """The index in the whole array, along ``axis``, of each element of a tile."""
        start = jnp.asarray(self.start(span), self.index_dtype)
        return lax.broadcasted_iota(self.index_dtype, shape, axis) + start

    def stays_inside(self, span: Span, length: int) -> bool:
        """Whether no step of the loops takes ``span`` outside an axis of ``length``."""
        if span.terms:
            return False
        first = span.start([0] * len(self.extents), self.extents, {})
        return first >= 0 and first + span.size(self.extents) <= length

    def inside(self, shape: Sequence[int], bounds: Iterable[tuple[int, Span, int]]) -> Array | None:
        """Which elements are within each ``(axis, span, length)``; None if all of them always are."""
        tests = []
        for axis, span, length in bounds:
            if not self.stays_inside(span, length):
                position = self.positions(span, shape, axis)
                tests.append((position >= 0) & (position < length))
        return functools.reduce(lax.bitwise_and, tests) if tests else None

    def masked(self, tile: Array, bounds: Iterable[tuple[int, Span, int]], fill: ArrayLike) -> Array:
        """``tile`` with ``fill`` wherever it is outside ``bounds``."""
        inside = self.inside(tile.shape, bounds)
        if inside is None:
            return tile
        return lax.select(inside, tile, lax.broadcast(jnp.asarray(fill, tile.dtype), tile.shape))

    def crop(self, tile: Array, have: Box, want: Box) -> Array:
        """The box ``want`` out of a tile of ``have``, which holds all of it that is inside the array."""
        for axis, (held, wanted) in enumerate(zip(have, want, strict=True)):
            if held == wanted:
                continue
            size = self.size(wanted)
            if held.holds(wanted):
                first = wanted.shift - held.shift
                tile = lax.slice_in_dim(tile, first, first + size, axis=axis)
            else:
                tile = jnp.take(tile, self.positions(wanted, [size], 0) - self.start(held), axis, mode="clip")
        return tile
