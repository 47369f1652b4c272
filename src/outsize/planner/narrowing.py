"""Finding a form of a value that takes fewer bytes to store, and serves all its uses."""

from collections.abc import Container

from outsize.ir.graph import Graph, Node
from outsize.ir.primitives import ELEMENTWISE

_LOCAL = frozenset({*ELEMENTWISE, "bitcast_convert_type", "optimization_barrier"})


def earlier_form(node: Node, stored: Container[Node]) -> Node | None:
    """Return the narrowest node from which another follows alone, as ``y`` for ``abs(y.astype(float32))``."""
    best = link = node
    while link.name in _LOCAL:
        operands = {value for value in link.inputs if value.literal is None}
        maker = operands.pop().node if len(operands) == 1 else None
        if maker is None or maker in stored or [v.shape for v in maker.outputs] != [node.outputs[0].shape]:
            break
        link = maker
        if link.outputs[0].nbytes < best.outputs[0].nbytes:
            best = link
    return None if best is node else best


def later_form(node: Node, graph: Graph, fixed: Container[Node]) -> Node | None:
    """Return the narrowest node through which all the uses of another go, stopping before ``fixed`` ones.

    A ``y`` that is used only as ``(y * y + y).astype(bfloat16)`` can be stored in 16 bits.
    """
    last_use = {value: user for user in graph.nodes[node.id :] for value in user.inputs}
    best, live = node, set(node.outputs)
    for user in graph.nodes[node.id + 1 :]:
        if live.isdisjoint(user.inputs):
            continue
        if not (user.name in _LOCAL or (user.name == "transpose" and len(live) == 1)):
            break
        if user in fixed or not live.isdisjoint(graph.outputs):
            break
        if not all(value in live or value.literal is not None for value in user.inputs):
            break
        live = {value for value in live if last_use.get(value) is not user}.union(user.outputs)
        if len(live) == 1 and user.outputs[0].nbytes < best.outputs[0].nbytes:
            best = user
    return None if best is node else best
