"""Gathers and scatters by the order of a sort, which the sort can do itself."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.editing import Edit
from outsize.ir.graph import Graph, Node, Value
from outsize.rewrites.index_values import IndexValues, is_filled, unshaped
from outsize.rewrites.rank_access import Addressing, RankAccess, rank_access
from outsize.rewrites.registry import RewriteContext
from outsize.rewrites.selection import is_position, waiting_for
from outsize.tiling.indexing import applies_function

_SPARSE = 8  # a cotangent is sparse if it reaches less than one rank in so many


class _Permuting(NamedTuple):
    """A gather or a scatter of single elements, whose indices are the positions that a sort carried along."""

    node: Node
    sort: Node
    order: Value  # the indices, in the shape of the sort
    flips: tuple[bool, bool]  # whether the positions were reversed before the sort, and after it
    axes: Sequence[int]  # the table's axes, in the order of the sort's

    @property
    def axis(self) -> int:
        return self.sort.params["dimension"]

    def from_table(self, x: Array) -> Array:
        return x.transpose(self.axes).reshape(self.order.shape)

    def to_table(self, x: Array) -> Array:
        x = x.reshape([self.node.inputs[0].shape[axis] for axis in self.axes])
        return x.transpose(sorted(range(x.ndim), key=self.axes.__getitem__))


def _unflipped(value: Value) -> tuple[Value, tuple[int, ...]]:
    is_flipped = value.node is not None and value.node.name == "rev"
    return (
        (value.node.inputs[0], tuple(value.node.params["dimensions"]))
        if value.node and is_flipped
        else (value, ())
    )


def _permuting(node: Node, values: IndexValues) -> _Permuting | None:
    table, indices = node.inputs[:2]
    order = values.plain(indices)
    carried, after = _unflipped(order)
    if not ((sort := carried.node) and sort.name == "sort"):
        return None
    (positions, before), axis = _unflipped(sort.inputs[carried.index]), sort.params["dimension"]
    part, indexed, _, batch, batching, _ = Addressing.of(node)
    if {*before, *after} - {axis} or not is_position(positions, axis) or len(indexed) != 1:
        return None
    along = [a for a in batch if part.shape[a] > 1 and a not in batching.values()]
    if len(along) != 1 or not table.size == part.size == indices.size:
        return None
    places = {**batching, indexed[0]: along[0]}
    axes = sorted(range(table.ndim), key=lambda a: places.get(a, part.ndim))
    lengths = [table.shape[a] for a in axes]
    i = axes.index(indexed[0])
    if (math.prod(lengths[:i]), lengths[i]) != (math.prod(order.shape[:axis]), order.shape[axis]):
        return None
    return _Permuting(node, sort, order, (bool(before), bool(after)), axes)


def _all_permuting(graph: Graph, context: RewriteContext, names: Sequence[str]) -> Iterator[_Permuting]:
    values = IndexValues()
    for node in graph.nodes:
        is_large = node.name in names and context.is_large(node.inputs[0].nbytes + node.inputs[1].nbytes)
        if is_large and not applies_function(node) and (found := _permuting(node, values)):
            yield found


def _is_long(found: _Permuting, context: RewriteContext) -> bool:
    return context.is_large(4 * found.node.inputs[0].dtype.itemsize * found.order.shape[found.axis])


def carry_through_sorts(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    """Turn ``y[argsort(x)]`` into one more operand of the sort, and ``x[argsort(x)]`` into its result."""
    by_sort: dict[Node, list[_Permuting]] = {}
    for found in _all_permuting(graph, context, ["gather"]):
        if _is_long(found, context) and found.node.inputs[0] not in waiting_for(found.sort, graph):
            by_sort.setdefault(found.sort, []).append(found)
    return (_carried(sort, gathers) for sort, gathers in by_sort.items())


def _carried(sort: Node, gathers: Sequence[_Permuting]) -> Edit:
    axis, count = sort.params["dimension"], len(sort.inputs)

    def existing(found: _Permuting) -> int | None:
        table = found.node.inputs[0]
        long_axes = [a for a in found.axes if table.shape[a] > 1]
        for i, operand in enumerate(sort.inputs if long_axes == sorted(long_axes) else ()):
            operand, flips = _unflipped(operand)
            if unshaped(operand) is unshaped(table) and flips == (axis,) * found.flips[0]:
                return i
        return None

    def carry(*operands: Array) -> list[Array]:
        columns, places = list(operands[:count]), []
        for found, table in zip(gathers, operands[count:]):
            if (place := existing(found)) is None:
                place, column = len(columns), found.from_table(table)
                columns.append(jnp.flip(column, axis) if found.flips[0] else column)
            places.append(place)
        ordered = lax.sort(columns, axis, sort.params["is_stable"], sort.params["num_keys"])
        taken = [
            jnp.flip(ordered[i], axis) if found.flips[1] else ordered[i] for found, i in zip(gathers, places)
        ]
        return [*ordered[:count], *(x.reshape(g.node.outputs[0].shape) for g, x in zip(gathers, taken))]

    outputs = [*sort.outputs, *(found.node.outputs[0] for found in gathers)]
    return Edit(outputs, carry, [*sort.inputs, *(found.node.inputs[0] for found in gathers)])


def undo_sorts(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    """Turn a scatter by the order of a sort, as in its gradient, into a sort back or into a few updates."""
    for found in _all_permuting(graph, context, ["scatter", "scatter-add"]):
        updates = found.node.inputs[2]
        is_sum = found.node.name == "scatter-add" and updates.shape == found.order.shape
        terms = _sparse_terms(updates, found.axis, False) if is_sum else None
        if terms is not None and _SPARSE * sum(term.rank_count for term in terms) < updates.shape[found.axis]:
            yield _few_updates(found, terms)
        elif _is_long(found, context):
            yield _sorted_back(found)


def _sorted_back(found: _Permuting) -> Edit:
    table, _, updates = found.node.inputs
    adds = found.node.name == "scatter-add" and not is_filled(table, 0)

    def sort_back(table: Array, order: Array, updates: Array) -> Array:
        placed = found.to_table(lax.sort([order, updates.reshape(order.shape)], found.axis)[1])
        return table + placed if adds else placed

    return Edit(found.node.outputs, sort_back, [table, found.order, updates])


def _sparse_terms(value: Value, axis: int, is_reversed: bool) -> list[RankAccess] | None:
    """Return the small parts of which a value is the sum, or None if it is not known to be such a sum."""
    node = value.node
    if is_filled(value, 0) or node is None:
        return [] if is_filled(value, 0) else None
    if node.name == "rev" and tuple(node.params["dimensions"]) == (axis,):
        return _sparse_terms(node.inputs[0], axis, not is_reversed)
    if node.name == "add_any":
        first, second = (_sparse_terms(operand, axis, is_reversed) for operand in node.inputs)
        return None if first is None or second is None else first + second
    if node.name not in ("scatter-add", "dynamic_update_slice", "pad"):
        return None
    access = rank_access(node, axis) if is_filled(node.inputs[node.name == "pad"], 0) else None
    return [access._replace(is_reversed=is_reversed)] if access and access.rank_count else None


def _few_updates(found: _Permuting, terms: Sequence[RankAccess]) -> Edit:
    table, axis = found.node.inputs[0], found.axis
    operands = list(dict.fromkeys(value for term in terms for value in (term.part, *term.indices)))
    lanes = tuple(a for a in range(found.order.ndim) if a != axis)
    numbers = lax.ScatterDimensionNumbers((), (axis,), (axis,), lanes, lanes)

    def update(table: Array, order: Array, *arrays: Array) -> Array:
        given, x = dict(zip(operands, arrays)), found.from_table(table)
        for term in terms:
            indices = [given[value] for value in term.indices]
            ranks, part = term.ranks(*indices), term.by_lanes(term.filled(given[term.part], 0, *indices))
            positions = jnp.take_along_axis(order, jnp.moveaxis(ranks, -1, axis), axis, mode="clip")
            x = lax.scatter_add(x, positions[..., None], jnp.moveaxis(part, -1, axis), numbers, mode="clip")
        return found.to_table(x)

    return Edit(found.node.outputs, update, [table, found.order, *operands])
