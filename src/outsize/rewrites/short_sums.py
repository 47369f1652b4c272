"""Sums over a few coordinates for every pair of points, as in distances, written out term by term.

XLA stores ``(x[:, None] - y) ** 2`` and adds up each short row by itself. With the terms written out it
makes one loop over many pairs at a time, which is up to ten times as fast.
"""

import functools
import operator

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.editing import Edit, edited, users_of
from outsize.ir.evaluation import apply
from outsize.ir.graph import ArrayFunction, Graph, Node, Replacement, Value
from outsize.ir.primitives import ELEMENTWISE
from outsize.rewrites.registry import Proposal, RewriteContext, graph_rewrite, logger, rewrite
from outsize.tiling.rules import Flow, tiling_of

_FEW_TERMS, _MOST_TERMS, _MOST_NODES = 16, 32, 8
_MANY_PAIRS = 2**25  # enough to repay compiling more than a few terms, in a call or two
_LEAST_REUSE = 4  # of each element of an operand


def _is_arithmetic(node: Node) -> bool:
    """Return True if a node may be computed a second time, and differ in its last bit."""
    is_plain = node.eqn is not None and node.name in ELEMENTWISE and len(node.outputs) == 1
    return is_plain and tiling_of(node).flow in (Flow.SMOOTH, Flow.ROUNDS, Flow.COPIES)


def _expression(root: Value) -> tuple[list[Node], list[Value]] | None:
    """Return in order the nodes that make an array out of much smaller ones, and those arrays."""
    nodes: list[Node] = []
    leaves: list[Value] = []

    def visit(value: Value, depth: int) -> bool:
        node = value.node
        if value in leaves or node in nodes:
            return True
        if _LEAST_REUSE * value.size <= root.size:
            leaves.append(value)
            return True
        if node and node.name == "broadcast_in_dim" and _LEAST_REUSE * node.inputs[0].size <= root.size:
            leaves.append(node.inputs[0])
        elif not (node and depth and _is_arithmetic(node) and all(visit(x, depth - 1) for x in node.inputs)):
            return False
        nodes.append(node)
        return len(nodes) <= _MOST_NODES

    return (nodes, leaves) if visit(root, _MOST_NODES) else None


@rewrite("reduce_sum")
def term_by_term(node: Node, context: RewriteContext) -> Proposal:
    found = _expression(node.inputs[0]) if 1 < _terms(node, context) <= _FEW_TERMS else None
    return Replacement(_written_out(*found), found[1]) if found else None


@graph_rewrite
def longer_sums(graph: Graph, context: RewriteContext) -> Graph:
    """More terms pay only if nothing else needs them, as a gradient does."""
    sums = [node for node in graph.nodes if _FEW_TERMS < _terms(node, context) <= _MOST_TERMS]
    if not sums:
        return graph
    users, edits = users_of(graph), []
    for node in sums:
        found = _expression(node.inputs[0]) if node.outputs[0].size >= _MANY_PAIRS else None
        if found and {user for inner in found[0] for user in users[inner.outputs[0]]} <= {node, *found[0]}:
            logger.debug("rewrite longer_sums taken for %r", node)
            edits.append(Edit(node.outputs, _written_out(*found), found[1]))
    return edited(graph, edits)


def _terms(node: Node, context: RewriteContext) -> int:
    """Return the length of the rows that a node sums, or 0 if it is no large sum of rows on a CPU."""
    if node.name != "reduce_sum" or tuple(node.params["axes"]) != (node.inputs[0].ndim - 1,):
        return 0
    (operand,) = node.inputs
    is_slow = not context.machine.is_accelerator and operand.dtype.itemsize >= 4
    return operand.shape[-1] if is_slow and context.is_large(operand.nbytes) else 0


def _written_out(nodes: list[Node], leaves: list[Value]) -> ArrayFunction:
    (operand,) = nodes[-1].outputs

    def term(arrays: tuple[Array, ...], i: int) -> Array:
        def coordinate(x: Array) -> Array:
            return lax.slice_in_dim(x, i, i + 1, axis=-1) if x.ndim and x.shape[-1] > 1 else x

        given, made = dict(zip(leaves, arrays)), dict[Value, Array]()
        for inner in nodes:
            (result,) = inner.outputs
            if inner.name == "broadcast_in_dim":
                x, places = given[inner.inputs[0]], inner.params["broadcast_dimensions"]
                sizes = dict(zip(places, x.shape))
                thin = lax.broadcast_in_dim(x, [sizes.get(axis, 1) for axis in range(result.ndim)], places)
                made[result] = jnp.broadcast_to(coordinate(thin), (*result.shape[:-1], 1))
            else:
                (made[result],) = apply(
                    inner, [made[v] if v in made else coordinate(given[v]) for v in inner.inputs]
                )
        return made[operand]

    def total(*arrays: Array) -> Array:
        return functools.reduce(operator.add, (term(arrays, i) for i in range(operand.shape[-1])))[..., 0]

    return total
