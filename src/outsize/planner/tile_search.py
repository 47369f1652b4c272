"""The sizes of a pass's tiles, and of the cache-sized blocks inside them."""

import math
from typing import NamedTuple

from outsize import meter
from outsize.external.lookups import is_paged
from outsize.machine import MIB
from outsize.planner.cost import CostModel, Sizes
from outsize.tiling.rules import Kind
from outsize.tiling.spans import Scale, ratio
from outsize.tiling.windows import windows_p

_TILE_BYTES = 16 * MIB  # or twice that in a long pass; more gains nothing, unless it saves reading again
_ARRAYS_IN_CACHE = 4  # so many of a block's largest array fit in a core's cache
_LONGEST_TILE = 0.25  # seconds; Ctrl-C waits for the tiles in flight
_ALIGNMENT = 64
_FEW_TILES = 16
_ROWS_TO_MERGE, _MOST_TO_MERGE = 64, 256  # a product needs the latter to pay for packing its operands
_SHORTEST_ROW = 32  # elements whose time it takes to start on a row of a block


class TileConfig(NamedTuple):
    """The sizes along each loop of a tile and of the blocks inside it, with what they cost."""

    tile: tuple[int, ...]
    block: tuple[int, ...]
    workers: int
    memory: int
    seconds: float
    shares_panels: bool
    queues_ahead: bool
    helpers: int = 0  # threads besides the workers, which read and write tiles but wait their turn to compute


def _step(chunk: int, scale: Scale) -> int:
    """The least tile whose span at ``scale`` is a multiple of ``chunk``."""
    return abs(ratio(chunk, scale).numerator)


class TileSearch:
    """Finds the tiles of one nest."""

    def __init__(self, model: CostModel) -> None:
        self.model, self.extents = model, model.extents
        self.machine, self.cores = model.machine, model.machine.cores
        nest = model.nest
        self.alignments = nest.body.alignments(len(self.extents))
        self.steps = list(self.alignments)
        self.least, self.halo = [1] * len(self.extents), [0.0] * len(self.extents)
        for op in nest.body.ops:
            for span, factor in zip(op.domain, op.tiling.factors):
                if span.loop is not None and factor.least > 1:
                    self.least[span.loop] = max(self.least[span.loop], math.ceil(factor.least / span.scale))
        for transfer in model.writes:  # two threads must never write the same chunk
            for span, chunk in zip(transfer.box, transfer.location.chunks or ()):
                if span.loop is not None:
                    self.steps[span.loop] = math.lcm(self.steps[span.loop], _step(chunk, span.scale))
        self.preferred = list(self.steps)
        for transfer in model.reads:
            for axis, span in enumerate(transfer.box):
                if span.loop is not None:
                    row = math.prod(transfer.shape[axis + 1 :]) * transfer.itemsize
                    chunks = transfer.location.chunks
                    unit = chunks[axis] if chunks else _ALIGNMENT // math.gcd(_ALIGNMENT, row)
                    self._prefer(span.loop, _step(unit, span.scale), bool(chunks))
                    self.halo[span.loop] = max(self.halo[span.loop], span.extra / float(span.stride))
        if any(op.node.primitive is windows_p for op in nest.body.ops):
            self.halo = [0.0] * len(self.extents)  # even one row of windows is as large as its halo
        self.is_chunked = any(t.location.chunks for t in (*model.reads, *model.writes))
        self._smallest: dict[float, TileConfig] = {}
        self.blocked = self._blocked_loop()

    def _prefer(self, loop: int, step: int, is_chunk: bool) -> None:
        if is_chunk:
            both = math.lcm(self.preferred[loop], step)
            is_near = both <= 4 * max(self.preferred[loop], step)
            self.preferred[loop] = (
                both if is_near else math.lcm(self.steps[loop], max(self.preferred[loop], step))
            )
        elif not any(transfer.location.chunks for transfer in self.model.reads):
            self.preferred[loop] = math.lcm(self.preferred[loop], step)

    def _blocked_loop(self) -> int | None:
        """The loop that a kernel runs in blocks: one that every accumulator and carry goes along.

        If even a short block of that would leave the cache, it is the outermost that none goes along.
        """
        nest = self.model.nest
        tilings = [op.tiling for op in nest.body.ops if op.tiling.computes]
        is_elementwise = all(
            not tiling.workspace and all(f.kind is Kind.PARALLEL for f in tiling.factors)
            for tiling in tilings
        )
        # XLA makes one loop or one library call of such a nest, and stores nothing on the way.
        is_one_call = len(nest.stores) == len(nest.results) == 1 and (is_elementwise or len(tilings) == 1)
        is_one_call |= len(tilings) == 1 and tilings[0].steps_through
        pauses = any(is_paged(read.value) for read in nest.body.reads)
        if self.machine.is_accelerator or not tilings or is_one_call or pauses:
            return None
        combined = [accumulator.loops for accumulator in nest.accumulators]
        combined += (op.loops(Kind.CARRIED) for op in nest.carriers)
        loops = set(range(len(self.extents)))
        along = min(loops.intersection(*combined), default=None)
        across = [loop for loop in loops.difference(*combined) if loop != along and self._is_even(loop)]
        if along is None or not across or nest.carriers or self.model.panels:
            return along
        shortest = list(self.extents)
        shortest[along] = math.ceil(max(8 * self.halo[along], _ROWS_TO_MERGE * bool(combined), 1))
        if max(self.model.largest.terms(shortest)) <= 4 * self.machine.cache:
            return along
        return min(across, key=self._depth)

    def _is_even(self, loop: int) -> bool:
        """Whether blocks along a loop may start anywhere, and each has its own part of every result."""
        spans = (span for _, box in self.model.nest.results for span in box if span.loop == loop)
        is_free = not self.halo[loop] and self.alignments[loop] == self.least[loop] == 1
        return is_free and all((span.scale, span.extra) == (1, 0) for span in spans)

    def _depth(self, loop: int) -> int:
        """The last axis that a loop runs along in what is read."""
        axes = (k for read in self.model.reads for k, span in enumerate(read.box) if span.loop == loop)
        return max(axes, default=0)

    def _snap(self, loop: int, size: float) -> int:
        if size >= self.extents[loop]:
            return self.extents[loop]
        step = self.preferred[loop] if size >= self.preferred[loop] else self.steps[loop]
        least = -(-self.least[loop] // step) * step
        return min(max(int(size) // step * step, least), self.extents[loop])

    def block(self, tile: Sizes) -> tuple[int, ...]:
        loop, model = self.blocked, self.model
        if model.nest.is_stencil and not self.machine.is_accelerator:
            return self._stencil_block(tile)
        if loop is None:
            return tuple(tile)

        def sized(size: int) -> tuple[int, ...]:
            return (*tile[:loop], size, *tile[loop + 1 :])

        # What every block touches anew must not outweigh the block.
        room = max(self.machine.cache // _ARRAYS_IN_CACHE, 2 * max(model.largest.terms(sized(0))))
        steps_per_byte = tile[loop] / max(*model.largest.terms(tile), 1)
        # With long rows, merging the partial results of a block of only a few costs more than the cache
        # saves.
        merges = any(loop in accumulator.loops for accumulator in model.nest.accumulators)
        for_merging = min(16 * model.states(tile) * steps_per_byte, _MOST_TO_MERGE) * merges
        size = int(max(room * steps_per_byte, for_merging, self.least[loop], 8 * self.halo[loop], 1))
        step = self.alignments[loop]
        size = step << (-(-size // step) - 1).bit_length()
        # A block is a copy, so one that leaves the cache anyway has to save much memory.
        fewest = 4 if for_merging > 4 * self.machine.cache * steps_per_byte else 2
        return sized(size) if fewest * size <= tile[loop] else tuple(tile)

    def _stencil_block(self, tile: Sizes) -> tuple[int, ...]:
        """Cut a tile evenly along the loops whose rims then cost least, until a stage stays in the cache."""
        room, block = min(self.machine.cache // _ARRAYS_IN_CACHE, self.machine.row), list(tile)
        rims = [halo + 1 for halo in self.halo]
        if rims:
            rims[-1] += _SHORTEST_ROW
        while max(self.model.largest.terms(block)) > room:
            loops = [
                loop
                for loop, size in enumerate(block)
                if size > max(4 * rims[loop], 4 * self.alignments[loop])
            ]
            if not loops:
                break
            loop = max(loops, key=lambda loop: block[loop] / rims[loop])
            count, step = math.ceil(1.3 * tile[loop] / block[loop]), self.alignments[loop]
            block[loop] = -(-tile[loop] // (count * step)) * step
        return tuple(block)

    def at(self, tile: Sizes, workers: int, inflation: float) -> TileConfig:
        meter.count(effort=1)
        model, block = self.model, self.block(tile)
        memory = model.memory(tile, block, workers, inflation * model.temporary_bytes(block, tuple(tile)))
        count = math.prod(model.counts(tile))
        # Idle workers are not lost altogether: XLA spreads part of a kernel over the cores, and the
        # threads that feed an accelerator share one bus.
        idle = self.cores / min(workers, count)
        seconds = (model.seconds(tile) + model.stage_seconds(tile, block)) * idle**0.4
        if self.is_chunked and idle > 1:
            seconds += model.coding_seconds(tile) * (idle**0.7 - idle**0.4)
        habits = model.shares_panels(tile), model.queues_ahead(tile)
        return TileConfig(tuple(tile), block, min(workers, count), memory, seconds, *habits)

    def smallest(self, inflation: float = 1) -> TileConfig:
        """The tiles that need least memory. Longer ones may, since they leave fewer partial results."""
        if inflation not in self._smallest:
            tiles = self.at([self._snap(loop, 1) for loop in range(len(self.extents))], 1, inflation)
            for loop in sorted({loop for loops in self.model.accumulators for loop in loops}):
                for doublings in range(1, self.extents[loop].bit_length() + 1, 2):
                    tile = [*tiles.tile[:loop], self._snap(loop, 2**doublings), *tiles.tile[loop + 1 :]]
                    tiles = min(tiles, self.at(tile, 1, inflation), key=lambda option: option.memory)
            self._smallest[inflation] = tiles
        return self._smallest[inflation]

    def final(self, room: int, inflation: float) -> TileConfig | None:
        """The best tiles that leave a tenth of ``room`` spare, unless that tenth pays."""
        modest = self.best(room * 9 // 10, inflation)
        if modest and not self.model.panels:
            return modest
        ample = self.best(room, inflation)
        return ample if ample and (not modest or self._pays(ample, modest)) else modest

    def best(self, room: int, inflation: float = 1) -> TileConfig | None:
        """The fastest tiles that fit in ``room``, with temporaries ``inflation`` times their estimate."""
        best, workers = None, self.cores
        while workers:
            found = self._grow(room, workers, inflation)
            if best and not (found and found.seconds < best.seconds):
                break
            best, workers = found, workers // 2
            if best and best.memory < room // 2:
                break
        return best

    def _grow(self, room: int, workers: int, inflation: float) -> TileConfig | None:
        current = self.at([self._snap(loop, 1) for loop in range(len(self.extents))], workers, inflation)
        if current.memory > room:
            current = self.at(self.smallest(inflation).tile, workers, inflation)
        if current.memory > room:
            return None
        best = current
        for growth in (8, 2, 1.4, 1.15):
            while options := self._larger(current, growth, room, workers, inflation):
                current = min(options, key=lambda tiles: tiles.seconds)
                if current.seconds <= best.seconds:
                    best = current
            if best is not current:
                break
        return self._in_whole_blocks(best, room, inflation)

    def _larger(
        self, tiles: TileConfig, growth: float, room: int, workers: int, inflation: float
    ) -> list[TileConfig]:
        options = []
        for loop, size in enumerate(tiles.tile):
            larger = self._snap(loop, max(size * growth, size + self.steps[loop]))
            if size < self.preferred[loop] < larger:
                larger = self.preferred[loop]
            if growth < 2:
                larger = self._fewer(loop, size, larger)
            if larger <= size or (growth > 2 and len(tiles.tile) > 1):
                continue
            option = self.at((*tiles.tile[:loop], larger, *tiles.tile[loop + 1 :]), workers, inflation)
            are_many = math.prod(self.model.counts(option.tile)) >= 8 * self.cores
            is_large = self.model.buffers(option.tile) > _TILE_BYTES * (2.2 if are_many else 1.1)
            is_large |= not self.machine.is_accelerator and self.model.work(option.tile) > _LONGEST_TILE
            if option.memory <= room and (not is_large or (growth <= 2 and self._pays(option, tiles))):
                options.append(option)
        return options

    def _fewer(self, loop: int, size: int, larger: int) -> int:
        """Where a loop has few tiles, only having fewer saves anything: the least size that gives that."""
        extent, step = self.extents[loop], self.preferred[loop]
        count = -(-extent // size)
        if not 1 < count <= _FEW_TILES or size < step:
            return larger
        fewer = min(-(-extent // larger), count - 1)
        return min(-(-extent // (fewer * step)) * step, extent)

    def _pays(self, larger: TileConfig, smaller: TileConfig) -> bool:
        """Reading less counts even where arithmetic hides it, since a disk may be far slower than assumed."""
        less, more = (self.model.disk_bytes(self.model.reads, tiles.tile) for tiles in (larger, smaller))
        return larger.seconds < 0.95 * smaller.seconds or less < 0.95 * more

    def _in_whole_blocks(self, tiles: TileConfig, room: int, inflation: float) -> TileConfig:
        """A tile of whole blocks compiles the nest once."""
        if self.model.nest.is_stencil:
            return tiles
        if self.blocked is None or self.is_chunked or tiles.tile[self.blocked] == self.extents[self.blocked]:
            return tiles
        tile = [size // block * block for size, block in zip(tiles.tile, tiles.block)]
        rounded = self.at(tile, tiles.workers, inflation)
        return rounded if rounded.memory <= room and not self._pays(tiles, rounded) else tiles
