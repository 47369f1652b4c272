"""Running the steps of a plan in order."""

import contextlib
import traceback
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from outsize.planning.places import Space
from outsize.planning.plan import Branch, Loop, Pass, Plan, Step
from outsize.program.graph import Value
from outsize.running import arrays, loops, routines
from outsize.running.arrays import Stored, as_source, host_dtype
from outsize.running.kernels import kernels_of
from outsize.running.memory import Trimmer
from outsize.running.nests import nest_of
from outsize.running.progress import Progress
from outsize.running.sweeps import Sweep
from outsize.storage import MemorySink, MemorySource, Scratch, ScratchArray, Sink, Source, views
from outsize.tiling import stored


def as_stored(array: Any, dtype: Any, name: str = "An argument") -> Stored:
    """Any array as a value of a run."""
    if isinstance(array, Source | jax.Array):
        return array
    return MemorySource(array if isinstance(array, np.ndarray) else np.asarray(array, dtype), name)


class Runner:
    """One call of a plan, in this process. Subclasses save its state, or send its steps elsewhere."""

    folder: Path | None = None  # where `file` puts arrays, if not in scratch

    def __init__(self, plan: Plan, scratch: Scratch, progress: bool | None) -> None:
        self.plan, self._scratch = plan, scratch
        self.progress, self.trim = Progress(plan, progress), Trimmer(plan.budget)
        self._files: weakref.WeakSet[ScratchArray] = weakref.WeakSet()

    def __call__(self, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Stored | None]:
        """The results; None for those that went to ``sinks``, which are by position."""
        try:
            return self._unshared(self.call(inputs, sinks), inputs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            for array in list(self._files):  # whoever holds the exception would keep them
                with contextlib.suppress(OSError):
                    array.file.path.unlink()
            raise
        finally:
            self.progress.close()

    def call(self, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Stored | None]:
        self._scratch.require(self.disk_bytes)
        return self.run(self.plan, inputs, sinks)

    @property
    def disk_bytes(self) -> int:
        """The most that intermediates and results hold on disk, those with sinks aside."""
        plan = self.plan
        on_disk = [value for value in plan.graph.outputs if plan.places[value].space is Space.DISK]
        return plan.scratch_bytes + sum(value.nbytes for value in on_disk)

    def _unshared(self, results: list[Stored | None], inputs: Sequence[Stored]) -> list[Stored | None]:
        """A loop or a branch may hand back its operand, or one array twice."""
        seen = {id(array) for array in inputs}
        for i, (result, value) in enumerate(zip(results, self.plan.graph.outputs)):
            space = self.plan.places[value].space
            is_shared = id(result) in seen or (space is Space.DISK and not isinstance(result, ScratchArray))
            seen.add(id(result))
            if (
                result is not None
                and is_shared
                and not (space is Space.MEMORY and isinstance(result, jax.Array))
            ):
                results[i] = self.copied(result, value, space)
        return results

    def scratch(self, shape: Sequence[int], dtype: Any) -> ScratchArray:
        array = self._scratch.create(shape, host_dtype(dtype))
        self._files.add(array)
        return array

    def space(self, plan: Plan, value: Value) -> Space:
        """Where a step puts one of its results."""
        return plan.places[value].space

    def sink(self, value: Value, space: Space) -> Sink:
        if space is Space.MEMORY:
            return MemorySink(value.shape, host_dtype(value.dtype))
        return self.file(value)

    def file(self, value: Value) -> Sink:
        return self.scratch(value.shape, value.dtype)

    @staticmethod
    def written(sink: Any) -> Any:
        """What reads a sink of ours."""
        return MemorySource(sink.array, "An intermediate") if isinstance(sink, MemorySink) else sink

    def copy(self, array: Stored, sink: Sink, start: Sequence[int] | None = None) -> None:
        arrays.copy(array, sink, self.plan.budget // 16, start)

    def copied(self, array: Stored, value: Value, space: Space) -> Any:
        sink = self.sink(value, space)
        self.copy(array, sink)
        return self.written(sink)

    def run(self, plan: Plan, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Any]:
        graph = plan.graph
        values: dict[Value, Stored] = dict(zip(graph.inputs, inputs, strict=True))
        values.update(
            (value, as_stored(array, value.dtype, "A constant")) for value, array in graph.constants.items()
        )
        given = {graph.outputs[i]: sink for i, sink in sinks.items()}
        self.perform_all(plan, values, given)
        return [None if value in given else values[value] for value in graph.outputs]

    def perform_all(self, plan: Plan, values: dict[Value, Stored], given: Mapping[Value, Sink]) -> None:
        for step in plan.steps:
            self.perform(plan, step, values, given)

    def perform(
        self, plan: Plan, step: Step, values: dict[Value, Stored], given: Mapping[Value, Sink]
    ) -> None:
        """Run one step, adding its results to ``values`` and dropping what it was the last to need."""
        self.progress.enter(step)
        operands = [values[v] if v.literal is None else as_stored(v.literal, v.dtype) for v in step.inputs]
        sources = [operand for operand in operands if isinstance(operand, Source)]
        for source in sources:
            source.check()
        spaces = [self.space(plan, value) for value in step.outputs]
        if isinstance(step, Pass):
            results = self._pass(step, operands, spaces, given)
        elif isinstance(step, Loop):
            results = loops.iterate(self, step, operands, spaces)
        elif isinstance(step, Branch):
            results = self.run(step.branches[arrays.scalar(operands[0])], operands[1:], {})
        elif step.nodes[0].primitive in stored.VIEWS:
            results = [self.view(step, operands)]
        else:
            sinks = [self.sink(value, space) for value, space in zip(step.outputs, spaces)]
            self.routine(step, operands, sinks)
            results = [self.written(sink) for sink in sinks]
        for source in sources:  # a change during the step would have mixed old and new contents
            source.check()
        values.update(zip(step.outputs, results, strict=True))
        for value in step.frees:
            values.pop(value, None)
        self.trim()

    def _pass(
        self, step: Pass, operands: list[Stored], spaces: list[Space], given: Mapping[Value, Sink]
    ) -> list[Any]:
        tiled = {piece.value for piece in step.body.results if piece.loops}
        sinks = {
            i: given.get(value) or self.sink(value, space)
            for i, (value, space) in enumerate(zip(step.outputs, spaces))
            if value in tiled or space is not Space.MEMORY
        }
        results = self.sweep(step, operands, sinks)
        return [self.written(sinks[i]) if i in sinks else results[i] for i in range(len(step.outputs))]

    def sweep(self, step: Pass, operands: Sequence[Stored], sinks: Mapping[int, Sink]) -> Mapping[int, Any]:
        """Run a pass, and return the results that have no sink."""
        sweep = Sweep(nest_of(step), kernels_of(step), operands, sinks)
        self.run_tiles(step, sweep)
        return sweep.results

    def run_tiles(self, step: Pass, sweep: Sweep) -> None:
        total = sweep.nest.total
        sweep.run(range(total), step.tiles.workers, lambda number: self.tick(step, 1 / total))

    def tick(self, step: Step, share: float) -> None:
        self.progress.advance(step, share)
        self.trim()

    def view(self, step: Step, operands: Sequence[Stored]) -> Source:
        (node,), sources = step.nodes, [as_source(operand) for operand in operands]
        if node.primitive is stored.reshaped_p:
            return views.reshaped(sources[0], node.params["shape"])
        return views.Concatenation(sources, node.params["axis"], host_dtype(node.outputs[0].dtype))

    def routine(self, step: Step, operands: Sequence[Stored], sinks: Sequence[Sink]) -> None:
        def on_write(nbytes: int) -> None:
            self.progress.advance(step, nbytes / max(step.bytes_written, nbytes, 1))

        sources = [as_source(operand) for operand in operands]
        routines.perform(routines.job_of(step), sources, sinks, self.scratch, on_write)
