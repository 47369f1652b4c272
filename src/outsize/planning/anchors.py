"""Which values are computed once, and which are recomputed by every pass that needs them."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import Any

import jax.numpy as jnp

from outsize.planning.costs import READ, WRITE
from outsize.program.graph import Graph, Node, Value
from outsize.tiling.rules import Kind, Tiling

_LONGEST_RECOMPUTED_SUM = 256
_LARGEST_CONE = 200
_MOST_ROUTES = 8


def find_anchors(
    graph: Graph,
    tiling: Callable[[Node], Tiling],
    forced: Iterable[Node] = (),
    recomputed: Container[Node] = (),
) -> set[Node]:
    """The nodes that run in just one pass, and are kept or spilled if a later pass needs them.

    The others are light: recomputing them costs less than writing them and reading them back.
    """
    anchors = {*forced, *_compared_with_their_extremes(graph, tiling)}
    users = Counter(value.node for node in graph.nodes for value in set(node.inputs))
    cones: dict[Node, tuple[set[Node], set[Value]]] = {}  # the light nodes behind a node, and what they read
    for node in graph.nodes:
        rule = tiling(node)
        if node in anchors or (node not in recomputed and _is_rigid(node, rule)):
            anchors.add(node)
            continue
        cone, reads = {node}, set()
        for value in node.inputs:
            if value.node in cones:
                cone |= cones[value.node][0]
                reads |= cones[value.node][1]
            elif value.literal is None:
                reads.add(value)
        reduces = any(factor.kind is Kind.REDUCED and factor.size > 1 for factor in rule.factors)
        only_moves = all(tiling(member).cost == 0 for member in cone)
        is_dear = len(cone) > _LARGEST_CONE
        if not is_dear and (reduces or users[node] > 1) and not only_moves:
            again = sum(tiling(member).work for member in cone) + READ * sum(value.nbytes for value in reads)
            is_dear = again > 1.5 * (READ + WRITE) * sum(value.nbytes for value in node.outputs)
        if is_dear and not rule.view and node not in recomputed:
            anchors.add(node)
        else:
            cones[node] = cone, reads
    return anchors


def find_barriers(graph: Graph, tiling: Callable[[Node], Tiling], small: int) -> set[Node]:
    """The nodes whose users must read them from storage.

    A roll needs its operand in two distant boxes, so a tile after many periodic steps would need
    exponentially many.
    """
    users = Counter(value.node for node in graph.nodes for value in set(node.inputs))
    ways: dict[Value, set[Any]] = {}  # the routes through wraps by which a tile of a value reaches storage
    origins: dict[Value, Value] = {}  # what a value is a slice or a reversal of
    barriers = set()
    for node in graph.nodes:
        rule, operands = tiling(node), [value for value in node.inputs if value.shape]
        sources = [origins.get(value, value) for value in operands]
        if rule.moves and len(operands) == 1:
            origins.update(dict.fromkeys(node.outputs, sources[0]))
        if _is_rigid(node, rule) or all(value.nbytes <= small for value in node.outputs):
            continue
        wraps = rule.view and len(set(sources)) < len(sources) and _joins_a_long_axis(node)
        routes = {
            (way, node, i) if wraps else way
            for i, source in enumerate(sources)
            for way in ways.get(source, [()])
        }
        if len(routes) > _MOST_ROUTES and users[node] > 1:
            barriers.add(node)
            origins.pop(node.outputs[0], None)
        elif routes:
            ways.update(dict.fromkeys(node.outputs, routes))
    return barriers


def _joins_a_long_axis(node: Node) -> bool:
    """The boxes of a few columns are read as one."""
    lengths = zip(node.outputs[0].shape, node.inputs[0].shape)
    return any(joined > max(first, 8 * len(node.inputs)) for joined, first in lengths)


def _is_rigid(node: Node, rule: Tiling) -> bool:
    """Whether a node cannot give any box of its results from about as much of its operands."""
    unsplit = math.prod(factor.size for factor in rule.factors if factor.kind is Kind.REDUCED)
    return (
        node.has_effects
        or unsplit > _LONGEST_RECOMPUTED_SUM
        or any(factor.kind in (Kind.CARRIED, Kind.WHOLE) for factor in rule.factors)
        or any(axis is None for axes in rule.results for axis in axes)
        or rule.is_opaque
    )


def _compared_with_their_extremes(graph: Graph, tiling: Callable[[Node], Tiling]) -> set[Node]:
    """Computed floats that are both selected from and compared, as they are or by a difference or ratio.

    Two kernels may round the same expression differently, and then a maximum equals no element.
    """
    selected: set[Value] = set()
    compared: set[Value] = set()
    pinned = set()
    for node in reversed(graph.nodes):
        rule = tiling(node)
        is_selected, is_compared = (any(v in marked for v in node.outputs) for marked in (selected, compared))
        copies = rule.moves or rule.selects
        if rule.selects or (copies and is_selected):
            selected.update(node.inputs)
        if rule.compares or ((copies or rule.contrasts) and is_compared):
            compared.update(node.inputs)
        if is_selected and is_compared and not copies and jnp.issubdtype(node.outputs[0].dtype, jnp.inexact):
            pinned.add(node)
    return pinned
