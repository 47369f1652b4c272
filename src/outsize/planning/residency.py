"""Which intermediates stay in memory between steps, and which are spilled."""

from collections.abc import Sequence

import numpy as np

from outsize.planning.agenda import view_place
from outsize.planning.places import IN_MEMORY, ON_DISK, Place, Space
from outsize.planning.plan import Step
from outsize.program.graph import Graph, Value
from outsize.tiling.stored import VIEWS

_TINY = 64  # bytes that are never worth a file


def settle(graph: Graph, steps: Sequence[Step], places: dict[Value, Place], budget: int) -> int:
    """Place every value, and tell each step what is resident and what it frees. Returns the peak scratch.

    Values that hold least memory for the shortest time are kept first, so what is spilled is large
    or far from its use.
    """
    born = {value: i for i, step in enumerate(steps) for value in step.outputs}
    last = {value: i for i, step in enumerate(steps) for value in (*step.outputs, *step.inputs)}
    last.update(dict.fromkeys(graph.outputs, len(steps)))
    for value, i in last.items():
        if i < len(steps):
            steps[i].frees.append(value)
    views = [step for step in steps if step.nodes[0].primitive in VIEWS]
    for step in reversed(views):
        last.update({value: max(last[value], last[step.outputs[0]]) for value in step.inputs})
        del born[step.outputs[0]]

    resident, scratch = np.zeros(len(steps)), np.array([step.scratch_bytes for step in steps], float)
    room = np.array([min(budget - step.memory, budget // 2) for step in steps])
    for value in sorted(born, key=lambda v: (v not in places, v.nbytes * (last[v] - born[v] + 1))):
        alive = slice(born[value], last[value] + 1)
        if value not in places:
            fits = value.nbytes <= _TINY or (resident[alive] + value.nbytes <= room[alive]).all()
            places[value] = IN_MEMORY if fits else ON_DISK
        if places[value].space is Space.DISK and last[value] < len(steps):
            scratch[alive] += value.nbytes
        if places[value].space is Space.MEMORY:
            # A pass with no loop counts its own results.
            resident[alive.start + steps[alive.start].holds_results : alive.stop] += value.nbytes
    for step in views:
        places[step.outputs[0]] = view_place([places.get(value, IN_MEMORY) for value in step.inputs])
    for step, nbytes in zip(steps, resident):
        step.resident = int(nbytes)
    return int(scratch.max(initial=0))
