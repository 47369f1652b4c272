"""Selections of the largest elements that the rule for `top_k` cannot tile."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.graph import Node
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite


@rewrite("approx_top_k")
def exact_top_k(node: Node, context: RewriteContext) -> Proposal:
    """An exact `top_k`, if its operand is large."""
    operand, k = node.inputs[0], node.params["k"]
    axis = node.params["reduction_dimension"] % operand.ndim
    if not context.is_large(operand.nbytes) or node.outputs[0].shape[axis] != k:
        return None

    def select(x: Array) -> list[Array]:
        sign = 1 if node.params["is_max_k"] else -1
        values, indices = lax.top_k(sign * x, k, axis=axis)
        return [sign * values, indices.astype(node.outputs[1].dtype)]

    return select


def is_too_many(k: int, context: RewriteContext) -> bool:
    """Return True if tiles cannot merge their ``k`` largest elements in memory."""
    return context.is_large(128 * k)


@rewrite("top_k")
def top_k_by_sorting(node: Node, context: RewriteContext) -> Proposal:
    k, axis = node.params["k"], node.params["axis"]
    if not is_too_many(k, context):
        return None

    def by_sorting(x: Array) -> list[Array]:
        key = x
        if jnp.issubdtype(x.dtype, jnp.floating):  # top_k orders by bits: -0 is below 0
            key = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
            key = jnp.where(key < 0, key ^ jnp.iinfo(key.dtype).max, key)
        ordered = lax.sort([~key, x, lax.broadcasted_iota(node.outputs[1].dtype, x.shape, axis)], axis)
        return [lax.slice_in_dim(column, 0, k, axis=axis) for column in ordered[1:]]

    return by_sorting
