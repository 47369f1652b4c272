"""A stable external merge sort along the last axis."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.ir.graph import DType, Node, Value
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.storage import Sink, Source
from outsize.storage.blocks import read_block

Columns = list[np.ndarray]  # the same records of each operand
_MERGE_WAYS = 32


@rewrite("sort")
def external_sort(node: Node, context: RewriteContext) -> Proposal:
    axis, shape, keys = node.params["dimension"], node.inputs[0].shape, node.params["num_keys"]
    record = sum(value.dtype.itemsize for value in node.inputs)
    is_long = context.is_large(4 * record * shape[axis])
    is_strided = axis < len(shape) - 1 and context.is_large(record * math.prod(shape[axis:]))
    if not (is_long or is_strided) or 0 in shape:
        return None
    sort = SortRows(keys, tuple(_zero_below(value.dtype) for value in node.inputs[:keys] if is_long))

    def by_rows(*operands: Array) -> list[Array]:
        rows = [jnp.moveaxis(x, axis, -1) for x in operands]
        ordered = sort(*rows) if is_long else lax.sort(rows, -1, node.params["is_stable"], keys)
        return [jnp.moveaxis(x, -1, axis) for x in ordered]

    return by_rows


@functools.cache
def _zero_below(dtype: DType) -> float:
    """Return the magnitude below which `lax.sort` takes a key for zero, as a CPU does subnormals."""
    if not jnp.issubdtype(dtype, jnp.inexact) or jnp.finfo(dtype).tiny > np.finfo(np.float32).tiny:
        return 0.0  # XLA compares narrower floats in float32, where they are all normal
    tiny = float(jnp.finfo(dtype).tiny)
    with jax.core.eval_context():
        order = jax.jit(jnp.argsort)(np.array([tiny / 2, tiny / 4]).astype(dtype))
    return tiny if order[0] == 0 else 0.0


@dataclass(frozen=True)
class SortRows(ExternalOp):
    """Sorts runs that fit in memory, and then merges `_MERGE_WAYS` of them at a time."""

    name = "sort_rows"
    keys: int  # how many of the operands decide the order
    zero_below: tuple[float, ...] = ()  # for each key

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands

    def _widths(self, operands: Sequence[Value], memory: int) -> list[int]:
        """Return the length of the sorted runs after each stage. The first is what fits in memory."""
        record = sum(value.dtype.itemsize for value in operands)
        widths = [max(min(memory // (3 * record + 8 * self.keys + 32), 2**22), 2 * _MERGE_WAYS)]
        while widths[-1] < operands[0].shape[-1]:
            widths.append(widths[-1] * _MERGE_WAYS)
        return widths

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        sizes, merges = [value.nbytes for value in operands], len(self._widths(operands, memory)) - 1
        row = operands[0].shape[-1] * sum(value.dtype.itemsize for value in operands)
        return Traffic(sizes, merges * sum(sizes), min(merges, 2) * row)

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        (*batch, length), widths = operands[0].shape, self._widths(operands, memory)
        if len(widths) == 1:
            return [Stage(self._sort_row, math.prod(batch), operands, results)]
        stages = []
        for row in np.ndindex(*batch):  # one at a time, so that scratch holds only one
            reads = operands
            for width in widths:
                writes = results if width >= length else [Value([length], value.dtype) for value in results]
                task = functools.partial(self._sort_range, row, widths[0], width)
                stages.append(Stage(task, -(-length // width), reads, writes))
                reads = writes
        return stages

    def _sort_row(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        *batch, length = sources[0].shape
        self._sort_range(tuple(map(int, np.unravel_index(task, batch))), length, length, 0, sources, sinks)

    def _sort_range(
        self,
        row: tuple[int, ...],
        held: int,
        width: int,
        task: int,
        sources: Sequence[Source],
        sinks: Sequence[Sink],
    ) -> None:
        """Make one sorted run of ``width`` records, holding at most ``held`` of them."""
        lane = _Lane(sources, sinks, row)
        first, end = task * width, min((task + 1) * width, sources[0].shape[-1])
        if width == held:
            lane.write(first, self.sorted(lane.read(first, end - first)))
        else:
            _merge(lane, range(first, end, width // _MERGE_WAYS), self, held)

    def codes(self, columns: Columns) -> Columns:
        floors = self.zero_below or [0.0] * self.keys
        return [code for key, floor in zip(columns[: self.keys], floors) for code in _codes(key, floor)]

    def sorted(self, columns: Columns) -> Columns:
        only = columns[0]
        if len(columns) == 1 and only.dtype.kind in "iuf" and only.itemsize >= 4:
            # With no payload, stability shows only in the order of different zeros and different NaNs.
            ordered, floor = np.sort(only), max(self.zero_below, default=0.0)
            near_zero = only[np.abs(only) <= floor] if only.dtype.kind == "f" else only[:0]
            if not (np.isnan(ordered[-1]) or near_zero.view(np.uint8).any()):
                return [ordered]
        order = stable_order(self.codes(columns))
        return [column[order] for column in columns]


def _codes(key: np.ndarray, zero_below: float) -> Columns:
    """Return unsigned integers in the order that `lax.sort` gives to a key: zeros equal, and NaNs last."""
    if key.dtype.kind == "c":
        return [*_codes(key.real, zero_below), *_codes(key.imag, zero_below)]
    size = max(key.dtype.itemsize, 4)
    if jnp.issubdtype(key.dtype, jnp.floating):
        key = key.astype(f"f{size}")
        key += 0  # the negative zero becomes positive
        key[np.abs(key) < zero_below] = 0
        key[np.isnan(key)] = np.nan
        bits = key.view(f"i{size}")
        bits ^= (bits >> (8 * size - 1)) | np.iinfo(bits.dtype).min
        return [bits.view(f"u{size}")]
    if jnp.issubdtype(key.dtype, jnp.signedinteger):
        return [(key.astype(f"i{size}") ^ np.iinfo(f"i{size}").min).view(f"u{size}")]
    return [key.astype(f"u{size}", copy=False)]


def stable_order(codes: Columns) -> np.ndarray:
    """The stable argsort of unsigned integers, the first column the most significant."""
    if len(codes) > 1 or codes[0].itemsize > 4:
        return np.lexsort(codes[::-1])
    packed = codes[0].astype(np.uint64)  # with its position in the low half, a fast unstable sort will do
    packed <<= np.uint64(32)
    packed |= np.arange(len(packed), dtype=np.uint32)
    packed.sort()
    packed &= np.uint64(0xFFFFFFFF)
    return packed.view(np.int64)


class _Lane:
    """One row of a task's sources and sinks. A temporary array is that row alone."""

    def __init__(self, sources: Sequence[Source], sinks: Sequence[Sink], row: tuple[int, ...]) -> None:
        self.sources, self.sinks, self.dtypes = sources, sinks, [sink.dtype for sink in sinks]
        self._from, self._to = (row[: len(arrays[0].shape) - 1] for arrays in (sources, sinks))

    def read(self, first: int, count: int) -> Columns:
        start, shape = (*self._from, first), (*[1] * len(self._from), count)
        return [read_block(x, start, shape, dtype).ravel() for x, dtype in zip(self.sources, self.dtypes)]

    def write(self, first: int, columns: Columns) -> None:
        for sink, column in zip(self.sinks, columns):
            sink.write((*self._to, first), column.reshape(*[1] * len(self._to), -1))


class _SortedRun:
    """What is left of a sorted run. Its head is in memory, so that each record is read once."""

    def __init__(self, lane: _Lane, first: int, end: int, sort: SortRows) -> None:
        self.lane, self.unread, self.sort = lane, range(first, end), sort
        self.head: Columns = [np.empty(0, dtype) for dtype in lane.dtypes]

    def __len__(self) -> int:
        return len(self.head[0])

    def refill(self, share: int) -> None:
        if self.unread and 2 * len(self) <= share:
            count = min(share - len(self), len(self.unread))
            self.head = [
                np.concatenate(pair) for pair in zip(self.head, self.lane.read(self.unread[0], count))
            ]
            self.unread = self.unread[count:]
            self._note_ends()

    def _note_ends(self) -> None:
        ends = self.sort.codes([column[[0, -1]] for column in self.head])
        self.lowest, self.highest = ([int(code[i]) for code in ends] for i in (0, 1))

    def count_up_to(self, limit: list[int], takes_ties: bool) -> int:
        if self.lowest > limit:
            return 0
        low, high = 0, len(self)
        for code, bound in zip(self.sort.codes(self.head), limit):
            part, bound = code[low:high], code.dtype.type(bound)
            low, high = (
                low + int(part.searchsorted(bound, "left")),
                low + int(part.searchsorted(bound, "right")),
            )
        return high if takes_ties else low

    def take(self, count: int) -> Columns:
        taken, self.head = [column[:count] for column in self.head], [column[count:] for column in self.head]
        if len(self):
            self._note_ends()
        return taken


def _merge(lane: _Lane, starts: range, sort: SortRows, batch: int) -> None:
    runs = [_SortedRun(lane, first, min(first + starts.step, starts.stop), sort) for first in starts]
    written = starts.start
    while runs := [run for run in runs if len(run) or run.unread]:
        for run in runs:
            run.refill(max(batch // len(runs), 1))
        counts = _safe_counts(runs)
        parts = [run.take(count) for run, count in zip(runs, counts) if count]
        columns = parts[0] if len(parts) == 1 else sort.sorted([np.concatenate(c) for c in zip(*parts)])
        lane.write(written, columns)
        written += sum(counts)
        del parts, columns


def _safe_counts(runs: list[_SortedRun]) -> list[int]:
    """How many records of each head come before everything that has not been read."""
    limits = [(run.highest, i) for i, run in enumerate(runs) if run.unread]
    if not limits:
        return [len(run) for run in runs]
    limit, limiting = min(limits)
    return [run.count_up_to(limit, i <= limiting) for i, run in enumerate(runs)]  # ties go to the earlier run
