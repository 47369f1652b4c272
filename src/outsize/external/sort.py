"""A stable external merge sort along the last axis."""

import functools
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.external.lanes import Lane, lane_at, read_rows, viewed, write_rows
from outsize.external.shares import MOST_PARTS
from outsize.ir.editing import Edit, users_of
from outsize.ir.graph import DType, Graph, Node, Replacement, Value
from outsize.rewrites.index_values import unshaped
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.rewrites.selection import is_position
from outsize.storage import Sink, Source

Columns = list[np.ndarray]  # the same records of each operand
ReadRecords = Callable[[int, int], Columns]  # from the first record and a count
_LEAST_WAYS = 32
_LEAST_BLOCK = 2048  # records that a wider merge reads at once; with fewer, another level is faster
_SAMPLES = 64  # for each piece of a merge, so that the pieces' lengths vary by about an eighth
_GOLDEN = (5**0.5 - 1) / 2  # its multiples are spread evenly, and in step with no run


def is_long_sort(node: Node, context: RewriteContext) -> bool:
    """Return True for a sort whose lanes are too long for a tile."""
    if node.name != "sort" or not node.inputs[0].size:
        return False
    record = sum(value.dtype.itemsize for value in node.inputs)
    return context.is_large(4 * record * node.inputs[0].shape[node.params["dimension"]])


@rewrite("sort")
def external_sort(node: Node, context: RewriteContext) -> Proposal:
    axis, shape, keys = node.params["dimension"], node.inputs[0].shape, node.params["num_keys"]
    if is_long_sort(node, context):
        edit = _by_rows(node, node.outputs)
        return Replacement(edit.function, edit.inputs)
    record = sum(value.dtype.itemsize for value in node.inputs)
    if axis == len(shape) - 1 or 0 in shape or not context.is_large(record * math.prod(shape[axis:])):
        return None

    def along_last_axis(*operands: Array) -> list[Array]:
        ordered = lax.sort([jnp.moveaxis(x, axis, -1) for x in operands], -1, node.params["is_stable"], keys)
        return [jnp.moveaxis(x, -1, axis) for x in ordered]

    return along_last_axis


def sort_what_is_used(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    """Make each long sort external, with only the operands and the results that the program needs."""
    users = users_of(graph)
    for node in graph.nodes:
        if is_long_sort(node, context):
            yield _by_rows(node, [value for value in node.outputs if users[value]])


def _by_rows(node: Node, results: Sequence[Value]) -> Edit:
    axis, keys, wanted = node.params["dimension"], node.params["num_keys"], [value.index for value in results]
    carried = [i for i in wanted if i >= keys]
    numbered = [i for i in carried if is_position(node.inputs[i], axis)][:1]
    stored = [*range(keys), *(i for i in carried if i not in numbered)]
    sort = SortRows(
        keys,
        tuple(zero_below(value.dtype) for value in node.inputs[:keys]),
        positions=node.inputs[numbered[0]].dtype if numbered else None,
        kept=tuple(map([*stored, *numbered].index, wanted)),
    )

    shape = node.inputs[0].shape
    is_last = math.prod(shape[axis + 1 :]) == 1  # so a reshaped array can be read where it lies

    def by_rows(*operands: Array) -> list[Array]:
        rows = (*shape[:axis], *shape[axis + 1 :], shape[axis])
        ordered = sort(*(viewed(x, rows) if is_last else jnp.moveaxis(x, axis, -1) for x in operands))
        return [x.reshape(shape) if is_last else jnp.moveaxis(x, -1, axis) for x in ordered]

    return Edit(results, by_rows, [unshaped(node.inputs[i]) if is_last else node.inputs[i] for i in stored])


@functools.cache
def zero_below(dtype: DType) -> float:
    """Return the magnitude below which `lax.sort` takes a key for zero, as a CPU does subnormals."""
    if not jnp.issubdtype(dtype, jnp.inexact) or jnp.finfo(dtype).tiny > np.finfo(np.float32).tiny:
        return 0.0  # XLA compares narrower floats in float32, where they are all normal
    tiny = float(jnp.finfo(dtype).tiny)
    with jax.core.eval_context():
        order = jax.jit(jnp.argsort)(np.array([tiny / 2, tiny / 4]).astype(dtype))
    return tiny if order[0] == 0 else 0.0


@dataclass(frozen=True)
class SortRows(ExternalOp):
    """Sorts runs that fit in memory, and then merges as many at a time as memory can feed.

    A record has a column for each operand, and then one for its position if there are ``positions``.
    """

    name = "sort_rows"
    keys: int  # how many of the operands decide the order
    floors: tuple[float, ...] = ()  # the `zero_below` of each key
    is_top: bool = False  # whether the order is that of `top_k` instead
    positions: DType | None = None
    kept: tuple[int, ...] | None = None  # the columns that are results, if not all
    limit: int | None = None  # the length of the results, if they are only the first records
    parts: int = 1  # the tasks that share a level of merges, if it has fewer merges than that

    def divided(self) -> Self:
        return replace(self, parts=MOST_PARTS)

    def _dtypes(self, operands: Sequence[Value | ShapedArray]) -> list[DType]:
        return [x.dtype for x in operands] + ([] if self.positions is None else [self.positions])

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        (*batch, length), dtypes = operands[0].shape, self._dtypes(operands)
        return [
            ShapedArray((*batch, self.limit or length), dtypes[i]) for i in self.kept or range(len(dtypes))
        ]

    def run_lengths(self, operands: Sequence[Value], memory: int) -> list[int]:
        """Return the length of the sorted runs after each stage. The first is what fits in memory."""
        record = sum(dtype.itemsize for dtype in self._dtypes(operands))
        held = max(min(memory // (3 * record + 8 * self.keys + 32), 2**22), 2 * _LEAST_WAYS)
        runs, most_ways, levels = (
            -(-operands[0].shape[-1] // held),
            max(held // (2 * _LEAST_BLOCK), _LEAST_WAYS),
            0,
        )
        while most_ways**levels < runs:
            levels += 1
        ways = next(ways for ways in range(_LEAST_WAYS, most_ways + 1) if ways**levels >= runs)
        return [held * ways**level for level in range(levels + 1)]

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        (*batch, length), (held, *merges) = operands[0].shape, self.run_lengths(operands, memory)
        record = sum(dtype.itemsize for dtype in self._dtypes(operands))
        unread = max(length - self.limit - held, 0) if self.limit else 0  # by the last merge
        return Traffic(
            [value.nbytes for value in operands],
            len(merges) * operands[0].size * record,
            min(len(merges), 2) * length * record,
            -unread * math.prod(batch) * record,
        )

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        (*batch, length), widths = operands[0].shape, self.run_lengths(operands, memory)
        dtypes = self._dtypes(operands)
        if len(widths) == 1:
            return [Stage(functools.partial(self._sort_row, dtypes), math.prod(batch), operands, results)]
        stages = []
        for row in np.ndindex(*batch):  # one at a time, so that scratch holds only one
            reads = operands
            for level, width in enumerate(widths):
                writes = results if width >= length else [Value([length], dtype) for dtype in dtypes]
                count = -(-length // width)
                pieces = min(
                    self.parts // count, min(width, length) // (2 * widths[0]), widths[0] // _SAMPLES
                )
                task = functools.partial(self._sort_range, dtypes, row, widths[: level + 1], max(pieces, 1))
                if pieces > 1:
                    reads = [*reads, splitters := Value([count, pieces - 1], np.dtype(np.int64))]
                    choose = functools.partial(self._choose_splitters, width)
                    stages.append(Stage(choose, count, reads[: self.keys], [splitters]))
                stages.append(Stage(task, count * max(pieces, 1), reads, writes))
                reads = writes
        return stages

    def _sort_row(
        self, dtypes: Sequence[DType], task: int, sources: Sequence[Source], sinks: Sequence[Sink]
    ) -> None:
        *batch, length = sources[0].shape
        self._sort_range(dtypes, lane_at(task, batch), [length], 1, 0, sources, sinks)

    def _sort_range(
        self,
        dtypes: Sequence[DType],
        row: Lane,
        widths: Sequence[int],
        pieces: int,
        task: int,
        sources: Sequence[Source],
        sinks: Sequence[Sink],
    ) -> None:
        """Make a piece of a run of the last of the ``widths``. A temporary holds that ``row`` alone."""
        length, source_row, sink_row = (
            sources[0].shape[-1],
            *(row[: len(x[0].shape) - 1] for x in (sources, sinks)),
        )

        def read(first: int, count: int) -> Columns:
            columns = [read_rows(x, source_row, first, count, dtype) for x, dtype in zip(sources, dtypes)]
            if len(columns) < len(dtypes):
                columns.append(np.arange(first, first + count, dtype=dtypes[-1]))
            return columns

        (merge, piece), step = divmod(task, pieces), widths[-2:][0]
        first, end = merge * widths[-1], min((merge + 1) * widths[-1], length)
        starts = np.arange(first, end, step)
        lows, highs = starts, ends = starts, np.minimum(starts + step, end)
        if pieces > 1:
            splitters = read_rows(sources[-1], (merge,), 0, pieces - 1).tolist()
            lows = self._cut(sources, starts, ends, splitters[piece - 1]) if piece else starts
            highs = self._cut(sources, starts, ends, splitters[piece]) if piece < len(splitters) else ends
            first += int((lows - starts).sum())
        runs = [range(low, high) for low, high in zip(lows.tolist(), highs.tolist()) if low < high]
        if first >= sinks[0].shape[-1]:
            return
        kept = (widths[-1] >= length and self.kept) or range(len(sinks))
        for columns in self._in_order(read, runs, widths):
            for sink, i in zip(sinks, kept):
                write_rows(sink, sink_row, first, columns[i][: sink.shape[-1] - first])
            first += len(columns[0])
            del columns
            if first >= sinks[0].shape[-1]:
                break

    def _codes_at(self, sources: Sequence[Source], places: np.ndarray) -> Columns:
        keys = [np.empty(len(places), source.dtype) for source in sources[: self.keys]]
        for source, key in zip(sources, keys):
            source.take(places, [], key)
        return self.codes(keys)

    def _choose_splitters(
        self, width: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]
    ) -> None:
        """Write the places of the records at which a merge is cut into pieces, going by a sample."""
        first, pieces = task * width, sinks[0].shape[1] + 1
        spread = np.arange(_SAMPLES * pieces) * _GOLDEN % 1
        places = first + np.unique((spread * min(width, sources[0].shape[0] - first)).astype(np.int64))
        ordered = places[stable_order(self._codes_at(sources, places))]
        write_rows(sinks[0], (task,), 0, ordered[np.arange(1, pieces) * len(places) // pieces])

    def _cut(
        self, sources: Sequence[Source], starts: np.ndarray, ends: np.ndarray, splitter: int
    ) -> np.ndarray:
        """Search all runs at once for the first record that does not come before the one at ``splitter``."""
        limit, lows, highs = self._codes_at(sources, np.array([splitter])), starts.copy(), ends.copy()
        while len(wide := np.flatnonzero(lows < highs)):
            middles = (lows[wide] + highs[wide]) // 2
            is_before = middles < splitter  # which decides between equal keys, since the sort is stable
            for code, bound in zip(self._codes_at(sources, middles)[::-1], limit[::-1]):
                is_before = np.where(code == bound, is_before, code < bound)
            lows[wide[is_before]], highs[wide[~is_before]] = middles[is_before] + 1, middles[~is_before]
        return lows

    def _in_order(self, read: ReadRecords, ranges: list[range], widths: Sequence[int]) -> Iterator[Columns]:
        if len(widths) == 1 or not ranges:
            yield from (self.sorted(read(run.start, len(run))) for run in ranges)
            return
        # Read from the run whose last record so far is lowest. All that comes before that record is then in
        # memory, and at most one block of each run is left over, which is half of what may be held.
        runs = list(map(_SortedRun, ranges))
        block, held = max(widths[0] // (2 * len(runs)), 1), 0
        fronts: list[tuple[list[int], int]] = [([], i) for i in range(len(runs))]
        while fronts or held:
            while fronts and held + block <= widths[0]:
                i = heapq.heappop(fronts)[1]
                held += runs[i].extend(read, block, self)
                if runs[i].unread:
                    heapq.heappush(fronts, ([int(code[-1]) for code in runs[i].codes], i))
            limit, limiting = fronts[0] if fronts else (None, 0)
            parts = [part for i, run in enumerate(runs) for part in run.take(limit, i <= limiting)]
            columns = [np.concatenate(column) for column in zip(*parts)]
            del parts
            held -= len(columns[0])
            columns = self.sorted(columns)
            yield columns
            del columns

    def codes(self, columns: Columns) -> Columns:
        if self.is_top:
            return [top_codes(columns[0])]
        floors = self.floors or [0.0] * self.keys
        return [code for key, floor in zip(columns[: self.keys], floors) for code in sort_codes(key, floor)]

    def sorted(self, columns: Columns) -> Columns:
        only = columns[0]
        if len(columns) == 1 and only.dtype.kind in "iuf" and only.itemsize >= 4:
            # With no payload, stability shows only in the order of different zeros and different NaNs.
            ordered, floor = np.sort(only), max(self.floors, default=0.0)
            near_zero = only[np.abs(only) <= floor] if only.dtype.kind == "f" else only[:0]
            if not (np.isnan(ordered[-1]) or near_zero.view(np.uint8).any()):
                return [ordered[::-1].copy() if self.is_top else ordered]
            del ordered
        order = stable_order(self.codes(columns))
        return [column[order] for column in columns]


class _SortedRun:
    """What is left of a sorted run: some blocks in memory, the codes of the last, and the rest on disk."""

    def __init__(self, unread: range) -> None:
        self.unread = unread
        self.blocks: list[Columns] = []
        self.codes: Columns = []

    def extend(self, read: ReadRecords, count: int, sort: SortRows) -> int:
        count = min(count, len(self.unread))
        self.blocks.append(read(self.unread[0], count))
        self.unread, self.codes = self.unread[count:], sort.codes(self.blocks[-1])
        return count

    def take(self, limit: list[int] | None, takes_ties: bool) -> list[Columns]:
        """Remove and return the records up to a limit, which only the last block may pass."""
        taken, self.blocks = self.blocks, []
        if taken and limit is not None:
            low, high = 0, len(self.codes[0])
            for code, bound in zip(self.codes, limit):
                part, value = code[low:high], code.dtype.type(bound)
                low, high = (
                    low + int(part.searchsorted(value, "left")),
                    low + int(part.searchsorted(value, "right")),
                )
            count = high if takes_ties else low
            self.blocks = [[column[count:] for column in taken[-1]]]
            self.codes = [code[count:] for code in self.codes]
            taken[-1] = [column[:count] for column in taken[-1]]
        return taken


def _signed_codes(key: np.ndarray) -> np.ndarray:
    size = max(key.dtype.itemsize, 4)
    if jnp.issubdtype(key.dtype, jnp.signedinteger):
        return (key.astype(f"i{size}") ^ np.iinfo(f"i{size}").min).view(f"u{size}")
    return key.astype(f"u{size}", copy=False)


def sort_codes(key: np.ndarray, floor: float) -> Columns:
    """Return unsigned integers in the order that `lax.sort` gives to a key: zeros equal, and NaNs last."""
    if key.dtype.kind == "c":
        return [*sort_codes(key.real, floor), *sort_codes(key.imag, floor)]
    if not _is_float(key.dtype):
        return [_signed_codes(key)]
    size = max(key.dtype.itemsize, 4)
    key = key.astype(f"f{size}")
    key += 0  # the negative zero becomes positive
    key[np.abs(key) < floor] = 0
    key[np.isnan(key)] = np.nan
    bits = key.view(f"i{size}")
    bits ^= (bits >> (8 * size - 1)) | np.iinfo(bits.dtype).min
    return [bits.view(f"u{size}")]


def top_codes(key: np.ndarray) -> np.ndarray:
    """Return unsigned integers in the order of `top_k`: the largest first, and floats by their bits."""
    if _is_float(key.dtype):
        key = key.view(f"i{key.itemsize}")
        key = key ^ ((key >> (8 * key.itemsize - 1)) & np.iinfo(key.dtype).max)
    return ~_signed_codes(key)


@functools.cache
def _is_float(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def stable_order(codes: Columns) -> np.ndarray:
    """The stable argsort of unsigned integers, the first column the most significant."""
    order = None
    for code in reversed(codes):
        for shift in range(0, 8 * code.itemsize, 32):
            packed = (code if order is None else code[order]).astype(np.uint64)
            if shift:
                packed >>= np.uint64(shift)
            packed <<= np.uint64(32)  # with its position in the low half, a fast unstable sort will do
            packed |= np.arange(len(packed), dtype=np.uint32)
            packed.sort()
            packed &= np.uint64(0xFFFFFFFF)
            order = packed.view(np.int64) if order is None else order[packed.view(np.int64)]
    assert order is not None
    return order
