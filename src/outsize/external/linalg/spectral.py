"""The Hermitian eigenproblem and the square SVD: `whole` if that fits, and otherwise by `jacobi`."""

import jax.numpy as jnp
from jax import Array, lax

from outsize.external.linalg import patterns
from outsize.external.linalg.jacobi import OrthogonalizeRows
from outsize.external.linalg.rewriting import in_lapack_types, matrix_bytes, rows_in_order
from outsize.external.linalg.whole import WholeEigh, WholeSVD
from outsize.ir.graph import Node
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.rewrites.tsqr import outgrows_kernel, selected

_MARGIN = 1.25  # of the shift over the spectral radius, which keeps the condition number under 10


def _fits_in_task(node: Node, copies: float, context: RewriteContext) -> bool:
    widening = max(4 // node.inputs[0].dtype.itemsize, 1)
    return copies * widening * matrix_bytes(node.inputs[0]) <= context.machine.working


def _in_order(values: Array, rows: Array, *, descending: bool) -> tuple[Array, Array]:
    order = jnp.argsort(values, descending=descending)
    return jnp.sort(values, descending=descending), rows_in_order(rows, order)


@rewrite("eigh")
def large_eigh(node: Node, context: RewriteContext) -> Proposal:
    """A large matrix by block Jacobi; vectors agree up to sign."""
    if not outgrows_kernel(node, context):
        return None
    is_hermitian, wanted = patterns.unsymmetrized(node.inputs[0]) is not None, selected(node)
    solve = WholeEigh() if _fits_in_task(node, WholeEigh.copies, context) else _jacobi_eigh

    def decompose(a: Array) -> tuple[Array, Array]:
        if not is_hermitian:
            a = _mirrored(a if node.params["lower"] else a.conj().mT)
        vectors, values = solve(a)
        return vectors[..., wanted], values[..., wanted]

    return in_lapack_types(decompose, node)


def _mirrored(a: Array) -> Array:
    """Return the Hermitian matrix that LAPACK sees in a lower triangle."""
    row, column = (lax.broadcasted_iota(int, a.shape, axis) for axis in (a.ndim - 2, a.ndim - 1))
    return jnp.where(row > column, a, jnp.where(row == column, a.real.astype(a.dtype), a.conj().mT))


def _jacobi_eigh(a: Array) -> list[Array]:
    """With a shift that makes it positive definite, a matrix has its eigenvectors for singular vectors."""
    largest = jnp.abs(a).max((-2, -1))
    largest = jnp.where(largest == 0, 1, jnp.minimum(largest, jnp.finfo(a.dtype).max / 16))  # to divide by
    scaled = a / largest[..., None, None].astype(a.dtype)
    # The shift costs digits. This bound on the spectral radius is at most n ** (1/4) times too high.
    radius = jnp.sqrt(jnp.linalg.norm(scaled @ scaled, axis=(-2, -1)))
    scales = jnp.stack([largest, jnp.maximum(_MARGIN * radius, 1)], -1)
    values, rows = _in_order(*OrthogonalizeRows(is_shifted=True)(a, scales), descending=False)
    return [rows.conj().mT, values]


@rewrite("svd")
def large_svd(node: Node, context: RewriteContext) -> Proposal:
    """A large square matrix by block Jacobi."""
    rows, columns = node.inputs[0].shape[-2:]
    if rows != columns or not outgrows_kernel(node, context):
        return None
    wanted, whole = selected(node), WholeSVD(node.params["compute_uv"])
    solve = whole if _fits_in_task(node, whole.copies, context) else _jacobi_svd

    def decompose(a: Array) -> list[Array]:
        values, *vectors = solve(a)
        if not whole.has_vectors:
            return [values[..., wanted]]
        return [values[..., wanted], vectors[0][..., wanted], vectors[1][..., wanted, :]]

    return in_lapack_types(decompose, node)


def _jacobi_svd(a: Array) -> list[Array]:
    largest = jnp.abs(a).max((-2, -1))
    scales = jnp.stack([largest, jnp.zeros_like(largest)], -1)
    values, rows = _in_order(*OrthogonalizeRows(is_shifted=False)(a, scales), descending=True)
    # The vectors of tiny singular values are mostly rounding errors, and a QR makes them orthogonal.
    v, _ = lax.linalg.qr(rows.conj().mT)
    u, r = lax.linalg.qr(jnp.matmul(a, v, precision="highest"))
    is_negative = jnp.diagonal(r, axis1=-2, axis2=-1).real < 0
    return [values, u, jnp.where(is_negative[..., None, :], -v, v).conj().mT]
