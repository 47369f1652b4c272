"""Replacing several values of a graph at once, for rewrites that must know every use of a value."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from outsize.ir.graph import ArrayFunction, Builder, Graph, Node, Value

# The nodes that use each value. None stands for the caller, who uses the results.
Users = defaultdict[Value, list[Node | None]]


@dataclass(frozen=True, eq=False)
class Edit:
    """``function(*operands)`` takes the place of ``outputs``, which need not come from one node.

    Two reads of one sort become one selection with ``Edit([low, high], select, [x, low_rank, high_rank])``.
    """

    outputs: Sequence[Value]
    function: ArrayFunction
    inputs: Sequence[Value]  # none of them may depend on the outputs


def users_of(graph: Graph) -> Users:
    users: Users = defaultdict(list)
    for node in graph.nodes:
        for value in dict.fromkeys(node.inputs):
            users[value].append(node)
    for value in graph.outputs:
        users[value].append(None)
    return users


def edited(graph: Graph, edits: Iterable[Edit]) -> Graph:
    """Return a graph with these edits made, or the same graph if there are none.

    An edit is made where its first output was. Inputs that were computed later are moved before it.
    """
    replaced: dict[Value, Edit] = {}
    for edit in edits:
        if replaced.keys().isdisjoint(edit.outputs):
            replaced.update(dict.fromkeys(edit.outputs, edit))
    if not replaced:
        return graph
    builder, done = Builder(), set[Node | Edit]()
    builder.constants.update(graph.constants)
    copies: dict[Value, Value] = {}

    def makers(values: Iterable[Value]) -> list[Node | Edit]:
        found = (replaced.get(value, value.node) for value in values)
        return [maker for maker in found if maker is not None and maker not in done]

    for node in graph.nodes:
        waiting = [*makers(node.outputs), node]
        while waiting:
            if missing := makers(waiting[-1].inputs):
                waiting += missing
                continue
            if (item := waiting.pop()) in done:
                continue
            done.add(item)
            operands = [copies.get(value, value) for value in item.inputs]
            if isinstance(item, Edit):
                results = builder.call(item.function, operands, item.outputs[0].node or node, item.outputs)
                copies.update(zip(item.outputs, results))
            else:
                results = builder.copy(item, operands)
                copies.update((old, new) for old, new in zip(item.outputs, results) if old not in replaced)
    for call in graph.calls():
        if replaced.keys().isdisjoint(call.outputs):
            call.note_copy(copies)
    return builder.finish(graph.inputs, [copies.get(value, value) for value in graph.outputs])
