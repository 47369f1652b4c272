"""Running the tiles of a pass on a pool of threads, and combining their totals in a fixed order."""

import collections
import contextlib
import math
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from outsize.running import devices, loading
from outsize.running.arrays import Stored, scalar, to_host
from outsize.running.emitting import State
from outsize.running.kernels import Kernel, KernelSet, Loops
from outsize.running.loading import Index, Lease, Reader
from outsize.running.nests import Nest, Port, Position
from outsize.storage import Sink

# Beyond the queued tiles. Where the page cache is small, what is read too early is evicted before its use.
_TILES_READ_AHEAD, _BYTES_READ_AHEAD = 4, 32 * 2**20


class Partial(NamedTuple):
    """The totals over ``loops``, combined for ``count`` consecutive tiles from the ``first``."""

    loops: Loops
    indices: Index  # those of the other loops, and 0 for these
    first: int
    count: int  # type: ignore[assignment]
    states: list[State]


class Sweep:
    """One run of a pass, or of a range of its tiles.

    Between two tiles, all that it knows is in `partials`, ``carries`` and ``results``.
    The results are those with no sink, each of which is whole in one tile.
    """

    def __init__(
        self, nest: Nest, kernels: KernelSet, operands: Sequence[Stored], sinks: Mapping[int, Sink]
    ) -> None:
        self.nest, self.kernels, self.operands, self.sinks = nest, kernels, operands, sinks
        self.scalars = [scalar(operands[i]) for i in nest.scalars]
        self.carries: list[State] = []
        self.results: dict[int, jax.Array] = {}
        self._pending: dict[tuple[Loops, Index], list[Partial]] = collections.defaultdict(list)
        self._readers: list[Reader] = []
        self._device, self._setting = devices.current(), jax.config.jax_default_device

    @property
    def partials(self) -> list[Partial]:
        """The parts of unfinished totals, in an order in which another sweep can absorb them."""
        return [partial for stack in self._pending.values() for partial in stack]

    def run(self, numbers: range, threads: int, on_tile: Callable[[int], None]) -> None:
        """Run these tiles. ``on_tile`` hears of each, in order, once it is written and combined."""
        self._readers = [
            Reader(
                self.operands[array],
                dtype,
                math.prod(span.size(self.nest.tile) for span in box),
                self._device,
            )
            for array, dtype, box in self.nest.reads
        ]
        try:
            with contextlib.closing(self._outcomes(numbers, threads)) as outcomes:
                for number in numbers:
                    self._absorb_tile(self.nest.position(number).indices, next(outcomes))
                    on_tile(number)
        finally:
            while self._readers:
                self._readers.pop().close()

    def _outcomes(self, numbers: range, threads: int) -> Generator[list[State], None, None]:
        if len(numbers) == 1:
            yield self._finish(self._task(numbers[0], None)())
            return
        flying: collections.deque[Future[Any]] = collections.deque()
        stopped = threading.Event()
        depth = threads * (2 if self.nest.queues_ahead else 1)
        tile_bytes = sum(reader.largest * reader.dtype.itemsize for reader in self._readers)
        ahead = min(max(_BYTES_READ_AHEAD // max(tile_bytes, 1), 1), _TILES_READ_AHEAD)
        with ThreadPoolExecutor(threads, "outsize") as pool:
            try:
                previous: Future[list[State]] | None = None
                for number in numbers[:ahead]:
                    self._prefetch(number)
                for number in numbers:
                    must_drain = self.nest.shares_panels and number % self.nest.counts[-1] == 0
                    while len(flying) >= (1 if must_drain else depth):
                        yield self._finish(flying.popleft().result())
                    carried: Future[list[State]] = Future()
                    flying.append(pool.submit(self._task(number, previous, carried, stopped)))
                    previous = carried
                    if number + ahead < numbers.stop:
                        self._prefetch(number + ahead)
                while flying:
                    yield self._finish(flying.popleft().result())
            finally:
                stopped.set()  # a queued tile fails at once, and so frees the one that waits for its carry

    def _finish(self, outcome: tuple[list[State], list[State]]) -> list[State]:
        states, self.carries = outcome
        return states

    def _prefetch(self, number: int) -> None:
        at, before = self.nest.position(number), self.nest.position(max(number - 1, 0))
        for reader, port in zip(self._readers, self.nest.reads):
            box = port.locate(at, self.scalars)
            if number == 0 or box != port.locate(before, self.scalars):
                reader.prefetch(*box)

    def _task(
        self,
        number: int,
        previous: Future[list[State]] | None,
        carried: Future[list[State]] | None = None,
        stopped: threading.Event | None = None,
    ) -> Callable[[], tuple[list[State], list[State]]]:
        """A tile's work. Its kernel is compiled here, under the caller's JAX configuration."""
        at, given = self.nest.position(number), self.carries
        kernel = self.kernels[at.sizes]
        leases = [
            reader.lease(*port.locate(at, self.scalars))
            for reader, port in zip(self._readers, self.nest.reads)
        ]

        def incoming() -> list[State]:
            if not kernel.carry_types or at.indices[-1] == 0:
                return kernel.blank_carries()
            return previous.result() if previous else given

        def work() -> tuple[list[State], list[State]]:
            try:
                if stopped and stopped.is_set():
                    raise CancelledError
                with jax.enable_x64(self.kernels.is_wide), jax.default_device(self._setting):
                    stores, states, carries = self._compute(kernel, at, leases, incoming)
            except BaseException as error:
                if carried:
                    carried.set_exception(error)
                raise
            if carried:
                carried.set_result(carries)
            for port, array in zip(self.nest.stores, stores):
                self._deliver(port, at, array)
            return states, carries

        return work

    def _compute(
        self, kernel: Kernel, at: Position, leases: Sequence[Lease], incoming: Callable[[], Any]
    ) -> Any:
        positions = np.array([*at.offsets, *self.scalars], kernel.index_dtype)
        arrays = [lease.array() for lease in leases]
        outcome = jax.block_until_ready(kernel.compiled(positions, incoming(), *arrays))
        if self.nest.has_effects:
            jax.effects_barrier()
        del arrays
        for lease in leases:  # only now may their buffers be filled again
            lease.release()
        return outcome

    def _deliver(self, port: Port, at: Position, array: jax.Array) -> None:
        if port.array in self.sinks:
            loading.write(self.sinks[port.array], port.locate(at, self.scalars)[0], to_host(array))
        else:
            self.results[port.array] = array

    def _absorb_tile(self, indices: Index, states: list[State]) -> None:
        for loops, members in self.nest.groups.items():
            first = 0
            for loop in loops:
                first = first * self.nest.counts[loop] + indices[loop]
            others = tuple(0 if loop in loops else index for loop, index in enumerate(indices))
            self.absorb(Partial(loops, others, first, 1, [states[i] for i in members]))

    def absorb(self, partial: Partial) -> None:
        """Add the next part of a total.

        Only siblings in the binary tree of the tiles' numbers are merged, so the bits do not depend on
        how the tiles were shared out, or on where a run was interrupted.
        """
        loops, indices = key = partial.loops, partial.indices
        stack, total = self._pending[key], math.prod(self.nest.counts[loop] for loop in loops)
        with jax.enable_x64(self.kernels.is_wide):
            while stack:
                lower = stack[-1]
                are_siblings = lower.first % (2 * lower.count) == 0 and lower.count >= partial.count
                is_last = partial.first + partial.count == total
                if not are_siblings or (lower.count > partial.count and not is_last):
                    break
                states = jax.block_until_ready(self.kernels.merge(loops, stack.pop().states, partial.states))
                partial = Partial(loops, indices, lower.first, lower.count + partial.count, states)
            stack.append(partial)
            if partial.count == total:
                del self._pending[key]
                at = self.nest.position_at(indices)
                for member, state in zip(self.nest.groups[loops], partial.states):
                    for i, port in self.nest.totals[member]:
                        array = state[i] if state[i].dtype == port.dtype else state[i].astype(port.dtype)
                        self._deliver(port, at, array)
