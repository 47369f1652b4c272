"""The inner steps of a chain of stencils, which the pass that takes the last step computes on its way."""

import math
from collections import defaultdict
from collections.abc import Container

from outsize.ir.graph import Graph, Node, Value
from outsize.machine import Machine
from outsize.tiling.edges import THIN
from outsize.tiling.periodic import is_local
from outsize.tiling.rules import Kind, tiling_of
from outsize.tiling.spans import looped

_MOST_NODES = 1500  # in one chain, which is one kernel
_ARRAYS_HELD = 8
Reach = list[tuple[int, int]]  # along each axis, the least and the greatest offset that an element depends on


def inner_steps(graph: Graph, machine: Machine, stored: Container[Node]) -> set[Node]:
    """Return the stencils that lead to all their ``stored`` users through a later step, with a thin rim.

    Each is dear and has several uses, but storing that later step serves as well as storing it.
    """
    users: dict[Node | None, list[Node]] = defaultdict(list)
    sinks: dict[Node, frozenset[Node]] = {}
    for node in reversed(graph.nodes):
        sinks[node] = (
            frozenset([node]) if node in stored else frozenset().union(*map(sinks.__getitem__, users[node]))
        )
        for value in node.inputs:
            users[value.node].append(node)
    inner: set[Node] = set()
    reaches: dict[Value, tuple[Reach, int]] = {}  # with the position at which the chain starts
    for node in graph.nodes:
        result = node.outputs[0] if node.outputs else None
        if result is None or node in stored or not is_local(node):
            continue
        if result.nbytes <= machine.small:  # an edge, unless it gathers what several steps have given
            if node.name != "concatenate" and any(value.node in inner for value in node.inputs):
                inner.add(node)
            continue
        if not _is_step(node):
            continue
        reach, start = _reach(node, reaches)
        width = max((high - low for low, high in reach), default=0)
        side = _tile_side(result, machine)
        if len(users[node]) > 1 and (3 * width > side or node.id - start > _MOST_NODES):
            continue
        reaches[result] = reach, start
        if width and any(
            user not in stored and sinks[user] == sinks[node] and _is_step(user) for user in users[node]
        ):
            inner.add(node)
    return inner


def _is_step(node: Node) -> bool:
    tiling = tiling_of(node)
    return is_local(node) and (tiling.overlaps or all(f.kind is Kind.PARALLEL for f in tiling.factors))


def _tile_side(value: Value, machine: Machine) -> float:
    """Return the side of a tile that is as long along each of the long axes."""
    long = [length for length in value.shape if length > THIN] or [value.size]
    room = machine.working / machine.cores / _ARRAYS_HELD / value.nbytes * math.prod(long)
    return room ** (1 / len(long))


def _reach(node: Node, known: dict[Value, tuple[Reach, int]]) -> tuple[Reach, int]:
    tiling, rank, start = tiling_of(node), node.outputs[0].ndim, node.id
    domain = (*map(looped, range(rank)), *tiling.full_domain()[rank:])
    offsets: list[list[int]] = [[] for _ in range(rank)]
    for value, box in zip(node.inputs, tiling.boxes(node, domain)):
        reach, first = known.get(value, ([(0, 0)] * value.ndim, start))
        start = min(start, first)
        for span, (low, high) in zip(box, reach):
            if span.loop is not None and span.scale == 1 and abs(span.shift) <= THIN:
                offsets[span.loop] += low + span.shift, high + span.shift + span.extra
    return [(min(found, default=0), max(found, default=0)) for found in offsets], start
