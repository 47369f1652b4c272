"""One end of a long sort, and a large `top_k`: find the last key that counts, and sort only what beats it."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.external.lanes import lane_at, read_rows, write_rows
from outsize.external.sort import SortRows, is_long_sort, zero_below
from outsize.ir.editing import Edit, users_of
from outsize.ir.graph import Graph, Node, Value
from outsize.ir.primitives import store_p
from outsize.rewrites.registry import RewriteContext
from outsize.rewrites.selection import Selector, SortRead, carried_at, rank_dtype, reads_of
from outsize.rewrites.top_k import is_too_many
from outsize.storage import Sink, Source
from outsize.tiling.limits import require_index_fits
from outsize.tiling.ranks import Order, from_keys, has_keys, to_keys

_SHARE = 4  # selecting first pays if it keeps at most one element in so many


def sort_only_an_end(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    """Replace each large `top_k`, and each long sort of which only slices near one end are used."""
    users = users_of(graph)
    for node in graph.nodes:
        if node.name == "top_k" and has_keys((x := node.inputs[0]).dtype):
            if is_too_many(node.params["k"], context) and context.is_large(32 * x.shape[node.params["axis"]]):
                yield _top(node, [value for value in node.outputs if users[value]], context)
        elif is_long_sort(node, context) and node.params["num_keys"] == 1 and has_keys(node.inputs[0].dtype):
            reads = reads_of(node, users)
            if reads and all(read.node.name == "slice" for read in reads):
                yield from _end(node, reads, context)


def _top(node: Node, results: Sequence[Value], context: RewriteContext) -> Edit:
    (value,), k, axis = node.inputs, node.params["k"], node.params["axis"]
    require_index_fits(node, value.shape[axis] - 1, node.outputs[1].dtype)
    kept = tuple(result.index for result in results)
    sort = SortRows(
        1, is_top=True, positions=node.outputs[1].dtype if 1 in kept else None, kept=kept, limit=k
    )

    def top(x: Array) -> list[Array]:
        columns = _selected(value, x, axis, sort, False, context) or sort(jnp.moveaxis(x, axis, -1))
        return [jnp.moveaxis(column, -1, axis) for column in columns]

    return Edit(results, top, [value])


def _selected(
    value: Value, x: Array, axis: int, sort: SortRows, from_end: bool, context: RewriteContext
) -> list[Array] | None:
    """Return the first or the last ``sort.limit`` records by lanes, or None if selecting does not pay."""
    x, count, order = jnp.moveaxis(x, axis, -1), sort.limit or 0, Order.TOP if sort.is_top else Order.STABLE
    *lanes, length = x.shape
    selector = Selector.choose(Value(x.shape, x.dtype), len(lanes), order, 1, context)
    if selector is None or _SHARE * count > length:
        return None
    if value.node or axis != len(lanes):  # it must be stored anyway, and every read must see the same bits
        x = store_p.bind(x)
    rank = jnp.full((*lanes, 1), length - count if from_end else count - 1, rank_dtype(length))
    keys, ties, *_ = selector.find(x, rank)
    columns = KeepEnd(sort, from_end)(x, from_keys(keys, x.dtype, order), ties)
    return replace(sort, positions=None)(*columns)


def _end(node: Node, reads: Sequence[SortRead], context: RewriteContext) -> Iterator[Edit]:
    axis, value = node.params["dimension"], node.inputs[0]
    length, floor = value.shape[axis], zero_below(value.dtype)
    spans = []
    for read in reads:
        bounds = (read.node.params[name] for name in ("start_indices", "limit_indices", "strides"))
        span = range(*(int(bound[axis]) if bound else 1 for bound in bounds))
        spans.append(
            range(length)[::-1][span.start : span.stop : span.step] if read.access.is_reversed else span
        )
    ends = [end for span in spans for end in (span[0], span[-1])]
    from_end = length - min(ends) < max(ends) + 1
    count = length - min(ends) if from_end else max(ends) + 1
    is_few = (
        not is_too_many(count, context) and value.dtype.itemsize <= 4 and context.machine.platform == "cpu"
    )
    if not is_few and (_SHARE * count > length or sum(map(len, spans)) * 64 < count):
        return  # a few ranks far from the ends are selected, and many are sorted
    carries = any(read.column for read in reads)
    sort = SortRows(1, (floor,), positions=rank_dtype(length) if carries else None, limit=count)

    def end(*operands: Array) -> list[Array]:
        if is_few:
            columns = _few(value, operands[0], axis, count, from_end)
        elif not (columns := _selected(value, operands[0], axis, sort, from_end, context) or []):
            whole = replace(sort, limit=None)(jnp.moveaxis(operands[0], axis, -1))
            columns = [x[..., -count:] if from_end else x[..., :count] for x in whole]
        results = []
        for read, span in zip(reads, spans):
            first = min(span[0], span[-1]) - (length - count) * from_end
            i, part = read.column, slice(first, first + abs(span[-1] - span[0]) + 1, abs(span.step))
            x = (
                carried_at(node.inputs[i], operands[i], columns[1][..., part], axis)
                if i
                else columns[0][..., part]
            )
            results.append(read.access.as_part(jnp.flip(x, -1) if span.step < 0 else x))
        return results

    yield Edit([read.node.outputs[0] for read in reads], end, node.inputs)


def _few(value: Value, x: Array, axis: int, count: int, from_end: bool) -> list[Array]:
    """Return a few elements at one end and their positions, by lanes, in one read."""
    keys = to_keys(x, Order.STABLE)
    # On a CPU `top_k` is fast only for float32, which it orders by its bits. Its ties go to the first.
    scores = from_keys(jnp.flip(~keys, axis) if from_end else keys, np.dtype(np.float32), Order.TOP)
    positions = jnp.moveaxis(lax.top_k(scores, count, axis=axis)[1], axis, -1)
    positions = x.shape[axis] - 1 - jnp.flip(positions, -1) if from_end else positions
    return [carried_at(value, x, positions, axis), positions]


@dataclass(frozen=True)
class KeepEnd(ExternalOp):
    """The records at one end of a sort, in the order in which they came.

    The operands are the keys, and for each lane the innermost key that is kept and how many ties precede it.
    """

    name = "keep_end"
    sort: SortRows  # its limit is how many are kept
    from_end: bool

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return replace(self.sort, kept=None).result_types(operands[0])

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        return Traffic([value.nbytes for value in operands])

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        run = functools.partial(self._keep, max(min(memory // 96, 2**18), 1))
        return [Stage(run, math.prod(operands[0].shape[:-1]), operands, results)]

    def _keep(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        (*lanes, length), dtype = sources[0].shape, sinks[0].dtype
        lane = lane_at(task, lanes)
        (bound,) = self.sort.codes([read_rows(sources[1], lane, 0, 1, dtype)])
        ties, written = int(read_rows(sources[2], lane, 0, 1)[0]) + (not self.from_end), 0
        for first in range(0, length, batch):
            x = read_rows(sources[0], lane, first, batch, dtype)
            (codes,) = self.sort.codes([x])
            is_early, tied = codes < bound, np.flatnonzero(codes == bound)
            is_early[tied[:ties]] = True
            kept, ties = np.flatnonzero(~is_early if self.from_end else is_early), max(ties - len(tied), 0)
            for sink, column in zip(sinks, (x[kept], kept + first)):
                write_rows(sink, lane, written, column.astype(sink.dtype, copy=False))
            written += len(kept)
