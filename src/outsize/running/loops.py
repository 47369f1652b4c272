"""Driving a loop from Python."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from outsize.planning.places import Space
from outsize.planning.plan import Loop, Turn
from outsize.running import arrays
from outsize.running.arrays import Stored, as_source
from outsize.storage import Sink, views

if TYPE_CHECKING:
    from outsize.running.runner import Runner


class _Repeated:
    """Runs a body or a condition, and before its first turn what was hoisted out of it."""

    def __init__(self, runner: "Runner", turn: Turn, constants: Sequence[Stored]) -> None:
        self.runner, self.turn, self.constants = runner, turn, constants
        self.hoisted: list[Stored] | None = None

    def __call__(self, operands: Sequence[Stored], sinks: Mapping[int, Sink]) -> list[Any]:
        inputs = [*self.constants, *operands]
        if self.hoisted is None:
            self.hoisted = self.runner.run(self.turn.hoisted, inputs, {}) if self.turn.hoisted else []
        return self.runner.run(self.turn.plan, inputs + self.hoisted, sinks)


def iterate(runner: "Runner", step: Loop, operands: list[Stored], spaces: list[Space]) -> list[Any]:
    """The results of a scan or a while loop."""
    first, second = itertools.accumulate(step.constants)
    carried, params = step.carried, step.nodes[0].params
    state, scanned = operands[second : second + carried], [as_source(x) for x in operands[second + carried :]]
    body = _Repeated(runner, step.body, operands[first:second])
    condition = step.condition and _Repeated(runner, step.condition, operands[:first])
    stacks = [runner.sink(value, space) for value, space in zip(step.outputs[carried:], spaces[carried:])]
    owned: dict[int, Any] = {}  # the carries that nothing else reads, and so may be changed
    for i in itertools.count() if condition else range(params["length"])[:: -1 if params["reverse"] else 1]:
        if condition and not arrays.scalar(condition(state, {})[0]):
            break
        sinks = {carried + j: views.RowSink(stack, i) for j, stack in enumerate(stacks)}
        results = body([*state, *(views.Row(source, i) for source in scanned)], sinks)
        starts = iter(results[len(step.outputs) :])
        held = {id(result) for result in results}
        for j in step.patched:
            value, part = step.outputs[j], results[j]
            if owned.get(j) is not state[j] or id(state[j]) in held:
                owned[j] = runner.copied(state[j], value, Space.DISK)
            corner = [
                min(max(arrays.scalar(next(starts)), 0), n - m) for n, m in zip(value.shape, part.shape)
            ]
            arrays.copy(part, owned[j], runner.plan.budget // 16, corner)
            results[j] = owned[j]
        state = results[:carried]
    return [*state, *map(runner.written, stacks)]
