"""Saving where a run is every few seconds, and starting from there."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from outsize.errors import BudgetError, StorageError, format_bytes
from outsize.external.base import View
from outsize.ir.graph import Graph, Value
from outsize.machine import Machine
from outsize.planner.plan import Plan
from outsize.runtime.arrays import ScratchFiles, Stored, readable
from outsize.runtime.checkpoint import fingerprints
from outsize.runtime.checkpoint.directory import CheckpointDirectory, Record, read_record, refusal
from outsize.runtime.checkpoint.serializer import Serializer
from outsize.runtime.state import Checkpointer, Copy, Frame
from outsize.storage import DurableArray, Sink, Source
from outsize.storage.blocks import host_dtype
from outsize.storage.files import PathLike, require_space
from outsize.storage.opening import open_arrays

SAVE_INTERVAL = 2.0  # seconds
WORK_PER_SAVE = 10  # where saving is slow, the run works this many times as long between saves
_PLANNED_FOR = "budget", "cores", "cache"


class FolderCheckpointer(Checkpointer):
    """Keeps a run's intermediates, and a record of its frames, in a folder."""

    def __init__(self, folder: PathLike) -> None:
        super().__init__()
        self._requested, self._header = folder, Record()

    def saved_machine(self, machine: Machine, is_budget_named: bool) -> Machine:
        saved = read_record(self._requested)
        if saved and is_budget_named and machine.budget < saved["budget"]:
            raise BudgetError(
                f"The saved run was planned for a budget of {saved['budget']} bytes "
                f"({format_bytes(saved['budget'])}), and keeps its plan. Give at least that, as "
                "device_budget too if there is a device, or another resume folder to start again within "
                f"{format_bytes(machine.budget)}."
            )
        machine = replace(machine, **{name: saved[name] for name in _PLANNED_FOR}) if saved else machine
        self._header |= {name: getattr(machine, name) for name in _PLANNED_FOR}
        return machine

    def claim(self, graph: Graph, inputs: Sequence[Stored], is_on_cluster: bool) -> None:
        self._directory = self.enter_context(CheckpointDirectory(self._requested))
        self.folder = folder = self._directory.folder
        call: Record = {
            "software": fingerprints.of_software(),
            "is_on_cluster": is_on_cluster,
            "program": fingerprints.of_graph(graph),
            "inputs": [fingerprints.of_array(array) for array in inputs],
        }
        saved = self._directory.saved or call
        if saved["software"] != call["software"]:
            raise refusal(folder, f"it ran with {saved['software']}, and this is {call['software']}")
        if saved["is_on_cluster"] != is_on_cluster:
            raise refusal(
                folder, f"it ran {'without' if is_on_cluster else 'with'} cluster=, and must go on so"
            )
        if saved["program"] != call["program"]:
            raise refusal(folder, "it is of a different program, or of one with other constants or shapes")
        for i, array in enumerate(inputs):
            if saved["inputs"][i] != call["inputs"][i]:
                name = array.name if isinstance(array, Source) and array.path else repr(graph.inputs[i])
                raise refusal(folder, f"its input {i} ({name}) has changed, or is another")
        self._header |= call

    def has_published(self, path: Path, positions: Sequence[int]) -> bool:
        saved = self._directory.saved
        if not (saved and saved["is_finished"]):
            return False
        try:
            found = sorted(map(fingerprints.of_contents, open_arrays(path).values()))
        except StorageError:
            return False
        staged = Serializer(self._directory, [], 0).decode(saved["staged"])
        return found == sorted(fingerprints.of_contents(staged[i]) for i in positions if i in staged)

    def begin(
        self, plan: Plan, inputs: Sequence[Stored], sinks: Mapping[int, Sink], scratch: ScratchFiles
    ) -> Mapping[int, Sink]:
        """Return files in the folder, where results wait: an unpublished output dies with its process."""
        directory, outputs, saved = self._directory, plan.graph.outputs, self._directory.saved
        self._header["plan"] = fingerprints.of_plan(plan)
        if saved and saved["plan"] != self._header["plan"]:
            raise refusal(directory.folder, "its plan was another, as when out_spaces differs")
        self.scratch, self._serializer = scratch, Serializer(directory, inputs, plan.machine.buffer)
        self._unreached: list[Record] = list(saved["frames"]) if saved else []
        self._due = time.monotonic() + SAVE_INTERVAL
        if not saved:
            require_space(directory.folder, plan.disk_bytes + sum(outputs[i].nbytes for i in sinks))
        self._staged: dict[int, Sink] = (
            self._serializer.decode(saved["staged"]) if saved else {i: self.create(outputs[i]) for i in sinks}
        )
        return self._staged

    def create(self, value: Value) -> Sink:
        return self._directory.create(value.shape, host_dtype(value.dtype))

    def may_change(self, array: Stored) -> bool:
        return self._directory.holds(array) and not self._directory.has_recorded(array)

    def note_view(self, source: Source, view: View, operands: Sequence[Stored], value: Value) -> None:
        self._serializer.note_view(source, view, operands, value.dtype)

    def restore(self, frame: Frame) -> None:
        # A restored step starts the very subplan that was under way, so frames are met in their saved order.
        if self._unreached:
            saved = self._unreached.pop(0)
            values, frame.sinks, frame.state = self._serializer.decode(saved["contents"])
            frame.values.update(
                (frame.plan.steps[step].outputs[i], array) for (step, i), array in values.items()
            )
            frame.step = saved["step"]

    def save_point(self, frames: Sequence[Frame]) -> None:
        is_finished, began = frames[0].step == len(frames[0].plan.steps), time.monotonic()
        # The end is saved only if outputs are still to be published.
        if not (self._staged if is_finished else began >= self._due):
            return
        files: list[DurableArray] = []
        record = {
            "is_finished": is_finished,
            "staged": self._serializer.encode(self._staged, files),
            "frames": [
                {
                    "step": frame.step,
                    "contents": self._serializer.encode((_computed(frame), frame.sinks, frame.state), files),
                }
                for frame in frames
            ],
        }
        self._directory.commit(self._header | record, files)
        now = time.monotonic()
        self._due = now + max(SAVE_INTERVAL, WORK_PER_SAVE * (now - began))

    def end(self, results: list[Stored | None], sinks: Mapping[int, Sink], copy: Copy) -> list[Stored | None]:
        for i, sink in sinks.items():
            copy(readable(self._staged[i]), sink)
        ours = {
            id(array): array
            for array in results
            if isinstance(array, DurableArray) and self._directory.holds(array)
        }
        adopted = {key: self._in_scratch(array, copy) for key, array in ours.items()}
        return [adopted.get(id(array), array) for array in results]

    def _in_scratch(self, array: DurableArray, copy: Copy) -> Source:
        """Return a result that outlasts the folder's state: its file under a second name, or else a copy."""
        twin = self.scratch.create(array)
        link = twin.file.path.with_suffix(".link")
        with contextlib.suppress(OSError):
            os.link(array.file.path, link)
            link.replace(twin.file.path)
            return twin
        copy(array, twin)
        return twin


def _computed(frame: Frame) -> dict[tuple[int, int], Stored]:
    """Return the values of a frame that its steps gave, by the numbers of the step and of the result."""
    steps = enumerate(frame.plan.steps[: frame.step])
    return {
        (n, i): frame.values[v] for n, step in steps for i, v in enumerate(step.outputs) if v in frame.values
    }
