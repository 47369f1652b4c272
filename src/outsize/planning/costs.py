"""The time, memory and I/O of a pass, for any size of tile."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outsize.planning.places import Place
from outsize.planning.pulling import Entry, Piece, Region
from outsize.program.graph import Value
from outsize.tiling.rules import Kind
from outsize.tiling.spans import Box, Span

# Seconds for one byte, on one core.
READ, WRITE, DECODE, COPY = 5e-10, 1e-9, 6e-9, 1e-10
DISPATCH = 2e-4  # seconds for one tile
_PANEL = 4.3e-10  # a product rearranges a reused panel for each tile, which shows below about 128 rows
_ACCELERATION = 100  # a modest GPU beside one core
_CACHE_LINE = 64
_SEEK = 8192  # starting another run in a file costs as much as this many bytes

Sizes = Sequence[int]
Moving = tuple[tuple[int, float, int], ...]  # the loop, scale and extra of each span that has a loop


def _split(spans: Iterable[Span]) -> tuple[Moving, int]:
    moving, across = [], 1
    for span in spans:
        if span.loop is None:
            across *= span.extra
        else:
            moving.append((span.loop, float(span.stretch), span.extra))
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


class Total(NamedTuple):
    """Results that are complete only once some loops have ended."""

    entry: Entry
    values: list[Value]

    @property
    def loops(self) -> frozenset[int]:
        return self.entry.loops(Kind.REDUCED, Kind.CARRIED)


@dataclass
class Body:
    """A loop nest and what each of its steps reads, computes and gives."""

    extents: tuple[int, ...]
    region: Region
    stores: list[Piece]
    totals: list[Total]

    @property
    def carriers(self) -> list[Entry]:
        return [entry for entry in self.region.entries if entry.is_carried]

    def counts(self, tile: Sizes) -> list[int]:
        """The number of tiles along each loop."""
        return [-(-extent // size) for extent, size in zip(self.extents, tile)]

    @property
    def results(self) -> list[Piece]:
        return [*self.stores, *(Piece(v, total.entry.box(v)) for total in self.totals for v in total.values)]


class Transfer(NamedTuple):
    """The reads or writes of one piece."""

    box: Box
    shape: tuple[int, ...]
    itemsize: int
    place: Place
    loops: Iterable[int]  # those that repeat it
    rate: float

    def touched(self, sizes: Sizes) -> list[float]:
        """The length along each axis of what one transfer touches."""
        lengths: list[float] = [min(span.size(sizes), n) for span, n in zip(self.box, self.shape)]
        for axis, chunk in enumerate(self.place.chunks or ()):
            span, length = self.box[axis], lengths[axis]
            step = int(span.stretch * sizes[span.loop]) if span.loop is not None else 0
            aligned = (
                span.shift % chunk == 0 and (step % chunk == 0 or chunk % length == 0) and not span.terms
            )
            lengths[axis] = min(
                -(-length // chunk) * chunk if aligned else length + chunk - 1, self.shape[axis]
            )
        return lengths

    def total(self, sizes: Sizes, extents: Sizes) -> tuple[float, float]:
        """The bytes and the seconds of all its transfers."""
        lengths = self.touched(sizes)
        tiles = [extent / size for extent, size in zip(extents, sizes)]
        repeats: list[float] = [math.ceil(count) for count in tiles]
        for span, n in zip(self.box, self.shape):
            if span.loop is not None:  # a short last tile, and tiles outside the array, read less
                first = 0 if span.terms else span.start([0] * len(extents), extents, {})
                inside = n if span.terms else min(first + span.size(extents), n) - max(first, 0)
                step = span.stretch * sizes[span.loop]
                repeats[span.loop] = min(tiles[span.loop], max(float(inside / step), 1))
        nbytes = math.prod(repeats[loop] for loop in self.loops) * math.prod(lengths) * self.itemsize
        if self.place.chunks:
            return nbytes, nbytes * DECODE
        seek, rate = (_CACHE_LINE, COPY) if not self.place.is_file else (_SEEK, self.rate)
        spanned, stride = 1.0, 1  # in elements; a gap is either crossed or jumped, whichever is cheaper
        for axis in reversed(self.place.order or range(len(lengths))):
            spanned += (lengths[axis] - 1) * min(spanned + seek / self.itemsize, stride)
            stride *= self.shape[axis]
        return nbytes, nbytes * rate * max(spanned, 0) / max(math.prod(lengths), 1)


class Model:
    """The costs of a body whose arrays are in given places."""

    def __init__(self, body: Body, place: Callable[[Value], Place], budget: int) -> None:
        self.body, self.extents, self.counts = body, body.extents, body.counts
        self.shared = 0  # bytes that are loaded once
        self.buffers, self.states, self.work = Polynomial(), Polynomial(), Polynomial()
        self.panels = Polynomial()  # the buffers that stay the same along the innermost loop
        self.reads = [self._transfer(piece, place, READ) for piece in body.region.reads]
        self.writes = [self._transfer(piece, place, WRITE) for piece in body.results]
        for piece in [*body.region.reads, *body.stores]:
            if piece.loops:
                self.buffers.add(piece.box, piece.value.dtype.itemsize)
                if max(piece.loops) < len(self.extents) - 1:
                    self.panels.add(piece.box, piece.value.dtype.itemsize)
            else:
                self.shared += math.prod(span.extra for span in piece.box) * piece.value.dtype.itemsize
        self.accumulators: dict[frozenset[int], Polynomial] = defaultdict(Polynomial)
        for total in body.totals:
            reduction = total.entry.tiling.reduction
            for value in total.entry.node.outputs if reduction else total.values:
                weight = value.dtype.itemsize * (reduction.state_size if reduction else 1)
                self.states.add(total.entry.box(value), weight)
                self.accumulators[total.loops].add(total.entry.box(value), weight)
        # A plain file is staged through a small window, which at tiny budgets the runtime's allowance covers.
        places = [transfer.place for transfer in (*self.reads, *self.writes)]
        self.staging = max(
            (p.workspace if p.chunks else min(p.workspace, budget // 32) for p in places), default=0
        )
        self._measure_entries()

    @staticmethod
    def _transfer(piece: Piece, place: Callable[[Value], Place], rate: float) -> Transfer:
        # A tile is read again on each step of every loop outside its own; a result is written once.
        loops = range(max(piece.loops, default=-1) + 1) if rate == READ else piece.loops
        value = piece.value
        return Transfer(piece.box, value.shape, value.dtype.itemsize, place(value), loops, rate)

    def _measure_entries(self) -> None:
        entries = self.body.region.entries
        last_use = {value: i for i, entry in enumerate(entries) for value in entry.inputs}
        self.temporaries, self.largest, self.workspace = Polynomial(), Polynomial(), Polynomial()
        self.held = 0
        alive: Counter[Moving] = Counter()
        deaths = defaultdict(list)
        given = {piece.value for piece in self.body.results}
        for i, entry in enumerate(entries):
            tiling = entry.tiling
            self.work.add((span for f, span in enumerate(entry.cell) if f not in tiling.sparse), tiling.cost)
            made = [Piece(value, entry.box(value)) for value in entry.node.outputs]
            self.work.add(made[0].box if made else (), COPY / 10)
            touched = Polynomial()
            self.held = max(self.held, tiling.held)
            for value, box in (*zip(entry.inputs, entry.boxes), *made):
                moving, across = _split(box)
                touched[moving] += across * max(value.dtype.itemsize, 4) * tiling.workspace
                self.largest[moving] = max(self.largest[moving], across * max(value.dtype.itemsize, 2))
            for moving, nbytes in touched.items():
                self.workspace[moving] = max(self.workspace[moving], nbytes)
            for value, box in made:
                if value not in given:
                    moving, across = _split(box)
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
        """Whether threads may run on while totals wait to be combined, which holds more of those."""
        states = self.states(tile)
        for entry in self.body.carriers:  # each tile's carry waits with its totals
            states += entry.tiling.held + self.buffers([*tile[:-1], 2])
        return 16 * states <= self.buffers(tile)

    def memory(self, tile: Sizes, block: Sizes, workers: int, temporaries: float) -> int:
        counts = self.counts(tile)
        each = self.buffers(tile) + self.states(tile) + temporaries + self.workspace(block) + self.staging
        held = self.panels(tile) if self.shares_panels(tile) else 0.0
        each += self.queues_ahead(tile) * self.states(tile) - held
        for loops, state in self.accumulators.items():
            # Totals stay open along the loops inside a reduced one, each with a level of its tree pending.
            open_totals = math.prod(
                n for loop, n in enumerate(counts) if loop > min(loops) and loop not in loops
            )
            held += state(tile) * (
                open_totals * (math.prod(counts[loop] for loop in loops) - 1).bit_length() + 1
            )
        return math.ceil(self.shared + held + min(workers, math.prod(counts)) * each)

    def seconds(self, tile: Sizes, on_accelerator: bool) -> float:
        """The time on one core, or of one thread that feeds an accelerator."""
        tiles = math.prod(self.counts(tile))
        filled = math.prod(extent / size for extent, size in zip(self.extents, tile))
        moved = sum(transfer.total(tile, self.extents)[1] for transfer in (*self.reads, *self.writes))
        traffic = COPY * (self.shared + 4 * self.states(tile) + self.buffers(tile) / 4)
        work = self.work(tile)
        repacking = max(_PANEL * self.panels(tile) - work / 3, 0)
        computing = filled * (work + traffic + repacking) / (_ACCELERATION if on_accelerator else 1)
        return moved + computing + tiles * DISPATCH

    def disk_bytes(self, transfers: list[Transfer], tile: Sizes) -> int:
        return round(sum(t.total(tile, self.extents)[0] for t in transfers if t.place.is_file))
