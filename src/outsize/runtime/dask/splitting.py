"""Where each step of a plan runs, and in how many tasks."""

import itertools
import math
from dataclasses import replace

from outsize.external.base import Stage
from outsize.ir.graph import Node, bodies, flatten
from outsize.machine import MIB
from outsize.planner.keeping import keep_nothing
from outsize.planner.plan import Branch, ExternalStep, HostLoop, LoopBody, Pass, Plan, Step

_TASKS_PER_THREAD = 8  # so that threads end together, and a lost task is a small loss
_STAGE_TASKS_PER_THREAD = 4  # fewer, since some operations have hundreds of short stages
_SHORTEST_TASK = 0.05  # seconds, beside which Dask's own work on a task is small


def small_bytes(plan: Plan) -> int:
    """Arrays up to this size travel in messages, and larger ones through files."""
    return min(max(plan.machine.large, MIB // 16), 4 * MIB)


def calls_back(node: Node) -> bool:
    """Whether a node runs the client's Python, which no worker can."""
    inner = (inner for body in bodies(node) for inner in flatten(body).nodes)
    return node.has_effects or "callback" in node.name or any(map(calls_back, inner))


def is_small(step: Step, small: int) -> bool:
    is_one_tile = not isinstance(step, Pass) or (math.prod(step.counts) == 1 and step.memory <= 8 * small)
    return is_one_tile and step.touched <= small


def is_remote(step: Step, small: int) -> bool:
    if isinstance(step, Pass):
        return not (is_small(step, small) or any(map(calls_back, step.computed)))
    return isinstance(step, ExternalStep) and not is_small(step, small)


def tile_ranges(step: Pass, threads: int) -> list[range]:
    """The tiles of each task. The results do not depend on this choice."""
    counts = step.counts
    free = len(counts) - step.is_sequential  # a carry runs along the innermost loop
    wanted = min(max(int(step.tiles.seconds / _SHORTEST_TASK), threads), _TASKS_PER_THREAD * threads)
    if not free:
        return [range(math.prod(counts))]
    # The outermost loop that will do is cut at powers of two, so an accumulator leaves a task in one part.
    loop = next((k for k in range(free) if math.prod(counts[: k + 1]) >= wanted), free - 1)
    outer, inner = math.prod(counts[:loop]), math.prod(counts[loop + 1 :])
    length = 1 << max((counts[loop] * outer // wanted).bit_length() - 1, 0)
    starts = [(i * counts[loop] + j) * inner for i in range(outer) for j in range(0, counts[loop], length)]
    return list(itertools.starmap(range, itertools.pairwise([*starts, math.prod(counts)])))


def task_ranges(stage: Stage, threads: int) -> list[range]:
    """Return the tasks of a stage that each of Dask's tasks runs."""
    count = min(stage.tasks, _STAGE_TASKS_PER_THREAD * threads)
    return [range(i * stage.tasks // count, (i + 1) * stage.tasks // count) for i in range(count)]


def with_places(plan: Plan, threads: int, small: int) -> Plan:
    """Return a plan whose steps say where they run, and in how many tasks."""

    def within(body: LoopBody) -> LoopBody:
        return LoopBody(
            with_places(body.plan, threads, small), body.hoisted and with_places(body.hoisted, threads, small)
        )

    def placed(step: Step) -> Step:
        if isinstance(step, HostLoop):
            step = keep_nothing(step)
            return replace(step, body=within(step.body), condition=step.condition and within(step.condition))
        if isinstance(step, Branch):
            return replace(step, branches=[with_places(branch, threads, small) for branch in step.branches])
        if not is_remote(step, small):
            is_held_back = isinstance(step, Pass) and not is_small(step, small)
            return replace(step, where="on the client" + " for a callback" * is_held_back)
        if isinstance(step, ExternalStep):
            tasks = sum(
                len(task_ranges(s, threads))
                for s in step.op.divided().stages(step.inputs, step.outputs, step.task_memory)
            )
        else:
            assert isinstance(step, Pass)
            tasks = len(tile_ranges(step, threads))
        return replace(step, tasks=tasks, where="on one worker" if tasks == 1 else f"{tasks} tasks")

    return replace(plan, steps=list(map(placed, plan.steps)))
