"""A symmetric product as a matrix product and a sum, both of which tile."""

import jax.numpy as jnp

from outsize.ir.graph import Node
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite


@rewrite("symmetric_product")
def product_and_sum(node: Node, context: RewriteContext) -> Proposal:
    """A large one is a matrix product and a sum."""
    if not any(context.is_large(value.nbytes) for value in node.inputs):
        return None
    alpha, beta = node.params["alpha"], node.params["beta"]
    return lambda a, c: alpha * jnp.matmul(a, a.mT, precision="highest") + beta * c
