"""Loops and branches whose arrays are typed as pinned host memory. The engine places every array itself."""

import math

from outsize.ir.graph import Node, Replacement, bodies
from outsize.ir.spaces import WithoutTransfers, is_pinned
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite


@rewrite("scan", "while", "cond")
def without_memory_spaces(node: Node, context: RewriteContext) -> Proposal:
    eqn = node.eqn
    if eqn is None or not any(
        is_pinned(a) for body in bodies(node) for a in (*body.in_avals, *body.out_avals)
    ):
        return None
    # No kernel could bind the node as it is, since tiles have the device's type.
    return Replacement(lambda *operands: WithoutTransfers().apply(eqn, list(operands)), saving=math.inf)
