"""Products in which each group of rows has its own matrix, as in a mixture of experts."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.graph import Node
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite


def _by_group(x: Array, axis: int, batch: Sequence[int], sizes: Array) -> Array:
    """Return a copy of ``x`` for each group, along a new last axis, with zeros outside that group."""
    shape = (*x.shape, sizes.shape[-1])
    order = [*batch[: sizes.ndim - 1], x.ndim]  # the axes that those of `sizes` follow

    def spread(edges: Array) -> Array:
        return lax.broadcast_in_dim(
            edges.transpose(sorted(range(len(order)), key=order.__getitem__)), shape, sorted(order)
        )

    ends, position = jnp.cumsum(sizes, -1, dtype=int), lax.broadcasted_iota(int, shape, axis)
    is_member = (spread(ends - sizes.astype(int)) <= position) & (position < spread(ends))
    return jnp.where(is_member, x[..., None], jnp.zeros((), x.dtype))


@rewrite("ragged_dot_general")
def masked_product(node: Node, context: RewriteContext) -> Proposal:
    """One product over all the groups, with each row masked outside its own, as JAX does on a CPU."""
    params, numbers = node.params, node.params["ragged_dot_dimension_numbers"]
    if params["group_offset"] is not None or not any(
        context.is_large(v.nbytes) for v in (*node.inputs, *node.outputs)
    ):
        return None
    (left_sum, right_sum), (left_batch, right_batch) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions

    def product(left: Array, right: Array, sizes: Array) -> Array:
        summed, batch = (left_sum, right_sum), (left_batch, right_batch)
        if ragged in left_sum:  # each group gives a result of its own
            i = left_sum.index(ragged)
            batch = (left.ndim, *left_batch), (right.ndim, *right_batch)
            left = _by_group(left, ragged, [*left_batch, *left_sum[:i]], sizes)
            right = _by_group(right, right_sum[i], [*right_batch, *right_sum[:i]], sizes)
        elif ragged not in left_batch:
            before = [axis for axis in range(ragged) if axis not in (*left_sum, *left_batch)]
            summed = (left.ndim, *left_sum), (*numbers.rhs_group_dimensions, *right_sum)
            left = _by_group(left, ragged, [*left_batch, *before], sizes)
        return lax.dot_general(left, right, (summed, batch), params["precision"], node.outputs[0].dtype)

    return product
