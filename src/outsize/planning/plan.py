"""Plans and their steps: values that say what will run and what it will cost."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from outsize.errors import format_bytes, format_table
from outsize.planning.costs import Body
from outsize.planning.places import Place, Space
from outsize.planning.tiles import Tiles
from outsize.program.graph import Graph, Node, Value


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
    frees: list[Value] = field(default_factory=list)
    regions: list[str] = field(default_factory=list)  # the fused regions that it computes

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
        return self.nodes[0].name.replace("_", " ")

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

    body: Body
    tiles: Tiles

    @property
    def computed(self) -> list[Node]:
        return [entry.node for entry in self.body.region.entries]

    @property
    def counts(self) -> list[int]:
        return self.body.counts(self.tiles.tile)

    @property
    def is_sequential(self) -> bool:
        return bool(self.body.carriers)

    @property
    def is_trivial(self) -> bool:
        return super().is_trivial and math.prod(self.counts) == 1

    @property
    def holds_results(self) -> bool:
        return not self.body.extents

    @property
    def method(self) -> str:
        if not self.body.extents:
            return "whole"
        tile, extents = ("x".join(map(str, sizes)) for sizes in (self.tiles.tile, self.body.extents))
        return f"{math.prod(self.counts)} tiles of {tile} in {extents}" + ", sequential" * self.is_sequential


@dataclass(eq=False, kw_only=True)
class Routine(Step):
    """A view, an external sort, or a lookup or update of rows."""


@dataclass(eq=False)
class Turn:
    """A loop's body or condition, and what is hoisted out of it."""

    plan: "Plan"  # takes the function's own inputs and then the hoisted values
    hoisted: "Plan | None"  # takes the function's own inputs, and runs once


@dataclass(eq=False, kw_only=True)
class Loop(Step):
    """A loop that is driven from Python."""

    body: Turn
    condition: Turn | None  # None for a scan
    constants: tuple[int, int]  # how many operands belong to the condition, and to the body
    carried: int
    # A carry that is updated in place gives its new part instead, and appends that part's start.
    patched: list[int]

    @property
    def is_trivial(self) -> bool:
        return False

    @property
    def method(self) -> str:
        return "while loop, one turn" if self.condition else f"loop of {self.nodes[0].params['length']} turns"

    @property
    def subplans(self) -> list["Plan"]:
        turns = [turn for turn in (self.condition, self.body) if turn]
        return [plan for turn in turns for plan in (turn.hoisted, turn.plan) if plan]


@dataclass(eq=False, kw_only=True)
class Branch(Step):
    """A choice between plans. Its figures are those of the dearest."""

    branches: list["Plan"]

    @property
    def is_trivial(self) -> bool:
        return False

    @property
    def method(self) -> str:
        return f"one of {len(self.branches)} branches"

    @property
    def subplans(self) -> list["Plan"]:
        return self.branches


@dataclass(eq=False, repr=False)
class Plan:
    """What a call will do. Print it for a table of its passes.

    ``bytes_read`` and ``bytes_written`` count files, scratch included, and one turn of a while loop.
    ``scratch_bytes`` is the most that intermediates hold on disk at once.
    """

    graph: Graph
    steps: list[Step]
    places: dict[Value, Place]
    budget: int
    scratch_bytes: int
    fits: bool  # whether every array of the program fits in memory whole

    @property
    def passes(self) -> Sequence[Step]:
        """The steps that loop or touch a file; in a plan with none of those, all its steps."""
        return [step for step in self.steps if not step.is_trivial] or self.steps

    @property
    def bytes_read(self) -> int:
        return sum(step.bytes_read for step in self.steps)

    @property
    def bytes_written(self) -> int:
        return sum(step.bytes_written for step in self.steps)

    @property
    def peak_memory(self) -> int:
        return max((step.memory + step.resident for step in self.steps), default=0)

    @property
    def is_one_call(self) -> bool:
        """Whether the whole program fits in memory at once, and touches no file."""
        return self.fits and all(place.space is Space.MEMORY for place in self.places.values())

    def _rows(self, prefix: str) -> Iterator[list[str]]:
        for number, step in enumerate(self.passes, 1):
            sizes = step.bytes_read, step.bytes_written, step.memory + step.resident
            on_disk = [value for value in step.outputs if self.places[value].space is not Space.MEMORY]
            gives = sorted(on_disk or step.outputs, key=lambda value: -value.nbytes)
            results = " ".join(map(repr, gives[:2])) + (
                f" +{len(step.outputs) - 2}" if len(gives) > 2 else ""
            )
            method = ", ".join([step.method, *(f"fused {region}" for region in step.regions)])
            yield [f"{prefix}{number}", method, *map(format_bytes, sizes), results, step.source]
            for letter, plan in zip("abcdefghijklmnopqrstuvwxyz", step.subplans):
                if not all(inner.is_trivial for inner in plan.steps):
                    yield from plan._rows(f"{prefix}{number}{letter}.")

    def __repr__(self) -> str:
        rows = [["pass", "how", "read", "written", "memory", "gives", "source"], *self._rows("")]
        count = len(self.passes)
        summary = (
            f"{count} pass{'es' * (count != 1)}: {format_bytes(self.bytes_read)} read, "
            f"{format_bytes(self.bytes_written)} written, {format_bytes(self.scratch_bytes)} of scratch, "
            f"at most {format_bytes(self.peak_memory)} of {format_bytes(self.budget)} in memory"
        )
        return f"{summary}\n{format_table(rows, right=(2, 3, 4))}"
