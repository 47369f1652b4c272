"""Running the tiles of a pass on a pool of threads, and combining their totals in a fixed order."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from outsize.planning.plan import Pass
from outsize.program.graph import Value
from outsize.running import loading
from outsize.running.arrays import Stored, scalar, to_host
from outsize.running.emitting import State, runs_backwards
from outsize.running.kernels import Kernel, kernels_of
from outsize.running.loading import Index, Lease, Reader
from outsize.storage import Sink
from outsize.tiling.spans import Box

_TILES_READ_AHEAD = 4


class Position(NamedTuple):
    """One step of a loop nest."""

    indices: Index
    offsets: Index
    sizes: Index


class Partial(NamedTuple):
    """The combined states of ``count`` consecutive tiles of a total, from its ``first``."""

    first: int
    count: int
    states: list[State]


class Sweep:
    """One run of a pass. Results with no sink are whole in one tile, and are kept in ``results``."""

    def __init__(self, step: Pass, values: Mapping[Value, Stored], sinks: Mapping[Value, Sink]) -> None:
        self.step, self.body, self.sinks = step, step.body, sinks
        self.kernels, self.counts = kernels_of(step), step.counts
        self.total = math.prod(self.counts)
        self.backwards = runs_backwards(self.body)
        self.scalars = {value: scalar(values[value]) for value in self.body.region.scalars}
        self.readers = [
            Reader(values[value], value.dtype, math.prod(span.size(step.tiles.tile) for span in box))
            for value, box in self.body.region.reads
        ]
        self.results: dict[Value, jax.Array] = {}
        # For each unfinished total: the loops that it is reduced over and the indices of the others.
        self.pending: dict[tuple[frozenset[int], Index], list[Partial]] = collections.defaultdict(list)
        self.carries: list[State] = []
        self._device = jax.config.jax_default_device

    def position(self, number: int) -> Position:
        indices = []
        for count in reversed(self.counts):
            number, index = divmod(number, count)
            indices.append(index)
        indices.reverse()
        offsets = [index * size for index, size in zip(indices, self.step.tiles.tile)]
        if self.backwards:
            offsets[-1] = (self.counts[-1] - 1) * self.step.tiles.tile[-1] - offsets[-1]
        sizes = [
            min(size, end - at) for size, end, at in zip(self.step.tiles.tile, self.body.extents, offsets)
        ]
        return Position(tuple(indices), tuple(offsets), tuple(sizes))

    def _locate(self, box: Box, at: Position) -> tuple[Index, Index]:
        starts = tuple(span.start(at.offsets, at.sizes, self.scalars) for span in box)
        return starts, tuple(span.size(at.sizes) for span in box)

    def run(self, numbers: range, workers: int, on_tile: Callable[[int], None]) -> None:
        """Run these tiles. ``on_tile`` hears of each, in order, once it is written and combined."""
        try:
            for number, states in zip(numbers, self._outcomes(numbers, workers), strict=True):
                at = self.position(number)
                with jax.enable_x64(self.kernels.is_wide):
                    for loops, members in self.kernels.groups.items():
                        first = np.ravel_multi_index(
                            [at.indices[i] for i in sorted(loops)], self._lengths(loops)
                        )
                        self.absorb(loops, at, Partial(int(first), 1, [states[i] for i in members]))
                del states
                on_tile(number)
        finally:
            for reader in self.readers:
                reader.close()

    def _outcomes(self, numbers: range, workers: int) -> Iterator[list[State]]:
        if len(numbers) == 1:
            yield self._finish(self._task(numbers[0], None)())
            return
        flying: collections.deque[Future[Any]] = collections.deque()
        with ThreadPoolExecutor(workers, "outsize") as pool:
            previous: Future[list[State]] | None = None
            for number in numbers[: _TILES_READ_AHEAD + workers]:
                self._prefetch(number)
            for number in numbers:
                if len(flying) == workers:
                    yield self._finish(flying.popleft().result())
                carried: Future[list[State]] = Future()
                flying.append(pool.submit(self._task(number, previous, carried)))
                previous = carried
                if number + _TILES_READ_AHEAD + workers < numbers.stop:
                    self._prefetch(number + _TILES_READ_AHEAD + workers)
            while flying:
                yield self._finish(flying.popleft().result())

    def _finish(self, outcome: tuple[list[State], list[State]]) -> list[State]:
        states, self.carries = outcome
        return states

    def _prefetch(self, number: int) -> None:
        at, before = self.position(number), self.position(max(number - 1, 0))
        for reader, (_, box) in zip(self.readers, self.body.region.reads):
            if number == 0 or self._locate(box, at) != self._locate(box, before):
                reader.prefetch(*self._locate(box, at))

    def _task(
        self, number: int, previous: Future[list[State]] | None, carried: Future[list[State]] | None = None
    ) -> Callable[[], tuple[list[State], list[State]]]:
        """A tile's work. Its kernel is compiled here, under the caller's JAX configuration."""
        at, given = self.position(number), self.carries
        kernel = self.kernels[at.sizes]
        leases = [
            reader.lease(*self._locate(box, at))
            for reader, (_, box) in zip(self.readers, self.body.region.reads)
        ]

        def incoming() -> list[State]:
            if not kernel.carry_types or at.indices[-1] == 0:
                return kernel.blank_carries()
            return previous.result() if previous else given

        def work() -> tuple[list[State], list[State]]:
            try:
                with jax.enable_x64(self.kernels.is_wide), jax.default_device(self._device):
                    stores, states, carries = self._compute(kernel, at, leases, incoming)
            except BaseException as error:
                if carried:
                    carried.set_exception(error)
                raise
            if carried:
                carried.set_result(carries)
            for (value, box), array in zip(self.body.stores, stores):
                self._deliver(value, box, at, array)
            return states, carries

        return work

    def _compute(
        self, kernel: Kernel, at: Position, leases: Sequence[Lease], incoming: Callable[[], Any]
    ) -> Any:
        positions = np.array([*at.offsets, *self.scalars.values()], self.kernels.index_dtype)
        arrays = [lease.array() for lease in leases]
        outcome = jax.block_until_ready(kernel.compiled(positions, incoming(), *arrays))
        if self.step.has_effects:
            jax.effects_barrier()
        del arrays
        for lease in leases:  # only now may their buffers be filled again
            lease.release()
        return outcome

    def _deliver(self, value: Value, box: Box, at: Position, array: jax.Array) -> None:
        if value in self.sinks:
            loading.write(self.sinks[value], self._locate(box, at)[0], to_host(array))
        else:
            self.results[value] = array

    def _lengths(self, loops: frozenset[int]) -> list[int]:
        return [self.counts[loop] for loop in sorted(loops)]

    def absorb(self, loops: frozenset[int], at: Position, partial: Partial) -> None:
        """Add the next part of a total. The tree is that of the tiles' binary numbers, whoever computes it."""
        key = loops, tuple(0 if loop in loops else index for loop, index in enumerate(at.indices))
        stack, total = self.pending[key], math.prod(self._lengths(loops))
        while stack:
            lower = stack[-1]
            are_siblings = lower.first % (2 * lower.count) == 0 and lower.count >= partial.count
            if not are_siblings or (lower.count > partial.count and partial.first + partial.count < total):
                break
            states = jax.block_until_ready(self.kernels.merge(loops, stack.pop().states, partial.states))
            partial = Partial(lower.first, lower.count + partial.count, states)
        stack.append(partial)
        if partial.count == total:
            del self.pending[key]
            for member, state in zip(self.kernels.groups[loops], partial.states):
                entry, values = self.body.totals[member]
                for value in values:
                    array = state[value.index]
                    array = array if array.dtype == value.dtype else array.astype(value.dtype)
                    self._deliver(value, entry.box(value), at, array)
