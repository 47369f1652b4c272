"""A few elements of a sort, as in a median or a quantile, selected with no sort."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from outsize.ir.editing import Edit, Users, users_of
from outsize.ir.graph import LONGEST_INT32_AXIS, Graph, Node, Value
from outsize.ir.primitives import ELEMENTWISE
from outsize.machine import MIB
from outsize.rewrites.index_values import IndexValues, unshaped
from outsize.rewrites.rank_access import RankAccess, rank_access
from outsize.rewrites.registry import RewriteContext
from outsize.tiling import ranks as counting
from outsize.tiling.ranks import Order, from_keys, has_keys

logger = logging.getLogger("outsize")
_MOST_DIGITS = 6  # an external sort moves about as much as this many reads
_MOST_COUNTS = 2 * MIB  # more would leave the cache
_LANES_IN_A_TILE = 512  # enough for long runs in a file
_LONGEST_BISECTED = 2**15
_SORTING = 150  # XLA's work for each element and each doubling of a lane


class Found(NamedTuple):
    """What is known of the elements at some ranks, as ``[*lanes, rank]``."""

    keys: Array
    ties: Array  # how many equal keys come before each
    cells: Sequence[Array]  # for each digit
    has_nan: Array | None  # whether its lane has a NaN, if that was seen on the way


class Selector(NamedTuple):
    """Finds the elements at some ranks along an axis: by digits of these ``widths``, or else by bisection."""

    axis: int
    order: Order
    widths: tuple[int, ...] = ()
    moves_axis: bool = False  # to the end, so that the planner may store the lanes one after the other

    @classmethod
    def choose(
        cls, x: Value, axis: int, order: Order, ranks: int, context: RewriteContext
    ) -> "Selector | None":
        """Return the fastest way to find so many ``ranks`` in each lane, or None if that is to sort."""
        length, bits = x.shape[axis], 8 * x.dtype.itemsize
        across = math.prod(x.shape[axis + 1 :])
        is_long = context.is_large(4 * x.dtype.itemsize * length)
        is_narrow = across > 1 and context.is_large(
            x.dtype.itemsize * length * min(across, _LANES_IN_A_TILE // 2)
        )
        if is_long or is_narrow or (across == 1 and length > _LONGEST_BISECTED):
            room = min(context.machine.buffer, _MOST_COUNTS) // 4 // min(across, _LANES_IN_A_TILE)
            if widths := _digit_widths(bits, min(room, length // 8), ranks):
                return cls(axis, order, widths)
        is_faster = counting.BISECTION * bits * ranks < _SORTING * math.log2(length)
        can_bisect = not is_long and ranks <= counting.MOST_COMPARED
        return cls(axis, order, (), is_narrow) if is_faster and can_bisect else None

    def _placed(self, x: Array) -> tuple[Array, dict[str, object]]:
        axis = x.ndim - 1 if self.moves_axis else self.axis
        return jnp.moveaxis(x, self.axis, axis), {"axis": axis, "order": self.order}

    def find(self, x: Array, ranks: Array) -> Found:
        x, params = self._placed(x)
        if not self.widths:
            keys, ties, has_nan = counting.bisect_p.bind(x, ranks, **params)
            return Found(keys, ties, [keys], has_nan)
        chosen: list[Array] = []
        keys = slots = jnp.zeros(ranks.shape, counting.key_dtype(x.dtype))
        for i, width in enumerate(self.widths):
            widths = self.widths[: i + 1]
            counts = counting.digit_counts_p.bind(x, *chosen, widths=widths, dtype=ranks.dtype, **params)
            ranks, keys, slots, cells = counting.choose_digit_p.bind(counts, ranks, keys, slots, width=width)
            chosen.append(cells)
        return Found(keys, ranks, chosen, None)

    def locate(self, x: Array, found: Found) -> list[Array]:
        """Return the position of the element at each rank, and that element."""
        x, params = self._placed(x)
        return counting.locate_p.bind(
            x, found.ties, *found.cells, widths=self.widths or (8 * x.dtype.itemsize,), **params
        )


def _digit_widths(bits: int, cells: int, ranks: int) -> tuple[int, ...]:
    """Cut a key into the fewest digits whose counts fit in so many cells. Ranks share the first counts."""
    first, later = min(cells.bit_length() - 1, bits), (cells // ranks).bit_length() - 1
    if first == bits:
        return (bits,)
    if later < 1 or (count := -(-(bits - first) // later)) >= _MOST_DIGITS:
        return ()
    width = min(later, max(-(-(bits - first) // count), bits // (count + 1)))
    return (bits - count * width, *[width] * count)


def rank_dtype(length: int) -> np.dtype:
    return np.dtype(np.int64 if length > LONGEST_INT32_AXIS else np.int32)


def sum_unsorted(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    """Take a sum along a sorted axis over the unsorted elements, as for the count in `nanquantile`."""
    for node in graph.nodes:
        if node.name == "reduce_sum" and context.is_large(node.inputs[0].nbytes):
            chain, value = [node], node.inputs[0]
            while value.node and value.node.name in ELEMENTWISE:
                operands = {operand for operand in value.node.inputs if operand.literal is None}
                if len(operands) != 1:
                    break
                chain.append(value.node)
                value = operands.pop()
            sort = value.node
            if sort and sort.name == "sort" and sort.params["dimension"] in node.params["axes"]:
                yield _applied(chain[::-1], sort.inputs[value.index])


def _applied(chain: Sequence[Node], start: Value) -> Edit:
    def apply(x: Array) -> Array:
        for node in chain:
            operands = [x if value.literal is None else value.literal for value in node.inputs]
            x = node.primitive.bind(*operands, **node.params)
        return x

    return Edit(chain[-1].outputs, apply, [start])


def select_ranks(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    """Replace each sort of which only a few ranks are read."""
    users = users_of(graph)
    for node in graph.nodes:
        if node.name != "sort" or not context.is_large(sum(value.nbytes for value in node.inputs)):
            continue
        axis, key, reads = node.params["dimension"], node.inputs[0], reads_of(node, users)
        if not reads or node.params["num_keys"] > 1 or not has_keys(key.dtype):
            continue
        if not waiting_for(node, graph).isdisjoint(i for read in reads for i in read.access.indices):
            logger.debug("selection refused for %r: a rank has to wait for the sort", node)
            continue
        # Reads of several results at the same indices share their ranks.
        distinct = {_place(read): read for read in reads}
        order = Order.STABLE if node.params["is_stable"] else Order.LOOSE
        count = sum(read.access.rank_count for read in distinct.values())
        if selector := Selector.choose(key, axis, order, count, context):
            logger.debug("selection taken for %r: it is read at %d ranks", node, count)
            yield _selection(node, reads, list(distinct.values()), selector)
        else:
            logger.debug("selection refused for %r: %d ranks are too many", node, count)


class SortRead(NamedTuple):
    """A slice or a gather of one result of a sort."""

    column: int
    node: Node
    access: RankAccess


def _place(read: SortRead) -> object:
    params = tuple(item for item in read.node.params.items() if item[0] != "fill_value")
    return read.node.name, repr(params), read.access.is_reversed, *read.access.indices


def reads_of(sort: Node, users: Users) -> list[SortRead] | None:
    """Return all the uses of a sort, or None if any is not a read of some ranks in every lane."""
    axis, reads = sort.params["dimension"], []
    waiting = [(value, value.index, False) for value in sort.outputs]
    while waiting:
        value, column, is_reversed = waiting.pop()
        for user in users[value]:
            if user is None or value in user.inputs[1:]:
                return None
            if user.name == "rev" and tuple(user.params["dimensions"]) == (axis,):
                waiting.append((user.outputs[0], column, not is_reversed))
                continue
            access = rank_access(user, axis) if user.name in ("slice", "dynamic_slice", "gather") else None
            if not (access and access.rank_count):
                return None
            reads.append(SortRead(column, user, access._replace(is_reversed=is_reversed)))
    return reads


def waiting_for(sort: Node, graph: Graph) -> set[Value]:
    """Return the values that cannot be moved before a sort: they need it, or a later sort or effect."""
    later = set[Value]()
    for node in graph.nodes[sort.id :]:
        if node.name == "sort" or node.has_effects or not later.isdisjoint(node.inputs):
            later.update(node.outputs)
    return later


def _unguarded(key: Value, axis: int) -> list[Value]:
    """Return ``[x, flags, fill]`` if ``key`` is ``x`` with whole lanes filled, and otherwise ``[key]``.

    A quantile fills the lanes that have a NaN. Applied to the results instead, that costs no read of its own.
    """
    if not (key.node and key.node.name == "select_n" and len(key.node.inputs) == 3):
        return [key]
    flags, x, fill = key.node.inputs
    if not (flags.node and fill.node and flags.node.name == fill.node.name == "broadcast_in_dim"):
        return [key]
    axes = flags.node.params["broadcast_dimensions"]
    flags, fill = flags.node.inputs[0], fill.node.inputs[0]
    is_by_lanes = tuple(axes) == tuple(range(key.ndim)) and flags.shape[axis] == 1 and flags.dtype == np.bool_
    return [x, flags, fill] if is_by_lanes and fill.ndim == 0 else [key]


def _marks_nans(flags: Value, x: Value, axis: int) -> bool:
    """Return True if ``flags`` is ``isnan(x).any(axis)``."""
    node = unshaped(flags).node
    if not (node and node.name == "reduce_or" and tuple(node.params["axes"]) == (axis,)):
        return False
    test = node.inputs[0].node
    is_aligned = flags.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return test is not None and test.name == "ne" and test.inputs == [x, x] and is_aligned


def is_position(value: Value, axis: int) -> bool:
    """Return True if each element of a value is its own position along an axis."""
    node = value.node
    if (
        node
        and node.name == "broadcast_in_dim"
        and axis in (axes := list(node.params["broadcast_dimensions"]))
    ):
        inner = node.inputs[0], axes.index(axis)
        return inner[0].shape[inner[1]] == value.shape[axis] and is_position(*inner)
    values = IndexValues()
    source, found = values.plain(value), values.describe(value)
    if not (found and source.node and source.node.name == "iota" and source.shape == value.shape):
        return False
    return source.node.params["dimension"] == axis and (found.low, found.high) == (0, value.shape[axis] - 1)


def carried_at(value: Value, x: Array, positions: Array, axis: int) -> Array:
    """Return the elements of ``x``, which is ``value``, at positions laid out as ``[*lanes, rank]``."""
    if is_position(value, axis):
        return positions.astype(x.dtype)
    return jnp.moveaxis(
        jnp.take_along_axis(x, jnp.moveaxis(positions, -1, axis), axis, mode="clip"), axis, -1
    )


def _selection(
    sort: Node, reads: Sequence[SortRead], distinct: Sequence[SortRead], selector: Selector
) -> Edit:
    axis, guarded = selector.axis, _unguarded(sort.inputs[0], selector.axis)
    operands = list(
        dict.fromkeys([*guarded, *sort.inputs[1:], *(i for r in reads for i in r.access.indices)])
    )
    ends = [0, *itertools.accumulate(read.access.rank_count for read in distinct)]
    spans = {_place(read): slice(*pair) for read, pair in zip(distinct, itertools.pairwise(ends))}

    def select(*arrays: Array) -> list[Array]:
        given = dict(zip(operands, arrays))
        x, *guard = (given[value] for value in guarded)
        parts = [read.access.ranks(*(given[i] for i in read.access.indices)) for read in distinct]
        ranks = jnp.concatenate(parts, -1).astype(rank_dtype(x.shape[axis]))
        found = selector.find(x, ranks)
        positions, elements = selector.locate(x, found)
        if selector.order is Order.LOOSE or x.dtype.kind in "iu":  # else zeros of either sign share a key
            elements = from_keys(found.keys, x.dtype, selector.order)
        if guard:
            flags = jnp.moveaxis(guard[0], axis, -1)
            if found.has_nan is not None and _marks_nans(guarded[1], guarded[0], axis):
                flags = found.has_nan  # the planner might give the test a read of its own
            positions, elements = jnp.where(flags, ranks, positions), jnp.where(flags, guard[1], elements)

        def column(i: int) -> Array:
            if i == 0:
                return elements
            return carried_at(sort.inputs[i], given[sort.inputs[i]], positions, axis)

        results = []
        for read in reads:
            part = read.access.as_part(column(read.column)[..., spans[_place(read)]])
            fill = read.node.params.get("fill_value", 0)
            results.append(read.access.filled(part, fill, *(given[i] for i in read.access.indices)))
        return results

    return Edit([read.node.outputs[0] for read in reads], select, operands)
