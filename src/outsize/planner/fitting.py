"""The steps of a plan: their first form, and their tiles and traffic once every value has a location."""

import math
from dataclasses import replace

from outsize.external.base import ExternalOp, operation_of
from outsize.ir.graph import Node, Value
from outsize.planner.control_flow import Planner, plan_control_flow
from outsize.planner.cost import CostModel
from outsize.planner.locations import IN_MEMORY, Medium
from outsize.planner.plan import ExternalStep, Pass, Plan, Step, ViewStep
from outsize.planner.problem import Problem, TooLarge, Underestimated
from outsize.planner.schedule import Candidate, Schedule
from outsize.planner.tile_search import TileSearch

_WAITING_THREADS = 16


def make_steps(schedule: Schedule, problem: Problem, planner: Planner) -> Plan:
    """Return the plan of a schedule, with provisional tiles. ``planner`` plans loops' bodies and branches."""
    estimator, memory = schedule.estimator, problem.machine.working

    def step(item: Candidate | Node) -> Step:
        if isinstance(item, Candidate):
            inputs, outputs = (
                [*dict.fromkeys(a.value for a in side)] for side in (item.nest.body.reads, item.nest.results)
            )
            return Pass(
                nodes=item.members,
                inputs=inputs,
                outputs=outputs,
                memory=item.tiles.memory,
                nest=item.nest,
                tiles=item.tiles,
            )
        op = operation_of(item)
        if op is None:
            return plan_control_flow(item, list(map(estimator.locate, item.inputs)), problem, planner)
        if not isinstance(op, ExternalOp):
            return ViewStep(nodes=[item], inputs=item.inputs, outputs=item.outputs)
        held, staging = memory, 0
        if (least := op.least_memory()) is not None:
            places = map(estimator.locate, (*item.inputs, *item.outputs))
            staging = max(p.workspace if p.chunks else min(p.workspace, problem.machine.row) for p in places)
            held = max(memory, least + staging)
        scratch = op.cost(item.inputs, item.outputs, held - staging).scratch_peak
        return ExternalStep(
            nodes=[item],
            inputs=item.inputs,
            outputs=item.outputs,
            memory=held,
            staging=staging,
            scratch_bytes=scratch,
        )

    return Plan(
        estimator.graph, list(map(step, schedule.steps)), estimator.fixed, problem.machine, fits=problem.whole
    )


def fit_steps(plan: Plan, problem: Problem) -> Plan:
    """Return a plan whose passes have their final tiles, and whose steps know what they read and write."""
    steps = []
    for step in plan.steps:
        if isinstance(step, Pass):
            step = _with_tiles(step, plan, problem)
        elif isinstance(step, ExternalStep):
            step = _with_traffic(step, plan)
        if step.memory + step.resident > plan.budget:
            raise TooLarge(step.nodes[0], step.memory + step.resident)
        steps.append(step)
    return replace(plan, steps=steps)


def _with_traffic(step: ExternalStep, plan: Plan) -> ExternalStep:
    def on_disk(value: Value) -> bool:
        return plan.locations.get(value, IN_MEMORY).medium is not Medium.MEMORY

    moved = step.op.cost(step.inputs, step.outputs, step.task_memory)
    read = sum(nbytes for nbytes, value in zip(moved.operands, step.inputs) if on_disk(value))
    written = sum(value.nbytes for value in step.outputs if on_disk(value))
    return replace(
        step, bytes_read=moved.scratch + moved.reread + read, bytes_written=moved.scratch + written
    )


def _with_tiles(step: Pass, plan: Plan, problem: Problem) -> Pass:
    """Choose a pass's tiles for the memory that is left, shrinking them until its compiled kernel fits."""
    room, model = plan.budget - step.resident, CostModel(step.nest, plan.locations.__getitem__, plan.machine)
    search, inflation = TileSearch(model), 1.0
    while tiles := search.final(room, inflation):
        step = replace(step, tiles=tiles, memory=tiles.memory)
        at_worst = model.memory(
            tiles.tile, tiles.block, tiles.workers, model.most_temporary_bytes(tiles.tile)
        )
        most = min(plan.machine.cores, math.prod(step.counts))
        if problem.measure and (at_worst > room or tiles.workers < most):
            measured = problem.measure(step)
            # XLA may have fused so much that more threads fit.
            needs = {
                n: model.memory(tiles.tile, tiles.block, n, measured) for n in range(tiles.workers, most + 1)
            }
            workers = max(
                (n for n, memory in needs.items() if memory <= room * 9 // 10), default=tiles.workers
            )
            step = replace(step, tiles=tiles._replace(workers=workers), memory=needs[workers])
            inflation = max(
                inflation * 1.25, 1.1 * measured / max(model.temporary_bytes(tiles.block, tiles.tile), 1)
            )
        if step.memory <= room:
            step = _with_helpers(step, model, most, room * 9 // 10)
            read, written = (model.disk_bytes(side, tiles.tile) for side in (model.reads, model.writes))
            return replace(step, bytes_read=read, bytes_written=written, kernel_calls=math.prod(step.counts))
        if tiles.tile == search.smallest().tile and tiles.workers == 1:
            break
    raise Underestimated(step.nodes[0], step.resident + max(step.memory, search.smallest(inflation).memory))


def _with_helpers(step: Pass, model: CostModel, threads: int, room: int) -> Pass:
    """Where more kernels do not fit, their tiles may still, so that idle cores decode the next.

    A thread that waits for a server needs no core at all.
    """
    tiles = step.tiles
    if any(transfer.location.is_remote for transfer in (*model.reads, *model.writes)):
        threads = max(threads, min(_WAITING_THREADS, math.prod(step.counts)))
    elif model.machine.is_accelerator or not model.disk_bytes(model.reads, tiles.tile):
        return step
    if tiles.shares_panels:
        return step
    each = math.ceil(model.buffers(tiles.tile) + 2 * model.states(tiles.tile) + model.staging) + 1
    helpers = max(0, min(threads - tiles.workers, (room - step.memory) // each))
    return replace(step, tiles=tiles._replace(helpers=helpers), memory=step.memory + helpers * each)
