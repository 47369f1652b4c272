"""How far from an element of a graph's results the elements that it depends on can lie."""

import math
from collections.abc import Collection, Sequence

from outsize.ir.evaluation import dependents
from outsize.ir.graph import Graph, Value
from outsize.tiling.periodic import is_local
from outsize.tiling.rules import LONGEST_RECOMPUTED_SUM, summed, tiling_of
from outsize.tiling.spans import Box, Span, UnrelatedLoops, looped, whole


def rim(graph: Graph, results: Sequence[Value], sources: Collection[Value], axis: int) -> float:
    """Return how many more indices of ``sources`` than of ``results`` a tile needs along an axis.

    It is 2 for ``u[:-2] + u[2:]``, and infinite where tiles of the sources would not do. The axis is counted
    from the end. Thin edges are taken to come from nearby, so this is an estimate.
    """
    varying, edges = dependents(graph, sources), 0
    needed: dict[Value, Box] = {}

    def ask(value: Value, box: Box) -> None:
        spans = tuple(span._replace(wrap=None) for span in box)
        known = needed.get(value, spans)
        if not all(map(Span.moves_with, known, spans)):
            raise UnrelatedLoops
        needed[value] = tuple(map(Span.hull, known, spans))

    def own(value: Value) -> Box:
        return tuple(looped(0) if a == axis else whole(n) for a, n in enumerate(value.shape, -value.ndim))

    try:
        for value in results:
            ask(value, own(value))
        for node in reversed(graph.nodes):
            for value in needed.keys() & node.outputs & varying:
                tiling = tiling_of(node)
                if summed(node) > LONGEST_RECOMPUTED_SUM or not (is_local(node) or node.name == "gather"):
                    return math.inf
                domain = tiling.domain_for(value, needed[value])
                for i, (operand, box) in enumerate(zip(node.inputs, tiling.boxes(node, domain))):
                    is_edge = any(not domain[factor].is_fixed for factor in tiling.places.get(i, ()))
                    if operand in varying and is_edge:
                        edges = 1
                    elif operand in varying:
                        ask(operand, box)
    except UnrelatedLoops:
        return math.inf
    widths = [0]
    for value in needed.keys() & sources:
        if value.ndim < -axis or not needed[value][axis].moves_with(looped(0)):
            return math.inf
        widths.append(needed[value][axis].hull(looped(0)).extra)
    return max(widths) + edges
