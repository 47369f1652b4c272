"""Where each step of a plan runs, and in how many tasks."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from outsize.errors import format_bytes
from outsize.planning.places import MIB
from outsize.planning.plan import Branch, Loop, Pass, Plan, Routine, Step, Turn
from outsize.program.graph import Node, flatten
from outsize.running.nests import nest_of
from outsize.tiling.stored import VIEWS

_TASKS_PER_THREAD = 8  # so that threads end together, and a lost task is a small loss
_SHORTEST_TASK = 0.05  # seconds, beside which Dask's own work on a task is small


def small_bytes(plan: Plan) -> int:
    """Arrays up to this size travel in messages, and larger ones through files."""
    return min(max(plan.budget // 8, MIB // 16), 4 * MIB)


def steps_of(plan: Plan) -> Iterator[Step]:
    for step in plan.steps:
        yield step
        for inner in step.subplans:
            yield from steps_of(inner)


def calls_back(node: Node) -> bool:
    """Whether a node runs the client's Python, which no worker can."""
    bodies = [body for p in node.params.values() for body in (p if isinstance(p, tuple) else [p])]
    inner = (inner for body in bodies if hasattr(body, "eqns") for inner in flatten(body).nodes)
    return node.has_effects or "callback" in node.name or any(map(calls_back, inner))


def is_small(step: Step, small: int) -> bool:
    is_one_tile = not isinstance(step, Pass) or (math.prod(step.counts) == 1 and step.memory <= 8 * small)
    return is_one_tile and step.touched <= small


def is_remote(step: Step, small: int) -> bool:
    if isinstance(step, Pass):
        return not (is_small(step, small) or any(map(calls_back, step.computed)))
    return isinstance(step, Routine) and not (is_small(step, small) or step.nodes[0].primitive in VIEWS)


def tile_ranges(step: Pass, threads: int) -> list[range]:
    """The tiles of each task. The results do not depend on this choice."""
    counts = nest_of(step).counts
    free = len(counts) - step.is_sequential  # a carry runs along the innermost loop
    wanted = min(max(int(step.tiles.seconds / _SHORTEST_TASK), threads), _TASKS_PER_THREAD * threads)
    if not free:
        return [range(math.prod(counts))]
    # The outermost loop that will do is cut at powers of two, so a total leaves a task in one part.
    loop = next((k for k in range(free) if math.prod(counts[: k + 1]) >= wanted), free - 1)
    outer, inner = math.prod(counts[:loop]), math.prod(counts[loop + 1 :])
    length = 1 << max((counts[loop] * outer // wanted).bit_length() - 1, 0)
    starts = [(i * counts[loop] + j) * inner for i in range(outer) for j in range(0, counts[loop], length)]
    return list(itertools.starmap(range, itertools.pairwise([*starts, math.prod(counts)])))


@dataclass(eq=False, kw_only=True)
class _Placed(Step):
    tasks: int = 0  # none for a step that runs on the client
    where: str = ""

    @property
    def method(self) -> str:
        return ", ".join(filter(None, [super().method, self.where]))


@dataclass(eq=False, kw_only=True)
class _PlacedPass(_Placed, Pass):
    pass


@dataclass(eq=False, kw_only=True)
class _PlacedRoutine(_Placed, Routine):
    pass


@dataclass(eq=False, repr=False, kw_only=True)
class ClusterPlan(Plan):
    """A plan for each thread of a cluster. Its passes say where they run, and have a number of ``tasks``."""

    workers: int
    threads: int

    @property
    def tasks(self) -> int:
        """The tasks that compute, counting one turn of each loop."""
        return sum(step.tasks for step in steps_of(self) if isinstance(step, _Placed))

    def __repr__(self) -> str:
        summary, table = super().__repr__().split("\n", 1)
        tasks, workers, threads = (
            f"{n} {noun}{'s' * (n != 1)}"
            for n, noun in ((self.tasks, "task"), (self.workers, "worker"), (self.threads, "thread"))
        )
        sharing = f"{tasks} on {workers}, with {format_bytes(self.budget)} for each of {threads}"
        return "\n".join([summary, sharing, table])


def _recast(value: Any, kind: type, **changes: Any) -> Any:
    return kind(**{field.name: getattr(value, field.name) for field in dataclasses.fields(value)} | changes)


def explained(plan: Plan, workers: int, threads: int) -> ClusterPlan:
    small = small_bytes(plan)

    def placed(step: Step) -> Step:
        if isinstance(step, Loop):
            return dataclasses.replace(
                step, body=turn(step.body), condition=step.condition and turn(step.condition)
            )
        if isinstance(step, Branch):
            return dataclasses.replace(step, branches=list(map(within, step.branches)))
        kind = _PlacedPass if isinstance(step, Pass) else _PlacedRoutine
        if not is_remote(step, small):
            is_held_back = isinstance(step, Pass) and not is_small(step, small)
            return _recast(step, kind, where="on the client" + " for a callback" * is_held_back)
        tasks = len(tile_ranges(step, threads)) if isinstance(step, Pass) else 1
        return _recast(step, kind, tasks=tasks, where="on one worker" if tasks == 1 else f"{tasks} tasks")

    def within(inner: Plan) -> Plan:
        return dataclasses.replace(inner, steps=list(map(placed, inner.steps)))

    def turn(part: Turn) -> Turn:
        return dataclasses.replace(
            part, plan=within(part.plan), hoisted=part.hoisted and within(part.hoisted)
        )

    return _recast(within(plan), ClusterPlan, workers=workers, threads=threads)
