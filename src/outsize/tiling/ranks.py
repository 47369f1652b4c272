"""Finding the elements that a sort would put at a few ranks, by counting.

Elements are compared by unsigned *keys*. The key at a rank is found a digit at a time: count the elements by
their first digit, see in which digit the rank falls, and count those elements by their second. A *cell* is
one such count. Ranks, cells and results are laid out as ``[*lanes, rank]``, where lanes are the other axes.
"""

import enum
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.ir.graph import DType, Node
from outsize.ir.primitives import internal_primitive
from outsize.tiling.reductions import combining
from outsize.tiling.rules import INDEXING, Carry, Flow, Kind, TileContext, Tiling, along, batched, rule

MOST_COMPARED = 16  # ranks that an element is compared with; more are looked up in a table
BISECTION = 6  # the work for each bit of each element, at one rank
COUNTING = 4 * INDEXING  # the work for each digit of each element
_SHORT_LANE = 64


class Order(enum.Enum):
    """How floats are ordered."""

    STABLE = "stable"  # as in a stable sort: the zeros tie, and so do the NaNs, which come last
    LOOSE = "loose"  # the same, but the negative zero is first, so that a key tells its element
    TOP = "top"  # as in `top_k`: by their bits, the largest first


def has_keys(dtype: DType) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "iu" or dtype.name in _FLOATS)


_FLOATS = ("bfloat16", "float16", "float32", "float64")


def key_dtype(dtype: DType) -> DType:
    return np.dtype(f"u{max(dtype.itemsize, 4)}")


def _flipped(bits: Array, is_float: bool, is_negative: Array) -> Array:
    """Flip the sign bit, and the others too of a negative float."""
    sign = bits.dtype.type(1 << 8 * bits.dtype.itemsize - 1)
    return jnp.where(is_negative, ~bits, bits ^ sign) if is_float else bits ^ sign


def to_keys(x: Array, order: Order) -> Array:
    """Return unsigned integers in the order of ``x``, which use as many bits as it does."""
    keys = lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
    most, is_float = np.iinfo(keys.dtype).max, x.dtype.name in _FLOATS
    if is_float and order is Order.STABLE:
        keys = jnp.where(x == 0, keys.dtype.type(0), keys)
    if x.dtype.kind != "u":
        keys = _flipped(keys, is_float, keys > keys.dtype.type(most // 2))
    if is_float and order is not Order.TOP:
        keys = jnp.where(x != x, keys.dtype.type(most), keys)
    return (~keys if order is Order.TOP else keys).astype(key_dtype(x.dtype))


def from_keys(keys: Array, dtype: DType, order: Order) -> Array:
    keys = keys.astype(f"u{dtype.itemsize}")
    keys = ~keys if order is Order.TOP else keys
    if dtype.kind != "u":
        keys = _flipped(keys, dtype.name in _FLOATS, keys <= keys.dtype.type(np.iinfo(keys.dtype).max // 2))
    return lax.bitcast_convert_type(keys, dtype)


def _lanes(x: ShapedArray, axis: int) -> tuple[int, ...]:
    return (*x.shape[:axis], *x.shape[axis + 1 :])


def _over_lanes(node: Node, kind: Kind, **options: object) -> Tiling:
    """The tiling of a node whose later operands and whose results are all ``[*lanes, n]``."""
    axis = node.params["axis"]
    tiling = along(node, {axis: kind}, flow=Flow.JUMPS, **options)
    small = [*(a for a in range(node.inputs[0].ndim) if a != axis), None]
    tiling.operands = [tiling.operands[0], *[small] * (len(node.inputs) - 1)]
    tiling.results = [small] * len(node.outputs)
    return tiling


def _lane_numbers(shape: Sequence[int], axis: int, dtype: DType) -> Array:
    lanes = [1 if a == axis else n for a, n in enumerate(shape)]
    return lax.iota(dtype, math.prod(lanes)).reshape(lanes)


def slots_of(cell: Array, chosen: Array, axis: int, count: int) -> Array:
    """Return the first rank that chose each element's cell out of ``count``, or else the number of ranks."""
    ranks, dtype = chosen.shape[-1], cell.dtype
    if ranks <= MOST_COMPARED:
        slot = jnp.full(cell.shape, ranks, dtype)
        for rank in reversed(range(ranks)):
            slot = jnp.where(cell == jnp.expand_dims(chosen[..., rank], axis), dtype.type(rank), slot)
        return slot
    places = _lane_numbers(chosen.shape, chosen.ndim - 1, dtype) * (count + 1) + chosen
    table = jnp.full(chosen.size // ranks * (count + 1), ranks, dtype)
    table = table.at[places].min(lax.broadcasted_iota(dtype, chosen.shape, chosen.ndim - 1))
    places = _lane_numbers(cell.shape, axis, dtype) * (count + 1) + jnp.minimum(cell, count)
    return table.at[places].get(mode="promise_in_bounds")


def _cells(tile: TileContext, x: Array, chosen: Sequence[Array]) -> tuple[Array, int]:
    """Return each element's cell at the last of the node's digits, and how many cells there are.

    An element that no rank is looking for has a cell beyond those.
    """
    axis, (first, *widths) = tile.node.params["axis"], tile.node.params["widths"]
    keys, shift = to_keys(x, tile.node.params["order"]), 8 * x.dtype.itemsize - first
    cell, count = keys >> shift, 2**first
    for width, cells in zip(widths, chosen):
        shift -= width
        cell = (slots_of(cell, cells, axis, count) << width) | ((keys >> shift) & (2**width - 1))
        count = cells.shape[-1] << width
    return cell, count


def _count(cell: Array, count: int, tile: TileContext, dtype: DType) -> Array:
    """Return ``[*lanes, count]``: how many elements of a tile are in each cell."""
    axis = tile.node.params["axis"]
    lanes = _lanes(cell.aval, axis)
    total = math.prod(lanes) * count
    is_wanted = tile.masked(cell < count, 0, [axis], False)
    places = _lane_numbers(cell.shape, axis, cell.dtype) * count + cell
    places = jnp.where(is_wanted, places.astype(np.int32), total).ravel()
    counts = jnp.zeros(total, dtype).at[places].add(1, mode="drop", wrap_negative_indices=False)
    return counts.reshape(*lanes, count)


def _counts_type(
    x: ShapedArray, *chosen: ShapedArray, axis: int, widths: Sequence[int], order: Order, dtype: DType
) -> ShapedArray:
    return ShapedArray((*_lanes(x, axis), (chosen[-1].shape[-1] if chosen else 1) << widths[-1]), dtype)


# The counts of the last of the digits of these ``widths``, given the cell that each rank chose at the others.
digit_counts_p = internal_primitive("digit_counts", _counts_type)


@rule("digit_counts")
def digit_counts(node: Node) -> Tiling:
    dtype = node.outputs[0].dtype

    def partial(tile: TileContext, x: Array, *chosen: Array) -> list[Array]:
        return [_count(*_cells(tile, x, chosen), tile, dtype)]

    reduction = combining("sum", partial, dtype)
    return _over_lanes(node, Kind.REDUCED, emit=partial, reduction=reduction, cost=COUNTING, workspace=2)


# From the counts of a digit of some ``width``, and each rank within its slot, its key so far and that slot:
# the same three after the digit, and the cell.
choose_digit_p = internal_primitive(
    "choose_digit", lambda counts, ranks, keys, slots, *, width: [ranks, keys, slots, slots], several=True
)


@rule("choose_digit")
def choose_digit(node: Node) -> Tiling:
    width = node.params["width"]

    def emit(tile: TileContext, counts: Array, ranks: Array, keys: Array, slots: Array) -> list[Array]:
        # Cells are in order within a slot, so one running total serves all the ranks.
        totals = lax.cumsum(counts, counts.ndim - 1) - counts
        before = functools.partial(jnp.take_along_axis, totals, axis=-1, mode="promise_in_bounds")
        target = ranks + before(slots << width)

        def step(i: Array, cell: Array) -> Array:
            tried = cell | (cell.dtype.type(1) << (width - 1 - i).astype(cell.dtype))
            return jnp.where(before(tried) <= target, tried, cell)

        cell = lax.fori_loop(0, width, step, slots << width)
        slots = slots_of(cell, cell, cell.ndim - 1, counts.shape[-1])
        return [target - before(cell), (keys << width) | (cell & (2**width - 1)), slots, cell]

    counts = node.inputs[0]
    return batched(node, counts.ndim - 1, emit=emit, cost=COUNTING * counts.shape[-1], workspace=2)


def _bisect(keys: Array, ranks: Array, axis: int, bits: int) -> Array:
    """Return the keys at some ranks, a bit at a time. No counts are kept, so that it suits short lanes."""
    front = 0 if keys.shape[axis] <= _SHORT_LANE else axis  # a short sum is faster across vectors
    keys = jnp.moveaxis(keys, axis, front)

    def at_rank(rank: Array) -> Array:
        def step(i: Array, found: Array) -> Array:
            tried = found | (keys.dtype.type(1) << (bits - 1 - i).astype(keys.dtype))
            below = (keys < jnp.expand_dims(tried, front)).sum(front, np.int32)
            return jnp.where(below <= rank, tried, found)

        return lax.fori_loop(0, bits, step, jnp.zeros(rank.shape, keys.dtype))

    return jnp.moveaxis(lax.map(at_rank, jnp.moveaxis(ranks, -1, 0)), 0, -1)


# The keys at some ranks, how many equal keys come before each, and whether its lane has a NaN.
bisect_p = internal_primitive(
    "bisect",
    lambda x, ranks, *, axis, order: [
        ShapedArray(ranks.shape, dtype) for dtype in (key_dtype(x.dtype), ranks.dtype, np.dtype(bool))
    ],
    several=True,
)


@rule("bisect")
def bisect(node: Node) -> Tiling:
    axis, bits = node.params["axis"], 8 * node.inputs[0].dtype.itemsize

    def emit(tile: TileContext, x: Array, ranks: Array) -> list[Array]:
        keys = to_keys(x, node.params["order"])
        found = _bisect(keys, ranks, axis, bits)
        below = [
            (keys < jnp.expand_dims(key, axis)).sum(axis, ranks.dtype) for key in jnp.moveaxis(found, -1, 0)
        ]
        has_nan = jnp.broadcast_to((x != x).any(axis)[..., None], ranks.shape)
        return [found, ranks - jnp.stack(below, -1), has_nan]

    cost = BISECTION * bits * node.inputs[1].shape[-1]
    return _over_lanes(node, Kind.WHOLE, emit=emit, cost=cost, workspace=2)


# The position and the very element at each rank, given how many ties come before it and all its cells.
locate_p = internal_primitive(
    "locate",
    lambda x, ties, *chosen, axis, widths, order: [ShapedArray(ties.shape, t.dtype) for t in (ties, x)],
    several=True,
)


@rule("locate")
def locate(node: Node) -> Tiling:
    axis, ranks = node.params["axis"], node.inputs[1].shape[-1]

    def initial(tile: TileContext, x: Array, ties: Array, *chosen: Array) -> list[Array]:
        return [jnp.zeros_like(ties), jnp.zeros(ties.shape, x.dtype), ties]

    def step(
        tile: TileContext, carry: list[Array], x: Array, _: Array, *chosen: Array
    ) -> tuple[list[Array], list[Array]]:
        positions, elements, ties = carry
        cell, count = _cells(tile, x, chosen)
        own = slots_of(chosen[-1], chosen[-1], x.ndim - 1, count)
        slot = tile.masked(slots_of(cell, chosen[-1], axis, count), 0, [axis], ranks)
        if ranks <= MOST_COMPARED:
            met = jnp.stack([(slot == rank).sum(axis, ties.dtype) for rank in range(ranks)], -1)
        else:
            met = _count(slot, ranks, tile, ties.dtype)
        met = jnp.take_along_axis(met, own, -1)

        def settle_one(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            is_here, positions, elements = state
            rank = is_here.argmax(-1, keepdims=True)
            take = functools.partial(jnp.take_along_axis, indices=rank, axis=-1)
            is_tie = slot == jnp.moveaxis(take(own), -1, axis)
            places = jnp.where(is_tie, lax.broadcasted_iota(np.uint32, x.shape, axis), np.uint32(2**32 - 1))
            last = x.shape[axis] - 1
            at = jnp.minimum(_bisect(places, take(ties), axis, last.bit_length()), last)
            element = jnp.moveaxis(jnp.take_along_axis(x, jnp.moveaxis(at, -1, axis), axis), axis, -1)
            position = (at.astype(ties.dtype) + tile.coords.start(tile.domain[axis])).astype(ties.dtype)
            is_it = is_here & (lax.broadcasted_iota(rank.dtype, ties.shape, ties.ndim - 1) == rank)
            return (
                is_here & ~is_it,
                jnp.where(is_it, position, positions),
                jnp.where(is_it, element, elements),
            )

        start = (ties >= 0) & (ties < met), positions, elements
        _, positions, elements = lax.while_loop(lambda state: state[0].any(), settle_one, start)
        return [positions, elements, ties - met], [positions, elements]

    def emit(tile: TileContext, *operands: Array) -> list[Array]:
        return step(tile, initial(tile, *operands), *operands)[1]

    carry = Carry(initial, step, reverse=False)
    return _over_lanes(node, Kind.CARRIED, emit=emit, carry=carry, cost=COUNTING, workspace=3)
