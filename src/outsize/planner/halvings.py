"""Storing steps of a chain that splits or joins halves, as JAX's derivative of a product does.

A tile of two joined halves needs a box of each. If both come from one value that is recomputed, every link of
the chain doubles the boxes, however small that value is. A chain that takes every other element,
as an associative scan does, doubles their size.
"""

import logging
from collections import Counter

from outsize.ir.graph import Graph, Node, Policy, Value, with_policies

logger = logging.getLogger("outsize")
_MOST_BOXES, _LONGEST_HALVING = 4, 2


def store_halvings(graph: Graph) -> Graph:
    """Return a graph in which no value that several nodes use is recomputed from many distant boxes."""
    users = Counter(value.node for node in graph.nodes for value in set(node.inputs))
    distances: dict[Value, set[int]] = {}  # from a tile to the boxes of stored values that it needs
    strides: dict[Value, int] = {}  # how many elements of those boxes there are for each of the tile's
    stored = {}
    for node in graph.nodes:
        if node.is_materialized:
            continue
        jump = _jump(node)
        found = {jump + distance for value in node.inputs for distance in distances.get(value, [0])}
        stride = max((strides.get(value, 1) for value in node.inputs), default=1)
        is_halved_often = stride > _LONGEST_HALVING
        stride *= 2 if node.name == "slice" and 2 in (node.params["strides"] or ()) else 1
        if (len(found) > _MOST_BOXES or is_halved_often) and users[node] > 1 and node.policy is Policy.AUTO:
            logger.debug("stored %r: a tile of it needs %d boxes", node, len(found))
            stored[node] = Policy.STORE
        elif found:
            distances.update(dict.fromkeys(node.outputs, found))
            strides.update(dict.fromkeys(node.outputs if stride > 1 else (), stride))
    return with_policies(graph, stored) if stored else graph


def _jump(node: Node) -> int:
    """Return how far a node moves its operand, if it takes or places about a half."""
    if node.name == "slice":
        starts = node.params["start_indices"] if max(node.params["strides"] or [1]) == 1 else ()
    else:
        starts = [-low for low, _, _ in node.params["padding_config"]] if node.name == "pad" else ()
    if not starts:
        return 0
    lengths = map(max, node.inputs[0].shape, node.outputs[0].shape)
    return sum(int(start) for start, n in zip(starts, lengths) if n > 8 and n < 3 * abs(start) < 2 * n)
