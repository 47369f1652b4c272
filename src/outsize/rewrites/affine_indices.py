"""Gathers and scatters whose indices are affine in iotas, as slices and windows that need no indices.

``x[arange(n)[:, None] + arange(15)]`` becomes windows of ``x``, and a tile of those needs a tile of ``x`` and
14 more rows. A scatter is the transpose of the gather with the same indices.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from outsize.ir.affine import Affine, Piece, affine_columns
from outsize.ir.graph import LONGEST_INT32_AXIS, Node, Replacement, Value
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.rewrites.windows import ONE_UPDATE
from outsize.tiling.indexing import SCATTERS, Mode, applies_function, as_gather, others
from outsize.tiling.reductions import accumulator_dtype
from outsize.tiling.windows import SlidingWindows


def _strided(x: Array, axis: int, first: int, counts: Sequence[int], strides: Sequence[int]) -> Array:
    """Replace ``axis`` by one for each count, with ``result[i] = x[first + dot(strides, i)]``."""
    shape = (*x.shape[:axis], *counts, *x.shape[axis + 1 :])
    moving = [k for k, count in enumerate(counts) if count > 1 and strides[k]]
    moving.sort(key=lambda k: -counts[k] * abs(strides[k]))  # tiles follow the axis that reaches farthest
    first += sum(min(strides[k], 0) * (counts[k] - 1) for k in moving)
    reaches = [abs(strides[k]) * (counts[k] - 1) for k in moving]
    unit = math.gcd(*(strides[k] for k in moving)) or 1
    if (sum(reaches) + 1, unit) != (x.shape[axis], 1):
        x = lax.slice_in_dim(x, first, first + sum(reaches) + 1, unit, axis)
    for done, k in enumerate(moving[:-1]):
        step = math.gcd(*(strides[later] for later in moving[done + 1 :]))
        pair = counts[k], sum(reaches[done + 1 :]) // step + 1
        x, unit = SlidingWindows(axis + done, pair, (abs(strides[k]) // unit, step // unit))(x), step
    if backwards := [axis + at for at, k in enumerate(moving) if strides[k] < 0]:
        x = lax.rev(x, backwards)
    places = [*range(axis), *(axis + k for k in moving), *range(axis + len(counts), len(shape))]
    return _placed(x if moving else x.squeeze(axis), places, shape)


def _placed(x: Array, places: Sequence[int], shape: Sequence[int]) -> Array:
    """Move each axis of ``x`` to its place in ``shape``, and broadcast along the others."""
    return lax.broadcast_in_dim(x.transpose(np.argsort(places).tolist()), shape, sorted(places))


class _Reading(NamedTuple):
    """How a gather reads one axis of its operand."""

    pieces: Sequence[Piece | int]  # the starts of its slices, or the count of those that are filled instead
    width: int  # of a slice
    strides: dict[int, int]  # for each axis of the result, its step through the pieces
    offset: int | None  # the result's axis within a slice

    @property
    def places(self) -> list[int]:
        return [*self.strides, *([] if self.offset is None else [self.offset])]

    def __call__(self, x: Array, axis: int, shape: Sequence[int], fill: ArrayLike) -> Array:
        """Replace ``axis`` by the axes that `places` names."""
        within = [] if self.offset is None else [self.width]

        def part(piece: Piece | int) -> Array:
            if isinstance(piece, int):
                return jnp.full((*x.shape[:axis], piece, *within, *x.shape[axis + 1 :]), fill, x.dtype)
            return _strided(x, axis, piece.start, [piece.length, *within], [piece.slope, 1])

        counts, strides = [shape[place] for place in self.strides], list(self.strides.values())
        first = sum(max(-stride, 0) * (count - 1) for stride, count in zip(strides, counts))
        match self.pieces:
            case [Piece(_, start, slope)]:
                steps = [slope * stride for stride in strides]
                return _strided(x, axis, start + slope * first, [*counts, *within], [*steps, 1])
        return _strided(lax.concatenate(list(map(part, self.pieces)), axis), axis, first, counts, strides)


def _readings(
    operand: Value,
    indices: Value,
    numbers: lax.GatherDimensionNumbers,
    sizes: Sequence[int],
    mode: Mode,
    context: RewriteContext,
) -> list[_Reading] | None:
    """Return how each axis is read, if all are read regularly, and no two by the same axis of the result."""
    if max(operand.shape, default=0) > LONGEST_INT32_AXIS and indices.dtype.itemsize < 8:
        return None  # JAX's own arithmetic may have wrapped
    forms = dict(zip(numbers.start_index_map, affine_columns(indices, context.constants)))
    batch = others(indices.ndim - 1 + len(numbers.offset_dims), numbers.offset_dims)
    windows = others(operand.ndim, numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    offsets = dict(zip(windows, numbers.offset_dims))
    for axis, at in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        along = tuple(int(position == at) for position in range(len(batch)))
        forms[axis] = Affine(along, (Piece(operand.shape[axis], 0, 1),))
    readings = []
    for axis, (length, width) in enumerate(zip(operand.shape, sizes)):
        if not (form := forms.get(axis, Affine((), (Piece(1, 0),)))):
            return None
        most = length - width
        pieces: Sequence[Piece | int] = form.clamped(most).pieces
        if mode == Mode.FILL_OR_DROP:
            pieces = [p if 0 <= p.start <= most else p.length for p in form.cut_at(0, most + 1)]
        strides = {place: stride for place, stride in zip(batch, form.strides) if stride}
        readings.append(_Reading(pieces, int(width), strides, offsets.get(axis)))
    places = [place for reading in readings for place in reading.places]
    return readings if len(set(places)) == len(places) else None


def _gathered(x: Array, readings: Sequence[_Reading], shape: Sequence[int], fill: ArrayLike) -> Array:
    for axis in reversed(range(len(readings))):
        x = readings[axis](x, axis, shape, fill)
    return _placed(x, [place for reading in readings for place in reading.places], shape)


def _halo(readings: Sequence[_Reading], shape: Sequence[int]) -> int:
    """Return the elements that one window spans, which is the least that a tile needs."""
    elements = 1
    for pieces, width, strides, _ in readings:
        slope = max((abs(piece.slope) for piece in pieces if isinstance(piece, Piece)), default=1)
        reaches = [slope * abs(stride) * shape[place] for place, stride in strides.items()]
        elements *= max(sum(sorted([*reaches, width])[:-1]), 1)
    return elements


def _is_sparse(readings: Sequence[_Reading], shape: Sequence[int]) -> bool:
    """Return True if the slices would be mostly gaps."""
    for pieces, width, strides, _ in readings:
        reach = sum(abs(p.last - p.start) + width if isinstance(p, Piece) else p for p in pieces)
        if reach > 4 * width * math.prod(shape[place] for place in strides):
            return True
    return False


@rewrite("gather")
def regular_gather(node: Node, context: RewriteContext) -> Proposal:
    (operand, indices), (result,), params = node.inputs, node.outputs, node.params
    is_large = context.is_large(operand.nbytes) or context.is_large(result.nbytes)
    if not (is_large and operand.size and isinstance(operand.dtype, np.dtype)):
        return None
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if not (readings := _readings(operand, indices, numbers, sizes, params["mode"], context)):
        return None
    if context.spares_reading(operand, result) and _is_sparse(readings, result.shape):
        return Declined("its few rows are better fetched one by one")
    if _halo(readings, result.shape) * operand.dtype.itemsize > context.machine.row:
        return Declined("its windows are too long")
    saving = context.machine.seconds(read=2 * result.nbytes, written=2 * result.nbytes)
    return Replacement(
        lambda x: _gathered(x, readings, result.shape, params["fill_value"]), [operand], saving
    )


def _is_one_to_one(readings: Sequence[_Reading], shape: Sequence[int]) -> bool:
    """Return True if no element is read twice."""
    places = {place for reading in readings for place in reading.places}
    if any(length > 1 and place not in places for place, length in enumerate(shape)):
        return False
    for pieces, width, strides, _ in readings:
        kept = [piece for piece in pieces if isinstance(piece, Piece)]
        if len(kept) > 1 or any(piece.length > 1 and abs(piece.slope) < width for piece in kept):
            return False
        reach = 0
        for stride, place in sorted((abs(stride), place) for place, stride in strides.items()):
            if stride <= reach:
                return False
            reach += stride * (shape[place] - 1)
    return True


@rewrite(*SCATTERS)
def regular_scatter(node: Node, context: RewriteContext) -> Proposal:
    operand, indices, updates = node.inputs
    is_number = isinstance(operand.dtype, np.dtype) and jnp.issubdtype(operand.dtype, jnp.number)
    # An update of one window, or of a few elements, may be done in place.
    is_many = context.is_large(updates.nbytes) and indices.size > indices.shape[-1]
    if not (is_number and is_many and operand.size) or applies_function(node):
        return None
    mode = Mode.CLIP if node.params["mode"] == Mode.CLIP else Mode.FILL_OR_DROP
    if not (readings := _readings(operand, indices, *as_gather(node), mode, context)):
        return None
    is_sum = SCATTERS[node.name][0] == "sum"
    if not (is_sum or _is_one_to_one(readings, updates.shape)):
        return Declined("it may update an element twice")
    # A tile of the result needs every window that reaches into it.
    overlap = max(updates.size / operand.size, 1)
    if _halo(readings, updates.shape) * overlap * 4 > context.machine.small:
        return Declined("its windows are too long")

    def spread(values: Array) -> Array:
        like = jax.ShapeDtypeStruct(operand.shape, values.dtype)
        return jax.linear_transpose(lambda x: _gathered(x, readings, values.shape, 0), like)(values)[0]

    def update(x: Array, values: Array) -> Array:
        combine: Callable[[Array, Array], Array] = ONE_UPDATE[node.name]
        if is_sum:
            wide = accumulator_dtype(operand.dtype)
            return combine(x.astype(wide), spread(values.astype(wide))).astype(x.dtype)
        return lax.select(spread(jnp.ones(values.shape, jnp.int8)) > 0, combine(x, spread(values)), x)

    saving = context.machine.seconds(read=2 * updates.nbytes, written=2 * updates.nbytes)
    return Replacement(update, [operand, updates], saving)
