"""Computing only what is asked for.

A node that is recomputed gives each pass just the box that it needs. One that is materialized would be
computed whole, even for ``jnp.fft.fft(x)[5]``. So the boxes are first followed back from the results, and a
materialized node of which little is needed is cut down to that.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from outsize.ir.graph import Builder, Graph, Node, Policy, Value, bodies, rebuild
from outsize.planner.problem import Problem
from outsize.tiling.parts import Original, Start, part_in_place_p, part_p
from outsize.tiling.rules import Domain, tiling_of
from outsize.tiling.spans import Box, Span, whole

logger = logging.getLogger("outsize")


def compute_parts(graph: Graph, problem: Problem) -> Graph:
    """Return a graph whose materialized nodes compute the part that is needed, if that is at most half."""
    parts = {
        node: domain
        for node, domain in _demands(graph, list(problem.fixed_locations(graph))).items()
        if node.is_materialized
        and max(value.nbytes for value in (*node.inputs, *node.outputs)) > problem.machine.small
        and 0 < 2 * _volume(domain) <= _volume(tiling_of(node).full_domain())
    }
    scalars = {scalar for domain in parts.values() for span in domain for scalar, _ in span.terms}
    nodes = _with_first(graph.nodes, scalars)
    if not parts or [n for n in nodes if n.has_effects] != [n for n in graph.nodes if n.has_effects]:
        return graph
    copies: dict[Value, Value] = {}

    def visit(builder: Builder, node: Node, operands: list[Value]) -> list[Value]:
        if node in parts:
            logger.debug("only %s of %r is needed", [span.extra for span in parts[node]], node)
            results = _add_part(builder, node, operands, parts[node], copies)
        else:
            results = builder.copy(node, operands)
        copies.update(zip(node.outputs, results))
        return results

    return rebuild(replace(graph, nodes=nodes), visit)


def _volume(domain: Domain) -> int:
    return math.prod(span.extra for span in domain)


def _demands(graph: Graph, wanted: Sequence[Value]) -> dict[Node, Domain]:
    """Return the least domain of each node that gives all that is needed of it."""
    boxes: dict[Value, list[Box]] = {value: [tuple(map(whole, value.shape))] for value in wanted}
    domains = {}
    for node in reversed(graph.nodes):
        if node.policy is Policy.STEP or node.has_effects or any(bodies(node)):
            needs = [tuple(map(whole, value.shape)) for value in node.inputs]  # a loop may test any element
        else:
            tiling = tiling_of(node)
            asked = [tiling.domain_for(value, box) for value in node.outputs for box in boxes.get(value, ())]
            domains[node] = tuple(_hull(spans, f.size) for f, *spans in zip(tiling.factors, *asked))
            needs = tiling.boxes(node, domains[node])
        for value, box in zip(node.inputs, needs):
            boxes.setdefault(value, []).append(box)
    return domains


def _hull(spans: Sequence[Span], length: int) -> Span:
    if len({span.terms for span in spans}) != 1:
        return whole(length)
    first, end = min(span.shift for span in spans), max(span.shift + span.extra for span in spans)
    return Span(first, end - first, terms=spans[0].terms) if end - first < length else whole(length)


def _with_first(nodes: Sequence[Node], scalars: set[Value]) -> list[Node]:
    """Return the nodes in an order in which each scalar is computed as early as it can be."""
    rank: dict[Node | None, int] = {scalar.node: scalar.node.id for scalar in scalars if scalar.node}
    for node in reversed(nodes):
        for value in node.inputs if node in rank else ():
            rank[value.node] = min(rank[node], rank.get(value.node, len(nodes)))
    return sorted(nodes, key=lambda node: rank.get(node, len(nodes)))


def _add_part(
    builder: Builder, node: Node, operands: list[Value], domain: Domain, copies: dict[Value, Value]
) -> list[Value]:
    """Add a node at one domain, and return its results in their full shapes."""
    moving = list(dict.fromkeys(scalar for span in domain for scalar, _ in span.terms))
    scalars = [copies.get(scalar, scalar) for scalar in moving]

    def corner(box: Box, first: int) -> tuple[Start, ...]:
        return tuple(
            Start(span.shift, tuple((first + moving.index(scalar), factor) for scalar, factor in span.terms))
            for span in box
        )

    boxes = [tiling_of(node).result_box(value, domain) for value in node.outputs]
    sizes = tuple(span.extra for span in domain)
    params = {"of": Original.of(node), "corner": corner(domain, len(operands)), "sizes": sizes}
    parts = builder.add(
        Node(part_p, params, [*operands, *scalars], node.origin, policy=node.policy),
        [Value([span.extra for span in box], value.dtype) for value, box in zip(node.outputs, boxes)],
    )
    return [
        builder.add(
            Node(part_in_place_p, {"corner": corner(box, 1)}, [part, *scalars], node.origin), [value]
        )[0]
        for part, value, box in zip(parts, node.outputs, boxes)
    ]
