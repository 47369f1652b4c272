"""Regions that must run fused: none of their intermediates may be written to disk."""

from collections.abc import Iterator

from outsize.errors import UnsupportedError, format_bytes
from outsize.planning.places import IN_MEMORY, ON_DISK, Place, Space
from outsize.planning.plan import Plan
from outsize.program.graph import Graph, Node, Value
from outsize.tiling.elementwise import BOUNDARY


def exits(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.name == BOUNDARY and not node.params["entering"]]


def named_place(value: Value) -> Place | None:
    """The place that a region names for one of its results."""
    node = value.node
    if node is None or node.name != BOUNDARY or node.params["entering"] or node.params["space"] is None:
        return None
    return ON_DISK if node.params["space"] == "disk" else IN_MEMORY


def interiors(graph: Graph) -> dict[Node, str]:
    """The nodes between the boundaries of a region, and that region's name."""
    inside: dict[Node, str] = {}
    for boundary in exits(graph):
        name, waiting, seen = boundary.params["region"], [boundary.inputs[0].node], set()
        while waiting:
            node = waiting.pop()
            if node and node not in seen and not (node.name == BOUNDARY and node.params["region"] == name):
                seen.add(node)
                inside[node] = name
                waiting += [value.node for value in node.inputs]
    return inside


def spills(plan: Plan) -> Iterator[tuple[Node, str]]:
    """The nodes inside regions that a plan writes to disk, and their regions."""
    inside = interiors(plan.graph)
    leaving = {boundary.inputs[0] for boundary in exits(plan.graph)}
    for step in plan.steps:
        step.regions = list(dict.fromkeys(inside[node] for node in step.computed if node in inside))
        for value in step.outputs:
            is_written = step.bytes_written and plan.places[value].space is not Space.MEMORY
            if value.node in inside and (step.scratch_bytes or (is_written and value not in leaving)):
                yield value.node, inside[value.node]


def refusal(node: Node, region: str) -> UnsupportedError:
    value = max(node.outputs, key=lambda value: value.nbytes)
    maker = node.inputs[0].node if node.name == "store" and node.inputs[0].node else node
    return UnsupportedError(
        f"The region {region} cannot run fused: its intermediate {value} ({format_bytes(value.nbytes)}), "
        f"from `{maker.name}` at {maker.source}, would have to be written to disk. Raise the budget, or end "
        "the region before this value."
    )
