"""What is asked of a tall matrix's Q or U, where that needs neither in full."""

import jax.numpy as jnp
from jax import Array, lax

from outsize.external.base import Operation, operation_of
from outsize.external.linalg.patterns import unwrapped
from outsize.external.linalg.qr import FactorQR
from outsize.external.linalg.reflectors import ApplyQ
from outsize.ir.graph import Node, Replacement, Value
from outsize.ir.primitives import ELEMENTWISE
from outsize.rewrites.registry import Proposal, RewriteContext, pattern, rewrite
from outsize.rewrites.tsqr import RowBlocks, thin_svd

_FEW = 4  # a few vectors are at most one in so many


def _saving(matrix: Value, context: RewriteContext) -> float:
    return context.machine.seconds(read=matrix.nbytes, written=matrix.nbytes)


def _svd_behind(value: Value, context: RewriteContext) -> Node | None:
    """Return the SVD of a large oblong matrix, if the value holds its long vectors."""
    node = value.node
    if not (node and node.name == "svd" and node.inputs[0].ndim == 2):
        return None
    if not context.is_large(node.inputs[0].nbytes):
        return None
    rows, columns = node.inputs[0].shape
    is_all = tuple(node.params["subset_by_index"] or [0, min(rows, columns)]) == (0, min(rows, columns))
    return node if is_all and rows != columns and value.index == (1 if rows > columns else 2) else None


def _scales_vectors(value: Value, context: RewriteContext) -> bool:
    """Return True for elementwise work on the long vectors of an SVD, such as ``u * s``."""
    node = value.node
    return bool(node and node.name in ELEMENTWISE and any(_svd_behind(x, context) for x in node.inputs))


@pattern("slice")
def leading_vectors(node: Node, context: RewriteContext) -> Proposal:
    """The first few long vectors of an SVD come from a second read, and the others are not computed."""
    (vectors,), starts, limits = node.inputs, node.params["start_indices"], node.params["limit_indices"]
    strides = node.params["strides"] or [1] * vectors.ndim
    if (maker := vectors.node) and _scales_vectors(vectors, context):

        def part(x: Array) -> Array:
            return x[
                tuple(slice(*at) if n > 1 else slice(1) for n, *at in zip(x.shape, starts, limits, strides))
            ]

        if 2 * node.outputs[0].size <= vectors.size:
            return Replacement(lambda *xs: maker.primitive.bind(*map(part, xs), **maker.params), maker.inputs)
    if not (svd := _svd_behind(vectors, context)):
        return None
    is_tall = vectors.index == 1
    count = int(limits[is_tall])
    if _FEW * count > min(svd.inputs[0].shape):
        return None

    # Dividing a @ v by the singular values would lose orthogonality where those are small.
    def from_short_vectors(a: Array, short: Array) -> Array:
        a, v = (a, short.conj().T) if is_tall else (a.T, short.conj())
        q, r = lax.linalg.qr(jnp.matmul(a, v[:, :count], precision="highest"), full_matrices=False)
        u = jnp.where(jnp.diagonal(r).real < 0, -q, q)
        u = u if is_tall else u.T
        return lax.slice(u, starts, limits, strides)

    operands = [svd.inputs[0], svd.outputs[3 - vectors.index]]
    return Replacement(from_short_vectors, operands, _saving(svd.inputs[0], context))


@pattern("dot_general")
def projection(node: Node, context: RewriteContext) -> Proposal:
    """`q.T @ b` for a tall QR or SVD, as in least squares, comes from the same read as the factors."""
    summed, batch = node.params["dimension_numbers"]
    if any(batch) or len(summed[0]) != 1 or len({v.dtype for v in (*node.inputs, *node.outputs)}) > 1:
        return None
    return _projection(node, 0, context) or _projection(node, 1, context)


def _projection(node: Node, side: int, context: RewriteContext) -> Proposal:
    (basis, is_turned, is_conjugated), b = unwrapped(node.inputs[side]), node.inputs[1 - side]
    maker, summed = basis.node, node.params["dimension_numbers"][0]
    if not (
        maker and maker.name in ("qr", "svd") and basis.ndim == 2 and basis.shape == maker.inputs[0].shape
    ):
        return None
    is_q = maker.name == "qr" and basis.index == 0 and not maker.params["pivoting"]
    is_adjoint = summed[side][0] == is_turned and is_conjugated == (basis.dtype.kind == "c")
    if not ((is_q or _svd_behind(basis, context)) and is_adjoint and b.ndim <= 2 and b.size <= basis.size):
        return None
    if not (cut := RowBlocks.of(maker.inputs[0], context)):
        return None

    def project(a: Array, b: Array) -> Array:
        columns = jnp.moveaxis(b, summed[1 - side][0], 0).reshape(len(a), -1)
        if is_q:
            shorter, columns = cut.shortened(a, columns)
            found = _adjoint_times(lax.linalg.qr(shorter, full_matrices=False)[0], columns)
        else:
            q, u, _, _ = thin_svd(a)
            found = _adjoint_times(u, _adjoint_times(q, columns))
        return (found.T if side else found).reshape(node.outputs[0].shape)

    return Replacement(project, [maker.inputs[0], b], _saving(basis, context))


def _adjoint_times(a: Array, b: Array) -> Array:
    return jnp.matmul(a.conj().T, b, precision="highest")


def _stored_by(value: Value, kind: type[Operation], index: int = 0) -> Node | None:
    """Return the external operation of which a value is a result, perhaps transposed twice."""
    found, is_turned, is_conjugated = unwrapped(value)
    is_same = found.index == index and not (is_turned or is_conjugated)
    return found.node if found.node and is_same and isinstance(operation_of(found.node), kind) else None


@rewrite("slice")
def top_rows(node: Node, context: RewriteContext) -> Proposal:
    # R, and as many rows of `ormqr` as least squares needs, are the same for the shortened matrix.
    applied = _stored_by(node.inputs[0], ApplyQ)
    factored = _stored_by(applied.inputs[0] if applied else node.inputs[0], FactorQR)
    if not factored or node.inputs[0].ndim != 2:
        return None
    if applied and (
        applied.params["op"] != ApplyQ(True, True) or applied.inputs[1] is not factored.outputs[1]
    ):
        return None
    (matrix,), cut = factored.inputs, RowBlocks.of(factored.inputs[0], context)
    if not cut or node.params["limit_indices"][0] > matrix.shape[1]:
        return None

    def top(a: Array, *b: Array) -> Array:
        shorter, *columns = cut.shortened(a, *b)
        transposed, taus = jnp.linalg.qr(shorter, mode="raw")
        found = lax.linalg.ormqr(transposed.T, taus, *columns, transpose=True) if b else transposed.T
        return node.primitive.bind(found, **node.params)

    return Replacement(top, [matrix, *(applied.inputs[2:] if applied else ())], _saving(matrix, context))
