"""The QR of a tall matrix from those of its blocks of rows, and the SVD of an oblong one from its QR."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.graph import Node, Replacement, Value
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite

_BLOCK_BYTES = 2**18  # which stay in the cache
_ASPECT = 16  # a block of many columns is larger, or its R would be nearly as large as it is


def _is_large(node: Node, context: RewriteContext) -> bool:
    matrix = node.inputs[0]
    return context.is_large(math.prod(matrix.shape[-2:]) * matrix.dtype.itemsize)


class RowBlocks(NamedTuple):
    """The rows of a tall matrix below its top square, cut into ``number`` blocks.

    Householder's method takes its signs from the top rows. They enter the last factorisation as they are, and
    the others only rotated, so it makes the choices that it would on the whole matrix.
    """

    top: int
    height: int
    number: int

    @classmethod
    def of(cls, matrix: Value, context: RewriteContext) -> Self | None:
        """Return the blocks of a matrix, if that is large and tall, and they fit."""
        (rows, columns), itemsize = matrix.shape[-2:], matrix.dtype.itemsize
        is_tall = context.is_large(rows * columns * itemsize) and rows >= 4 * columns
        if not is_tall or context.is_large(2 * columns**2 * itemsize):
            return None
        room = min(context.machine.row, max(_BLOCK_BYTES, _ASPECT * columns**2 * itemsize))
        height = min(max(room // (columns * itemsize), 2 * columns), rows - columns)
        return cls(columns, height, -(-(rows - columns) // height))

    def blocks(self, a: Array) -> Array:
        *batch, rows, columns = a.shape
        padding = [(0, 0)] * len(batch) + [(0, self.top + self.number * self.height - rows), (0, 0)]
        return jnp.pad(a[..., self.top :, :], padding).reshape(*batch, self.number, self.height, columns)

    def shortened(self, a: Array, *others: Array) -> list[Array]:
        """Return a shorter matrix with the R of ``a``, and other matrices with their rows rotated alike."""
        bases, triangles = lax.linalg.qr(self.blocks(a), full_matrices=False)
        rotated = [jnp.matmul(bases.conj().mT, self.blocks(b), precision="highest") for b in others]
        return [
            jnp.concatenate([x[..., : self.top, :], rest.reshape(*x.shape[:-2], -1, x.shape[-1])], -2)
            for x, rest in zip((a, *others), (triangles, *rotated))
        ]


@rewrite("qr")
def tall_qr(node: Node, context: RewriteContext) -> Proposal:
    """A tall matrix by TSQR, with LAPACK's signs."""
    *batch, rows, columns = node.inputs[0].shape
    if not (cut := RowBlocks.of(node.inputs[0], context)):
        return None
    if node.params["full_matrices"] or node.params["pivoting"]:
        return Declined("it is not a thin factorisation without pivoting")

    def factorise(a: Array) -> tuple[Array, Array]:
        bases, triangles = lax.linalg.qr(cut.blocks(a), full_matrices=False)
        mixing, r = lax.linalg.qr(*cut.shortened(a), full_matrices=False)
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
        tall = a if rows > columns else a.mT
        if not has_vectors:
            return lax.linalg.svd(lax.linalg.qr(tall, full_matrices=False)[1], compute_uv=False)[..., wanted]
        q, u, s, vt = thin_svd(tall)
        u, s, vt = jnp.matmul(q, u[..., wanted], precision="highest"), s[..., wanted], vt[..., wanted, :]
        if is_full:
            u = jnp.concatenate([u, lax.linalg.qr(q, full_matrices=True)[0][..., rank:]], -1)
        return (s, u, vt) if rows > columns else (s, vt.mT, u.mT)

    return Replacement(decompose, saving=math.inf)


def thin_svd(tall: Array) -> tuple[Array, ...]:
    """Return ``q, u, s, vt``, whose product is the matrix."""
    q, r = lax.linalg.qr(tall, full_matrices=False)
    return q, *lax.linalg.svd(r, full_matrices=False)
