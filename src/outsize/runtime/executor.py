"""Running the steps of a plan in order."""

import functools
import math
import traceback
import weakref
from collections.abc import Mapping, Sequence
from typing import cast

import jax

from outsize.errors import UnsupportedError
from outsize.external.base import View
from outsize.external.views import RowOf, Sliced
from outsize.ir.control_flow import loop_signature
from outsize.ir.graph import Value
from outsize.planner.locations import Medium
from outsize.planner.plan import Branch, ExternalStep, HostLoop, LoopBody, Pass, Plan, Step, ViewStep
from outsize.runtime import carries
from outsize.runtime.arrays import ScratchFiles, Stored, as_source, as_stored, readable, scalar
from outsize.runtime.backend import Backend, Hooks
from outsize.runtime.monitors import Monitor
from outsize.runtime.state import Checkpointer, Frame, LoopState, StageState, TileState
from outsize.storage import MemorySink, Scratch, ScratchArray, Sink, Source, views
from outsize.storage.blocks import host_dtype
from outsize.storage.raw import RawSink

_TURNS_BEFORE_KEEPING = 2  # of a while loop, which may end before keeping has paid


class Executor:
    """One call of a plan."""

    def __init__(
        self,
        plan: Plan,
        scratch: Scratch,
        backend: Backend,
        checkpointer: Checkpointer,
        monitors: Sequence[Monitor],
    ) -> None:
        self.plan, self.backend, self.checkpointer, self.monitors = plan, backend, checkpointer, monitors
        self._scratch = ScratchFiles(scratch)
        self._frames: list[Frame] = []
        # The identities of the arrays that each view shows.
        self._shown: weakref.WeakKeyDictionary[Source, set[int]] = weakref.WeakKeyDictionary()

    def __call__(self, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Stored | None]:
        """Return the results, with None for those that went to ``sinks``, which are by position."""
        try:
            self.backend.begin(
                self.plan, inputs, list(sinks.values()), self._scratch, self.checkpointer.folder
            )
            staged = self.checkpointer.begin(self.plan, inputs, sinks, self._scratch)
            results = [None if i in sinks else x for i, x in enumerate(self._run(self.plan, inputs, staged))]
            return self._unshared(self.checkpointer.end(results, sinks, self.backend.copy), inputs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self._scratch.remove_all()  # whoever holds the exception would keep them
            raise
        finally:
            self._frames.clear()
            self.backend.close()
            for monitor in self.monitors:
                monitor.close()

    def _unshared(self, results: list[Stored | None], inputs: Sequence[Stored]) -> list[Stored | None]:
        """Copy the results that are not arrays of their own: a loop may return an operand, or one twice."""
        seen = {id(array) for array in inputs}
        for i, (result, value) in enumerate(zip(results, self.plan.graph.outputs)):
            is_on_disk = self.plan.locations[value].medium is Medium.DISK
            is_shared = id(result) in seen or (is_on_disk and not isinstance(result, ScratchArray))
            seen.add(id(result))
            if result is not None and is_shared and (is_on_disk or not isinstance(result, jax.Array)):
                sink = (
                    self._scratch.create(value)
                    if is_on_disk
                    else MemorySink(value.shape, host_dtype(value.dtype))
                )
                self.backend.copy(result, sink)
                results[i] = readable(sink)
        return results

    def _run(self, plan: Plan, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Stored]:
        """Run a plan, and return its results. Those that go to ``sinks`` are sinks, and cannot be read."""
        graph = plan.graph
        values: dict[Value, Stored] = dict(zip(graph.inputs, inputs, strict=True))
        values.update(
            (value, as_stored(array, value.dtype, "A constant")) for value, array in graph.constants.items()
        )
        given = {graph.outputs[i]: sink for i, sink in sinks.items()}
        self._frames.append(frame := Frame(plan, values))
        self.checkpointer.restore(frame)
        while frame.step < len(plan.steps):
            step = plan.steps[frame.step]
            results = self._step(frame, step, given)
            values.update(
                (value, result)
                for value, result in zip(step.outputs, results, strict=True)
                if value not in given
            )
            del results
            for value in step.last_uses:
                values.pop(value, None)
            frame.step, frame.sinks, frame.state = frame.step + 1, {}, None
            self._save_point()
        self._frames.pop()
        return [cast(Stored, given[value]) if value in given else values[value] for value in graph.outputs]

    def _save_point(self) -> None:
        self.checkpointer.save_point(self._frames)

    def _step(self, frame: Frame, step: Step, given: Mapping[Value, Sink]) -> Sequence[Stored]:
        for monitor in self.monitors:
            monitor.enter(step)
        operands = [
            frame.values[v] if v.literal is None else as_stored(v.literal, v.dtype) for v in step.inputs
        ]
        sources = [operand for operand in operands if isinstance(operand, Source)]
        for source in sources:
            source.check()
        results: Sequence[Stored]
        match step:
            case Pass():
                results = self._pass(frame, step, operands, given)
            case ExternalStep():
                results = self._external(frame, step, operands)
            case ViewStep():
                results = [self._view(step.op, operands, step.outputs[0])]
            case HostLoop():
                results = self._loop(frame, step, operands)
            case Branch():
                if (taken := scalar(operands[0])) in step.refusals:
                    raise UnsupportedError(step.refusals[taken])
                results = self._run(step.branches[taken], operands[1:], {})
        for source in sources:  # a change during the step would have mixed old and new contents
            source.check()
        for monitor in self.monitors:
            monitor.leave(step)
        return results

    def _advance(self, step: Step, share: float) -> None:
        for monitor in self.monitors:
            monitor.advance(step, share)

    def _hooks(self, step: Step) -> Hooks:
        return Hooks(functools.partial(self._advance, step), self._save_point)

    def _medium(self, frame: Frame, value: Value) -> Medium:
        return self.backend.medium(value, frame.plan.locations[value].medium)

    def _sink(self, frame: Frame, step: Step, i: int) -> Sink:
        """Return the sink for a result of a step, which is half filled if the frame was restored."""
        if i not in frame.sinks:
            value = step.outputs[i]
            is_in_memory = self._medium(frame, value) is Medium.MEMORY
            frame.sinks[i] = (
                MemorySink(value.shape, host_dtype(value.dtype))
                if is_in_memory
                else self.checkpointer.create(value)
            )
        return frame.sinks[i]

    def _pass(
        self, frame: Frame, step: Pass, operands: list[Stored], given: Mapping[Value, Sink]
    ) -> list[Stored]:
        tiled = {access.value for access in step.nest.results if access.loops}
        sinks = {
            i: given.get(value) or self._sink(frame, step, i)
            for i, value in enumerate(step.outputs)
            if value in tiled or self._medium(frame, value) is not Medium.MEMORY
        }
        state = frame.state = frame.state if isinstance(frame.state, TileState) else TileState()
        self.backend.run_tiles(step, operands, sinks, state, self._hooks(step))
        return [readable(sinks[i]) if i in sinks else state.results[i] for i in range(len(step.outputs))]

    def _external(self, frame: Frame, step: ExternalStep, operands: list[Stored]) -> list[Stored]:
        stages = self.backend.operation(step).stages(step.inputs, step.outputs, step.task_memory)
        known = dict(zip(step.inputs, operands))
        results = {value: self._sink(frame, step, i) for i, value in enumerate(step.outputs)}
        last_use = {
            v: i
            for i, stage in enumerate(stages)
            for v in (*stage.reads, *stage.writes)
            if v not in known | results
        }
        numbers = {value: number for number, value in enumerate(last_use)}
        state = frame.state = frame.state if isinstance(frame.state, StageState) else StageState()

        def sink(value: Value) -> Sink:
            if value in numbers and numbers[value] not in state.temporaries:
                state.temporaries[numbers[value]] = self.checkpointer.create(value)
            return results[value] if value in results else state.temporaries[numbers[value]]

        while state.stage < len(stages):
            stage = stages[state.stage]
            self.backend.run_tasks(
                step, stage, [known[v] if v in known else readable(sink(v)) for v in stage.reads],
                list(map(sink, stage.writes)), state, self._hooks(step),
            )  # fmt: skip
            repeat = stage.repeat
            is_repeated = repeat is not None and repeat.test([readable(sink(v)) for v in stage.writes])
            for value in (*stage.reads, *stage.writes):
                if last_use.get(value) == state.stage:
                    state.temporaries.pop(numbers[value], None)
            state.stage, state.task = state.stage + 1, 0
            if repeat and is_repeated:
                state.stage -= repeat.stages
                for new, old in repeat.carried:
                    state.temporaries[numbers[old]] = state.temporaries.pop(numbers[new])
        return list(map(readable, results.values()))

    def _view(self, view: View, operands: Sequence[Stored], value: Value) -> Source:
        source = view.open([as_source(operand) for operand in operands], value.dtype)
        self.checkpointer.note_view(source, view, operands, value)
        self._shown[source] = set().union(*map(self._arrays_of, operands))
        return source

    def _arrays_of(self, array: Stored) -> set[int]:
        return self._shown.get(array, {id(array)}) if isinstance(array, Source) else set()

    def _loop(self, frame: Frame, step: HostLoop, operands: list[Stored]) -> list[Stored]:
        (node,) = step.nodes
        loop = loop_signature(node.name, node.params)
        tested, constants, start, scanned = loop.split(operands)
        stacks = {i: self._sink(frame, step, i) for i in range(loop.carried, len(step.outputs))}
        state = frame.state = frame.state if isinstance(frame.state, LoopState) else LoopState(start)
        length = node.params.get("length", math.inf)
        self._advance(step, state.iteration / max(length, 1))

        def inputs_of(name: str, body: LoopBody, inputs: list[Stored]) -> list[Stored]:
            if name not in state.hoisted:
                state.hoisted[name] = self._run(body.hoisted, inputs, {}) if body.hoisted else []
            return inputs + state.hoisted[name]

        owned, kept = set(step.consumed), dict[int, Stored]()
        while state.iteration < length:
            if step.condition and not state.is_tested:
                inputs = inputs_of("condition", step.condition, tested + state.carry)
                if not scalar(self._run(step.condition.plan, inputs, {})[0]):
                    break
                state.is_tested = True
            i = length - 1 - state.iteration if node.params.get("reverse") else state.iteration
            rows = [self._view(RowOf(i), [x], value) for x, value in zip(scanned, loop.split(step.inputs)[3])]
            sinks = {j: views.RowSink(stack, i) for j, stack in stacks.items()}
            inputs = inputs_of("body", step.body, [*constants, *state.carry, *rows])
            if not (kept or (step.condition and state.iteration < _TURNS_BEFORE_KEEPING)):
                kept = {j: self._kept(step, j, inputs[j]) for j in step.kept}
            results = self._run(step.body.plan, [kept.get(j, x) for j, x in enumerate(inputs)], sinks)
            originals = {id(array): inputs[j] for j, array in kept.items()}
            results = [originals.get(id(result), result) for result in results]
            self._patch(step, results, owned)
            state.carry, state.iteration, state.is_tested = (
                results[: loop.carried],
                state.iteration + 1,
                False,
            )
            del inputs, results
            for monitor in self.monitors:
                monitor.turn(step, state.iteration)
        return [*state.carry, *map(readable, stacks.values())]

    def _kept(self, step: HostLoop, position: int, array: Stored) -> Stored:
        """Return an input of a loop's body with its first rows in memory, if passes run in this process."""
        value = step.body.plan.graph.inputs[position]
        if not isinstance(array, Source) or self.backend.medium(value, Medium.MEMORY) is not Medium.MEMORY:
            return array
        source = carries.with_rows_kept(array, value, step.kept[position] * value.shape[0] // value.nbytes)
        self.checkpointer.note_view(source, Sliced(0, value.shape[0]), [array], value)
        return source

    def _patch(self, step: HostLoop, results: list[Stored], owned: set[int]) -> None:
        """Put the patches among a body's results into its carries. The loop has the ``owned`` to itself."""
        for j in dict(step.patched):
            old, others = results[j], results[:j] + results[j + 1 :]
            is_shared = any(id(old) in self._arrays_of(other) for other in others)
            if j not in owned or is_shared or not self.checkpointer.may_change(old):
                self.backend.copy(old, copy := self.checkpointer.create(step.outputs[j]))
                results[j] = readable(copy)
                owned.add(j)
        patches = iter(results[len(step.outputs) :])
        for (j, primitive), parts, corners in zip(step.patched, patches, patches):
            carries.Patch(primitive, parts, corners).apply(
                cast(RawSink, results[j]), self.plan.machine.buffer
            )
