"""A stable external merge sort along the last axis."""

import functools
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.external.lanes import Lane, lane_at, read_rows, viewed, write_rows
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

    def _dtypes(self, operands: Sequence[Value | ShapedArray]) -> list[DType]:
        return [x.dtype for x in operands] + ([] if self.positions is None else [self.positions])

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        (*batch, length), dtypes = operands[0].shape, self._dtypes(operands)
        return [
            ShapedArray((*batch, self.limit or length), dtypes[i]) for i in self.kept or range(len(dtypes))
        ]

    def _widths(self, operands: Sequence[Value], memory: int) -> list[int]:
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
        (*batch, length), (held, *merges) = operands[0].shape, self._widths(operands, memory)
        record = sum(dtype.itemsize for dtype in self._dtypes(operands))
        unread = max(length - self.limit - held, 0) if self.limit else 0  # by the last merge
        return Traffic(
            [value.nbytes for value in operands],
            len(merges) * operands[0].size * record,
            min(len(merges), 2) * length * record,
            -unread * math.prod(batch) * record,
        )

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        (*batch, length), widths = operands[0].shape, self._widths(operands, memory)
        dtypes = self._dtypes(operands)
        if len(widths) == 1:
            return [Stage(functools.partial(self._sort_row, dtypes), math.prod(batch), operands, results)]
        stages = []
        for row in np.ndindex(*batch):  # one at a time, so that scratch holds only one
            reads = operands
            for level, width in enumerate(widths):
                writes = results if width >= length else [Value([length], dtype) for dtype in dtypes]
                task = functools.partial(self._sort_range, dtypes, row, widths[: level + 1])
                stages.append(Stage(task, -(-length // width), reads, writes))
                reads = writes
        return stages

    def _sort_row(
        self, dtypes: Sequence[DType], task: int, sources: Sequence[Source], sinks: Sequence[Sink]
    ) -> None:
        *batch, length = sources[0].shape
        self._sort_range(dtypes, lane_at(task, batch), [length], 0, sources, sinks)

    def _sort_range(
        self,
        dtypes: Sequence[DType],
        row: Lane,
        widths: Sequence[int],
        task: int,
        sources: Sequence[Source],
        sinks: Sequence[Sink],
    ) -> None:
        """Make one sorted run of the last of the ``widths``. A temporary array holds that ``row`` alone."""
        length, source_row, sink_row = (
            sources[0].shape[-1],
            *(row[: len(x[0].shape) - 1] for x in (sources, sinks)),
        )

        def read(first: int, count: int) -> Columns:
            columns = [read_rows(x, source_row, first, count, dtype) for x, dtype in zip(sources, dtypes)]
            if len(columns) < len(dtypes):
                columns.append(np.arange(first, first + count, dtype=dtypes[-1]))
            return columns

        first, end = task * widths[-1], min((task + 1) * widths[-1], length)
        kept = (widths[-1] >= length and self.kept) or range(len(sinks))
        for columns in self._in_order(read, first, end, widths):
            for sink, i in zip(sinks, kept):
                write_rows(sink, sink_row, first, columns[i][: sink.shape[-1] - first])
            first += len(columns[0])
            del columns
            if first >= sinks[0].shape[-1]:
                break

    def _in_order(self, read: ReadRecords, first: int, end: int, widths: Sequence[int]) -> Iterator[Columns]:
        if len(widths) == 1:
            yield self.sorted(read(first, end - first))
            return
        # Read from the run whose last record so far is lowest. All that comes before that record is then in
        # memory, and at most one block of each run is left over, which is half of what may be held.
        starts = range(first, end, widths[-2])
        runs = [_SortedRun(range(start, min(start + starts.step, end))) for start in starts]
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
