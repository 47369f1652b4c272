"""Row interchanges as LAPACK records them: each row ``i`` in turn was swapped with row ``pivots[i]``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import Matrix, blocks, copy, count_blocks
from outsize.ir.graph import Node, Value
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite

BYTES_PER_PIVOT = 64  # held while its moves are worked out


class Moves(NamedTuple):
    """What some interchanges come to: each of the sorted rows ``targets`` gets the old row in ``origins``.

    Swapping row 0 with row 5, and then row 1 with row 5:

    >>> [rows.tolist() for rows in moves_of(np.array([5, 5]), 0, 8)]
    [[0, 1, 5], [5, 0, 1]]
    """

    targets: np.ndarray
    origins: np.ndarray


def moves_of(pivots: np.ndarray, first: int, length: int) -> Moves:
    """Return the moves for the pivots from row ``first``. One out of range acts as an index does in JAX."""
    wanted = np.where(pivots < 0, pivots + length, pivots)
    rows, partners = np.arange(first, first + len(pivots), dtype=pivots.dtype), wanted.clip(0, length - 1)
    targets = np.union1d(rows, partners)
    origins = targets.copy()
    for i, j, is_inside in zip(
        targets.searchsorted(rows), targets.searchsorted(partners), wanted == partners
    ):
        origins[i], origins[j] = origins[j], origins[i if is_inside else j]
    return Moves(targets, origins)


def among(rows: np.ndarray, band: slice) -> np.ndarray:
    """Return the positions of those ``rows`` that are in a band."""
    return np.flatnonzero((band.start <= rows) & (rows < band.stop))


def take_rows(a: Matrix, rows: np.ndarray) -> np.ndarray:
    taken = np.empty((len(rows), a.shape[1]), a.dtype, "F")
    for band in a.bands():
        if (inside := among(rows, band)).size:
            taken[inside] = a[band].read()[rows[inside] - band.start]
    return taken


def move_rows(a: Matrix, moves: Moves, room: int) -> None:
    """Move rows in place, for as many columns at a time as ``room`` elements hold of the rows that move."""
    is_moved = moves.targets != moves.origins
    targets, origins = moves.targets[is_moved], moves.origins[is_moved]
    if not len(targets):
        return
    for columns in blocks(a.shape[1], max(room // len(targets), 1)):
        taken = take_rows(a[:, columns], origins)
        for band in a.bands():
            if (inside := among(targets, band)).size:
                tile = a[band, columns].read()
                tile[targets[inside] - band.start] = taken[inside]
                a[band, columns].write(tile)
                del tile
        del taken


@rewrite("lu_pivots_to_permutation")
def long_permutation(node: Node, context: RewriteContext) -> Proposal:
    """A long permutation is made on disk."""
    length = node.params["permutation_size"]
    return PermutationOfPivots(length) if context.is_large(4 * length) and node.inputs[0].size else None


@dataclass(frozen=True)
class PermutationOfPivots(MatrixOp):
    name = "permutation_of_pivots"
    length: int

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return [ShapedArray((*operands[0].shape[:-1], self.length), operands[0].dtype)]

    def batch_shape(self, operands: Sequence[Value]) -> tuple[int, ...]:
        return operands[0].shape[:-1]

    def describe(self, algorithm: Algorithm) -> None:
        pivots, result = algorithm.arrays
        size = max(algorithm.memory // (2 * BYTES_PER_PIVOT), 1)
        order, passes = (
            algorithm.temporary(self.length, 1, result.dtype, size),
            count_blocks(pivots.size, size),
        )
        uses = Use(pivots, reads=1), Use(order, 2 * passes + 1, passes + 1), Use(result.T, writes=1)
        algorithm.add(_permute, 1, *uses, size=size)


def _permute(task: int, pivots: Matrix, order: Matrix, result: Matrix, *, size: int) -> None:
    for band in order.bands():
        order[band].write(np.arange(band.start, band.stop, dtype=order.dtype)[:, None])
    for some in blocks(pivots.size, size):
        move_rows(order, moves_of(pivots[:, some].read()[0], some.start, order.size), 2 * size)
    copy(order, result, size)
