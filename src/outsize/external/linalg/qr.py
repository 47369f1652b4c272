"""Householder QR, left-looking by panels of columns.

A task takes one panel, applies the reflectors of all earlier ones, and factorises what is left of it. A panel
that does not fit is halved until it does. The reflectors are LAPACK's, and so are the signs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.external.linalg import blas
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import Matrix, blocks, copy, tile_room
from outsize.external.linalg.panels import Panels
from outsize.external.linalg.reflectors import FormQ, reflect, triangle_of
from outsize.external.linalg.rewriting import has_large_matrix, in_lapack_types
from outsize.ir.graph import Node
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite

_LAPACK_BLOCK = 32


@rewrite("qr")
def blocked_qr(node: Node, context: RewriteContext) -> Proposal:
    """Any other large matrix by panels, unless it is pivoted."""
    rows, columns = node.inputs[0].shape[-2:]
    q = node.outputs[0]
    if not (has_large_matrix(node, context) or context.is_large(rows * q.shape[-1] * q.dtype.itemsize)):
        return None
    if node.params["pivoting"]:
        return Declined("each pivot would take a pass over the matrix")

    def tall(a: Array) -> tuple[Array, Array]:
        packed, taus = FactorQR()(a)
        return FormQ(q.shape[-1])(packed, taus)[0], jnp.triu(packed[..., : q.shape[-1], :])

    def wide(a: Array) -> tuple[Array, Array]:
        basis, r = lax.linalg.qr(a[..., :rows])
        return basis, jnp.concatenate(
            [r, jnp.matmul(basis.conj().mT, a[..., rows:], precision="highest")], -1
        )

    return in_lapack_types(tall if rows >= columns else wide, node)


@rewrite("geqrf")
def blocked_geqrf(node: Node, context: RewriteContext) -> Proposal:
    """A large matrix is factorised by panels."""
    if not has_large_matrix(node, context):
        return None
    rows, columns = node.inputs[0].shape[-2:]

    def wide(a: Array) -> tuple[Array, Array]:
        packed, taus = node.primitive.bind(a[..., :rows])
        rest = lax.linalg.ormqr(packed, taus, a[..., rows:], left=True, transpose=True)
        return jnp.concatenate([packed, rest], -1), taus

    return in_lapack_types(FactorQR() if rows >= columns else wide, node)


@dataclass(frozen=True)
class FactorQR(MatrixOp):
    """Gives what `geqrf` does, for a matrix with no more columns than rows."""

    name = "qr_by_panels"

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        (a,) = operands
        return [a, ShapedArray((*a.shape[:-2], a.shape[-1]), a.dtype)]

    def describe(self, algorithm: Algorithm) -> None:
        a, result, taus = algorithm.arrays
        m, n = a.shape
        cut = Panels.of(m, n, tile_room(algorithm.memory, a.dtype, 3.5))
        packed, triangles = (
            algorithm.temporary(m, n, a.dtype, cut.height),
            algorithm.temporary(n, cut.width, a.dtype, cut.width),
        )
        for j, columns in enumerate(blocks(n, cut.width)):
            earlier, remaining = slice(0, columns.start), 1 - columns.start / m
            share = (1 + remaining + cut.width / m) / 2  # of an earlier panel that is not above its diagonal
            levels = cut.halvings(m - columns.start)
            reads = 1 + 2 * j * share + remaining * (1 + (columns.stop < n) + 2.5 * levels)
            algorithm.add(
                _factorise_panel, 1,
                Use(a[:, columns], reads=1, width=cut.width), Use(packed[:, earlier], reads=2 * share),
                Use(triangles[earlier], reads=1),
                Use(packed[:, columns], reads, 1 + j * share + remaining * (1 + levels / 2)),
                Use(triangles[columns], writes=1), Use(result[:, columns], writes=1),
                Use(taus[:, columns], writes=1), cut=cut, is_last=columns.stop == n,
            )  # fmt: skip


def _factorise_panel(
    task: int,
    a: Matrix,
    earlier: Matrix,
    triangles: Matrix,
    panel: Matrix,
    triangle: Matrix,
    result: Matrix,
    result_taus: Matrix,
    *,
    cut: Panels,
    is_last: bool,
) -> None:
    copy(a, panel, cut.height)
    for columns in blocks(earlier.shape[1], cut.width):
        reflect(earlier[columns.start :, columns], triangles[columns], panel[columns.start :], adjoint=True)
    rest = panel[earlier.shape[1] :]
    taus = _factorise(rest, cut)
    if not is_last:
        triangle.write(triangle_of(rest, taus, rest.bands()))
    result_taus.write(taus[None])
    copy(panel, result, cut.height)


def _factorise(a: Matrix, cut: Panels) -> np.ndarray:
    """Factorise a panel in place, and return the scale of each reflector."""
    m, n = a.shape
    if cut.fits(m, n):
        workspace = max(min(_LAPACK_BLOCK * n, cut.room // 2), n)
        packed, taus, _, _ = blas.routine("geqrf", a.dtype)(a.read(), workspace, overwrite_a=True)
        a.write(packed)
        return taus
    if n == 1:
        return _factorise_column(a)
    half = n // 2
    left = a[:, :half]
    first = _factorise(left, cut)
    reflect(left, triangle_of(left, first, left.bands()), a[:, half:], adjoint=True)
    return np.concatenate([first, _factorise(a[half:, half:], cut)])


def _factorise_column(a: Matrix) -> np.ndarray:
    """The reflector of a column follows from its first element and the norm of the rest."""
    from scipy.linalg import norm

    rest = a[1:]
    length = math.hypot(*(norm(rest[band].read()[:, 0], check_finite=False) for band in rest.bands()))
    top, scaled, tau = blas.routine("larfg", a.dtype)(2, a[:1].read()[0, 0], np.array([length], a.dtype))
    a[:1].write(np.array([[top]], a.dtype))
    if length:
        for band in rest.bands():
            rest[band].write(rest[band].read() / length * scaled)
    return np.array([tau], a.dtype)
