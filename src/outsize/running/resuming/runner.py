"""A runner that saves where it is every few seconds, and can start from there."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from outsize.planning.places import Space
from outsize.planning.plan import Loop, Pass, Plan, Step
from outsize.program.graph import Value
from outsize.running.arrays import Stored, host_dtype
from outsize.running.resuming import fingerprints
from outsize.running.resuming.journal import Journal, Record, refusal
from outsize.running.resuming.shelf import Shelf
from outsize.running.runner import Runner
from outsize.running.sweeps import Partial, Sweep
from outsize.storage import DurableArray, Sink, Source, views
from outsize.storage.files import require_space

SAVE_INTERVAL = 2.0  # seconds
WORK_PER_SAVE = 10  # where saving is slow, the run works this many times as long between saves


@dataclass
class _Frame:
    """How far one run of a plan has come. The plans of a loop or a branch have frames of their own."""

    plan: Plan
    values: dict[Value, Stored]
    step: int = 0
    # The rest is about the step that is under way.
    sinks: list[Sink] = field(default_factory=list)
    sweep: Sweep | None = None
    tile: int = 0
    calls: int = 0  # how many runs of its subplans have ended
    latest: dict[int, list[Any]] = field(default_factory=dict)  # what each of those plans last gave
    saved: Record | None = None  # where an earlier process left it


class ResumingRunner(Runner):
    """To continue a loop, its driver starts over, and the turns that had ended answer at once with the
    latest saved results. A loop holds nothing else from one turn to the next but its sinks.
    """

    def __init__(self, *arguments: Any, journal: Journal, header: Record, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._journal, self._header = journal, header | {"plan": fingerprints.of_plan(self.plan)}
        if journal.saved and journal.saved["plan"] != self._header["plan"]:
            raise refusal(journal.folder, "its plan was another, as when out_spaces differs")
        self.folder = journal.folder
        self._frames: list[_Frame] = []
        self._unreached: list[Record] = list(journal.saved["frames"]) if journal.saved else []
        self._stages: dict[int, Any] = {}
        self._can_save = True
        self._due = time.monotonic() + SAVE_INTERVAL

    def call(self, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Stored | None]:
        """An unpublished output does not outlast its process, so results wait in the folder until the end."""
        outputs, saved = self.plan.graph.outputs, self._journal.saved
        self._shelf = Shelf(self._journal, inputs, self.plan.budget // 16)
        if saved:
            self._stages = {i: self._shelf.get(saved["stages"][str(i)]) for i in sinks}
        else:
            require_space(self._journal.folder, self.disk_bytes + sum(outputs[i].nbytes for i in sinks))
            self._stages = {i: self._durable(outputs[i]) for i in sinks}
        results = self.run(self.plan, inputs, self._stages)
        for i, sink in sinks.items():
            self.copy(self._stages[i], sink)
        ours = {id(array): array for array in results if self._journal.holds(array)}
        adopted = {key: self._in_scratch(array) for key, array in ours.items()}
        return [adopted.get(id(array), array) for array in results]

    def _in_scratch(self, array: Any) -> Any:
        """A result that outlasts the folder's state: its file under a second name, or else a copy."""
        twin = self.scratch(array.shape, array.dtype)
        link = twin.file.path.with_suffix(".link")
        with contextlib.suppress(OSError):
            os.link(array.file.path, link)
            link.replace(twin.file.path)
            return twin
        self.copy(array, twin)
        return twin

    def file(self, value: Value) -> Sink:
        if not self._frames:  # a copy of a result, once the steps are over
            return super().file(value)
        return self._durable(value)

    def _durable(self, value: Value) -> DurableArray:
        return self._journal.create(value.shape, host_dtype(value.dtype))

    def sink(self, value: Value, space: Space) -> Sink:
        if not (self._frames and self._can_save):
            return super().sink(value, space)
        frame = self._frames[-1]
        if frame.saved and len(frame.sinks) < len(frame.saved["sinks"]):
            frame.sinks.append(self._shelf.get(frame.saved["sinks"][len(frame.sinks)]))
        else:
            frame.sinks.append(super().sink(value, space))
        return frame.sinks[-1]

    def view(self, step: Step, operands: Sequence[Stored]) -> Source:
        view = super().view(step, operands)
        if not isinstance(view, views.Concatenation):
            self._shelf.note_reshaped(view, operands[0])
        return view

    def run(self, plan: Plan, inputs: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Any]:
        if not (self._frames and self._can_save):
            return super().run(plan, inputs, sinks)
        caller = self._frames[-1]
        number = caller.plan.steps[caller.step].subplans.index(plan)
        if caller.saved and caller.calls < caller.saved["calls"]:
            for step in plan.steps:
                self.progress.advance(step, 1)
        else:
            caller.latest[number] = super().run(plan, inputs, sinks)
        caller.calls += 1
        return list(caller.latest[number])

    def perform_all(self, plan: Plan, values: dict[Value, Stored], given: Mapping[Value, Sink]) -> None:
        if not self._can_save:
            return super().perform_all(plan, values, given)
        self._frames.append(self._restored(plan, values) if self._unreached else _Frame(plan, values))
        for number in range(self._frames[-1].step, len(plan.steps)):
            step = plan.steps[number]
            # A carry that is changed in place would no longer be what a record says it is.
            self._can_save = not (isinstance(step, Loop) and step.patched)
            self.perform(plan, step, values, given)
            self._can_save = True
            for value in given.keys() & step.outputs:  # the caller's frame has their sinks
                values.pop(value, None)
            self._frames[-1] = _Frame(plan, values, number + 1)
            if self._stages and self._is_finished:
                self._save()
            elif not self._is_finished:
                self._save_if_due()
        self._frames.pop()

    @property
    def _is_finished(self) -> bool:
        return self._frames[0].step == len(self.plan.steps)

    def _restored(self, plan: Plan, values: dict[Value, Stored]) -> _Frame:
        saved, get = self._unreached.pop(0), self._shelf.get
        values.update((plan.steps[step].outputs[i], get(entry)) for step, i, entry in saved["values"])
        for step in plan.steps[: saved["step"]]:
            self.progress.enter(step)
        latest = {number: list(map(get, entries)) for number, entries in saved["latest"]}
        return _Frame(plan, values, saved["step"], latest=latest, saved=saved)

    def run_tiles(self, step: Pass, sweep: Sweep) -> None:
        if not self._can_save:
            return super().run_tiles(step, sweep)
        frame, total = self._frames[-1], sweep.nest.total
        frame.sweep = sweep
        if frame.saved and (saved := frame.saved["sweep"]):
            frame.tile = saved["tile"]
            self._restore_sweep(sweep, saved)
            self.progress.advance(step, frame.tile / total)

        def on_tile(number: int) -> None:
            self.tick(step, 1 / total)
            frame.tile = number + 1
            if frame.tile < total:
                self._save_if_due()

        sweep.run(range(frame.tile, total), step.tiles.workers, on_tile)

    def _restore_sweep(self, sweep: Sweep, saved: Record) -> None:
        def get(tree: Any) -> Any:
            return jax.tree.map(self._shelf.get, tree, is_leaf=lambda node: isinstance(node, dict))

        kernel = sweep.kernels[sweep.nest.position(saved["tile"]).sizes]
        sweep.carries = jax.tree.unflatten(jax.tree.structure(kernel.carry_types), get(saved["carries"]))
        sweep.results.update((i, get(entry)) for i, entry in saved["results"])
        for loops, indices, first, count, states in saved["partials"]:
            sweep.absorb(Partial(tuple(loops), tuple(indices), first, count, get(states)))

    def _save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._save()

    def _save(self) -> None:
        began = time.monotonic()
        files: list[DurableArray] = []

        def put(tree: Any) -> Any:
            return jax.tree.map(lambda array: self._shelf.put(array, files), tree)

        record = {
            "is_finished": self._is_finished,
            "stages": {str(i): put(stage) for i, stage in self._stages.items()},
            "frames": [_frame_record(frame, put) for frame in self._frames],
        }
        self._journal.commit(self._header | record, files)
        now = time.monotonic()
        self._due = now + max(SAVE_INTERVAL, WORK_PER_SAVE * (now - began))


def _frame_record(frame: _Frame, put: Callable[[Any], Any]) -> Record:
    values = [
        (number, i, put(frame.values[value]))
        for number, step in enumerate(frame.plan.steps[: frame.step])
        for i, value in enumerate(step.outputs)
        if value in frame.values
    ]
    sweep = frame.sweep and {
        "tile": frame.tile,
        "carries": put(jax.tree.leaves(frame.sweep.carries)),
        "results": [(i, put(array)) for i, array in frame.sweep.results.items()],
        "partials": [partial._replace(states=put(partial.states)) for partial in frame.sweep.partials],
    }
    return {
        "step": frame.step,
        "values": values,
        "sinks": put(frame.sinks),
        "sweep": sweep,
        "calls": frame.calls,
        "latest": [(number, put(results)) for number, results in frame.latest.items()],
    }
