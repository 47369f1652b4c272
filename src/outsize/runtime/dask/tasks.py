"""What workers run. Each task may be run again, and then writes the same bytes to the same places."""

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import jax
import numpy as np

from outsize import meter
from outsize.caching import Recent
from outsize.ir.graph import DType
from outsize.runtime.arrays import to_device, to_host
from outsize.runtime.backend import WatchedSink
from outsize.runtime.dask.export import ExportedKernels, receive
from outsize.runtime.grid import TileGrid
from outsize.runtime.kernels.base import KernelSet
from outsize.runtime.state import PartialResult, TileState
from outsize.runtime.tile_loop import TileLoop
from outsize.storage import Layout, Sink, Source
from outsize.storage.remote import requests
from outsize.system.resources import Trimmer

_REMEMBERED_CALLS = 256


class TaskId(NamedTuple):
    """The call and the step that a task belongs to."""

    call: str
    step: int
    budget: int  # for each thread
    threads: int  # how many of a worker's threads have such a budget
    request_bytes: int  # the part of it that is for requests to remote arrays


class BufferedSink(Sink):
    """Stands for a small sink that only the client can write. Its blocks go back with the task's result."""

    def __init__(self, like: Sink) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.layout = Layout(tuple(range(len(like.shape))))
        self.blocks: list[tuple[Sequence[int], np.ndarray]] = []

    def write(self, start: Sequence[int], block: np.ndarray) -> None:
        self.blocks.append((start, np.array(block)))

    def sync(self) -> None:
        """Its blocks are written by the client."""


@dataclass
class TaskSpec:
    """What all tasks of a step share, besides its operands and kernels."""

    task_id: TaskId
    sinks: dict[int, Sink]


@dataclass
class Packed:
    """A JAX array between processes, where unpickling would narrow a 64-bit one."""

    array: np.ndarray
    dtype: DType

    @classmethod
    def of(cls, array: jax.Array) -> "Packed":
        return cls(to_host(array), array.dtype)

    def unpack(self) -> jax.Array:
        with jax.enable_x64(True):
            return to_device(self.array, self.dtype)


@dataclass
class TaskResult:
    partials: list[PartialResult] = field(default_factory=list)  # with packed states
    results: dict[int, Packed] = field(default_factory=dict)
    blocks: list[tuple[int, Sequence[int], np.ndarray]] = field(
        default_factory=list
    )  # a result, a start, a block
    counts: Counter[str] = field(default_factory=Counter)  # for `profile`

    def __sizeof__(self) -> int:
        """Dask places tasks, and spills results, by their sizes."""
        packed = jax.tree.leaves([[partial.states for partial in self.partials], self.results])
        return sum(part.array.nbytes for part in packed) + sum(block.nbytes for _, _, block in self.blocks)


class _Session:
    """What this worker knows of one call."""

    def __init__(self, task_id: TaskId) -> None:
        self.slots = threading.Semaphore(task_id.threads)  # a worker that joined later may have more threads
        self.trim = Trimmer(task_id.budget * task_id.threads)
        self.step, self.done, self.running, self.is_stopped = -1, 0, 0, False


_calls: Recent[_Session] = Recent(_REMEMBERED_CALLS)
_lock = threading.Lock()


def _session_of(task_id: TaskId) -> _Session:
    return _calls.get(task_id.call, lambda: _Session(task_id))


def work_done(task_id: TaskId) -> int:
    """The tiles, or an external operation's bytes, that this worker has finished of a step."""
    call = _session_of(task_id)
    return call.done if call.step == task_id.step else 0


async def stop(task_id: TaskId) -> None:
    """Return once no task of the call runs here, nor ever will. Dask cannot interrupt a running task."""
    call = _session_of(task_id)
    with _lock:
        call.is_stopped = True
    while call.running:
        await asyncio.sleep(0.01)


class _Task:
    def __init__(self, spec: TaskSpec, counts: Counter[str]) -> None:
        from distributed import get_worker

        self.counts = counts
        self.call, self.step, worker = _session_of(spec.task_id), spec.task_id.step, get_worker()
        self.state = worker.state.tasks[worker.get_current_task()]
        self.sinks = {
            i: BufferedSink(sink) if isinstance(sink, BufferedSink) else sink
            for i, sink in spec.sinks.items()
        }

    def advance(self, amount: int) -> None:
        call = self.call
        with _lock:
            if call.is_stopped or self.state.state == "cancelled":  # as when the client has died
                raise CancelledError
            call.step, call.done = self.step, amount + call.done * (call.step == self.step)
        call.trim()

    def result(self, state: TileState, parts: Sequence[TaskResult] = ()) -> TaskResult:
        made = gather(*parts)
        made.partials = [
            p._replace(states=jax.tree.map(Packed.of, p.states)) for ps in state.partials.values() for p in ps
        ]
        made.results |= {i: Packed.of(array) for i, array in state.results.items()}
        made.counts += self.counts
        for i, sink in self.sinks.items():
            if isinstance(sink, BufferedSink):
                made.blocks += [(i, start, block) for start, block in sink.blocks]
        return made


@contextlib.contextmanager
def _task(spec: TaskSpec, operands: Sequence[Source]) -> Iterator[_Task]:
    with (
        meter.metering() as counts,
        (task := _Task(spec, counts)).call.slots,
        requests.holding(spec.task_id.request_bytes),
    ):
        with _lock:
            task.call.running += 1
        try:
            task.advance(0)
            for operand in operands:  # a store that this worker cannot see would read as fill values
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


def run_tiles(
    spec: TaskSpec, grid: TileGrid, kernels: ExportedKernels | KernelSet, tiles: range, *operands: Source
) -> TaskResult:
    with _task(spec, operands) as task:
        state = TileState(tiles.start)
        TileLoop(grid, receive(kernels), operands, task.sinks, state).run(
            tiles.stop, 1, lambda: task.advance(1)
        )
        return task.result(state)


def combine(
    spec: TaskSpec,
    grid: TileGrid,
    kernels: ExportedKernels | KernelSet,
    scalars: list[Source],
    *parts: TaskResult,
) -> TaskResult:
    """Join the results of consecutive ranges of tiles, and write the accumulators that this completes."""
    with _task(spec, ()) as task:
        operands = cast(
            list[Source], dict(zip(grid.scalars, scalars))
        )  # with no tile to run, it reads no others
        loop = TileLoop(grid, receive(kernels), operands, task.sinks, TileState())
        for partial in (partial for part in parts for partial in part.partials):
            loop.absorb(partial._replace(states=jax.tree.map(Packed.unpack, partial.states)))
        return task.result(loop.state, parts)


def run_tasks(
    spec: TaskSpec,
    run: Callable[[int, Sequence[Source], Sequence[Sink]], None],
    numbers: range,
    *sources: Source,
) -> TaskResult:
    with _task(spec, sources) as task:
        for number in numbers:
            run(number, sources, [WatchedSink(sink, task.advance) for sink in task.sinks.values()])
        return task.result(TileState())


def gather(*parts: TaskResult) -> TaskResult:
    """Join results that have nothing to combine."""
    made = TaskResult()
    for part in parts:
        made.results |= part.results
        made.blocks += part.blocks
        made.counts += part.counts
    return made
