"""Spare memory keeps the first rows of the files that a loop reads at every turn.

A cache of the latest tiles would never hit, since each turn starts again from the first.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from outsize.ir.control_flow import loop_signature
from outsize.ir.graph import Value
from outsize.planner.cost import CostModel
from outsize.planner.plan import Branch, ExternalStep, HostLoop, Pass, Plan, Step, ViewStep
from outsize.planner.problem import Problem

_FEWEST_TURNS = 4  # of a plain file, whose pages may be cached and cost far less to map than to copy
_SMALLEST_SHARE = 32  # to keep less than this part of a file is not worth the memory


def offer_inputs(step: HostLoop, fixed: list[int], outer: Problem) -> HostLoop:
    """Return a loop that names the files among its body's ``fixed`` inputs that are worth keeping."""
    plan, turns = step.body.plan, step.nodes[0].params.get("length", math.inf)
    worthwhile = []
    for i in fixed:
        value = plan.graph.inputs[i]
        at, uses = plan.locations[value], list(_uses(plan, value))
        is_by_rows = value.ndim and value.size and at.is_file and not (at.order and at.order[0])
        # A view of a kept array could not be mapped.
        if is_by_rows and not any(isinstance(use, ViewStep) for use in uses):
            reads = _bytes_read(plan, value) / value.nbytes
            is_small = value.nbytes <= outer.machine.large  # a lookup in it may touch every page
            if reads and turns > 1 and (at.chunks or (1 if is_small else reads) * turns >= _FEWEST_TURNS):
                worthwhile.append(i)
    if outer.is_inner or not worthwhile:
        return step
    estimated = max(inner.peak_memory for inner in step.subplans)
    certain = max(_certain_memory(inner, outer) for inner in step.subplans)
    return replace(step, fixed=worthwhile, memory=step.memory + max(certain - estimated, 0))


def keep_inputs(step: HostLoop, budget: int) -> HostLoop:
    """Return a loop that fills most of what is left of the budget with the inputs that it reads most."""
    plan, spare, kept = step.body.plan, budget * 7 // 8 - step.memory - step.resident, {}
    inputs = {i: plan.graph.inputs[i] for i in step.fixed}
    for i in sorted(
        inputs, key=lambda i: (-_bytes_read(plan, inputs[i]) // inputs[i].nbytes, inputs[i].nbytes)
    ):
        value, chunks = inputs[i], plan.locations[inputs[i]].chunks
        unit = value.nbytes // value.shape[0] * (chunks[0] if chunks else 1)
        size = value.nbytes if value.nbytes <= spare else spare // unit * unit
        if size * _SMALLEST_SHARE >= value.nbytes:
            kept[i], spare = size, spare - size
    step = replace(step, kept=kept, memory=step.memory + sum(kept.values()))
    return replace(step, bytes_read=step.bytes_read - _saved(step))


def keep_nothing(step: HostLoop) -> HostLoop:
    """Undo `keep_inputs`, for a back end whose passes do not run in this process."""
    memory = step.memory - sum(step.kept.values())
    return replace(step, kept={}, memory=memory, bytes_read=step.bytes_read + _saved(step))


def _saved(step: HostLoop) -> int:
    plan, saved = step.body.plan, 0
    for i, size in ({} if step.condition else step.kept).items():
        value = plan.graph.inputs[i]
        saved += step.nodes[0].params["length"] * _bytes_read(plan, value) * size // value.nbytes - size
    return saved


def _inner_inputs(step: Step, value: Value) -> list[tuple[Plan, Value]]:
    """Return the plans of a loop or a branch that take a value as it is, each with its name there."""
    if isinstance(step, Branch):
        pairs = [(plan, zip(step.inputs[1:], plan.graph.inputs)) for plan in step.branches]
    elif isinstance(step, HostLoop):
        constants = loop_signature(step.nodes[0].name, step.nodes[0].params).split(step.inputs)[1]
        pairs = [(step.body.plan, zip(constants, step.body.plan.graph.inputs))]
    else:
        return []
    return [(plan, inner) for plan, names in pairs for outer, inner in names if outer is value]


def _uses(plan: Plan, value: Value) -> Iterator[Step]:
    for step in plan.steps:
        if value in step.inputs:
            yield step
            for inner, name in _inner_inputs(step, value):
                yield from _uses(inner, name)


def _model(step: Pass, plan: Plan) -> CostModel:
    return CostModel(step.nest, plan.locations.__getitem__, plan.machine)


def _bytes_read(plan: Plan, value: Value) -> int:
    """Return what one run of a plan reads of a file, in passes over all of it."""
    total = 0
    for step in plan.steps:
        inner = _inner_inputs(step, value)
        if isinstance(step, Pass) and value in step.inputs:
            model = _model(step, plan)
            reads = [read for access, read in zip(step.nest.body.reads, model.reads) if access.value is value]
            sizes = (model.disk_bytes([read], step.tiles.tile) for read in reads)
            total += sum(size for size in sizes if size >= 0.99 * value.nbytes)
        elif isinstance(step, ExternalStep) and value in step.inputs:
            moved = step.op.cost(step.inputs, step.outputs, step.task_memory)
            total += sum(size for size, operand in zip(moved.operands, step.inputs) if operand is value)
        elif isinstance(step, Branch):
            counted = max(step.branches, key=lambda branch: branch.bytes_read)
            total += sum(_bytes_read(branch, name) for branch, name in inner if branch is counted)
        else:
            total += step.nodes[0].params.get("length", 1) * sum(_bytes_read(*pair) for pair in inner)
    return total


def _certain_memory(plan: Plan, outer: Problem) -> int:
    """Return a plan's peak by the compiler's account. It was not asked while there was room to spare."""
    peak = plan.peak_memory
    for step in plan.steps:
        if isinstance(step, Pass):
            model, tiles = _model(step, plan), step.tiles
            size = tiles.tile, tiles.block, tiles.workers
            if (
                outer.measure
                and step.resident + model.memory(*size, model.most_temporary_bytes(tiles.tile)) > peak
            ):
                peak = max(peak, step.resident + model.memory(*size, outer.measure(step)))
        for inner in step.subplans:
            peak = max(peak, step.resident + step.memory - inner.peak_memory + _certain_memory(inner, outer))
    return peak
