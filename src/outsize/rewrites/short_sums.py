"""Sums over a few coordinates for every pair of points, as in distances, written out term by term.

XLA stores ``(x[:, None] - y) ** 2`` and adds up each short row by itself. With the terms written out it
makes one loop over many pairs at a time, which is up to ten times as fast.
"""

import functools
import operator

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.evaluation import apply
from outsize.ir.graph import Node, Replacement, Value
from outsize.ir.primitives import ELEMENTWISE
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.tiling.rules import Flow, tiling_of

_MOST_TERMS, _MOST_NODES = 16, 8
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
    (operand,), axes = node.inputs, tuple(node.params["axes"])
    if axes != (operand.ndim - 1,) or not 1 < operand.shape[-1] <= _MOST_TERMS:
        return None
    if context.machine.is_accelerator or not context.is_large(operand.nbytes) or operand.dtype.itemsize < 4:
        return None
    if not (found := _expression(operand)):
        return None
    nodes, leaves = found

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

    return Replacement(total, leaves)
