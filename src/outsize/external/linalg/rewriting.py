"""What the rewrites that lead to operations on matrices have in common."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from outsize.ir.graph import ArrayFunction, Node, Value
from outsize.rewrites.registry import RewriteContext


def matrix_bytes(value: Value) -> int:
    return math.prod(value.shape[-2:]) * value.dtype.itemsize


def has_large_matrix(node: Node, context: RewriteContext) -> bool:
    """Return True if one matrix of a node's first operand is too large for a kernel."""
    return context.is_large(matrix_bytes(node.inputs[0]))


def in_lapack_types(function: ArrayFunction, node: Node) -> ArrayFunction:
    """Return a replacement for a node that computes in float32 if the node's floats are narrower."""

    def widened(*operands: Array) -> list[Array]:
        is_narrow = [jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 for x in operands]
        results = function(*(x.astype(np.float32) if narrow else x for x, narrow in zip(operands, is_narrow)))
        several = results if isinstance(results, Sequence) else [results]
        return [x.astype(value.dtype) for x, value in zip(several, node.outputs, strict=True)]

    return widened


def rows_in_order(a: Array, order: Array) -> Array:
    """Return ``a[order]`` for each matrix of a batch, as a gather of whole rows."""
    take = functools.partial(jnp.take, axis=0, mode="clip")
    return jnp.vectorize(take, signature="(m,n),(m)->(m,n)")(a, order)
