"""Regions that must run fused: none of their intermediates may be written to disk."""

import logging
from dataclasses import replace

from outsize.errors import UnsupportedError, format_bytes
from outsize.ir.graph import Graph, Node, Policy, Value, with_policies
from outsize.ir.primitives import store_p
from outsize.planner.locations import IN_MEMORY, ON_DISK, Location, Medium
from outsize.planner.plan import Plan
from outsize.tiling.elementwise import BOUNDARY
from outsize.tiling.rules import tiling_of

logger = logging.getLogger("outsize")


def _exits(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.name == BOUNDARY and not node.params["entering"]]


def named_space(value: Value) -> str | None:
    """Return the space that a region names for a value, if that is one of its results."""
    node = value.node
    return node.params["space"] if node and node.name == BOUNDARY and not node.params["entering"] else None


def named_locations(graph: Graph) -> dict[Value, Location]:
    spaces = {node.outputs[0]: named_space(node.outputs[0]) for node in _exits(graph)}
    return {value: ON_DISK if space == "disk" else IN_MEMORY for value, space in spaces.items() if space}


def _interiors(graph: Graph) -> dict[Node, str]:
    """Return the nodes between the boundaries of a region, each with that region's name."""
    inside: dict[Node, str] = {}
    for boundary in _exits(graph):
        name, waiting, seen = boundary.params["region"], [boundary.inputs[0].node], set()
        while waiting:
            node = waiting.pop()
            if node and node not in seen and not (node.name == BOUNDARY and node.params["region"] == name):
                seen.add(node)
                inside[node] = name
                waiting += [value.node for value in node.inputs]
    return inside


def recompute_spills(plan: Plan) -> Graph | None:
    """Return a graph that recomputes what a plan spills inside regions, or None if it spills nothing."""
    inside, spilled = _interiors(plan.graph), []
    leaving = {boundary.inputs[0] for boundary in _exits(plan.graph)}
    for step in plan.steps:
        for value in step.outputs:
            is_written = step.bytes_written and plan.locations[value].medium is not Medium.MEMORY
            if value.node in inside and (step.scratch_bytes or (is_written and value not in leaving)):
                spilled.append(value.node)
    for node in spilled:
        must_be_stored = (
            node.primitive is store_p
            or node.policy is Policy.STEP
            or (node.is_pinned and node.policy is Policy.STORE)
        )
        if must_be_stored or node.has_effects or tiling_of(node).is_opaque or named_space(node.outputs[0]):
            raise _refusal(node, inside[node])
        logger.debug("recomputing %r: it is inside the fused region %s", node, inside[node])
    return with_policies(plan.graph, dict.fromkeys(spilled, Policy.RECOMPUTE)) if spilled else None


def labelled(plan: Plan) -> Plan:
    """Return a plan whose steps name the regions that they compute."""
    if not (inside := _interiors(plan.graph)):
        return plan
    steps = [
        replace(s, regions=list(dict.fromkeys(inside[n] for n in s.computed if n in inside)))
        for s in plan.steps
    ]
    return replace(plan, steps=steps)


def blamed(graph: Graph, error: Exception) -> Exception:
    """Return the error to raise for a graph that does not fit: that of a region, if one forbade a spill."""
    inside = _interiors(graph)
    node = next((node for node in graph.nodes if node.policy is Policy.RECOMPUTE), None)
    return _refusal(node, inside[node]) if node in inside else error


def _refusal(node: Node, region: str) -> UnsupportedError:
    value = max(node.outputs, key=lambda value: value.nbytes)
    maker = node.inputs[0].node if node.primitive is store_p and node.inputs[0].node else node
    return UnsupportedError(
        f"The region {region} cannot run fused: its intermediate {value} ({format_bytes(value.nbytes)}), "
        f"from `{maker.name}` at {maker.source}, would have to be written to disk. Raise the budget, or end "
        "the region before this value."
    )
