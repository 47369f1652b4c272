"""The QR of a tall matrix from those of its blocks of rows, and the SVD of an oblong one from its QR."""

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
    if context.is_large(2 * columns**2 * node.inputs[0].dtype.itemsize):
        return Declined("its blocks of rows would not fit")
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


def outgrows_kernel(node: Node, context: RewriteContext) -> bool:
    """Return True if a matrix of an `eigh` or an `svd` leaves no room for its vectors and workspace."""
    count = max(math.prod(node.inputs[0].shape[:-2]), 1)
    with_vectors = sum(value.nbytes for value in (*node.inputs, *node.outputs)) / count
    return _is_large(node, context) or context.is_large(0.6 * with_vectors)


def selected(node: Node) -> slice:
    """Return which of the eigenvalues or singular values a node is to give."""
    return slice(*node.params["subset_by_index"] or [None])


@rewrite("svd")
def svd_by_qr(node: Node, context: RewriteContext) -> Proposal:
    """The SVD of a tall or wide matrix through its QR; vectors agree up to sign."""
    rows, columns = node.inputs[0].shape[-2:]
    has_vectors, rank = node.params["compute_uv"], min(rows, columns)
    is_full = has_vectors and node.params["full_matrices"]
    if rows == columns or not outgrows_kernel(node, context):
        return None
    wanted = selected(node)

    def decompose(a: Array) -> Array | tuple[Array, ...]:
        q, r = lax.linalg.qr(a if rows > columns else a.mT, full_matrices=is_full)
        if not has_vectors:
            return lax.linalg.svd(r, compute_uv=False)[..., wanted]
        u, s, vt = lax.linalg.svd(r[..., :rank, :], full_matrices=False)
        u = jnp.matmul(q[..., :rank], u[..., wanted], precision="highest")
        u = jnp.concatenate([u, q[..., rank:]], -1) if is_full else u
        s, vt = s[..., wanted], vt[..., wanted, :]
        return (s, u, vt) if rows > columns else (s, vt.mT, u.mT)

    return Replacement(decompose, saving=math.inf)
