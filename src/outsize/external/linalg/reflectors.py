"""Applying the Householder reflectors that `geqrf` leaves under the diagonal, and forming Q from them.

A panel of reflectors ``v`` acts as one, ``I - v @ t @ v.H``, where ``t`` is a small upper triangle.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.core import ShapedArray

from outsize.external.linalg import blas
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import (
    Matrix,
    block,
    blocks,
    clear_above,
    copy,
    count_blocks,
    evened,
    square_side,
    tile_room,
)
from outsize.external.linalg.rewriting import has_large_matrix, in_lapack_types, matrix_bytes
from outsize.ir.graph import Node
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite


def _vectors(v: Matrix, rows: slice) -> np.ndarray:
    """Read rows of a panel of reflectors, with the ones and the zeros that are not stored."""
    tile = v[rows].read()
    if rows.start < tile.shape[1]:
        clear_above(tile, rows.start)
        np.fill_diagonal(tile[: tile.shape[1] - rows.start, rows.start :], 1)
    return tile


def triangle_of(v: Matrix, taus: np.ndarray, bands: Sequence[slice]) -> np.ndarray:
    """Return ``t`` for a panel. It is ``inv(I + diag(taus) @ triu(v.H @ v, 1)) @ diag(taus)``."""
    gram = np.zeros((len(taus), len(taus)), v.dtype, "C" if v.order == "F" else "F")
    for rows in bands:
        blas.add_gram(gram, _vectors(v, rows).T)
    gram *= taus  # it is the transpose, so this scales the rows of the upper triangle
    t = np.diag(taus)
    blas.solve_triangle(gram.T, t, lower=False, unit=True)
    return t


def reflect(v: Matrix, t: Matrix | np.ndarray, c: Matrix, *, adjoint: bool) -> None:
    """Multiply a temporary matrix by a panel of reflectors, or by its adjoint, from the left and in place."""
    weights = np.zeros((v.shape[1], c.shape[1]), c.dtype, "F")
    for rows in c.bands():
        blas.add_product(weights, blas.conjugate(_vectors(v, rows)).T, c[rows].read())
    triangle = t.read() if isinstance(t, Matrix) else t
    blas.multiply_triangle(triangle.conj().T if adjoint else triangle, weights, lower=adjoint)
    del triangle
    for rows in c.bands():
        tile = c[rows].read()
        blas.add_product(tile, _vectors(v, rows), weights, -1)
        c[rows].write(tile)
        del tile


@rewrite("householder_product")
def blocked_householder_product(node: Node, context: RewriteContext) -> Proposal:
    """A large matrix is formed by panels."""
    is_large = has_large_matrix(node, context)
    return in_lapack_types(FormQ(node.outputs[0].shape[-1]), node) if is_large else None


@rewrite("ormqr")
def blocked_ormqr(node: Node, context: RewriteContext) -> Proposal:
    """Large matrices are multiplied by panels."""
    if not (has_large_matrix(node, context) or context.is_large(matrix_bytes(node.outputs[0]))):
        return None
    return in_lapack_types(ApplyQ(node.params["left"], node.params["transpose"]), node)


def _multiply(
    algorithm: Algorithm, v: Matrix, taus: Matrix, c: Matrix | None, result: Matrix, adjoint: bool
) -> None:
    """Add the stages for ``result = q @ c`` or ``q.H @ c``. With no ``c`` it is columns of ``q``."""
    (m, n), count = result.shape, min(taus.size, *v.shape)
    room = tile_room(algorithm.memory, v.dtype, 3)
    side = square_side(count, room)
    height = min(max(room // max(side, square_side(n, room)) // side, 1) * side, m)
    width = evened(n, room // height)
    v, triangles = v[:, :count], algorithm.temporary(count, side, v.dtype, side)
    depth, panels = count_blocks(count, side), count_blocks(n, width)
    share = 1 - max(count - side, 0) / m / 2  # of a panel that is not above its diagonal
    uses = Use(v, reads=share, width=side), Use(taus, reads=1), Use(triangles, writes=1)
    algorithm.add(_write_triangle, depth, *uses, height=height)
    needed = 1 if c else min((1 + side / max(count, 1)) * 2 / 3, 1)
    applied = depth * share * needed
    algorithm.add(
        _multiply_panel, panels,
        Use(v, reads=2 * panels * share * needed, width=side),
        Use(triangles, reads=panels * needed * bool(count)),
        Use(algorithm.temporary(m, n, v.dtype, height), 1 + 2 * applied, 1 + applied), Use(result, writes=1),
        *([Use(c, reads=1, width=height if c.is_transposed else width)] if c else []),
        width=width, height=height, adjoint=adjoint,
    )  # fmt: skip


def _write_triangle(task: int, v: Matrix, taus: Matrix, triangles: Matrix, *, height: int) -> None:
    columns = block(task, triangles.shape[1])
    panel = v[columns.start :, columns]
    t = triangle_of(panel, taus[:, columns].read()[0][: panel.shape[1]], blocks(panel.shape[0], height))
    triangles[columns, : len(t)].write(t)


def _multiply_panel(
    task: int,
    v: Matrix,
    triangles: Matrix,
    work: Matrix,
    result: Matrix,
    c: Matrix | None = None,
    *,
    width: int,
    height: int,
    adjoint: bool,
) -> None:
    columns = block(task, width)
    panel, steps = work[:, columns], blocks(v.shape[1], triangles.shape[1])
    if c:
        copy(c[:, columns], panel, height)
    else:
        for rows in panel.bands():
            panel[rows].write(np.eye(*panel[rows].shape, rows.start - columns.start, panel.dtype, "F"))
        steps = [step for step in steps if step.start < columns.stop]  # the others meet only zeros
    for step in steps if adjoint else reversed(steps):
        t = triangles[step, : step.stop - step.start]
        reflect(v[step.start :, step], t, panel[step.start :], adjoint=adjoint)
    copy(panel, result[:, columns], height)


@dataclass(frozen=True)
class FormQ(MatrixOp):
    """Gives the first ``columns`` of the product of the reflectors that `geqrf` gave."""

    name = "form_q"
    columns: int

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return [ShapedArray((*operands[0].shape[:-1], self.columns), operands[0].dtype)]

    def describe(self, algorithm: Algorithm) -> None:
        v, taus, result = algorithm.arrays
        _multiply(algorithm, v, taus, None, result, adjoint=False)


@dataclass(frozen=True)
class ApplyQ(MatrixOp):
    """The operands and the parameters are those of `lax.linalg.ormqr`."""

    name = "apply_q"
    left: bool
    adjoint: bool

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands[2:]

    def describe(self, algorithm: Algorithm) -> None:
        v, taus, c, result = algorithm.arrays
        c, result = (c, result) if self.left else (c.H, result.H)
        _multiply(algorithm, v, taus, c, result, adjoint=self.adjoint == self.left)
