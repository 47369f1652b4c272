"""The QR and the SVD of a tall matrix, from the factorisations of its blocks of rows."""

import math

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.graph import Node, Replacement
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite

_QR_BLOCK_BYTES = 2**18


def _is_large(node: Node, context: RewriteContext) -> bool:
    matrix = node.inputs[0]
    return context.is_large(math.prod(matrix.shape[-2:]) * matrix.dtype.itemsize)


@rewrite("qr")
def tall_qr(node: Node, context: RewriteContext) -> Proposal:
    """A tall matrix by TSQR, with LAPACK's signs."""
    *batch, rows, columns = node.inputs[0].shape
    if not _is_large(node, context):
        return None
    if node.params["full_matrices"] or node.params["pivoting"] or rows < 4 * columns:
        return Declined("it is not a thin factorisation of a tall matrix, without pivoting")
    room = min(context.machine.untiled, _QR_BLOCK_BYTES) // (columns * node.inputs[0].dtype.itemsize)
    height = min(max(room, 2 * columns), rows - columns)
    count = -(-(rows - columns) // height)

    # Householder's method takes its signs from the top rows. They enter the last factorisation as
    # they are, and the others only rotated, so it makes the choices that it would on the whole matrix.
    def factorise(a: Array) -> tuple[Array, Array]:
        top, rest = a[..., :columns, :], a[..., columns:, :]
        rest = jnp.pad(rest, [(0, 0)] * len(batch) + [(0, count * height - (rows - columns)), (0, 0)])
        bases, triangles = lax.linalg.qr(rest.reshape(*batch, count, height, columns), full_matrices=False)
        stacked = jnp.concatenate([top, triangles.reshape(*batch, -1, columns)], -2)
        mixing, r = lax.linalg.qr(stacked, full_matrices=False)
        lower = jnp.matmul(bases, mixing[..., columns:, :].reshape(triangles.shape), precision="highest")
        lower = lower.reshape(*batch, -1, columns)[..., : rows - columns, :]
        return jnp.concatenate([mixing[..., :columns, :], lower], -2), r

    return Replacement(factorise, saving=math.inf)  # the whole matrix does not fit


@rewrite("svd")
def thin_svd(node: Node, context: RewriteContext) -> Proposal:
    """The thin SVD of a tall or wide matrix through its QR; vectors agree up to sign."""
    rows, columns = node.inputs[0].shape[-2:]
    vectors = node.params["compute_uv"]
    if not _is_large(node, context):
        return None
    is_thin = not (vectors and node.params["full_matrices"]) and not node.params["subset_by_index"]
    if not is_thin or max(rows, columns) < 4 * min(rows, columns):
        return Declined("it is not a thin factorisation of a tall or wide matrix")

    def decompose(a: Array) -> Array | tuple[Array, ...]:
        q, r = lax.linalg.qr(a if rows > columns else a.mT, full_matrices=False)
        if not vectors:
            return lax.linalg.svd(r, compute_uv=False)
        u, s, vt = lax.linalg.svd(r, full_matrices=False)
        u = jnp.matmul(q, u, precision="highest")
        return (s, u, vt) if rows > columns else (s, vt.mT, u.mT)

    return Replacement(decompose, saving=math.inf)
