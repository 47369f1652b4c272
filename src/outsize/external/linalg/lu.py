"""LU with partial pivoting, left-looking by panels of columns.

A task takes one panel, applies the eliminations of all earlier ones, and factorises what is left of it. A
panel that does not fit is halved until it does, so every pivot is the largest of its whole column, as in
LAPACK.
"""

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
from outsize.external.linalg.pivots import (
    BYTES_PER_PIVOT,
    PermutationOfPivots,
    among,
    move_rows,
    moves_of,
    take_rows,
)
from outsize.external.linalg.rewriting import has_large_matrix, in_lapack_types, rows_in_order
from outsize.ir.graph import Node
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite


@rewrite("lu")
def blocked_lu(node: Node, context: RewriteContext) -> Proposal:
    """A large matrix is factorised by panels, with LAPACK's pivots."""
    if not has_large_matrix(node, context):
        return None
    rows, columns = node.inputs[0].shape[-2:]

    def tall(a: Array) -> tuple[Array, ...]:
        packed, pivots = FactorLU()(a)
        return packed, pivots, *PermutationOfPivots(rows)(pivots)

    def wide(a: Array) -> tuple[Array, ...]:
        packed, pivots, order = lax.linalg.lu(a[..., :rows])
        rest = rows_in_order(a[..., rows:], order)
        rest = lax.linalg.triangular_solve(packed, rest, left_side=True, lower=True, unit_diagonal=True)
        return jnp.concatenate([packed, rest], -1), pivots, order

    return in_lapack_types(tall if rows >= columns else wide, node)


@dataclass(frozen=True)
class FactorLU(MatrixOp):
    """Gives both factors in one matrix, and the pivots, for a matrix with no more columns than rows."""

    name = "lu_by_panels"

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        (a,) = operands
        return [a, ShapedArray((*a.shape[:-2], a.shape[-1]), np.int32)]

    def describe(self, algorithm: Algorithm) -> None:
        a, result, all_pivots = algorithm.arrays
        m, n = a.shape
        cut = Panels.of(m, n, tile_room(algorithm.memory, a.dtype, 4))
        packed, pivots = (
            algorithm.temporary(m, n, a.dtype, cut.height),
            algorithm.temporary(1, n, all_pivots.dtype, 1),
        )
        for j, columns in enumerate(blocks(n, cut.width)):
            earlier, remaining = slice(0, columns.start), 1 - columns.start / m
            share = (1 + remaining + cut.width / m) / 2  # of an earlier panel that is not above its diagonal
            levels = cut.halvings(m - columns.start)
            reads, writes = (
                2 * j * share + remaining * (1 + 2.5 * levels),
                1 + j * share + remaining * (1 + levels),
            )
            algorithm.add(
                _factorise_panel, 1,
                Use(a[:, columns], reads=1, width=cut.width), Use(packed[:, earlier], reads=share),
                Use(packed[:, columns], reads, writes), Use(pivots[:, : columns.stop], 1, 1), cut=cut,
            )  # fmt: skip
        # The interchanges of later panels reach the lower factor only now, so that no task changes another's.
        at_once = max(algorithm.memory // (4 * BYTES_PER_PIVOT), 1)
        for columns in blocks(n, cut.width):
            passes = len(range(columns.stop, n, at_once)) * (1 - columns.stop / m)
            panel = algorithm.temporary(m, columns.stop - columns.start, a.dtype, cut.height)
            algorithm.add(
                _write_panel, 1,
                Use(packed[:, columns], reads=1), Use(pivots, reads=1),
                Use(panel, *((1 + 2 * passes, 1 + passes) if columns.stop < n else (0, 0))),
                Use(result[:, columns], writes=1), Use(all_pivots[:, columns], writes=1),
                columns=columns, cut=cut, at_once=at_once,
            )  # fmt: skip


def _factorise_panel(
    task: int, a: Matrix, earlier: Matrix, panel: Matrix, pivots: Matrix, *, cut: Panels
) -> None:
    copy(a, panel, cut.height)
    done = earlier.shape[1]
    for columns in blocks(done, cut.width):
        top = columns.start
        _eliminate(earlier[top:, columns], pivots[:, columns].read()[0] - top, panel[top:])
    pivots[:, done:].write(_factorise(panel[done:], cut)[None] + done)


def _eliminate(lower: Matrix, pivots: np.ndarray, a: Matrix) -> None:
    """Apply the interchanges and the eliminations of a factorised panel to other columns, in place."""
    size = len(pivots)
    targets, origins = moves_of(pivots, 0, a.shape[0])
    upper = take_rows(a, origins[:size])
    blas.solve_triangle(lower[:size].read(), upper, lower=True, unit=True)
    displaced, rest = a[:size].read(), a[size:]  # a row that leaves the top is all that can arrive under it
    a[:size].write(upper)
    targets, origins = targets[size:] - size, origins[size:]
    for band in rest.bands():
        tile, inside = rest[band].read(), among(targets, band)
        tile[targets[inside] - band.start] = displaced[origins[inside]]
        blas.add_product(tile, lower[size:][band].read(), upper, -1)
        rest[band].write(tile)
        del tile


def _factorise(a: Matrix, cut: Panels) -> np.ndarray:
    """Factorise a panel in place, and return its pivots."""
    m, n = a.shape
    if cut.fits(m, n):
        packed, pivots, _ = blas.routine("getrf", a.dtype)(a.read(), overwrite_a=True)
        a.write(packed)
        return pivots
    if n == 1:
        return _factorise_column(a)
    half = n // 2
    first = _factorise(a[:, :half], cut)
    _eliminate(a[:, :half], first, a[:, half:])
    second = _factorise(a[half:, half:], cut)
    move_rows(a[half:, :half], moves_of(second, 0, m - half), cut.room)
    return np.concatenate([first, second + half])


def _factorise_column(a: Matrix) -> np.ndarray:
    largest, row = -1.0, 0
    for band in a.bands():
        part = a[band].read()[:, 0]
        sizes = np.abs(part.real) + np.abs(part.imag) if part.dtype.kind == "c" else np.abs(part)
        if sizes[i := int(sizes.argmax())] > largest:
            largest, row = sizes[i], band.start + i
    top, pivot = a[:1].read(), a[row : row + 1].read()
    a[row : row + 1].write(top)
    a[:1].write(pivot)
    if pivot != 0:
        for band in a[1:].bands():
            a[1:][band].write(a[1:][band].read() / pivot)
    return np.array([row], np.int32)


def _write_panel(
    task: int,
    packed: Matrix,
    pivots: Matrix,
    panel: Matrix,
    result: Matrix,
    result_pivots: Matrix,
    *,
    columns: slice,
    cut: Panels,
    at_once: int,
) -> None:
    result_pivots.write(pivots[:, columns].read())
    if later := range(columns.stop, pivots.size, at_once):
        copy(packed, panel, cut.height)
        for first in later:
            some = pivots[:, first : first + at_once].read()[0]
            move_rows(panel, moves_of(some, first, panel.shape[0]), cut.room)
    copy(panel if later else packed, result, cut.height)
