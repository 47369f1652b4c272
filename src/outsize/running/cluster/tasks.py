"""What workers run. Each task may be run again, and then writes the same bytes to the same places."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from outsize.running import routines
from outsize.running.arrays import host_dtype, to_device, to_host
from outsize.running.cluster.shipping import Shipment, receive
from outsize.running.memory import Trimmer
from outsize.running.nests import Nest
from outsize.running.recent import Recent
from outsize.running.sweeps import Partial, Sweep
from outsize.storage import Layout, Scratch, Sink, Source

_REMEMBERED_CALLS = 256


class Ticket(NamedTuple):
    """The call and the step that a task belongs to."""

    call: str
    step: int
    budget: int  # for each thread
    threads: int  # how many of a worker's threads have such a budget


class Post(Sink):
    """Stands for a small sink that only the client can write. Its blocks go back with the task's outcome."""

    def __init__(self, like: Sink) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.layout = Layout(tuple(range(len(like.shape))))
        self.blocks: list[tuple[Sequence[int], np.ndarray]] = []

    def write(self, start: Sequence[int], block: np.ndarray) -> None:
        self.blocks.append((start, np.array(block)))

    def sync(self) -> None:
        """Its blocks are written by the client."""


@dataclass
class Order:
    """What all tasks of a step share, besides its operands and kernels."""

    ticket: Ticket
    sinks: dict[int, Sink]
    work: Any  # a pass's `Nest`, or a routine's `Job`


@dataclass
class Packed:
    """A JAX array between processes, where unpickling would narrow a 64-bit one."""

    array: np.ndarray
    dtype: Any

    @classmethod
    def of(cls, array: jax.Array) -> "Packed":
        return cls(to_host(array), array.dtype)

    def unpack(self) -> jax.Array:
        with jax.enable_x64(True):
            return to_device(self.array, self.dtype)


@dataclass
class Outcome:
    partials: list[Partial]  # with packed states
    results: dict[int, Packed]
    blocks: list[tuple[int, Sequence[int], np.ndarray]]  # the result that each belongs to, and its start

    def __sizeof__(self) -> int:
        """Dask places tasks, and spills results, by their sizes."""
        packed = jax.tree.leaves([[partial.states for partial in self.partials], self.results])
        return sum(part.array.nbytes for part in packed) + sum(block.nbytes for _, _, block in self.blocks)


class _Call:
    """What this worker knows of one call."""

    def __init__(self, ticket: Ticket) -> None:
        self.slots = threading.Semaphore(ticket.threads)  # a worker that joined later may have more threads
        self.trim = Trimmer(ticket.budget * ticket.threads)
        self.step, self.done, self.running, self.is_stopped = -1, 0, 0, False


_calls: Recent[_Call] = Recent(_REMEMBERED_CALLS)
_lock = threading.Lock()


def _call_of(ticket: Ticket) -> _Call:
    return _calls.get(ticket.call, lambda: _Call(ticket))


def work_done(ticket: Ticket) -> int:
    """The tiles, or a routine's bytes, that this worker has finished of a step."""
    call = _call_of(ticket)
    return call.done if call.step == ticket.step else 0


async def stop(ticket: Ticket) -> None:
    """Return once no task of the call runs here, nor ever will. Dask cannot interrupt a running task."""
    call = _call_of(ticket)
    with _lock:
        call.is_stopped = True
    while call.running:
        await asyncio.sleep(0.01)


class _Task:
    def __init__(self, order: Order) -> None:
        from distributed import get_worker

        self.call, self.step, worker = _call_of(order.ticket), order.ticket.step, get_worker()
        self.state = worker.state.tasks[worker.get_current_task()]
        self.sinks = {i: Post(sink) if isinstance(sink, Post) else sink for i, sink in order.sinks.items()}

    def advance(self, amount: int) -> None:
        call = self.call
        with _lock:
            if call.is_stopped or self.state.state == "cancelled":  # as when the client has died
                raise CancelledError
            call.step, call.done = self.step, amount + call.done * (call.step == self.step)
        call.trim()

    def outcome(self, sweep: Sweep | None, parts: Sequence[Outcome] = ()) -> Outcome:
        made = Outcome([], {}, [])
        for part in parts:
            made.results |= part.results
            made.blocks += part.blocks
        if sweep:
            made.partials = [p._replace(states=jax.tree.map(Packed.of, p.states)) for p in sweep.partials]
            made.results |= {i: Packed.of(array) for i, array in sweep.results.items()}
        for i, sink in self.sinks.items():
            if isinstance(sink, Post):
                made.blocks += [(i, start, block) for start, block in sink.blocks]
        return made


@contextlib.contextmanager
def _task(order: Order, operands: Sequence[Any]) -> Iterator[_Task]:
    task = _Task(order)
    with task.call.slots:
        with _lock:
            task.call.running += 1
        try:
            task.advance(0)
            for operand in operands:  # a store that this worker cannot see would read as fill values
                if isinstance(operand, Source):
                    operand.check()
            yield task
            for sink in task.sinks.values():
                if (
                    sink.shape and not sink.layout.chunks
                ):  # the client's sync does not reach this host's cache
                    sink.sync()
        finally:
            with _lock:
                task.call.running -= 1


def run_tiles(order: Order, shipment: Shipment, first: int, end: int, *operands: Source) -> Outcome:
    with _task(order, operands) as task:
        nest: Nest = order.work
        sweep = Sweep(nest, receive(shipment), operands, task.sinks)
        sweep.run(range(first, end), 1, lambda number: task.advance(1))
        return task.outcome(sweep)


def combine(order: Order, shipment: Shipment, scalars: list[Source], *parts: Outcome) -> Outcome:
    """Join the outcomes of consecutive ranges of tiles, and write the totals that this completes."""
    with _task(order, ()) as task:
        operands: Any = dict(zip(order.work.scalars, scalars))  # with no tile to run, it reads no others
        sweep = Sweep(order.work, receive(shipment), operands, task.sinks)
        for partial in (partial for part in parts for partial in part.partials):
            sweep.absorb(partial._replace(states=jax.tree.map(Packed.unpack, partial.states)))
        return task.outcome(sweep, parts)


def run_routine(order: Order, folder: Path, *sources: Source) -> Outcome:
    with _task(order, sources) as task:
        scratch = Scratch(folder, allow_tmpfs=True)  # the client has vetted the folder

        def create(shape: Sequence[int], dtype: Any) -> Any:
            return scratch.create(shape, host_dtype(dtype))

        routines.perform(order.work, sources, list(task.sinks.values()), create, task.advance)
        return task.outcome(None)
