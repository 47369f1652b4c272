"""Buffer assignment: which intermediates stay in memory between steps, and which go to scratch files."""

from dataclasses import replace

import numpy as np

from outsize.external.base import is_view
from outsize.ir.control_flow import loop_signature
from outsize.ir.graph import Value
from outsize.planner.keeping import keep_inputs
from outsize.planner.locations import IN_MEMORY, ON_DISK, Medium, view_location
from outsize.planner.plan import Branch, HostLoop, Plan, Step, ViewStep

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
    for i, step in enumerate(steps):
        if isinstance(step, HostLoop):
            dying = [value for value in step.inputs if value in born and last[value] == i]
            spent = [v for v in dying if locations[v].medium is Medium.DISK and _is_unshared(v, steps[:i])]
            steps[i] = keep_inputs(_consuming(step, spent), machine.budget)
    return replace(plan, steps=steps, locations=locations, scratch_bytes=int(scratch.max(initial=0)))


def _is_unshared(value: Value, earlier: list[Step]) -> bool:
    """Return True if no other value can be the same array, as a view or the result of a loop may be."""
    for step in earlier:
        may_forward = isinstance(step, HostLoop | Branch | ViewStep)
        is_own = isinstance(step, HostLoop) and not step.condition and step.nodes[0].params["length"] > 0
        own = [step.outputs[i] for i, _ in step.patched] if isinstance(step, HostLoop) and is_own else []
        if may_forward and (value in step.inputs or (value in step.outputs and value not in own)):
            return False
    return True


def _consuming(step: HostLoop, spent: list[Value]) -> HostLoop:
    """Return a loop that does not copy the ``spent`` arrays before it changes them."""
    starts = loop_signature(step.nodes[0].name, step.nodes[0].params).split(step.inputs)[2]
    consumed = [i for i in dict(step.patched) if starts[i] in spent and step.inputs.count(starts[i]) == 1]
    size = sum(starts[i].nbytes for i in consumed)
    read, written = max(step.bytes_read - size, 0), step.bytes_written - size
    return replace(step, consumed=consumed, bytes_read=read, bytes_written=written)
