"""Plans for arrays behind a URL: memory for requests in flight, and one fetch for several passes."""

import math
from collections.abc import Callable
from dataclasses import replace

from outsize.ir.control_flow import loop_signature
from outsize.ir.graph import Builder, Graph, Node, Value, rebuild
from outsize.planner.cost import CostModel
from outsize.planner.materialize import stored_copy
from outsize.planner.plan import Branch, ExternalStep, HostLoop, Pass, Plan, Step, ViewStep
from outsize.planner.problem import Problem, TooLarge

_MOST_FOR_REQUESTS = 2**29
_WORTH_A_COPY = 1.25  # fetches of an array; writing it and reading it back is cheap beside another


def plan_for_requests(graph: Graph, problem: Problem, planner: Callable[[Graph, Problem], Plan]) -> Plan:
    """Return what ``planner`` makes of a problem, with room for requests if it has remote arrays."""
    if not any(location.is_remote for location in (*problem.inputs, *problem.outputs)):
        return planner(graph, problem)
    machine = problem.machine
    room = min(machine.budget // 4, _MOST_FOR_REQUESTS)
    try:
        smaller = replace(problem, machine=replace(machine, budget=machine.budget - room))
        return replace(_fetching_once(graph, smaller, planner), machine=machine, request_bytes=room)
    except TooLarge:
        return _fetching_once(graph, problem, planner)


def _fetching_once(graph: Graph, problem: Problem, planner: Callable[[Graph, Problem], Plan]) -> Plan:
    made = planner(graph, problem)
    repeated = [
        i
        for i, value in enumerate(made.graph.inputs)
        if problem.inputs[i].is_remote and bytes_fetched(made, value) > _WORTH_A_COPY * value.nbytes
    ]
    if not (repeated and problem.may_copy_remote):
        return made
    copies: dict[Value, Value] = {}
    wanted = {graph.inputs[i] for i in repeated}

    def visit(builder: Builder, node: Node, operands: list[Value]) -> list[Value]:
        for old, new in zip(node.inputs, operands):
            if old in wanted and old not in copies:
                copies[old] = stored_copy(builder, new, node)
        return builder.copy(node, [copies.get(old, new) for old, new in zip(node.inputs, operands)])

    try:
        return planner(rebuild(graph, visit), problem)
    except TooLarge:
        return made


def bytes_fetched(plan: Plan, value: Value) -> float:
    """Return what a run reads of a stored array. A while loop is taken to go on for ever."""
    return sum(_fetched_by(step, plan, value) for step in plan.steps if value in step.inputs)


def _fetched_by(step: Step, plan: Plan, value: Value) -> float:
    match step:
        case Pass():
            model = CostModel(step.nest, plan.locations.__getitem__, plan.machine)
            reads = [read for access, read in zip(step.nest.body.reads, model.reads) if access.value is value]
            return model.disk_bytes(reads, step.tiles.tile)
        case ExternalStep():
            moved = step.op.cost(step.inputs, step.outputs, step.task_memory)
            return sum(size for size, operand in zip(moved.operands, step.inputs) if operand is value)
        case ViewStep():
            [view] = step.outputs
            return bytes_fetched(plan, view) * min(value.nbytes / max(view.nbytes, 1), 1)
        case Branch():
            return max(_within(branch, step.inputs[1:], value) for branch in step.branches)
        case HostLoop():
            return _in_loop(step, value)
    return 0


def _within(plan: Plan | None, operands: list[Value], value: Value) -> float:
    pairs = zip(operands, plan.graph.inputs) if plan else ()
    return sum(bytes_fetched(plan, inner) for outer, inner in pairs if plan and outer is value)


def _in_loop(step: HostLoop, value: Value) -> float:
    node = step.nodes[0]
    tested, constants, start, scanned = loop_signature(node.name, node.params).split(step.inputs)
    operands = [*constants, *start, *scanned]
    once = _within(step.body.hoisted, operands, value) + value.nbytes * (value in start)
    each = _within(step.body.plan, operands, value) if value in (*constants, *scanned) else 0
    if any(
        size == value.nbytes and i < len(operands) and operands[i] is value for i, size in step.kept.items()
    ):
        once, each = once + value.nbytes, 0
    if step.condition:
        once += _within(step.condition.hoisted, tested, value)
        each += _within(step.condition.plan, tested, value)
    return once + (each and each * node.params.get("length", math.inf))
