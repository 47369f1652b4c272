"""A runner whose large steps are Dask tasks. Only small arrays and descriptions pass through the client."""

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
from typing import Any, NamedTuple

import numpy as np

from outsize.errors import OutsizeError, format_bytes
from outsize.planning.places import Space
from outsize.planning.plan import Pass, Plan, Step
from outsize.program.graph import Value
from outsize.running import arrays, routines
from outsize.running.arrays import Stored, as_source
from outsize.running.cluster import splitting, tasks
from outsize.running.cluster.parcels import manifest_of
from outsize.running.cluster.shipping import shipment_of
from outsize.running.cluster.tasks import Order, Outcome, Post, Ticket
from outsize.running.cluster.workers import Workers, platform_of
from outsize.running.nests import nest_of
from outsize.running.resuming.runner import ResumingRunner
from outsize.running.runner import Runner
from outsize.storage import MemorySource, Sink, Source

_POLL = 0.5  # seconds between two looks at the workers' progress
_SHARE_FILES = "Use a file system that all workers mount at the same path, or an object store."
_SHARE_SCRATCH = "Intermediates go there, so give oz.set_memory_budget a scratch_dir that all workers share."


class _Sent(NamedTuple):
    future: Any
    nbytes: float  # that workers hold for it
    copy: Source | None  # in scratch, of an array that only the client could read
    watch: weakref.ref[Any]  # forgets all this when the array goes


class ClusterRunner(Runner):
    def __init__(self, *arguments: Any, workers: Workers, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._workers, self._client = workers, workers.client
        self._ticket = Ticket(uuid.uuid4().hex, 0, self.plan.budget, workers.most_threads)
        self._small = splitting.small_bytes(self.plan)
        self._steps = list(splitting.steps_of(self.plan))
        self._remote = {step for step in self._steps if splitting.is_remote(step, self._small)}
        self._sent: dict[int, _Sent] = {}  # by the identity of an array, while it lives
        self._kernels: dict[str, Any] = {}
        self._flying: list[Any] = []
        self._platform = ""

    def __call__(self, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Stored | None]:
        try:
            return super().__call__(inputs, sinks)
        finally:
            self._sent.clear()
            self._kernels.clear()

    def call(self, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Stored | None]:
        for step in self._steps:
            if isinstance(step, Pass) and step not in self._remote and step.touched > self._small:
                warnings.warn(
                    f"The pass at {step.source} has a callback, so it runs on the client, which reads "
                    f"{format_bytes(step.bytes_read)} for it. Apply callbacks to small results instead.",
                    stacklevel=2,
                )
        if self._remote:
            self._check_workers(inputs, list(sinks.values()))
        return super().call(inputs, sinks)

    def _check_workers(self, inputs: Sequence[Stored], sinks: list[Sink]) -> None:
        """Report what would fail later, before any work is done."""
        plans = [self.plan, *(inner for step in self._steps for inner in step.subplans)]
        manifests = [manifest_of(array) for array in inputs]
        files = [array for array, m in zip(inputs, manifests) if _is_file(array) and m.nbytes <= self._small]
        shared = [*files, *(sink for sink in sinks if sink.shared)]
        paths = {path: _SHARE_FILES for path in manifest_of([*shared, self.folder]).paths if path.exists()}
        spaces = [self.space(plan, v) for plan in plans for step in plan.steps for v in step.outputs]
        copied = [
            *(manifest.nbytes for manifest in manifests),
            *(value.nbytes for plan in plans for value in plan.graph.constants),
            *(_nbytes(sink) for sink in sinks if not sink.shared),
        ]
        if Space.DISK in spaces or max(copied, default=0) > self._small:
            probe = self.scratch([1], np.dtype(np.uint8))  # its folder exists while it does
            paths[probe.file.path.parent] = _SHARE_SCRATCH
        software = self._workers.check(files, paths)
        self._platform = platform_of(software)
        shipments = [shipment_of(step, self._platform) for step in self._remote if isinstance(step, Pass)]
        self._workers.check_kernels(software, list({s.key: s for s in shipments}.values()))

    def space(self, plan: Plan, value: Value) -> Space:
        space = super().space(plan, value)
        return Space.DISK if space is Space.MEMORY and value.nbytes > self._small else space

    def sweep(self, step: Pass, operands: Sequence[Stored], sinks: Mapping[int, Sink]) -> Mapping[int, Any]:
        if step not in self._remote:
            return super().sweep(step, operands, sinks)
        nest, shipment = nest_of(step), shipment_of(step, self._platform)
        if shipment.key not in self._kernels:
            self._kernels[shipment.key] = self._send(shipment)
        kernels = self._kernels[shipment.key]

        def submit(order: Any, sources: list[Any]) -> Any:
            slots = self._workers.slots()
            ranges = splitting.tile_ranges(step, len(slots) or 1)
            # Left alone, Dask would queue them all where the kernels first landed. It may still move them.
            level = [
                self._submit(tasks.run_tiles, order, kernels, r.start, r.stop, *sources, workers=slot)
                for r, slot in zip(ranges, itertools.cycle(slots or [None]))
            ]
            scalars = [sources[i] for i in nest.scalars]
            ways = 2 if nest.groups else len(level)
            while len(level) > 1:
                groups = [level[i : i + ways] for i in range(0, len(level), ways)]
                level = [
                    self._submit(tasks.combine, order, kernels, scalars, *parts, priority=1)
                    if len(parts) > 1
                    else parts[0]
                    for parts in groups
                ]
            return level[0]

        outcome = self._dispatch(nest, operands, sinks, submit, step, nest.total)
        return {i: packed.unpack() for i, packed in outcome.results.items()}

    def routine(self, step: Step, operands: Sequence[Stored], sinks: Sequence[Sink]) -> None:
        if step not in self._remote:
            return super().routine(step, operands, sinks)
        self._on_one_worker(routines.job_of(step), operands, sinks, step)

    def copy(self, array: Stored, sink: Sink, start: Sequence[int] | None = None) -> None:
        is_for_workers = self._remote and sink.shared and array.nbytes > self._small
        if not is_for_workers or manifest_of(array).nbytes > self._small:
            return super().copy(array, sink, start)
        self._on_one_worker(routines.copying(self.plan.budget // 16, start), [array], [sink], None)

    def _on_one_worker(
        self, job: routines.Job, operands: Sequence[Stored], sinks: Sequence[Sink], step: Step | None
    ) -> None:
        def submit(order: Any, sources: list[Any]) -> Any:
            return self._submit(tasks.run_routine, order, self._scratch.directory, *sources)

        self._dispatch(job, operands, dict(enumerate(sinks)), submit, step, step.bytes_written if step else 0)

    def _dispatch(
        self,
        work: Any,
        operands: Sequence[Stored],
        sinks: Mapping[int, Sink],
        submit: Callable[[Any, list[Any]], Any],
        step: Step | None,
        amount: int,
    ) -> Outcome:
        """Run the tasks that ``submit`` makes, and fill the sinks that they could not."""
        self._ticket = self._ticket._replace(step=self._ticket.step + 1)
        stand_ins = {i: self._reachable(sink) for i, sink in sinks.items()}
        try:
            last = submit(self._send(Order(self._ticket, stand_ins, work)), self._sources(operands))
            self._flying = [last]  # so that Dask drops each partial result once it is combined
            outcome = self._await(last, step, amount)
        except BaseException:
            self._stop()
            raise
        finally:
            while self._flying:  # a wait that timed out would hold them until the next garbage collection
                self._flying.pop().release()
        for i, start, block in outcome.blocks:
            sinks[i].write(start, block)
        for i, stand_in in stand_ins.items():
            if stand_in is not sinks[i] and isinstance(stand_in, Source):
                arrays.copy(stand_in, sinks[i], self.plan.budget // 16)
        return outcome

    def _reachable(self, sink: Sink) -> Sink:
        if sink.shared:
            return sink
        return Post(sink) if _nbytes(sink) <= self._small else self.scratch(sink.shape, sink.dtype)

    def _sources(self, operands: Sequence[Stored]) -> list[Any]:
        """A future for each operand. What earlier steps sent stays on the workers while it is little."""
        owners = [operand.array if isinstance(operand, MemorySource) else operand for operand in operands]
        if sum(sent.nbytes for sent in list(self._sent.values())) > 2 * self._small:
            for key in self._sent.keys() - set(map(id, owners)):
                if (sent := self._sent.get(key)) and sent.nbytes:
                    self._sent.pop(key, None)
        for operand, owner in zip(operands, owners):
            if id(owner) not in self._sent:
                source, copy = as_source(operand), None
                nbytes = manifest_of(source).nbytes
                if nbytes > self._small:
                    nbytes, copy = 0, self.scratch(source.shape, source.dtype)
                    arrays.copy(source, copy, self.plan.budget // 16)
                watch = weakref.ref(owner, functools.partial(self._sent.pop, id(owner)))
                self._sent[id(owner)] = _Sent(self._send(copy or source), nbytes, copy, watch)
        return [self._sent[id(owner)].future for owner in owners]

    def _send(self, value: Any) -> Any:
        """Unlike scattered data, the result of a task can be made again when its worker dies."""
        import cloudpickle

        return self._client.submit(pickle.loads, cloudpickle.dumps(value), key=_key("send"))

    def _submit(self, task: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        options["allow_other_workers"] = options.get("workers") is not None
        self._flying.append(self._client.submit(task, *arguments, key=_key(task.__name__), **options))
        return self._flying[-1]

    def _await(self, future: Any, step: Step | None, amount: int) -> Outcome:
        from distributed import KilledWorker

        done: dict[str, int] = {}
        shown = 0.0
        while not future.done():
            with contextlib.suppress(TimeoutError, CancelledError):
                future.exception(_POLL)  # `distributed.wait` would need the default client
            if step and amount and self.progress.is_on and not future.done():
                answers = self._workers.ask(tasks.work_done, self._ticket)
                done |= {address: count for address, count in answers.items() if isinstance(count, int)}
                share = min(sum(done.values()) / amount, 1)
                self.progress.advance(step, share - shown)
                shown = share
        try:
            outcome = future.result()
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
        if step:
            self.tick(step, 1 - shown)
        return outcome

    def _stop(self) -> None:
        """Wait for the tasks to end, so that none writes to what is about to be removed."""
        with contextlib.suppress(Exception):  # what stopped the run says more
            self._client.cancel(self._flying)
            self._client.run(tasks.stop, self._ticket, on_error="ignore")


def _is_file(array: Stored) -> bool:
    return isinstance(array, Source) and not isinstance(array, MemorySource)


def _key(name: str) -> str:
    return f"outsize_{name}-{uuid.uuid4().hex}"


def _nbytes(sink: Sink) -> int:
    return math.prod(sink.shape) * sink.dtype.itemsize


class ResumingClusterRunner(ClusterRunner, ResumingRunner):
    """It saves between steps, since the workers hold the state of a pass."""
