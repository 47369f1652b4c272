"""Running the steps of a plan in order."""

import contextlib
import traceback
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from outsize.planning.places import Space
from outsize.planning.plan import Branch, Loop, Pass, Plan, Step
from outsize.program.graph import Value
from outsize.running import arrays, loops
from outsize.running.arrays import Stored, as_source, host_dtype
from outsize.running.memory import Trimmer
from outsize.running.progress import Progress
from outsize.running.rows import Rows
from outsize.running.sorting import sort_rows
from outsize.running.sweeps import Sweep
from outsize.storage import MemorySink, MemorySource, Scratch, ScratchArray, Sink, Source, views
from outsize.tiling import stored


def as_stored(array: Any, dtype: Any, name: str = "An argument") -> Stored:
    """Any array as a value of a run."""
    if isinstance(array, Source | jax.Array):
        return array
    return MemorySource(array if isinstance(array, np.ndarray) else np.asarray(array, dtype), name)


class Runner:
    """One call of a plan."""

    def __init__(self, plan: Plan, scratch: Scratch, progress: bool | None) -> None:
        self.plan, self._scratch = plan, scratch
        self.progress, self.trim = Progress(plan, progress), Trimmer(plan.budget)
        self._files: weakref.WeakSet[ScratchArray] = weakref.WeakSet()

    def __call__(self, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Stored | None]:
        """The results; None for those that went to ``sinks``, which are by position."""
        plan = self.plan
        on_disk = [value for value in plan.graph.outputs if plan.places[value].space is Space.DISK]
        self._scratch.require(plan.scratch_bytes + sum(value.nbytes for value in on_disk))
        try:
            results = self.run(plan, inputs, sinks)
            return self._unshared(results, inputs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            for array in list(self._files):  # whoever holds the exception would keep them
                with contextlib.suppress(OSError):
                    array.file.path.unlink()
            raise
        finally:
            self.progress.close()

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

    def sink(self, value: Value, space: Space) -> Sink:
        if space is Space.MEMORY:
            return MemorySink(value.shape, host_dtype(value.dtype))
        return self.scratch(value.shape, value.dtype)

    @staticmethod
    def written(sink: Any) -> Any:
        """What reads a sink of ours."""
        return MemorySource(sink.array, "An intermediate") if isinstance(sink, MemorySink) else sink

    def copied(self, array: Stored, value: Value, space: Space) -> Any:
        sink = self.sink(value, space)
        arrays.copy(array, sink, self.plan.budget // 16)
        return self.written(sink)

    def run(self, plan: Plan, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Any]:
        graph = plan.graph
        values: dict[Value, Stored] = dict(zip(graph.inputs, inputs, strict=True))
        values.update(
            (value, as_stored(array, value.dtype, "A constant")) for value, array in graph.constants.items()
        )
        given = {graph.outputs[i]: sink for i, sink in sinks.items()}
        for step in plan.steps:
            self.perform(plan, step, values, given)
        return [None if value in given else values[value] for value in graph.outputs]

    def perform(
        self, plan: Plan, step: Step, values: dict[Value, Stored], given: Mapping[Value, Sink]
    ) -> None:
        """Run one step, adding its results to ``values`` and dropping what it was the last to need."""
        self.progress.enter(step)
        operands = [values[v] if v.literal is None else as_stored(v.literal, v.dtype) for v in step.inputs]
        sources = [operand for operand in operands if isinstance(operand, Source)]
        for source in sources:
            source.check()
        spaces = [plan.places[value].space for value in step.outputs]
        if isinstance(step, Pass):
            results = self._sweep(step, dict(zip(step.inputs, operands)), spaces, given)
        elif isinstance(step, Loop):
            results = loops.iterate(self, step, operands, spaces)
        elif isinstance(step, Branch):
            results = self.run(step.branches[arrays.scalar(operands[0])], operands[1:], {})
        else:
            results = self._routine(step, [as_source(operand) for operand in operands], spaces)
        for source in sources:  # a change during the step would have mixed old and new contents
            source.check()
        values.update(zip(step.outputs, results, strict=True))
        for value in step.frees:
            values.pop(value, None)
        self.trim()

    def _sweep(
        self, step: Pass, values: Mapping[Value, Stored], spaces: list[Space], given: Mapping[Value, Sink]
    ) -> list[Any]:
        tiled = {piece.value for piece in step.body.results if piece.loops}
        sinks = {
            value: given.get(value) or self.sink(value, space)
            for value, space in zip(step.outputs, spaces)
            if value in tiled or space is not Space.MEMORY
        }
        results = self.sweep(step, values, sinks)
        return [self.written(sinks[value]) if value in sinks else results[value] for value in step.outputs]

    def sweep(
        self, step: Pass, values: Mapping[Value, Stored], sinks: Mapping[Value, Sink]
    ) -> Mapping[Value, Any]:
        """Run a pass, and return the results that have no sink."""
        sweep = Sweep(step, values, sinks)
        sweep.run(range(sweep.total), step.tiles.workers, lambda number: self.tick(step, 1 / sweep.total))
        return sweep.results

    def tick(self, step: Step, share: float) -> None:
        self.progress.advance(step, share)
        self.trim()

    def _routine(self, step: Step, sources: list[Source], spaces: list[Space]) -> list[Any]:
        (node,) = step.nodes
        params = node.params
        if node.primitive is stored.reshaped_p:
            return [views.reshaped(sources[0], params["shape"])]
        if node.primitive is stored.joined_p:
            return [views.Concatenation(sources, params["axis"], host_dtype(node.outputs[0].dtype))]
        sinks = [self.sink(value, space) for value, space in zip(step.outputs, spaces)]

        def scratch(shape: Sequence[int], dtype: Any) -> Any:
            return _Ticking(self.scratch(shape, dtype), self, step)

        ticking: list[Any] = [_Ticking(sink, self, step) for sink in sinks]
        if node.primitive is stored.sort_rows_p:
            sort_rows(sources, ticking, params["keys"], stored.sort_batch(node, step.memory), scratch)
        else:
            coordinates = sources[-len(params["lengths"]) :]
            rows = Rows(
                sources[0], coordinates, params["lengths"], stored.row_batch(node, step.memory), scratch
            )
            if node.primitive is stored.take_rows_p:
                rows.take(ticking[0])
            else:
                rows.put(sources[1], params["scatter"], ticking[0])
        return [self.written(sink) for sink in sinks]


class _Ticking:
    """An array whose writes count as a routine's progress."""

    def __init__(self, array: Any, runner: Runner, step: Step) -> None:
        self._array, self._runner, self._step = array, runner, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array, name)

    def write(self, start: Sequence[int], block: np.ndarray) -> None:
        self._array.write(start, block)
        self._runner.progress.advance(
            self._step, block.nbytes / max(self._step.bytes_written, block.nbytes, 1)
        )
