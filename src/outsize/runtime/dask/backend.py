"""The client's side: the large steps become Dask tasks, and the small ones run here."""

import contextlib
import functools
import itertools
import math
import pickle
import uuid
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np

from outsize import meter
from outsize.errors import OutsizeError, format_bytes
from outsize.external.base import ExternalOp, Stage
from outsize.ir.graph import Value
from outsize.planner.locations import Medium
from outsize.planner.plan import ExternalStep, Pass, Plan
from outsize.runtime import arrays
from outsize.runtime.arrays import ScratchFiles, Stored, as_source
from outsize.runtime.backend import Hooks, ThreadBackend
from outsize.runtime.dask import splitting, tasks
from outsize.runtime.dask.export import ExportedKernels, exported_kernels
from outsize.runtime.dask.payloads import payload_of
from outsize.runtime.dask.tasks import BufferedSink, TaskId, TaskResult, TaskSpec
from outsize.runtime.dask.workers import Workers, platform_of
from outsize.runtime.grid import grid_of
from outsize.runtime.state import StageState, TileState
from outsize.storage import MemorySource, Sink, Source

if TYPE_CHECKING:
    from distributed import Future

_POLL = 0.5  # seconds between two looks at the workers' progress
_SHARE_FILES = "Use a file system that all workers mount at the same path, or an object store."
_SHARE_SCRATCH = "Intermediates go there, so give oz.set_memory_budget a scratch_dir that all workers share."


class _Sent(NamedTuple):
    future: "Future"
    nbytes: float  # that workers hold for it
    copy: Source | None  # in scratch, of an array that only the client could read
    watch: weakref.ref[Any]  # forgets all this when the array goes


class DaskBackend:
    """Runs one call. The workers hold the state of a pass or a stage, so neither has save points inside."""

    def __init__(self, workers: Workers, shows_progress: bool) -> None:
        self._shows_progress = shows_progress
        self._workers, self._client, self._local = workers, workers.client, ThreadBackend()
        self._sent: dict[int, _Sent] = {}  # by the identity of an array, while it lives
        self._kernels: dict[object, Future] = {}
        self._flying: list[Future] = []

    def described(self, plan: Plan) -> Plan:
        placed = splitting.with_places(plan, self._workers.threads, splitting.small_bytes(plan))
        return replace(placed, workers=len(self._workers.known), threads=self._workers.threads)

    def begin(
        self,
        plan: Plan,
        inputs: Sequence[Stored],
        sinks: Sequence[Sink],
        scratch: ScratchFiles,
        folder: Path | None,
    ) -> None:
        self._local.begin(plan, inputs, sinks, scratch, folder)
        self._scratch, self._buffer, self._small = scratch, plan.machine.buffer, splitting.small_bytes(plan)
        self._task_id = TaskId(
            uuid.uuid4().hex, 0, plan.budget, self._workers.most_threads, plan.request_bytes
        )
        self._remote = {step for step in plan.all_steps() if splitting.is_remote(step, self._small)}
        for step in plan.all_steps():
            if isinstance(step, Pass) and step not in self._remote and step.touched > self._small:
                warnings.warn(
                    f"The pass at {step.source} has a callback, so it runs on the client, which reads "
                    f"{format_bytes(step.bytes_read)} for it. Apply callbacks to small results instead.",
                    stacklevel=2,
                )
        if self._remote:
            self._check_workers(plan, inputs, sinks, folder)

    def close(self) -> None:
        self._sent.clear()
        self._kernels.clear()

    def _check_workers(
        self, plan: Plan, inputs: Sequence[Stored], sinks: Sequence[Sink], folder: Path | None
    ) -> None:
        """Report what would fail later, before any work is done."""
        plans = [plan, *(inner for step in plan.all_steps() for inner in step.subplans)]
        payloads = [payload_of(array) for array in inputs]
        files = [array for array, p in zip(inputs, payloads) if _is_file(array) and p.nbytes <= self._small]
        shared = [*files, *(sink for sink in sinks if sink.shared)]
        paths = {path: _SHARE_FILES for path in payload_of([*shared, folder]).paths if path.exists()}
        media = [
            self.medium(v, inner.locations[v].medium)
            for inner in plans
            for step in inner.steps
            for v in step.outputs
        ]
        copied = [
            *(payload.nbytes for payload in payloads),
            *(value.nbytes for inner in plans for value in inner.graph.constants),
            *(_nbytes(sink) for sink in sinks if not sink.shared),
        ]
        if Medium.DISK in media or plan.scratch_bytes or max(copied, default=0) > self._small:
            probe = self._scratch.create(Value([1], np.dtype(np.uint8)))  # its folder exists while it does
            paths[probe.file.path.parent] = _SHARE_SCRATCH
        software = self._workers.check(files, paths)
        self._platform = platform_of(software)
        kernels = [exported_kernels(step, self._platform) for step in self._remote if isinstance(step, Pass)]
        self._workers.check_kernels(
            software, list({k.key: k for k in kernels if isinstance(k, ExportedKernels)}.values())
        )

    def medium(self, value: Value, planned: Medium) -> Medium:
        return Medium.DISK if planned is Medium.MEMORY and value.nbytes > self._small else planned

    def operation(self, step: ExternalStep) -> ExternalOp:
        return step.op.divided() if step in self._remote else step.op

    def run_tiles(
        self,
        step: Pass,
        operands: Sequence[Stored],
        sinks: Mapping[int, Sink],
        state: TileState,
        hooks: Hooks,
    ) -> None:
        if step not in self._remote:
            return self._local.run_tiles(step, operands, sinks, state, hooks)
        grid, exported = grid_of(step), exported_kernels(step, self._platform)
        key = exported.key if isinstance(exported, ExportedKernels) else exported
        if key not in self._kernels:
            self._kernels[key] = self._send(exported)

        def submit(spec: "Future", sources: list["Future"]) -> "Future":
            shared, slots = (spec, self._send(grid), self._kernels[key]), self._workers.slots()
            # Left alone, Dask would queue them all where the kernels first landed. It may still move them.
            level = [
                self._submit(tasks.run_tiles, *shared, tiles, *sources, workers=slot)
                for tiles, slot in zip(
                    splitting.tile_ranges(step, len(slots) or 1), itertools.cycle(slots or [None])
                )
            ]
            scalars = [sources[i] for i in grid.scalars]
            ways = 2 if grid.groups else len(level)
            while len(level) > 1:
                groups = [level[i : i + ways] for i in range(0, len(level), ways)]
                level = [
                    self._submit(tasks.combine, *shared, scalars, *parts, priority=1)
                    if len(parts) > 1
                    else parts[0]
                    for parts in groups
                ]
            return level[0]

        result = self._dispatch(
            operands, sinks, submit, lambda tiles: hooks.advance(tiles / grid.total), grid.total
        )
        state.results = {i: packed.unpack() for i, packed in result.results.items()}

    def run_tasks(
        self,
        step: ExternalStep,
        stage: Stage,
        sources: Sequence[Stored],
        sinks: Sequence[Sink],
        state: StageState,
        hooks: Hooks,
    ) -> None:
        if step not in self._remote:
            return self._local.run_tasks(step, stage, sources, sinks, state, hooks)
        if state.task < stage.tasks:
            self._run_stage(
                stage,
                sources,
                sinks,
                lambda nbytes: hooks.advance(nbytes / max(step.bytes_written, nbytes, 1)),
            )
            state.task = stage.tasks
            hooks.save_point()

    def copy(self, array: Stored, sink: Sink, start: Sequence[int] | None = None) -> None:
        is_for_workers = self._remote and sink.shared and array.nbytes > self._small
        if not is_for_workers or payload_of(array).nbytes > self._small:
            return self._local.copy(array, sink, start)
        self._run_stage(
            Stage(functools.partial(_copy, self._buffer, start), 1, (), ()), [array], [sink], lambda _: None
        )

    def _run_stage(
        self, stage: Stage, operands: Sequence[Stored], sinks: Sequence[Sink], advance: Callable[[int], None]
    ) -> None:
        def submit(spec: "Future", sources: list["Future"]) -> "Future":
            run, slots = self._send(stage.run), self._workers.slots()
            parts = [
                self._submit(tasks.run_tasks, spec, run, numbers, *sources, workers=slot)
                for numbers, slot in zip(
                    splitting.task_ranges(stage, len(slots) or 1), itertools.cycle(slots or [None])
                )
            ]
            return parts[0] if len(parts) == 1 else self._submit(tasks.gather, *parts)

        self._dispatch(operands, dict(enumerate(sinks)), submit, advance, 0)

    def _dispatch(
        self,
        operands: Sequence[Stored],
        sinks: Mapping[int, Sink],
        submit: Callable[["Future", list["Future"]], "Future"],
        advance: Callable[[int], None],
        amount: int,
    ) -> TaskResult:
        """Run the tasks that ``submit`` makes, and fill the sinks that they could not.

        ``advance`` hears of the work that the workers have done, which comes to at least ``amount``.
        """
        self._task_id = self._task_id._replace(step=self._task_id.step + 1)
        stand_ins = {i: self._reachable(sink) for i, sink in sinks.items()}
        try:
            last = submit(self._send(TaskSpec(self._task_id, stand_ins)), self._sources(operands))
            self._flying = [last]  # so that Dask drops each partial result once it is combined
            result = self._await(last, advance, amount)
        except BaseException:
            self._stop()
            raise
        finally:
            while self._flying:  # a wait that timed out would hold them until the next garbage collection
                self._flying.pop().release()
        meter.count(**result.counts)
        for i, start, block in result.blocks:
            sinks[i].write(start, block)
        for i, stand_in in stand_ins.items():
            if stand_in is not sinks[i] and isinstance(stand_in, Source):
                arrays.copy(stand_in, sinks[i], self._buffer)
        return result

    def _reachable(self, sink: Sink) -> Sink:
        if sink.shared:
            return sink
        return BufferedSink(sink) if _nbytes(sink) <= self._small else self._scratch.create(sink)

    def _sources(self, operands: Sequence[Stored]) -> list["Future"]:
        """A future for each operand. What earlier steps sent stays on the workers while it is little."""
        owners = [operand.array if isinstance(operand, MemorySource) else operand for operand in operands]
        if sum(sent.nbytes for sent in list(self._sent.values())) > 2 * self._small:
            for key in self._sent.keys() - set(map(id, owners)):
                if (sent := self._sent.get(key)) and sent.nbytes:
                    self._sent.pop(key, None)
        for operand, owner in zip(operands, owners):
            if id(owner) not in self._sent:
                source, copy = as_source(operand), None
                nbytes = payload_of(source).nbytes
                if nbytes > self._small:
                    nbytes, copy = 0, self._scratch.create(source)
                    arrays.copy(source, copy, self._buffer)
                watch = weakref.ref(owner, functools.partial(self._sent.pop, id(owner)))
                self._sent[id(owner)] = _Sent(self._send(copy or source), nbytes, copy, watch)
        return [self._sent[id(owner)].future for owner in owners]

    def _send(self, value: object) -> "Future":
        """Unlike scattered data, the result of a task can be made again when its worker dies."""
        import cloudpickle

        return self._client.submit(pickle.loads, cloudpickle.dumps(value), key=_key("send"))

    def _submit(self, task: Callable[..., TaskResult], *arguments: object, **options: object) -> "Future":
        options["allow_other_workers"] = options.get("workers") is not None
        self._flying.append(self._client.submit(task, *arguments, key=_key(task.__name__), **options))
        return self._flying[-1]

    def _await(self, future: "Future", advance: Callable[[int], None], amount: int) -> TaskResult:
        from distributed import KilledWorker

        done: dict[str, int] = {}
        shown = 0
        while not future.done():
            with contextlib.suppress(TimeoutError, CancelledError):
                future.exception(_POLL)  # `distributed.wait` would need the default client
            if self._shows_progress and not future.done():
                answers = self._workers.ask(tasks.work_done, self._task_id)
                done |= {address: count for address, count in answers.items() if isinstance(count, int)}
                advance(sum(done.values()) - shown)
                shown = sum(done.values())
        try:
            result = future.result()
        except KilledWorker as error:
            raise OutsizeError(
                f"{error.allowed_failures + 1} workers died in turn under one task, the last at "
                f"{error.last_worker.address}. If they ran out of memory, lower the budget; their logs tell."
            ) from error
        except CancelledError as error:
            raise OutsizeError(
                "Dask cancelled the tasks, as it does when the cluster is closed, restarted or out of reach. "
                "Connect to a running cluster and call again."
            ) from error
        advance(max(amount - shown, 0))
        return result

    def _stop(self) -> None:
        """Wait for the tasks to end, so that none writes to what is about to be removed."""
        with contextlib.suppress(Exception):  # what stopped the run says more
            self._client.cancel(self._flying)
            self._client.run(tasks.stop, self._task_id, on_error="ignore")


def _is_file(array: Stored) -> TypeGuard[Source]:
    return isinstance(array, Source) and not isinstance(array, MemorySource)


def _key(name: str) -> str:
    return f"outsize_{name}-{uuid.uuid4().hex}"


def _nbytes(sink: Sink) -> int:
    return math.prod(sink.shape) * sink.dtype.itemsize


def _copy(
    nbytes: int, start: Sequence[int] | None, task: int, sources: Sequence[Source], sinks: Sequence[Sink]
) -> None:
    arrays.copy(sources[0], sinks[0], nbytes, start)
