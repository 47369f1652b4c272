"""Running the tiles of a pass on a pool of threads, and combining their partial results in a fixed order."""

import collections
import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp

from outsize import meter
from outsize.runtime import devices, tile_reader
from outsize.runtime.arrays import Stored, scalar, to_host
from outsize.runtime.grid import Point, Position, TileAccess, TileGrid
from outsize.runtime.kernels.base import KernelSet, Tile
from outsize.runtime.state import PartialResult, TileState
from outsize.runtime.tile_reader import TileReader
from outsize.storage import Sink
from outsize.tiling.rules import State

# Beyond the queued tiles. Where the page cache is small, what is read too early is evicted before its use.
_TILES_READ_AHEAD, _BYTES_READ_AHEAD = 4, 32 * 2**20

Finished = tuple[list[State], list[State]]  # the states of a tile's accumulators, and its carries


class TileLoop:
    """One run of a pass, or of a range of its tiles. Between two tiles, all that it knows is in ``state``."""

    def __init__(
        self,
        grid: TileGrid,
        kernels: KernelSet,
        operands: Sequence[Stored],
        sinks: Mapping[int, Sink],
        state: TileState,
    ) -> None:
        self.grid, self.kernels, self.operands, self.sinks, self.state = grid, kernels, operands, sinks, state
        self.scalars = [scalar(operands[i]) for i in grid.scalars]
        self._readers: list[TileReader] = []
        self._turn: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self._setting = jax.config.jax_default_device

    def run(self, stop: int, threads: int, on_tile: Callable[[], None], helpers: int = 0) -> None:
        """Run the tiles before ``stop``. ``on_tile`` hears of each in order, once written and combined.

        ``helpers`` more threads move tiles, while no more than ``threads`` are in a kernel.
        """
        if helpers:
            self._turn, threads = threading.Semaphore(threads), threads + helpers
        device, numbers = (
            devices.current() if self.kernels.runs_on_device else None,
            range(self.state.tile, stop),
        )
        self._readers = [
            TileReader(
                self.operands[array], dtype, math.prod(span.size(self.grid.tile) for span in box), device
            )
            for array, dtype, box in self.grid.reads
        ]
        try:
            with self.kernels.running(), contextlib.closing(self._finished(numbers, threads)) as finished:
                for number in numbers:
                    self._absorb_tile(self.grid.position(number).indices, *next(finished))
                    self.state.tile = number + 1
                    on_tile()
        finally:
            while self._readers:
                self._readers.pop().close()

    def _finished(self, numbers: range, threads: int) -> Generator[Finished, None, None]:
        if len(numbers) == 1:
            yield self._task(numbers[0], None)()
            return
        flying: collections.deque[Future[Finished]] = collections.deque()
        stopped = threading.Event()
        depth = threads * (2 if self.grid.queues_ahead else 1)
        tile_bytes = sum(reader.largest * reader.dtype.itemsize for reader in self._readers)
        ahead = min(max(_BYTES_READ_AHEAD // max(tile_bytes, 1), 1), _TILES_READ_AHEAD)
        with ThreadPoolExecutor(threads, "outsize") as pool:
            try:
                previous: Future[list[State]] | None = None
                for number in numbers[:ahead]:
                    self._prefetch(number)
                for number in numbers:
                    must_drain = self.grid.shares_panels and number % self.grid.counts[-1] == 0
                    while len(flying) >= (1 if must_drain else depth):
                        yield flying.popleft().result()
                    carried: Future[list[State]] = Future()
                    flying.append(
                        pool.submit(
                            contextvars.copy_context().run, self._task(number, previous, carried, stopped)
                        )
                    )
                    previous = carried
                    if number + ahead < numbers.stop:
                        self._prefetch(number + ahead)
                while flying:
                    yield flying.popleft().result()
            finally:
                stopped.set()  # a queued tile fails at once, and so frees the one that waits for its carry

    def _prefetch(self, number: int) -> None:
        at, before = self.grid.position(number), self.grid.position(max(number - 1, 0))
        for reader, access in zip(self._readers, self.grid.reads):
            box = access.locate(at, self.scalars)
            if number == 0 or box != access.locate(before, self.scalars):
                reader.prefetch(*box)

    def _task(
        self,
        number: int,
        previous: Future[list[State]] | None,
        carried: Future[list[State]] | None = None,
        stopped: threading.Event | None = None,
    ) -> Callable[[], Finished]:
        """Return a tile's work. Its kernel is compiled here, under the caller's JAX configuration."""
        at, given = self.grid.position(number), self.state.carries
        kernel = self.kernels[at.sizes]
        refs = [
            reader.acquire(*access.locate(at, self.scalars))
            for reader, access in zip(self._readers, self.grid.reads)
        ]

        def incoming() -> list[State] | None:
            if not kernel.has_carries or at.indices[-1] == 0:
                return None
            return previous.result() if previous else given

        def work() -> Finished:
            try:
                if stopped and stopped.is_set():
                    raise CancelledError
                with jax.enable_x64(self.kernels.is_wide), jax.default_device(self._setting):
                    tiles = [ref.array() for ref in refs]
                    before = incoming()
                    with self._turn:
                        stores, states, carries = kernel([*at.offsets, *self.scalars], before, *tiles)
                    if self.grid.has_effects:
                        jax.effects_barrier()
            except BaseException as error:
                if carried:
                    carried.set_exception(error)
                raise
            if carried:
                carried.set_result(carries)
            meter.count(kernel_calls=1)
            for access, array in zip(self.grid.stores, stores):
                self._deliver(access, at, array)
            del tiles, stores
            for ref in refs:  # only now may their buffers be filled again, since a store may be one of them
                ref.release()
            return states, carries

        return work

    def _deliver(self, access: TileAccess, at: Position, array: Tile) -> None:
        if access.array in self.sinks:
            tile_reader.write(self.sinks[access.array], access.locate(at, self.scalars)[0], to_host(array))
        else:
            self.state.results[access.array] = array if isinstance(array, jax.Array) else jnp.array(array)

    def _absorb_tile(self, indices: Point, states: list[State], carries: list[State]) -> None:
        self.state.carries = carries
        for loops, members in self.grid.groups.items():
            first = 0
            for loop in loops:
                first = first * self.grid.counts[loop] + indices[loop]
            others = tuple(0 if loop in loops else index for loop, index in enumerate(indices))
            self.absorb(PartialResult(loops, others, first, 1, [states[i] for i in members]))

    def absorb(self, partial: PartialResult) -> None:
        """Add the next part of an accumulator, and deliver its results if that was the last.

        Only siblings in the binary tree of the tiles' numbers are merged, so the bits do not depend on
        how the tiles were shared out, or on where a run was interrupted.
        """
        loops, indices = key = partial.loops, partial.indices
        stack, total = (
            self.state.partials.setdefault(key, []),
            math.prod(self.grid.counts[loop] for loop in loops),
        )
        with jax.enable_x64(self.kernels.is_wide):
            while stack:
                lower = stack[-1]
                are_siblings = lower.first % (2 * lower.length) == 0 and lower.length >= partial.length
                is_last = partial.first + partial.length == total
                if not are_siblings or (lower.length > partial.length and not is_last):
                    break
                states = jax.block_until_ready(self.kernels.merge(loops, stack.pop().states, partial.states))
                partial = PartialResult(loops, indices, lower.first, lower.length + partial.length, states)
            stack.append(partial)
            if partial.length == total:
                del self.state.partials[key]
                at = self.grid.position_at(indices)
                for member, state in zip(self.grid.groups[loops], partial.states):
                    for i, access in self.grid.accumulators[member]:
                        self._deliver(
                            access,
                            at,
                            state[i] if state[i].dtype == access.dtype else state[i].astype(access.dtype),
                        )
