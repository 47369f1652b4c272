"""The ways in which a program reads a few ranks of every lane of an array, or writes them into zeros."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from outsize.ir.graph import Node, Value
from outsize.rewrites.index_values import IndexValues
from outsize.tiling.indexing import Mode, bounded, others, window_sizes
from outsize.tiling.slices import clamped


class RankAccess(NamedTuple):
    """How a small array, the ``part``, lines up with ranks along one axis of a ``table``.

    For ``table[5:7]`` of a matrix, ``lanes`` is ``[1]``, and ``find()`` gives 5 all along the first row of
    the part and 6 along the second. The methods lay such arrays out as ``[*lanes, rank]``, and back.
    """

    table: Value
    axis: int
    part: Value
    lanes: Sequence[int]  # the part's axis for each other axis of the table that is longer than one
    indices: Sequence[Value]
    find: Callable[..., tuple[Array, Array | None]]  # from the indices: the ranks, and which ones count
    is_reversed: bool = False  # whether ranks count from the end

    @property
    def rank_count(self) -> int:
        """How many ranks of each lane it touches."""
        return self.part.size * self.table.shape[self.axis] // self.table.size

    @property
    def _order(self) -> list[int]:
        return [*self.lanes, *others(self.part.ndim, self.lanes)]

    def by_lanes(self, part: Array) -> Array:
        lanes = [n for axis, n in enumerate(self.table.shape) if axis != self.axis]
        return part.transpose(self._order).reshape(*lanes, self.rank_count)

    def as_part(self, x: Array) -> Array:
        x = x.reshape([self.part.shape[axis] for axis in self._order])
        return x.transpose(np.argsort(self._order).tolist())

    def ranks(self, *indices: Array) -> Array:
        ranks = self.by_lanes(self.find(*indices)[0])
        return self.table.shape[self.axis] - 1 - ranks if self.is_reversed else ranks

    def filled(self, part: Array, fill: ArrayLike, *indices: Array) -> Array:
        """Return ``part``, with ``fill`` for the indices that are out of range and not clamped."""
        valid = self.find(*indices)[1]
        return part if valid is None else lax.select(valid, part, lax.full_like(part, fill))


def rank_access(node: Node, axis: int) -> RankAccess | None:
    """Describe a slice or a gather, or a node that a gradient has for one. None if it skips any lane."""
    (first, *rest), result, params = node.inputs, node.outputs[0], node.params
    match node.name:
        case "slice":
            step = params["strides"][axis] if params["strides"] else 1
            return _window(first, axis, result, [], lambda: params["start_indices"][axis], step)
        case "pad":
            config = params["padding_config"]
            if min(config[axis]) < 0 or any(any(config[a]) for a in others(first.ndim, [axis])):
                return None
            return _window(result, axis, first, [], lambda: config[axis][0], config[axis][2] + 1)
        case "dynamic_slice" | "dynamic_update_slice":
            part = result if node.name == "dynamic_slice" else rest.pop(0)
            room = first.shape[axis] - part.shape[axis]
            return _window(first, axis, part, [rest[axis]], lambda start: clamped(start, room), 1)
        case "gather" | "scatter-add":
            return _indexed(node, axis)
    return None


def _window(
    table: Value, axis: int, part: Value, indices: list[Value], start: Callable[..., Array | int], step: int
) -> RankAccess | None:
    lanes = others(table.ndim, [axis])
    if any(part.shape[a] != table.shape[a] for a in lanes):
        return None

    def find(*indices: Array) -> tuple[Array, None]:
        return start(*indices) + step * lax.broadcasted_iota(jnp.result_type(int), part.shape, axis), None

    return RankAccess(table, axis, part, lanes, indices, find)


class Addressing(NamedTuple):
    """The dimension numbers of a gather or a scatter, in the same terms for both."""

    part: Value  # the result of a gather, or the updates of a scatter
    indexed: Sequence[int]  # the table's axis for each column of the indices
    sizes: Sequence[int]  # of what one index covers, along each axis of the table
    batch: Sequence[int]  # the part's axis for each axis of the indices but the last
    batching: dict[int, int]  # the part's axis for each axis of the table that the indices follow
    windows: dict[int, int]  # the part's axis for each axis of the table that one index spans

    @classmethod
    def of(cls, node: Node) -> "Addressing":
        numbers = node.params["dimension_numbers"]
        if node.name == "gather":
            part, sizes, indexed = node.outputs[0], node.params["slice_sizes"], numbers.start_index_map
            offsets, dropped = numbers.offset_dims, numbers.collapsed_slice_dims
            followed = numbers.start_indices_batching_dims
        else:
            part, sizes, indexed = node.inputs[2], window_sizes(node), numbers.scatter_dims_to_operand_dims
            offsets, dropped = numbers.update_window_dims, numbers.inserted_window_dims
            followed = numbers.scatter_indices_batching_dims
        batch = others(part.ndim, offsets)
        batching = {int(a): batch[i] for a, i in zip(numbers.operand_batching_dims, followed)}
        windows = dict(zip(others(len(sizes), dropped, list(batching)), map(int, offsets)))
        return cls(part, [int(axis) for axis in indexed], sizes, batch, batching, windows)


def _indexed(node: Node, axis: int) -> RankAccess | None:
    table, indices = node.inputs[:2]
    part, indexed, sizes, batch, batching, windows = Addressing.of(node)
    if axis not in indexed:
        return None
    lanes = []
    for a in others(table.ndim, [axis]):
        if table.shape[a] == 1:
            continue
        if a in batching or (a in windows and sizes[a] == table.shape[a]):
            lanes.append(batching.get(a, windows.get(a, 0)))
        elif a in indexed and (along := _counting_axis(indices, indexed.index(a))) is not None:
            lanes.append(batch[along])
        else:
            return None
    lengths = [n for a, n in enumerate(table.shape) if a != axis and n > 1]
    if len(set(lanes)) < len(lanes) or [part.shape[a] for a in lanes] != lengths or not math.prod(sizes):
        return None

    def find(rows: Array) -> tuple[Array, Array | None]:
        columns, valid = bounded(rows, [table.shape[a] - sizes[a] for a in indexed])
        ranks = lax.broadcast_in_dim(columns[indexed.index(axis)], part.shape, batch)
        if axis in windows:
            ranks += lax.broadcasted_iota(ranks.dtype, part.shape, windows[axis])
        drops = node.params["mode"] == Mode.FILL_OR_DROP or (
            node.name != "gather" and node.params["mode"] != Mode.CLIP
        )
        return ranks, lax.broadcast_in_dim(valid, part.shape, batch) if drops else None

    return RankAccess(table, axis, part, lanes, [indices], find)


def _counting_axis(indices: Value, column: int) -> int | None:
    """Return the axis along which one column of some indices is an iota, if it is one."""
    joined = indices.node
    if not (joined and joined.name == "concatenate" and len(joined.inputs) == indices.shape[-1]):
        return None
    source = IndexValues().plain(joined.inputs[column])
    is_iota = source.node and source.node.name == "iota" and source.shape == indices.shape[:-1]
    return source.node.params["dimension"] if source.node and is_iota else None
