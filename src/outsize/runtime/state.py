"""Where a run is, as plain data, and the hook by which that data is saved."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax

from outsize.external.base import View
from outsize.ir.graph import Graph, Value
from outsize.machine import Machine
from outsize.planner.cost import LoopIndices
from outsize.planner.plan import Plan
from outsize.runtime.arrays import ScratchFiles, Stored
from outsize.runtime.grid import Point
from outsize.storage import ScratchArray, Sink, Source
from outsize.tiling.rules import State


class PartialResult(NamedTuple):
    """The accumulators over ``loops``, combined for ``length`` consecutive tiles from the ``first``."""

    loops: LoopIndices
    indices: Point  # those of the other loops, and 0 for these
    first: int
    length: int
    states: list[State]


@dataclass
class TileState:
    """All that a pass knows between two tiles."""

    tile: int = 0  # the next one
    carries: list[State] = field(default_factory=list)
    # For each unfinished accumulator, the subtrees that wait for their siblings.
    partials: dict[tuple[LoopIndices, Point], list[PartialResult]] = field(default_factory=dict)
    results: dict[int, jax.Array] = field(default_factory=dict)  # those with no sink, each whole in one tile


@dataclass
class StageState:
    """All that an external operation knows between two tasks."""

    stage: int = 0
    task: int = 0  # the next one
    temporaries: dict[int, Sink] = field(default_factory=dict)


@dataclass
class LoopState:
    """All that a host loop knows besides the run of its body or condition that is under way."""

    carry: list[Stored]
    iteration: int = 0
    is_tested: bool = False  # the condition has let this iteration go ahead
    hoisted: dict[str, list[Stored]] = field(default_factory=dict)  # for "body" and "condition"


@dataclass
class Frame:
    """How far one run of a plan has come. The plans of a loop or a branch have frames of their own."""

    plan: Plan
    values: dict[Value, Stored]
    step: int = 0
    # The rest is about the step that is under way.
    sinks: dict[int, Sink] = field(default_factory=dict)
    state: TileState | StageState | LoopState | None = None


Copy = Callable[[Stored, Sink], None]


class Checkpointer(contextlib.ExitStack):
    """Is told where a run is, and may say where to start. This one saves nothing."""

    folder: Path | None = None  # where `create` puts arrays, if not in scratch

    def saved_machine(self, machine: Machine, is_budget_named: bool) -> Machine:
        """Return the machine to plan for, which is that of a saved run if there is one."""
        return machine

    def claim(self, graph: Graph, inputs: Sequence[Stored], is_on_cluster: bool) -> None:
        """Take the saved state for this call, until the ``with`` block ends. Raise if it is another's."""

    def has_published(self, path: Path, positions: Sequence[int]) -> bool:
        """Return True if the saved run wrote these results to ``path`` itself before it was killed."""
        return False

    def begin(
        self, plan: Plan, inputs: Sequence[Stored], sinks: Mapping[int, Sink], scratch: ScratchFiles
    ) -> Mapping[int, Sink]:
        """Prepare for a run, and return the sinks that it should write its results to."""
        self.scratch = scratch
        scratch.require(plan.disk_bytes)
        return sinks

    def create(self, value: Value) -> Sink:
        """Return a new file for an intermediate."""
        return self.scratch.create(value)

    def may_change(self, array: Stored) -> bool:
        """Return True if an intermediate is a file whose present contents no saved state relies on."""
        return isinstance(array, ScratchArray)

    def restore(self, frame: Frame) -> None:
        """Move a new frame on to where a saved run left it."""

    def save_point(self, frames: Sequence[Frame]) -> None:
        """Hear that these frames, the outermost first, describe the run completely."""

    def note_view(self, source: Source, view: View, operands: Sequence[Stored], value: Value) -> None:
        """Hear how a view was opened, so that it can be opened again."""

    def end(self, results: list[Stored | None], sinks: Mapping[int, Sink], copy: Copy) -> list[Stored | None]:
        """Fill the sinks that `begin` was given, and return results that outlast the saved state."""
        return results
