"""The Hermitian eigenproblem and the SVD of a square matrix, both from `jacobi`'s orthogonal rows."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from outsize.external.linalg import patterns
from outsize.external.linalg.jacobi import OrthogonalizeRows
from outsize.external.linalg.schedule import has_large_matrix, in_lapack_types
from outsize.ir.graph import Node, Replacement
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.rewrites.tsqr import selected

_MARGIN = 1.25  # of the shift over the spectral radius, which keeps the condition number under 10


def _largest(a: Array) -> Array:
    return jnp.abs(a).max((-2, -1))


def _in_order(values: Array, rows: Array, *, descending: bool) -> tuple[Array, Array]:
    order = jnp.argsort(values, descending=descending)
    take = jnp.vectorize(functools.partial(jnp.take, axis=0, mode="clip"), signature="(m,n),(m)->(m,n)")
    return jnp.sort(values, descending=descending), take(rows, order)


@rewrite("eigh")
def jacobi_eigh(node: Node, context: RewriteContext) -> Proposal:
    """A large matrix by block Jacobi; vectors agree up to sign."""
    if not has_large_matrix(node, context):
        return None
    is_hermitian, wanted = patterns.unsymmetrized(node.inputs[0]) is not None, selected(node)

    # With a shift that makes it positive definite, its singular vectors are its eigenvectors.
    def decompose(a: Array) -> tuple[Array, Array]:
        if not is_hermitian:
            a = _mirrored(a if node.params["lower"] else a.conj().mT)
        largest = _largest(a)
        largest = jnp.where(
            largest == 0, 1, jnp.minimum(largest, jnp.finfo(a.dtype).max / 16)
        )  # to divide by
        scaled = a / largest[..., None, None].astype(a.dtype)
        # A bound on the spectral radius that is at most n ** (1/4) times too high, since the shift costs digits.
        radius = jnp.sqrt(jnp.linalg.norm(scaled @ scaled, axis=(-2, -1)))
        scales = jnp.stack([largest, jnp.maximum(_MARGIN * radius, 1)], -1)
        values, rows = _in_order(*OrthogonalizeRows(is_shifted=True)(a, scales), descending=False)
        return rows[..., wanted, :].conj().mT, values[..., wanted]

    return Replacement(in_lapack_types(decompose, node))


def _mirrored(a: Array) -> Array:
    """Return the Hermitian matrix that LAPACK sees in a lower triangle."""
    row, column = (lax.broadcasted_iota(int, a.shape, axis) for axis in (a.ndim - 2, a.ndim - 1))
    return jnp.where(row > column, a, jnp.where(row == column, a.real.astype(a.dtype), a.conj().mT))


@rewrite("svd")
def jacobi_svd(node: Node, context: RewriteContext) -> Proposal:
    """A large square matrix by block Jacobi."""
    rows, columns = node.inputs[0].shape[-2:]
    if rows != columns or not has_large_matrix(node, context):
        return None
    wanted = selected(node)

    def decompose(a: Array) -> Array | tuple[Array, ...]:
        largest = _largest(a)
        scales = jnp.stack([largest, jnp.zeros_like(largest)], -1)
        values, vectors = _in_order(*OrthogonalizeRows(is_shifted=False)(a, scales), descending=True)
        if not node.params["compute_uv"]:
            return values[..., wanted]
        # The vectors of tiny singular values are mostly rounding errors, and a QR makes them orthogonal.
        v, _ = lax.linalg.qr(vectors.conj().mT)
        u, r = lax.linalg.qr(jnp.matmul(a, v, precision="highest"))
        is_negative = jnp.diagonal(r, axis1=-2, axis2=-1).real < 0
        v = jnp.where(is_negative[..., None, :], -v, v)
        return values[..., wanted], u[..., wanted], v[..., wanted].conj().mT

    return in_lapack_types(decompose, node)
