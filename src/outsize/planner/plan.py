"""Plans and their steps: values that say what will run and what it will cost."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from outsize.errors import Listing, format_bytes
from outsize.external.base import ExternalOp, View
from outsize.ir.graph import Graph, Node, Value
from outsize.machine import Machine
from outsize.planner.cost import LoopNest
from outsize.planner.locations import Location, Medium
from outsize.planner.tile_search import TileConfig


@dataclass(eq=False, kw_only=True)
class Step:
    """One thing that a plan does. Its figures are in bytes."""

    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    memory: int = 0  # while it runs, besides the arrays that the plan keeps
    bytes_read: int = 0
    bytes_written: int = 0
    scratch_bytes: int = 0  # files that last only as long as the step
    resident: int = 0  # the arrays that the plan keeps in memory meanwhile
    kernel_calls: int = 0
    last_uses: list[Value] = field(default_factory=list)  # the values that no later step needs
    regions: list[str] = field(default_factory=list)  # the fused regions that it computes
    where: str = ""  # on a cluster, where it runs
    tasks: int = 0  # and in how many tasks

    @property
    def computed(self) -> list[Node]:
        return self.nodes

    @property
    def is_trivial(self) -> bool:
        """Whether it only handles small arrays in memory, or none at all."""
        return not (self.bytes_read or self.bytes_written)

    @property
    def touched(self) -> int:
        return sum(value.nbytes for value in (*self.inputs, *self.outputs))

    @functools.cached_property
    def has_effects(self) -> bool:
        return any(node.has_effects for node in self.nodes)

    @property
    def holds_results(self) -> bool:
        """Whether ``memory`` includes its whole results."""
        return False

    @property
    def method(self) -> str:
        """How it runs, and on a cluster where."""
        return ", ".join(filter(None, [self.how, self.where]))

    @property
    def how(self) -> str:
        return self.nodes[0].name.replace("_", " ")

    @property
    def caveat(self) -> str:
        """How its figures may differ from what a run moves."""
        return ""

    @property
    def subplans(self) -> list["Plan"]:
        return []

    @property
    def source(self) -> str:
        """The user's lines that it computes."""
        lines = dict.fromkeys(
            os.path.basename(node.source.split(" (")[0]).rsplit(":", 1)[0] for node in self.nodes
        )
        known = [line for line in lines if line]
        return ", ".join(known[:3]) + (", ..." if len(known) > 3 else "")


@dataclass(eq=False, kw_only=True)
class Pass(Step):
    """A loop nest, perhaps of no loops, with one fused kernel as its body."""

    nest: LoopNest
    tiles: TileConfig

    @property
    def computed(self) -> list[Node]:
        return [op.node for op in self.nest.body.ops]

    @property
    def counts(self) -> list[int]:
        return self.nest.counts(self.tiles.tile)

    @property
    def is_sequential(self) -> bool:
        return bool(self.nest.carriers)

    @property
    def is_trivial(self) -> bool:
        return super().is_trivial and math.prod(self.counts) == 1

    @property
    def holds_results(self) -> bool:
        return not self.nest.extents

    @property
    def how(self) -> str:
        if not self.nest.extents:
            return "whole"
        tile, extents = ("x".join(map(str, sizes)) for sizes in (self.tiles.tile, self.nest.extents))
        count = _counted(math.prod(self.counts), "tile", "tiles")
        return f"{count} of {tile} in {extents}" + ", sequential" * self.is_sequential


@dataclass(eq=False, kw_only=True)
class ExternalStep(Step):
    """An external operation, such as a sort or a lookup of rows."""

    staging: int = 0  # the part of ``memory`` that is set aside for reading and writing files

    @property
    def task_memory(self) -> int:
        return self.memory - self.staging

    @property
    def op(self) -> ExternalOp:
        return self.nodes[0].params["op"]

    @property
    def how(self) -> str:
        return self.op.label

    @property
    def caveat(self) -> str:
        return "a bound, or an estimate if it iterates"


@dataclass(eq=False, kw_only=True)
class ViewStep(Step):
    """Shows stored arrays as another, and moves no bytes."""

    @property
    def op(self) -> View:
        return self.nodes[0].params["op"]


@dataclass(eq=False)
class LoopBody:
    """A loop's body or condition, and what is hoisted out of it."""

    plan: "Plan"  # takes the function's own inputs and then the hoisted values
    hoisted: "Plan | None"  # takes the function's own inputs, and runs once


@dataclass(eq=False, kw_only=True)
class HostLoop(Step):
    """A loop that is driven from Python."""

    body: LoopBody
    condition: LoopBody | None  # None for a scan
    patched: list[tuple[int, str]]  # the carry and the primitive of each update in place; see `patching`
    consumed: list[int] = field(default_factory=list)  # the carries whose first arrays may be changed too
    fixed: list[int] = field(default_factory=list)  # the inputs of the body's plan that may be kept in memory
    kept: dict[int, int] = field(default_factory=dict)  # the bytes that are kept of each of those

    @property
    def is_trivial(self) -> bool:
        return False

    @property
    def how(self) -> str:
        how = "while loop, one turn" if self.condition else f"loop of {self.nodes[0].params['length']} turns"
        return f"{how}, keeping {format_bytes(sum(self.kept.values()))}" if self.kept else how

    @property
    def caveat(self) -> str:
        return "those of one turn, since only the run decides how many there are" if self.condition else ""

    @property
    def subplans(self) -> list["Plan"]:
        parts = [part for part in (self.condition, self.body) if part]
        return [plan for part in parts for plan in (part.hoisted, part.plan) if plan]


@dataclass(eq=False, kw_only=True)
class Branch(Step):
    """A choice between plans. Its figures are those of the most expensive."""

    branches: list["Plan"]
    # For each branch that cannot run, and whose plan is therefore empty, the error to raise if it is taken.
    refusals: dict[int, str] = field(default_factory=dict)

    @property
    def is_trivial(self) -> bool:
        return False

    @property
    def how(self) -> str:
        refused = f", {len(self.refusals)} refused if taken" if self.refusals else ""
        return f"one of {len(self.branches)} branches{refused}"

    @property
    def caveat(self) -> str:
        return "those of the most expensive branch"

    @property
    def subplans(self) -> list["Plan"]:
        return self.branches


@dataclass(eq=False, repr=False)
class Plan:
    """What a call will do. Print it for a table of its passes.

    ``bytes_read``, ``bytes_written`` and ``kernel_calls`` count every iteration of a scan, one of a while
    loop, and the most expensive branch of a conditional. The bytes are those of files, scratch included.
    ``scratch_bytes`` is the most that intermediates hold on disk at once.
    """

    graph: Graph
    steps: list[Step]
    locations: dict[Value, Location]
    machine: Machine
    scratch_bytes: int = 0
    fits: bool = False  # whether every array of the program fits in memory whole
    workers: int = 0  # of the cluster, if there is one
    threads: int = 0
    unpacked_bytes: int = 0  # of inputs that are first inflated to scratch space, once for all calls
    request_bytes: int = 0  # the memory that is set aside for requests to remote arrays

    @property
    def budget(self) -> int:
        return self.machine.budget

    @functools.cached_property
    def used(self) -> frozenset[Value]:
        return frozenset(value for step in self.steps for value in step.inputs)

    def all_steps(self) -> Iterator[Step]:
        """Yield every step, those inside loops and branches too."""
        for step in self.steps:
            yield step
            for inner in step.subplans:
                yield from inner.all_steps()

    @property
    def kernel_calls(self) -> int:
        return sum(step.kernel_calls for step in self.steps)

    @property
    def tasks(self) -> int:
        """The tasks that compute on a cluster, counting one iteration of each loop."""
        return sum(step.tasks for step in self.all_steps())

    @property
    def passes(self) -> Sequence[Step]:
        """The steps that loop or touch a file; in a plan with none of those, all its steps."""
        return [step for step in self.steps if not step.is_trivial] or self.steps

    @property
    def bytes_read(self) -> int:
        return self.unpacked_bytes + sum(step.bytes_read for step in self.steps)

    @property
    def bytes_written(self) -> int:
        return self.unpacked_bytes + sum(step.bytes_written for step in self.steps)

    @property
    def disk_bytes(self) -> int:
        """The most that intermediates and results hold in scratch space."""
        on_disk = [value for value in self.graph.outputs if self.locations[value].medium is Medium.DISK]
        return self.scratch_bytes + sum(value.nbytes for value in on_disk)

    @property
    def peak_memory(self) -> int:
        return self.request_bytes + max((step.memory + step.resident for step in self.steps), default=0)

    @property
    def is_one_call(self) -> bool:
        """Whether the whole program fits in memory at once, and touches no file."""
        is_in_memory = all(location.medium is Medium.MEMORY for location in self.locations.values())
        return self.fits and is_in_memory and not any(isinstance(s, ExternalStep) for s in self.all_steps())

    def numbered(self, prefix: str = "") -> Iterator[tuple[str, Step, "Plan"]]:
        """Yield the passes with their numbers and their plans. Those inside pass 3 are 3a.1, 3a.2..."""
        for number, step in enumerate(self.passes, 1):
            yield f"{prefix}{number}", step, self
            for letter, plan in zip("abcdefghijklmnopqrstuvwxyz", step.subplans):
                if not all(inner.is_trivial for inner in plan.steps):
                    yield from plan.numbered(f"{prefix}{number}{letter}.")

    def _row(self, step: Step) -> list[str]:
        sizes = step.bytes_read, step.bytes_written, step.memory + step.resident
        on_disk = [
            v for v in step.outputs if v in self.locations and self.locations[v].medium is not Medium.MEMORY
        ]
        gives = sorted(on_disk or step.outputs, key=lambda value: -value.nbytes)
        results = " ".join(map(repr, gives[:2])) + (f" +{len(step.outputs) - 2}" if len(gives) > 2 else "")
        method = ", ".join([step.method, *(f"fused {region}" for region in step.regions)])
        return [method, *map(format_bytes, sizes), results, step.source]

    def __repr__(self) -> str:
        return self._listing().as_text()

    def _repr_html_(self) -> str:
        return self._listing().as_html()

    def _listing(self) -> Listing:
        rows = [[number, *plan._row(step)] for number, step, plan in self.numbered()]
        lines = [
            f"{_counted(len(self.passes), 'pass', 'passes')}: {format_bytes(self.bytes_read)} read, "
            f"{format_bytes(self.bytes_written)} written, {format_bytes(self.scratch_bytes)} of scratch, "
            f"at most {format_bytes(self.peak_memory)} of {format_bytes(self.budget)} in memory"
        ]
        if self.workers:
            lines.append(
                f"{_counted(self.tasks, 'task', 'tasks')} on {_counted(self.workers, 'worker', 'workers')}, "
                f"with {format_bytes(self.budget)} for each of {_counted(self.threads, 'thread', 'threads')}"
            )
        header = ["pass", "how", "read", "written", "memory", "gives", "source"]
        return Listing(lines, [header, *rows], (2, 3, 4), list(self._notes()))

    def _notes(self) -> Iterator[str]:
        numbers = defaultdict(list)
        for number, step, _ in self.numbered():
            numbers[step.caveat].append(number)
        for caveat in filter(None, numbers):
            yield f"The bytes of pass {', '.join(numbers[caveat])} are {caveat}."
        if self.unpacked_bytes:
            yield f"First, {format_bytes(self.unpacked_bytes)} of input is inflated to scratch space."


def _counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"
