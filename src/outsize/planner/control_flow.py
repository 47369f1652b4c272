"""Loops and branches over large values, which the host drives. Each body is planned once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from outsize.errors import UnsupportedError, format_bytes
from outsize.ir.control_flow import loop_signature
from outsize.ir.graph import Graph, Node, Value, flatten, needed, rebuild
from outsize.planner.keeping import offer_inputs
from outsize.planner.locations import IN_MEMORY, ON_DISK, Location, Medium, share_memory
from outsize.planner.materialize import find_materialized
from outsize.planner.patching import patch_in_place
from outsize.planner.plan import Branch, HostLoop, LoopBody, Plan, Step
from outsize.planner.problem import Problem, TooLarge
from outsize.planner.rounding import deciding_floats

Planner = Callable[[Graph, Problem], Plan]
_COUNTED = "bytes_read", "bytes_written", "kernel_calls"


def plan_control_flow(node: Node, operands: Sequence[Location], outer: Problem, planner: Planner) -> Step:
    return (_branch if node.name == "cond" else _loop)(node, operands, outer, planner)


def _inner(outer: Problem, inputs: Sequence[Location], outputs: Sequence[Location], budget: int) -> Problem:
    machine = replace(outer.machine, budget=budget, safety=1)
    return Problem(tuple(inputs), tuple(outputs), machine, outer.measure, is_inner=True)


def _homes(values: Sequence[Value], room: int) -> list[Location]:
    return share_memory([value.nbytes for value in values], room)


def _branch(node: Node, operands: Sequence[Location], outer: Problem, planner: Planner) -> Branch:
    problem = _inner(outer, operands[1:], _homes(node.outputs, outer.machine.buffer), outer.machine.working)
    plans, refusals = [], {}
    for i, branch in enumerate(node.params["branches"]):
        try:
            plans.append(planner(flatten(branch), problem))
        except (TooLarge, UnsupportedError) as error:
            # A branch may exist only to report an error, or serve inputs of another kind.
            refusals[i] = _refusal_if_taken(node, error, outer.machine.budget)
            if len(refusals) == len(node.params["branches"]):
                raise
            plans.append(Plan(Graph([], [], [], {}), [], {}, problem.machine))
    figures = {name: max(getattr(plan, name) for plan in plans) for name in (*_COUNTED, "scratch_bytes")}
    memory = max(plan.peak_memory for plan in plans)
    return Branch(
        nodes=[node], inputs=node.inputs, outputs=node.outputs, branches=plans, refusals=refusals,
        memory=memory, **figures,
    )  # fmt: skip


def _refusal_if_taken(node: Node, error: TooLarge | UnsupportedError, budget: int) -> str:
    taken = f"The conditional at {node.source or 'an unknown line'} took a branch that cannot run."
    if isinstance(error, UnsupportedError):
        return f"{taken} {error}"
    culprit = error.node or node
    return (
        f"{taken} Its `{culprit.name}` at {culprit.source or 'an unknown line'} needs "
        f"{format_bytes(error.needed)} at once, and the budget is {format_bytes(budget)}. Raise the budget "
        "to twice what it needs, or apply it to parts of its operands."
    )


def _loop(node: Node, operands: Sequence[Location], outer: Problem, planner: Planner) -> HostLoop:
    loop, room = loop_signature(node.name, node.params), outer.machine.buffer // outer.machine.safety
    budget = outer.machine.working - 2 * room  # the carries and the hoisted values wait in memory
    tested, constants, _, scanned = loop.split(operands)
    carries, graph = _homes(node.outputs[: loop.carried], room), flatten(loop.body)
    state = graph.inputs[loop.constants : loop.constants + loop.carried]
    unchanged = [new is old for new, old in zip(graph.outputs, state)]
    stored = {i: old for i, old in enumerate(state) if carries[i].is_file and not unchanged[i]}
    graph, patched = patch_in_place(graph, stored, outer.machine)
    patches = graph.outputs[len(node.outputs) :]
    results = carries + [ON_DISK._replace(medium=Medium.GIVEN)] * (len(node.outputs) - loop.carried)
    results += _homes(patches, budget // 8)

    problem = _inner(outer, [*constants, *carries, *map(_one_row, scanned)], results, budget)
    is_fixed = [True] * len(constants) + unchanged + [False] * len(scanned)
    body = _with_hoisting(graph, problem, is_fixed, room, planner)
    condition = None
    if loop.condition:
        problem = _inner(outer, [*tested, *carries], [IN_MEMORY], budget)
        condition = _with_hoisting(
            flatten(loop.condition), problem, [True] * len(tested) + unchanged, room, planner
        )
    parts = [part for part in (body, condition) if part]
    iterations = 1 if condition else node.params["length"]
    runs = [(part.plan, iterations) for part in parts] + [(part.hoisted, 1) for part in parts if part.hoisted]
    figures: dict[str, Any] = {
        name: sum(times * getattr(plan, name) for plan, times in runs) for name in _COUNTED
    }
    for i in dict(patched):  # the carry is copied once
        figures["bytes_read"] += node.outputs[i].nbytes * loop.split(operands)[2][i].is_file
        figures["bytes_written"] += node.outputs[i].nbytes
    for (_, name), part, home in zip(patched, patches[::2], results[len(node.outputs) :: 2]):
        figures["bytes_read"] += iterations * part.nbytes * (home.is_file + name.startswith("scatter-"))
        figures["bytes_written"] += iterations * part.nbytes
    waiting = list(zip(node.outputs, carries))
    for prelude in filter(None, (part.hoisted for part in parts)):
        waiting += [(value, prelude.locations[value]) for value in prelude.graph.outputs]
    held = {medium: sum(value.nbytes for value, at in waiting if at.medium is medium) for medium in Medium}
    step = HostLoop(
        nodes=[node], inputs=node.inputs, outputs=node.outputs, body=body, condition=condition,
        patched=patched, memory=held[Medium.MEMORY] + max(plan.peak_memory for plan, _ in runs),
        scratch_bytes=held[Medium.DISK] + max(plan.scratch_bytes for plan, _ in runs),
        **figures,
    )  # fmt: skip
    hoisted = range(len(is_fixed), len(body.plan.graph.inputs))
    return offer_inputs(step, [*(i for i, fixed in enumerate(is_fixed) if fixed), *hoisted], outer)


def _with_hoisting(
    graph: Graph, problem: Problem, is_fixed: list[bool], room: int, planner: Planner
) -> LoopBody:
    """Plan a body, after moving out of it the materialized values that depend on fixed inputs alone."""
    varying = {value for value, fixed in zip(graph.inputs, is_fixed, strict=True) if not fixed}
    for node in graph.nodes:
        if node.has_effects or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    pure = [node for node in graph.nodes if not node.has_effects]
    materialized = find_materialized(graph, problem.machine, {})
    known = [v for node in graph.nodes if node in materialized for v in node.outputs if v not in varying]
    # The two plans cannot see each other, so what they must agree on to the last bit is hoisted too.
    before = set(needed(pure, known))
    known += [value for value in deciding_floats(graph) if value.node in before and value not in known]
    trial = rebuild(graph, given=known)
    used = {*trial.outputs, *(value for node in trial.nodes for value in node.inputs)}
    hoisted = [value for value, stand_in in zip(known, trial.inputs[len(graph.inputs) :]) if stand_in in used]
    if not hoisted:
        return LoopBody(planner(graph, problem), None)
    homes = tuple(_homes(hoisted, room // 2))
    prelude = planner(
        Graph(graph.inputs, needed(pure, hoisted), hoisted, graph.constants), replace(problem, outputs=homes)
    )
    return LoopBody(
        planner(rebuild(graph, given=hoisted), replace(problem, inputs=problem.inputs + homes)), prelude
    )


def _one_row(location: Location) -> Location:
    """Return the location of one index along an array's first axis."""
    order = location.order and tuple(axis - 1 for axis in location.order if axis)
    return location._replace(order=order or None, chunks=(location.chunks and location.chunks[1:]) or None)
