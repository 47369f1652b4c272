"""Which values are computed once and stored, and which are recomputed by every pass that needs them."""

import logging
from collections import Counter
from collections.abc import Hashable, Mapping

from outsize.external.base import View, equal_view, has_external_op, is_view, operation_of
from outsize.external.views import Sliced
from outsize.ir.control_flow import loop_signature
from outsize.ir.graph import (
    Builder,
    Graph,
    Node,
    Policy,
    Value,
    bodies,
    inner_bytes,
    rebuild,
    same_type,
    with_policies,
)
from outsize.ir.primitives import result_p, store_p
from outsize.machine import Machine
from outsize.planner import regions
from outsize.planner.chains import inner_steps
from outsize.planner.locations import Medium
from outsize.planner.narrowing import earlier_form, later_form
from outsize.planner.problem import Problem, expected_location
from outsize.tiling.rules import LONGEST_RECOMPUTED_SUM, Flow, Kind, summed, tiling_of

logger = logging.getLogger("outsize")
_MOST_RECOMPUTED_NODES = 200
_MOST_ROUTES = 8


def separate_results(graph: Graph, problem: Problem) -> Graph:
    """Give each result a node that can write it where it is wanted, which is a copy unless its own can."""
    used = {value for node in graph.nodes for value in node.inputs}
    taken = dict(zip(graph.inputs, problem.inputs))
    outputs, copies = list(graph.outputs), []
    for i, (value, wanted) in enumerate(zip(graph.outputs, problem.outputs, strict=True)):
        node, is_readable = value.node, wanted.medium is not Medium.GIVEN
        if value in taken:
            needs_copy = not (problem.is_inner and is_readable and wanted.medium is taken[value].medium)
        elif node is None or is_view(node):
            needs_copy = True
        elif _is_step(node, problem):
            needs_copy = not is_readable
        elif _is_free_to_copy(node) and not (is_readable and must_materialize(node)):
            needs_copy = True
        else:
            needs_copy = not is_readable and (value in used or graph.outputs.count(value) > 1)
        if needs_copy:
            copies.append(copy := same_type(result_p, value, node.origin if node else None, position=i))
            copy.id, outputs[i] = node.id if node else -1, copy.outputs[0]
        taken.setdefault(outputs[i], wanted)
    return rebuild(Graph(graph.inputs, sorted(graph.nodes + copies), outputs, graph.constants))


def _is_free_to_copy(node: Node) -> bool:
    """Return True if the pass that copies a node's result can compute it on the way."""
    tiling = tiling_of(node)
    is_parallel = all(factor.kind is Kind.PARALLEL for factor in tiling.factors)
    return is_parallel and not (tiling.is_opaque or regions.named_space(node.outputs[0]))


def _is_step(node: Node, problem: Problem) -> bool:
    """Return True for an external operation, and for control flow that is too large for one kernel."""
    if node.name not in ("scan", "while", "cond"):
        return operation_of(node) is not None
    if any(map(has_external_op, bodies(node))):  # which no kernel can run
        return True
    if problem.whole:
        return False
    if node.name != "scan":
        return (
            sum(v.nbytes for v in (*node.inputs, *node.outputs)) + inner_bytes(node) > problem.machine.branch
        )
    loop = loop_signature(node.name, node.params)
    held = sum(a.size * a.dtype.itemsize for a in (*loop.body.in_avals, *node.outputs[: loop.carried] * 2))
    return held + inner_bytes(node) > problem.machine.iteration


def choose_materialized(graph: Graph, problem: Problem) -> Graph:
    """Return a graph in which each node has its policy."""
    forced = {value.node: Policy.MATERIALIZE for value in problem.fixed_locations(graph) if value.node}
    forced |= {node: Policy.STORE for node in graph.nodes if node.primitive is store_p}
    if not problem.whole:
        forced |= dict.fromkeys(_after_many_rolls(graph, problem.machine), Policy.STORE)
    forced |= {node: Policy.STEP for node in graph.nodes if _is_step(node, problem)}
    return with_policies(graph, find_materialized(graph, problem.machine, forced))


def find_materialized(graph: Graph, machine: Machine, forced: Mapping[Node, Policy]) -> dict[Node, Policy]:
    """Add to ``forced`` the nodes that cannot be recomputed, or that cost more to recompute than to store."""
    policies = {node: Policy.MATERIALIZE for node in graph.nodes if must_materialize(node)} | dict(forced)
    inner = inner_steps(graph, machine, policies)
    users = Counter(value.node for node in graph.nodes for value in set(node.inputs))
    # What recomputing a node computes, and what it reads.
    cones: dict[Node, tuple[set[Node], set[Value]]] = {}
    waiting = graph.nodes[::-1]
    while waiting:
        node = waiting.pop()
        cones.pop(node, None)
        if node in policies:
            continue
        cone, reads = {node}, set()
        for value in node.inputs:
            if value.node in cones:
                cone |= cones[value.node][0]
                reads |= cones[value.node][1]
            elif value.literal is None:
                reads.add(value)
        reduces = summed(node) > 1
        is_expensive = len(cone) > _MOST_RECOMPUTED_NODES
        if node in inner:
            is_expensive = False
        elif not is_expensive and (reduces or users[node] > 1) and any(tiling_of(n).computes for n in cone):
            work, size = sum(tiling_of(n).work for n in cone), sum(value.nbytes for value in node.outputs)
            again = machine.seconds(read=sum(value.nbytes for value in reads), operations=work)
            is_expensive = again > 1.5 * machine.seconds(read=size, written=size)
        if is_expensive and not equal_view(node):
            chosen = node
            if sum(value.nbytes for value in node.outputs) > machine.large:
                chosen = earlier_form(node, policies) or later_form(node, graph, forced) or node
            logger.debug("materialized %r: recomputing it costs more than storing it", chosen)
            policies[chosen] = Policy.MATERIALIZE
            if chosen.id < node.id:  # what follows it has become cheaper
                waiting += reversed(graph.nodes[chosen.id : node.id + 1])
        if node not in policies:
            cones[node] = cone, reads
    return policies


def must_materialize(node: Node) -> bool:
    """Return True if a tile of the result needs far more than one of input, as in a long sum or a sort."""
    tiling = tiling_of(node)
    return (
        node.has_effects
        or summed(node) > LONGEST_RECOMPUTED_SUM
        or any(factor.kind in (Kind.CARRIED, Kind.WHOLE) for factor in tiling.factors)
        or any(axis is None for axes in tiling.results for axis in axes)
        or tiling.is_opaque
    )


def _after_many_rolls(graph: Graph, machine: Machine) -> set[Node]:
    """Return the nodes that must be stored so that periodic steps do not multiply the boxes of a tile.

    A roll is a concatenation of two slices of one array, so it needs that array in two distant boxes.
    """
    users = Counter(value.node for node in graph.nodes for value in set(node.inputs))
    # The routes through rolls by which a tile of a value reaches storage.
    ways: dict[Value, set[Hashable]] = {}
    origins: dict[Value, Value] = {}  # what a value is a slice or a reversal of
    stored = set()
    for node in graph.nodes:
        operands = [value for value in node.inputs if value.shape]
        sources = [origins.get(value, value) for value in operands]
        if tiling_of(node).flow is Flow.COPIES and len(operands) == 1:
            origins.update(dict.fromkeys(node.outputs, sources[0]))
        if must_materialize(node) or all(value.nbytes <= machine.small for value in node.outputs):
            continue
        rolls = len(set(sources)) < len(sources) and equal_view(node) and _concatenates_long_axis(node)
        rolls = rolls and not tiling_of(node).places  # thin edges come from the tile at hand
        routes: set[Hashable] = {
            (way, node, i) if rolls else way
            for i, source in enumerate(sources)
            for way in ways.get(source, [()])
        }
        if len(routes) > _MOST_ROUTES and users[node] > 1:
            logger.debug("stored %r: a tile of it needs %d boxes", node, len(routes))
            stored.add(node)
            origins.pop(node.outputs[0], None)
        elif routes:
            ways.update(dict.fromkeys(node.outputs, routes))
    return stored


def _concatenates_long_axis(node: Node) -> bool:
    """Return True if the joined axis is long enough for its parts to be read separately."""
    lengths = zip(node.outputs[0].shape, node.inputs[0].shape)
    return any(joined > max(first, 8 * len(node.inputs)) for joined, first in lengths)


def stored_copy(builder: Builder, value: Value, user: Node) -> Value:
    """Add a node that copies a value to memory or to a plain file, and return the copy."""
    return builder.copy(same_type(store_p, value, user.origin), [value], policy=Policy.STORE)[0]


def store_operands(graph: Graph, problem: Problem) -> Graph:
    """Give the nodes that are steps of their own, and so cannot recompute anything, stored operands."""
    inputs = dict(zip(graph.inputs, problem.inputs))

    def needs_copy(value: Value, user: Node) -> bool:
        view = operation_of(user)
        if (
            isinstance(view, View)
            and view.needs_c_order
            and not expected_location(value, inputs, problem.machine).is_plain
        ):
            return True
        return value.node is not None and not value.node.is_materialized

    def stored(builder: Builder, value: Value, user: Node) -> Value:
        node = value.node
        if node and is_view(user) and (part := Sliced.of(node)) and not needs_copy(node.inputs[0], user):
            changes = {"primitive": part.primitive, "params": {"op": part}, "eqn": None}
            return builder.copy(node, node.inputs, policy=Policy.STEP, **changes)[0]
        return stored_copy(builder, value, user)

    def visit(builder: Builder, node: Node, operands: list[Value]) -> list[Value]:
        if node.policy is Policy.STEP:
            operands = [stored(builder, v, node) if needs_copy(v, node) else v for v in operands]
        return builder.copy(node, operands)

    return rebuild(graph, visit) if any(node.policy is Policy.STEP for node in graph.nodes) else graph
