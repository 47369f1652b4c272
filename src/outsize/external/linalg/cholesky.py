"""The Cholesky factorisation, left-looking, so that each tile of the factor is written once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.core import ShapedArray

from outsize.external.base import operation_of
from outsize.external.linalg import blas, patterns
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import (
    Matrix,
    block,
    blocks,
    clear_above,
    count_blocks,
    nan_of,
    square_side,
    tile_room,
)
from outsize.external.linalg.rewriting import has_large_matrix, in_lapack_types
from outsize.ir.graph import Node, Replacement
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite


@rewrite("cholesky")
def blocked_cholesky(node: Node, context: RewriteContext) -> Proposal:
    """A large matrix is factorised by tiles."""
    if not has_large_matrix(node, context):
        return None
    original = patterns.unsymmetrized(node.inputs[0])
    stored = patterns.unwrapped(original or node.inputs[0])
    factorise = Cholesky(original is not None, stored.is_transposed, stored.is_conjugated)
    return Replacement(in_lapack_types(factorise, node), [stored.value])


@rewrite("select_n")
def already_lower(node: Node, context: RewriteContext) -> Proposal:
    # JAX takes the lower triangle of every Cholesky factor.
    mask, *cases = node.inputs
    if len(cases) != 2 or not (cases[1].node and isinstance(operation_of(cases[1].node), Cholesky)):
        return None
    if not (patterns.is_zero(cases[0]) and patterns.is_lower_mask(mask)):
        return None
    return Replacement(lambda factor: factor, [cases[1]])


@dataclass(frozen=True)
class Cholesky(MatrixOp):
    """Gives the lower factor, with zeros above it. It is NaN if the matrix is not positive definite."""

    name = "cholesky_by_tiles"
    symmetrize: bool  # use the mean of the two triangles, and not the lower one
    transpose: bool = False  # the operand first
    conjugate: bool = False

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands

    def describe(self, algorithm: Algorithm) -> None:
        a, result = algorithm.arrays
        a = a.T if self.transpose else a
        a = a.conj() if self.conjugate else a
        n, room = a.shape[0], tile_room(algorithm.memory, a.dtype, 3)
        side = square_side(n, room)
        count = count_blocks(n, side)
        # Transposed, so that its tiles are row-major like the operand's and the result's.
        factor = algorithm.temporary(n, n, a.dtype, side).T
        failures = algorithm.temporary(1, count, np.dtype(bool), 1)
        for j, columns in enumerate(blocks(n, side)):
            below, before, tiles = slice(columns.stop, n), slice(0, columns.start), count - j - 1
            algorithm.add(
                self._factorise_diagonal, 1,
                Use(a[columns, columns], reads=1, width=side), Use(factor[columns, before], reads=1),
                Use(factor[columns, columns], writes=1), Use(failures[:, j : j + 1], writes=1),
            )  # fmt: skip
            algorithm.add(
                self._solve_below, tiles,
                Use(a[below, columns], reads=1, width=side),
                Use(a[columns, below].H, reads=self.symmetrize, width=side),
                Use(factor[below, before], reads=1), Use(factor[columns, before], reads=tiles),
                Use(factor[columns, columns], reads=tiles), Use(factor[below, columns], writes=1),
            )  # fmt: skip
        uses = Use(factor, reads=(count + 1) / count / 2), Use(failures, reads=count), Use(result, writes=1)
        algorithm.add(_write_factor, count, *uses, side=side, room=room)

    def _factorise_diagonal(self, task: int, a: Matrix, left: Matrix, factor: Matrix, failed: Matrix) -> None:
        tile = a.read("C")
        if self.symmetrize:
            _average(tile, blas.conjugate(tile.T.copy()))
        for inner in left.bands():
            blas.add_gram(tile, left[:, inner].read(), -1)
        upper, info = blas.routine("potrf", tile.dtype)(tile.T, lower=False, overwrite_a=True)
        factor.write(upper.T)
        failed.write(np.array([[info != 0]]))

    def _solve_below(
        self,
        task: int,
        a: Matrix,
        mirror: Matrix,
        left: Matrix,
        above: Matrix,
        diagonal: Matrix,
        factor: Matrix,
    ) -> None:
        rows = block(task, diagonal.shape[0])
        tile = a[rows].read("C")
        if self.symmetrize:
            _average(tile, mirror[rows].read("C"))
        for inner in left.bands():
            blas.add_product(tile, left[rows, inner].read(), above[:, inner].H.read(), -1)
        blas.solve_triangle(diagonal.conj().read(), tile.T, lower=True)
        factor[rows].write(tile)


def _average(tile: np.ndarray, mirror: np.ndarray) -> None:
    tile += mirror
    tile *= 0.5


def _write_factor(
    task: int, factor: Matrix, failures: Matrix, result: Matrix, *, side: int, room: int
) -> None:
    """Write a block of rows, in strips that span the result if there is room for that."""
    n, has_failed = factor.shape[0], failures.read().any()
    top, end = task * side, min((task + 1) * side, n)
    width = min(n, room)
    for first in range(top, end, room // width):
        rows = slice(first, min(first + room // width, end))
        for columns in blocks(n, width):
            strip = np.zeros(result[rows, columns].shape, result.dtype)
            filled = strip[:, : max(end - columns.start, 0)]
            if has_failed:
                filled[...] = nan_of(strip.dtype)
                clear_above(strip, first - columns.start)
            else:
                factor[rows, :end][:, columns].read_into(filled)
            result[rows, columns].write(strip)
            del strip, filled
