"""Buffer assignment: which intermediates stay in memory between steps, and which go to scratch files."""

from dataclasses import replace

import numpy as np

from outsize.external.base import is_view
from outsize.ir.graph import Value
from outsize.planner.locations import IN_MEMORY, ON_DISK, Medium, view_location
from outsize.planner.plan import Plan

_TINY = 64  # bytes that are never worth a file


def allocate(plan: Plan) -> Plan:
    """Return a plan in which every value has a location, and each step knows what is resident beside it.

    Values that hold least memory for the shortest time are kept first, so what is spilled is large
    or far from its use.
    """
    steps, locations, machine = plan.steps, dict(plan.locations), plan.machine
    born = {value: i for i, step in enumerate(steps) for value in step.outputs}
    last = {value: i for i, step in enumerate(steps) for value in (*step.outputs, *step.inputs)}
    last.update(dict.fromkeys(plan.graph.outputs, len(steps)))
    last_uses: list[list[Value]] = [[] for _ in range(len(steps) + 1)]
    for value, i in last.items():
        last_uses[i].append(value)
    views = [step for step in steps if is_view(step.nodes[0])]
    for step in reversed(views):  # a view takes no room, and keeps its operands alive
        last.update({value: max(last[value], last[step.outputs[0]]) for value in step.inputs})
        del born[step.outputs[0]]

    resident, scratch = np.zeros(len(steps)), np.array([step.scratch_bytes for step in steps], float)
    room = np.array([min(machine.budget - step.memory, machine.kept) for step in steps])
    for value in sorted(born, key=lambda v: (v not in locations, v.nbytes * (last[v] - born[v] + 1))):
        alive = slice(born[value], last[value] + 1)
        if value not in locations:
            fits = value.nbytes <= _TINY or (resident[alive] + value.nbytes <= room[alive]).all()
            locations[value] = IN_MEMORY if fits else ON_DISK
        if locations[value].medium is Medium.DISK and last[value] < len(steps):
            scratch[alive] += value.nbytes
        if locations[value].medium is Medium.MEMORY:
            # A pass with no loop counts its own results.
            resident[alive.start + steps[alive.start].holds_results : alive.stop] += value.nbytes
    for step in views:
        locations[step.outputs[0]] = view_location([locations.get(value, IN_MEMORY) for value in step.inputs])
    steps = [
        replace(step, resident=int(n), last_uses=done) for step, n, done in zip(steps, resident, last_uses)
    ]
    return replace(plan, steps=steps, locations=locations, scratch_bytes=int(scratch.max(initial=0)))
