"""The time, memory and I/O of a pass, for any size of tile."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outsize.ir.graph import Value
from outsize.ir.primitives import result_p, store_p
from outsize.machine import SEEK, Machine, Rates
from outsize.planner.bounds import Access, KernelBody, TileOp
from outsize.planner.locations import Location
from outsize.planner.stages import Stages, find_stages
from outsize.tiling.periodic import is_local
from outsize.tiling.rules import Kind
from outsize.tiling.spans import Box, Span

_CACHE_LINE = 64

Sizes = Sequence[int]
LoopIndices = tuple[int, ...]
Moving = tuple[tuple[int, float, int], ...]  # the loop, scale and extra of each span that has a loop


def _split(spans: Iterable[Span]) -> tuple[Moving, int]:
    moving, across = [], 1
    for span in spans:
        if span.loop is None:
            across *= span.extra
        else:
            moving.append((span.loop, float(span.stride), span.extra))
    return tuple(moving), across


class Polynomial(defaultdict[Moving, float]):
    """A sum of weighted volumes of boxes, as a function of the tile's sizes."""

    def __init__(self) -> None:
        super().__init__(float)

    def add(self, spans: Iterable[Span], weight: float) -> None:
        moving, across = _split(spans)
        self[moving] += across * weight

    def terms(self, sizes: Sizes) -> list[float]:
        values = []
        for moving, weight in self.items():
            for loop, scale, extra in moving:
                weight *= scale * sizes[loop] + extra
            values.append(weight)
        return values

    def __call__(self, sizes: Sizes) -> float:
        return sum(self.terms(sizes))


class Accumulator(NamedTuple):
    """Results that are complete only once some loops have ended."""

    op: TileOp
    values: list[Value]

    @property
    def loops(self) -> frozenset[int]:
        return self.op.loops(Kind.REDUCED, Kind.CARRIED)


@dataclass
class LoopNest:
    """Loops, and what each of their iterations reads, computes and gives.

    ``x.sum(0)`` over tiles of rows has one loop, no stores, and the sum as its accumulator.
    """

    extents: tuple[int, ...]
    body: KernelBody
    stores: list[Access]
    accumulators: list[Accumulator]

    @functools.cached_property
    def stages(self) -> Stages:
        return find_stages(self.body.ops)

    @functools.cached_property
    def is_stencil(self) -> bool:
        """Whether it is a chain of stencils that only stores. Then tiles may overlap, or run past the end."""
        return (
            bool(self.stages.ends)
            and not self.accumulators
            and all(is_local(op.node) or op.node.primitive in (result_p, store_p) for op in self.body.ops)
        )

    @functools.cached_property
    def carriers(self) -> list[TileOp]:
        return [op for op in self.body.ops if op.is_carried]

    @property
    def runs_backwards(self) -> bool:
        return any(op.tiling.carry and op.tiling.carry.reverse for op in self.carriers)

    @property
    def groups(self) -> dict[LoopIndices, list[int]]:
        """The numbers of the accumulators over each set of loops."""
        groups: dict[LoopIndices, list[int]] = {}
        for i, accumulator in enumerate(self.accumulators):
            groups.setdefault(tuple(sorted(accumulator.loops)), []).append(i)
        return groups

    def counts(self, tile: Sizes) -> list[int]:
        """The number of tiles along each loop."""
        return [-(-extent // size) for extent, size in zip(self.extents, tile)]

    @property
    def results(self) -> list[Access]:
        return [
            *self.stores,
            *(
                Access(v, accumulator.op.box(v))
                for accumulator in self.accumulators
                for v in accumulator.values
            ),
        ]


class Transfer(NamedTuple):
    """The reads or writes of one access."""

    box: Box
    shape: tuple[int, ...]
    itemsize: int
    location: Location
    loops: Iterable[int]  # those that repeat it
    is_read: bool
    covered: list[tuple[int, float]]  # each loop that moves the box, and how much of it is inside the array

    def touched(self, sizes: Sizes) -> list[float]:
        """The length along each axis of what one transfer touches."""
        lengths: list[float] = [min(span.size(sizes), n) for span, n in zip(self.box, self.shape)]
        for axis, chunk in enumerate(self.location.chunks or ()):
            span, length = self.box[axis], lengths[axis]
            step = int(span.stride * sizes[span.loop]) if span.loop is not None else 0
            aligned = (
                span.shift % chunk == 0 and (step % chunk == 0 or chunk % length == 0) and not span.terms
            )
            lengths[axis] = min(
                -(-length // chunk) * chunk if aligned else length + chunk - 1, self.shape[axis]
            )
        return lengths

    def total(self, sizes: Sizes, extents: Sizes, rates: Rates) -> tuple[float, float]:
        """The bytes and the seconds of all its transfers."""
        lengths = self.touched(sizes)
        repeats: list[float] = [-(-extent // size) for extent, size in zip(extents, sizes)]
        for loop, inside in self.covered:  # a short last tile, and tiles outside the array, read less
            repeats[loop] = min(extents[loop] / sizes[loop], max(inside / sizes[loop], 1))
        nbytes = math.prod(repeats[loop] for loop in self.loops) * math.prod(lengths) * self.itemsize
        if self.location.chunks or self.location.is_remote:
            return nbytes, nbytes * (rates.decode + rates.fetch * self.location.is_remote)
        seek, rate = _CACHE_LINE, rates.copy
        if self.location.is_file:
            seek, rate = SEEK, rates.read if self.is_read else rates.write
        spanned, stride = 1.0, 1  # in elements; a gap is either crossed or jumped, whichever is cheaper
        for axis in reversed(self.location.order or range(len(lengths))):
            spanned += (lengths[axis] - 1) * min(spanned + seek / self.itemsize, stride)
            stride *= self.shape[axis]
        return nbytes, nbytes * rate * max(spanned, 0) / max(math.prod(lengths), 1)


class CostModel:
    """The costs of a nest whose arrays are in given places."""

    def __init__(self, nest: LoopNest, locate: Callable[[Value], Location], machine: Machine) -> None:
        self.machine, self.rates = machine, machine.rates
        self.nest, self.extents, self.counts = nest, nest.extents, nest.counts
        self.shared = 0  # bytes that are loaded once
        self.buffers, self.states, self.work = Polynomial(), Polynomial(), Polynomial()
        self.panels = Polynomial()  # the buffers that stay the same along the innermost loop
        self.reads = [self._transfer(access, locate, is_read=True) for access in nest.body.reads]
        self.writes = [self._transfer(access, locate, is_read=False) for access in nest.results]
        for access in [*nest.body.reads, *nest.stores]:
            if access.loops:
                self.buffers.add(access.box, access.value.dtype.itemsize)
                if max(access.loops) < len(self.extents) - 1:
                    self.panels.add(access.box, access.value.dtype.itemsize)
            else:
                self.shared += access.fixed_bytes
        self.accumulators: dict[frozenset[int], Polynomial] = defaultdict(Polynomial)
        for accumulator in nest.accumulators:
            reduction = accumulator.op.tiling.reduction
            for value in accumulator.op.node.outputs if reduction else accumulator.values:
                weight = value.dtype.itemsize * (reduction.state_size if reduction else 1)
                self.states.add(accumulator.op.box(value), weight)
                self.accumulators[accumulator.loops].add(accumulator.op.box(value), weight)
        # A plain file is staged through a small window, which at tiny budgets the runtime's allowance covers.
        locations = [transfer.location for transfer in (*self.reads, *self.writes)]
        self.staging = max(
            (p.workspace if p.chunks else min(p.workspace, machine.row) for p in locations), default=0
        )
        self._measure_ops()

    def _transfer(self, access: Access, locate: Callable[[Value], Location], is_read: bool) -> Transfer:
        # A tile is read again on each step of every loop outside its own; a result is written once.
        loops = range(max(access.loops, default=-1) + 1) if is_read else access.loops
        value = access.value
        covered = []
        for span, n in zip(access.box, value.shape):
            if span.loop is not None:
                first = 0 if span.terms else span.start([0] * len(self.extents), self.extents, {})
                inside = n if span.terms else min(first + span.size(self.extents), n) - max(first, 0)
                covered.append((span.loop, float(inside / span.stride)))
        return Transfer(access.box, value.shape, value.dtype.itemsize, locate(value), loops, is_read, covered)

    def _measure_ops(self) -> None:
        stages = self.nest.stages
        ops, last_use = stages.ops, stages.last_uses()
        self.staged = Polynomial()  # the bytes that one stage of stencils hands to the next
        self.temporaries, self.largest, self.workspace = Polynomial(), Polynomial(), Polynomial()
        self.held = 0
        alive: Counter[Moving] = Counter()
        deaths = defaultdict(list)
        given = {access.value for access in self.nest.results}
        for i, op in enumerate(ops):
            tiling = op.tiling
            self.work.add(
                (span for f, span in enumerate(op.domain) if f not in tiling.free_factors),
                tiling.cost * self.rates.operation,
            )
            made = [Access(value, op.box(value)) for value in op.node.outputs]
            self.work.add(made[0].box if made else (), self.rates.copy / 10)
            touched = Polynomial()
            self.held = max(self.held, tiling.fixed_bytes)
            for value, box in (*zip(op.inputs, op.boxes), *made):
                moving, across = _split(stages.widest(box))
                touched[moving] += across * max(value.dtype.itemsize, 4) * tiling.workspace
                self.largest[moving] = max(self.largest[moving], across * max(value.dtype.itemsize, 2))
            for moving, nbytes in touched.items():
                self.workspace[moving] = max(self.workspace[moving], nbytes)
            for value, box in made:
                if op.node in stages.ends:
                    self.staged.add(box, value.dtype.itemsize)
                if value not in given and not stages.is_fused(op):
                    moving, across = _split(stages.widest(box))
                    alive[moving] += across * value.dtype.itemsize
                    deaths[last_use.get(value, i)].append((moving, across * value.dtype.itemsize))
                    self.temporaries[moving] = max(self.temporaries[moving], alive[moving])
            for moving, nbytes in deaths.pop(i, ()):
                alive[moving] -= nbytes

    def temporary_bytes(self, block: Sizes, tile: Sizes) -> float:
        """An estimate of what XLA will report, taking nothing to be fused."""
        if block == tile:
            copies = (self.buffers(tile) - self.panels(tile)) / 16
        else:
            copies = self.buffers(block) + self.states(tile)
        return self.held + self.temporaries(block) + copies + 1

    def most_temporary_bytes(self, tile: Sizes) -> float:
        """A bound so generous that a kernel which fits with it need not be measured."""
        return 4 * (
            self.held
            + self.temporaries(tile)
            + self.buffers(tile)
            + self.states(tile)
            + self.workspace(tile)
            + self.shared
        )

    def shares_panels(self, tile: Sizes) -> bool:
        """Whether threads should wait for each other between panels, so that only one is ever held."""
        return bool(self.panels) and self.counts(tile)[-1] >= 8 and 2 * self.panels(tile) > self.buffers(tile)

    def queues_ahead(self, tile: Sizes) -> bool:
        """Whether threads may run on while partial results wait to be combined, which holds more of those."""
        states = self.states(tile)
        for op in self.nest.carriers:  # each tile's carry waits with its partial results
            states += op.tiling.fixed_bytes + self.buffers([*tile[:-1], 2])
        return 16 * states <= self.buffers(tile)

    def memory(self, tile: Sizes, block: Sizes, workers: int, temporaries: float) -> int:
        counts = self.counts(tile)
        each = self.buffers(tile) + self.states(tile) + temporaries + self.workspace(block) + self.staging
        held = self.panels(tile) if self.shares_panels(tile) else 0.0
        each += self.queues_ahead(tile) * self.states(tile) - held
        for loops, state in self.accumulators.items():
            # Accumulators stay open along the loops inside a reduced one, each with a level of its tree
            # pending.
            open_totals = math.prod(
                n for loop, n in enumerate(counts) if loop > min(loops) and loop not in loops
            )
            held += state(tile) * (
                open_totals * (math.prod(counts[loop] for loop in loops) - 1).bit_length() + 1
            )
        return math.ceil(self.shared + held + min(workers, math.prod(counts)) * each)

    def seconds(self, tile: Sizes) -> float:
        """The time on one core, or of one thread that feeds an accelerator."""
        tiles = math.prod(self.counts(tile))
        filled = math.prod(extent / size for extent, size in zip(self.extents, tile))
        moved = sum(
            transfer.total(tile, self.extents, self.rates)[1] for transfer in (*self.reads, *self.writes)
        )
        traffic = self.rates.copy * (self.shared + 4 * self.states(tile) + self.buffers(tile) / 4)
        work = self.work(tile)
        repacking = max(self.rates.repack * self.panels(tile) - work / 3, 0)
        computing = (
            filled
            * (work + traffic + repacking)
            / (self.rates.acceleration if self.machine.is_accelerator else 1)
        )
        return moved + computing + tiles * self.rates.dispatch

    def coding_seconds(self, tile: Sizes) -> float:
        """The part of `seconds` that goes to codecs, each call of which runs on one thread."""
        coded = (transfer for transfer in (*self.reads, *self.writes) if transfer.location.chunks)
        return sum(transfer.total(tile, self.extents, self.rates)[1] for transfer in coded)

    def stage_seconds(self, tile: Sizes, block: Sizes) -> float:
        """What a chain of stencils takes besides: for its blocks' rims, and for leaving the cache."""
        if not self.staged or self.machine.is_accelerator:
            return 0
        each = self.work(block)
        if 2 * max(self.largest.terms(block)) > self.machine.cache:
            each += self.rates.copy * self.staged(block)
        blocks = math.prod(-(-size // length) for size, length in zip(tile, block))
        return math.prod(n / size for n, size in zip(self.extents, tile)) * (blocks * each - self.work(tile))

    def disk_bytes(self, transfers: list[Transfer], tile: Sizes) -> int:
        return round(sum(t.total(tile, self.extents, self.rates)[0] for t in transfers if t.location.is_file))
